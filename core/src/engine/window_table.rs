//! The memory that this endpoint has opened to its peers, by key.

#![forbid(unsafe_code)]

use foldhash::HashMap;
use tautline_hw::shared::DestBuf;
use tautline_transport::{Access, Mr};

use super::memory::View;
use crate::{Custodian, Denial, SharedBuffer};

#[derive(Debug)]
pub(super) struct Window {
    pub(super) memory: View,
    pub(super) access: Access,
    pub(super) custodian: Option<Box<dyn Custodian>>,
    /// Keeps library memory alive.
    pub(super) _owner: Option<SharedBuffer>,
    /// One for each link that has opened it, for all of that link's peers.
    pub(super) mrs: Vec<Mr>,
}

#[derive(Debug, Default)]
pub(super) struct Windows(pub(super) HashMap<u64, Window>);

impl Windows {
    /// As [`Windows::range`], for all the bytes of an operation that is about to begin.
    pub fn admit(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        needed: Access,
    ) -> Result<DestBuf<'static>, Denial> {
        let bytes = self.range(key, offset, len, needed)?;
        match self.custodian(key) {
            Some(custodian) if !custodian.admits(offset, len, needed) => Err(Denial::Access),
            _ => Ok(bytes),
        }
    }

    /// Notes how an operation has ended.
    pub fn served(&self, key: u64, outcome: Result<u64, Denial>, changed: bool) {
        if let (Some(custodian), Ok(_)) = (self.custodian(key), outcome) {
            custodian.served(changed);
        }
    }

    fn custodian(&self, key: u64) -> Option<&dyn Custodian> {
        self.0.get(&key)?.custodian.as_deref()
    }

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
