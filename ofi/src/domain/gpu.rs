//! The GPU memory that a program has registered. Operations find it by address.

use std::collections::BTreeMap;

use tautline::RawBytes;
use tautline::cuda::DeviceBuffer;
use tautline_abi::libfabric::*;

use crate::status::{self, Status, ensure};

/// Names one registration: its address, and a number that tells it from others there.
pub type DeviceRegion = (usize, u64);

#[derive(Default)]
pub struct DeviceRegions {
    /// Every one of them starts in the `span` bytes from `lowest`, and ends there too.
    lowest: usize,
    span: usize,
    all: BTreeMap<DeviceRegion, DeviceBuffer>,
    longest: usize,
    serial: u64,
}

impl DeviceRegions {
    /// # Safety
    ///
    /// The memory must stay allocated until it has been removed, and its operations have ended.
    pub unsafe fn add(&mut self, memory: RawBytes) -> Status<DeviceRegion> {
        let start = memory.start.addr();
        // SAFETY: the caller's promise.
        let buffer = unsafe { DeviceBuffer::from_raw(start as u64, memory.len, ()) };
        let buffer = buffer.map_err(|why| {
            status::of(&why.into());
            FI_EINVAL
        })?;
        let (low, high) = match self.all.is_empty() {
            true => (start, start),
            false => (self.lowest, self.lowest + self.span),
        };
        self.lowest = low.min(start);
        self.span = high.max(start + memory.len) - self.lowest;
        (self.longest, self.serial) = (self.longest.max(memory.len), self.serial + 1);
        self.all.insert((start, self.serial), buffer);
        Ok((start, self.serial))
    }

    pub fn get(&self, region: DeviceRegion) -> &DeviceBuffer {
        &self.all[&region]
    }

    pub fn remove(&mut self, region: DeviceRegion) {
        self.all.remove(&region);
        if self.all.is_empty() {
            (self.span, self.longest) = (0, 0);
        }
    }

    /// False for most host memory, and for all of it while no GPU's is registered.
    #[inline(always)]
    pub fn may_hold(&self, piece: &RawBytes) -> bool {
        piece.start.addr().wrapping_sub(self.lowest) < self.span
    }

    /// An operation's buffer, if that is on a GPU.
    #[inline(always)]
    pub fn find(&self, pieces: &[RawBytes]) -> Status<Option<DeviceBuffer>> {
        match pieces.iter().any(|piece| self.may_hold(piece)) {
            true => self.search(pieces),
            false => Ok(None),
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&self, pieces: &[RawBytes]) -> Status<Option<DeviceBuffer>> {
        for piece in pieces.iter().filter(|piece| piece.len > 0) {
            let at = piece.start.addr();
            let nearby = self
                .all
                .range((at.saturating_sub(self.longest), 0)..=(at, u64::MAX))
                .rev();
            let mut around = nearby
                .map(|((start, _), it)| (at - start, it))
                .filter(|(offset, it)| *offset < it.len())
                .peekable();
            if around.peek().is_some() {
                ensure(pieces.len() == 1, FI_EINVAL)?;
                let (offset, buffer) = around
                    .find(|(offset, it)| piece.len <= it.len() - offset)
                    .ok_or(FI_EINVAL)?;
                return Ok(Some(buffer.slice(offset..offset + piece.len)));
            }
        }
        Ok(None)
    }
}
