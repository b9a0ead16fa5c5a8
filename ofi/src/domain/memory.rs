//! Memory regions, and reads and writes of those of peers.

use std::ptr::null_mut;

use tautline::{Access, Buffer, Error, Filter, Label, Message, RawBytes, Target};
use tautline_abi::libfabric::*;

use super::Domain;
use super::call::{Call, OpClass};
use super::messages::copy_of;
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use crate::status::{Status, ensure};

/// An offset into a peer's region, and the region's key.
pub type Place = (u64, u64);

/// The entry that a peer's `fi_writedata` raises here.
const NOTICE: CqInfo = CqInfo {
    context: null_mut(),
    flags: FI_RMA | FI_REMOTE_WRITE,
    buffer: null_mut(),
    way: OpClass::Receive,
    wants_entry: true,
};

impl Domain {
    /// Opens memory to the peers of every endpoint. False if `access` is only local.
    ///
    /// # Safety
    ///
    /// The memory must allow that access until [`Domain::close_window`].
    pub unsafe fn open_window(&mut self, key: u64, memory: RawBytes, access: u64) -> Status<bool> {
        let access = match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
            (true, true) => Access::ReadWrite,
            (true, false) => Access::Read,
            (false, true) => Access::Write,
            (false, false) => return Ok(false),
        };
        // MPICH offers the whole address space, and manages without when that is refused.
        let is_real = !memory.start.is_null() && memory.len <= isize::MAX as usize;
        ensure(is_real || memory.len == 0, FI_EINVAL)?;
        ensure(!self.windows.contains_key(&key), FI_ENOKEY)?;
        self.windows.insert(key, (memory, access));
        for engine in self
            .endpoints
            .iter_mut()
            .filter_map(|(_, one)| one.engine())
        {
            // SAFETY: the caller's promise. It cannot fail, as the engine has only our keys.
            let _ = unsafe { engine.register_raw(key.into(), memory, access) };
        }
        Ok(true)
    }

    pub fn close_window(&mut self, key: u64) {
        self.windows.remove(&key);
        for engine in self
            .endpoints
            .iter_mut()
            .filter_map(|(_, one)| one.engine())
        {
            engine.revoke(key.into());
        }
    }
}

impl Session<'_> {
    pub(super) fn target(&mut self, call: &Call, (offset, key): Place) -> Status<Target> {
        Ok(Target::new(self.peer(call.address)?, key).at(offset))
    }

    /// # Safety
    ///
    /// The pieces must be writable until the completion.
    pub unsafe fn read(&mut self, mut call: Call, place: Place, pieces: &[RawBytes]) -> Status {
        let report = self.prepare(&mut call, OpClass::Read, FI_RMA)?;
        let target = self.target(&call, place)?;
        // SAFETY: the caller's promise.
        let ticket = unsafe { self.engine.post_get_raw(target, pieces) };
        self.track(ticket, report, Kind::Plain, false);
        Ok(())
    }

    /// A write always completes at the level of delivery.
    ///
    /// # Safety
    ///
    /// The pieces must be readable until the completion, or during the call if they are injected.
    pub unsafe fn write(&mut self, mut call: Call, place: Place, pieces: &[RawBytes]) -> Status {
        let report = self.prepare(&mut call, OpClass::Write, FI_RMA)?;
        let target = self.target(&call, place)?;
        let len = || pieces.iter().map(|piece| piece.len as u64).sum();
        let notice = call
            .has(FI_REMOTE_CQ_DATA)
            .then(|| Label::notice(len()).with_data(call.data));
        let ticket = if call.has(FI_INJECT) {
            self.ensure_room_for_copy()?;
            // SAFETY: the caller's promise.
            let copy = unsafe { copy_of(pieces) }?;
            match notice {
                Some(label) => self.engine.post_put_notify(target, copy, label),
                None => self.engine.post_put(target, copy),
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.engine.post_put_raw(target, pieces, notice) }
        };
        self.track(ticket, report, Kind::Plain, call.has(FI_INJECT));
        Ok(())
    }

    /// Posts the receive for the next notice of a write, whose tag is the write's length.
    pub(super) fn await_notice(&mut self) {
        if self.books.caps & FI_RMA != 0 {
            let ticket = self
                .engine
                .post_recv(Filter::notice(0).ignoring(u64::MAX), Buffer::Empty);
            self.track(ticket, NOTICE, Kind::Notice, false);
        }
    }

    pub(super) fn noticed(&mut self, result: Result<&Message, &Error>) {
        if let Ok(message) = result {
            let mut entry = self.entry(NOTICE, Some(message));
            entry.tagged.len = std::mem::take(&mut entry.tagged.tag) as usize;
            self.outputs
                .push(&self.books.outlets[OpClass::Receive as usize], entry);
        }
        self.await_notice();
    }
}
