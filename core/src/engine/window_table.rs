//! The memory that this endpoint has opened to its peers, by key.

#![forbid(unsafe_code)]

use foldhash::HashMap;
use tautline_hw::shared::DestBuf;
use tautline_transport::{Access, Mr};

use super::memory::View;
use crate::{Denial, SharedBuffer};

#[derive(Debug)]
pub(super) struct Window {
    pub(super) memory: View,
    pub(super) access: Access,
    /// Keeps library memory alive.
    pub(super) _owner: Option<SharedBuffer>,
    /// One for each link that has opened it, for all of that link's peers.
    pub(super) mrs: Vec<Mr>,
}

#[derive(Debug, Default)]
pub(super) struct Windows(pub(super) HashMap<u64, Window>);

impl Windows {
    pub fn range(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        needed: Access,
    ) -> Result<DestBuf<'static>, Denial> {
        let window = self.0.get(&key).ok_or(Denial::Key)?;
        if !window.access.allows(needed) {
            return Err(Denial::Access);
        }
        let all = window.memory.dest_buf();
        let window = all.len() as u64;
        all.range(offset as usize, len as usize)
            .ok_or(Denial::Range { window })
    }
}
