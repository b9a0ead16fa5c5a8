//! Carries out peers' [requests](super::atomic_request) for atomic operations.

use tautline::{Access, Atomic, Completion, Filter, Label};
use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, Width};
use zerocopy::FromBytes;

use super::arithmetic::Arithmetic;
use super::atomic_request::{Header, REQUEST, reply_tag};
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use crate::attributes::MAX_ATOMIC_BYTES;
use crate::status::{Status, ensure};

impl Session<'_> {
    /// One receive at a time keeps each peer's requests in order.
    pub(super) fn await_atomic_request(&mut self, buffer: Vec<u8>) {
        let ticket = self.engine.post_recv(Filter::notice(REQUEST), buffer);
        self.track(ticket, CqInfo::NONE, Kind::AtomicRequest, false);
    }

    pub(super) fn serve_atomic(&mut self, completion: Completion) {
        let buffer = completion.buffer.into_vec();
        if let Ok(request) = completion.result {
            let outcome = self.carry_out(&buffer[..request.len]);
            let label = Label::notice(reply_tag(request.data.unwrap_or(0)));
            let label = label.with_data(outcome.as_ref().err().map_or(0, |error| *error as u64));
            let ticket = (self.engine).post_send(request.peer, label, outcome.unwrap_or_default());
            // The peer's own operation tells it of a failure.
            self.track(ticket, CqInfo::NONE, Kind::Unreported, true);
        }
        self.await_atomic_request(buffer);
    }

    /// Gives the earlier values, if they are wanted.
    fn carry_out(&mut self, request: &[u8]) -> Status<Vec<u8>> {
        let (header, rest) = Header::read_from_prefix(request).map_err(|_| FI_EINVAL)?;
        let arithmetic = Arithmetic::new(header.datatype.into(), header.operation.into());
        let arithmetic = arithmetic.ok_or(FI_EOPNOTSUPP)?;
        let (size, changes) = (arithmetic.size(), arithmetic.has_operand());
        let len = size * header.count.get() as usize;
        let lists = usize::from(changes) + usize::from(arithmetic.compares());
        ensure(
            len <= MAX_ATOMIC_BYTES && rest.len() == lists * len,
            FI_EINVAL,
        )?;

        let (key, fetches) = (header.key.get(), header.fetches != 0);
        let region = self
            .regions
            .open
            .get(&key)
            .filter(|it| it.device.is_none())
            .ok_or(FI_EACCES)?;
        let needed = match (changes, fetches) {
            (true, true) => Access::ReadWrite,
            (true, false) => Access::Write,
            (false, _) => Access::Read,
        };
        let start = region.locate(header.offset.get(), len as u64, needed);
        let start = start.ok_or(FI_EACCES)?;

        let mut earlier = Vec::with_capacity(if fetches { len } else { 0 });
        for at in (0..len).step_by(size) {
            let [operand, compare] =
                [at, len + at].map(|at| rest.get(at..at + size).map_or(0, bits));
            // SAFETY: the region has these bytes, with the access that the operation needs.
            let value = unsafe { update(start.wrapping_add(at), arithmetic, operand, compare) };
            if fetches {
                earlier.extend(&value.to_le_bytes()[..size]);
            }
        }
        self.count_served(key, changes, fetches);
        Ok(earlier)
    }
}

fn bits(bytes: &[u8]) -> u64 {
    let mut all = [0; 8];
    all[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(all)
}

/// Gives the earlier value.
///
/// # Safety
///
/// The value must be readable, and writable if the operation has an operand.
unsafe fn update(cell: *mut u8, arithmetic: Arithmetic, operand: u64, compare: u64) -> u64 {
    let size = arithmetic.size();
    let width = if size == 8 { Width::Eight } else { Width::Four };
    // A narrow value changes inside its word, which is in the same page.
    let before = cell.addr() % width as usize;
    // SAFETY: the caller's promise. The bytes around the value are only ever swapped for themselves.
    let (own, word) = unsafe {
        let word = DestBuf::from_raw(cell.wrapping_sub(before), width as usize);
        (DestBuf::from_raw(cell, size), word)
    };
    let mut bytes = [0; 8];
    DestBuf::from(&mut bytes[..size]).copy_from(own.as_source());
    let first = u64::from_le_bytes(bytes);
    if !arithmetic.has_operand() {
        return first;
    }
    let outcome = |value| arithmetic.outcome(value, operand, compare);
    if before + size > width as usize {
        // No instruction serves a misaligned value, but this domain's operations take turns.
        own.copy_from(outcome(first).to_le_bytes()[..size].into());
        return first;
    }
    let (shift, mask) = (8 * before, arithmetic.mask());
    let mut expected = first << shift;
    loop {
        let value = expected >> shift & mask;
        let new = expected & !(mask << shift) | outcome(value) << shift;
        match word.atomic(Atomic::CompareSwap { expected, new }, width) {
            Some(found) if found != expected => expected = found,
            _ => return value,
        }
    }
}
