//! The memory that this endpoint has opened to its peers, by key.

#![forbid(unsafe_code)]

use foldhash::HashMap;
use tautline_hw::shared::DestBuf;
use tautline_transport::{Access, Mr, PeerId, RemoteKey, Transport};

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
    /// With this, `memory` is empty.
    #[cfg(feature = "cuda")]
    pub(super) device: Option<Box<super::gpu::memory::DeviceWindow>>,
}

impl Window {
    pub fn len(&self) -> usize {
        #[cfg(feature = "cuda")]
        if let Some(device) = &self.device {
            return device.buffer.len();
        }
        self.memory.dest_buf().len()
    }

    pub fn is_on_device(&self) -> bool {
        self.len() != self.memory.dest_buf().len()
    }

    /// Has a peer's link open `memory`, which is this window's, unless it has done so.
    pub fn open_to(
        &mut self,
        link: &mut impl Transport,
        to: PeerId,
        memory: View,
    ) -> Option<RemoteKey> {
        match self.mrs.iter().find(|mr| link.share(to, mr)) {
            Some(mr) => Some(mr.remote),
            None => Some(
                self.mrs
                    .push_mut(memory.register_mr(link, to, self.access)?)
                    .remote,
            ),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Windows(pub(super) HashMap<u64, Window>);

impl Windows {
    /// As [`Windows::range`], for all the bytes of an operation that is about to begin.
    #[inline(always)]
    pub fn admit(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        needed: Access,
    ) -> Result<DestBuf<'static>, Denial> {
        let window = self.0.get(&key).ok_or(Denial::Key)?;
        let bytes = window.range(offset, len, needed)?;
        match &window.custodian {
            Some(custodian) if !custodian.admits(offset, len, needed) => Err(Denial::Access),
            _ => Ok(bytes),
        }
    }

    /// Notes how an operation has ended.
    #[inline(always)]
    pub fn served(&self, key: u64, outcome: Result<u64, Denial>, changed: bool) {
        if let (Some(custodian), Ok(_)) = (self.custodian(key), outcome) {
            custodian.served(changed);
        }
    }

    #[inline(always)]
    fn custodian(&self, key: u64) -> Option<&dyn Custodian> {
        self.0.get(&key)?.custodian.as_deref()
    }

    pub fn is_on_device(&self, key: u64) -> bool {
        self.0.get(&key).is_some_and(Window::is_on_device)
    }

    /// Some of a window's bytes. Those of a GPU's are checked, but come as none.
    pub fn range(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        needed: Access,
    ) -> Result<DestBuf<'static>, Denial> {
        self.0
            .get(&key)
            .ok_or(Denial::Key)?
            .range(offset, len, needed)
    }
}

impl Window {
    #[inline(always)]
    fn range(&self, offset: u64, len: u64, needed: Access) -> Result<DestBuf<'static>, Denial> {
        if !self.access.allows(needed) {
            return Err(Denial::Access);
        }
        let all = self.memory.dest_buf();
        all.range(offset as usize, len as usize).map_or_else(
            || {
                let window = self.len() as u64;
                let is_inside = offset.checked_add(len).is_some_and(|end| end <= window);
                is_inside
                    .then_some(DestBuf::EMPTY)
                    .ok_or(Denial::Range { window })
            },
            Ok,
        )
    }
}
