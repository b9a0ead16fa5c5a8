//! The two tables that an exporter and an importer both map.

#![forbid(unsafe_code)]

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

use tautline_hw::shared::{Atomic, Mapping, Width};
use tautline_transport::os::memory_file;

use crate::driver::{Error, Result};

/// The grants that a process may have at once. Further memory is staged.
pub(super) const SLOTS: usize = 1 << 16;
const WORDS_PER_SLOT: usize = 2;
const LEN: usize = SLOTS * WORDS_PER_SLOT * size_of::<u64>();
const DOING: &str = "sharing a table of GPU memory";

/// Two words for each slot. Only the pages in use take memory.
#[derive(Debug)]
pub(super) struct Table(Mapping);

impl Table {
    pub fn new() -> Result<(Self, OwnedFd)> {
        let file = memory_file(LEN as u64).map_err(|error| Error::os(DOING, error))?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        let mapping = Mapping::sealed(file, 0, LEN);
        mapping.map(Self).map_err(|error| Error::os(DOING, error))
    }

    /// Each side changes one table and then looks at the other, so at least one sees the other's change.
    fn apply(&self, slot: u32, word: usize, operation: Atomic<u64>) -> u64 {
        let offset = (slot as usize * WORDS_PER_SLOT + word) * size_of::<u64>();
        let before = self.0.view().skip(offset).atomic(operation, Width::Eight);
        fence(Ordering::SeqCst);
        before.unwrap_or(0)
    }
}

/// An exporter's grants: for each, its token and the identity of its allocation.
#[derive(Debug)]
pub(super) struct Grants(pub Table);

impl Grants {
    pub fn open(&self, slot: u32, token: u64, identity: u64) {
        self.0.apply(slot, 1, Atomic::Swap(identity));
        self.0.apply(slot, 0, Atomic::Swap(token));
    }

    pub fn close(&self, slot: u32) {
        self.0.apply(slot, 0, Atomic::Swap(0));
    }

    pub fn stands(&self, slot: u32, token: u64) -> bool {
        token != 0 && self.0.apply(slot, 0, Atomic::Load) == token
    }

    pub fn identity(&self, slot: u32) -> u64 {
        self.0.apply(slot, 1, Atomic::Load)
    }
}

/// How many operations one importer has running on each grant.
#[derive(Debug)]
pub(super) struct Uses(pub Table);

impl Uses {
    pub fn begin(&self, slot: u32) {
        self.0.apply(slot, 0, Atomic::Add(1));
    }

    pub fn end(&self, slot: u32) {
        self.0.apply(slot, 0, Atomic::Add(u64::MAX));
    }

    pub fn has_any(&self, slot: u32) -> bool {
        self.0.apply(slot, 0, Atomic::Load) != 0
    }
}
