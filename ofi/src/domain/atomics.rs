//! Starts libfabric's atomic operations. One that the engine has goes to the engine, which may
//! leave it to a NIC. Any other is a [request](super::atomic_request) to the peer's plug-in.

use std::ffi::c_int;

use tautline::{Atomic, Error, Filter, Label, Message, RawBytes, Target, Ticket};
use tautline_abi::libfabric::*;
use tautline_hw::shared::SourceBuf;
use zerocopy::IntoBytes;

use super::Place;
use super::arithmetic::Arithmetic;
use super::atomic_order::Request;
use super::atomic_request::{Header, REQUEST, reply_tag};
use super::call::{Call, OpClass};
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use crate::attributes::MAX_ATOMIC_BYTES;
use crate::status::{Status, ensure};

/// Requests that may be under way with one peer before the next meets `FI_EAGAIN`.
const MAX_REQUESTS: u32 = 1024;

/// libfabric's three sets of atomic calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Write,
    Fetch,
    Compare,
}

/// Each list that the family and the operation use has room for the same number of values.
pub struct Operands<'a> {
    pub family: Family,
    pub datatype: c_int,
    pub operation: c_int,
    pub values: &'a [fi_ioc],
    pub expected: &'a [fi_ioc],
    pub results: &'a [fi_ioc],
}

#[inline(always)]
fn arithmetic(family: Family, datatype: c_int, operation: c_int) -> Status<Arithmetic> {
    let fits = |it: &Arithmetic| match family {
        Family::Write => it.has_operand() && !it.compares(),
        Family::Fetch => !it.compares(),
        Family::Compare => it.compares(),
    };
    (Arithmetic::new(datatype, operation).filter(fits)).ok_or(FI_EOPNOTSUPP)
}

/// The size of the type and the most values in a call, if the operation is supported on it.
pub fn atomic_limits(family: Family, datatype: c_int, operation: c_int) -> Status<fi_atomic_attr> {
    let size = arithmetic(family, datatype, operation)?.size();
    Ok(fi_atomic_attr {
        count: MAX_ATOMIC_BYTES / size,
        size,
    })
}

/// The engine's operation on one value, with the lists that its numbers are in.
#[inline(always)]
fn native<'a>(operands: &Operands<'a>) -> Option<Atomic<&'a [fi_ioc]>> {
    let is_integer = operands.datatype < FI_FLOAT;
    let is_unsigned = matches!(operands.datatype, FI_UINT32 | FI_UINT64);
    let (new, expected) = (operands.values, operands.expected);
    Some(match operands.operation {
        _ if operands.datatype < FI_INT32 => return None,
        FI_ATOMIC_READ => Atomic::Load,
        FI_ATOMIC_WRITE => Atomic::Swap(new),
        FI_CSWAP if is_integer => Atomic::CompareSwap { expected, new },
        FI_SUM if is_integer => Atomic::Add(new),
        FI_BAND => Atomic::And(new),
        FI_BOR => Atomic::Or(new),
        FI_BXOR => Atomic::Xor(new),
        FI_MIN if is_unsigned => Atomic::Min(new),
        FI_MAX if is_unsigned => Atomic::Max(new),
        _ => return None,
    })
}

impl Operands<'_> {
    /// How many values each list has.
    #[inline(always)]
    pub fn count(&self) -> Status<usize> {
        let total = |list: &[fi_ioc]| (list.iter()).fold(0, |sum, it| it.count.saturating_add(sum));
        let lists = [
            (self.operation != FI_ATOMIC_READ).then_some(self.values),
            (self.family == Family::Compare).then_some(self.expected),
            (self.family != Family::Write).then_some(self.results),
        ];
        let mut counts = lists.into_iter().flatten().map(total);
        let count = counts.next().unwrap_or(0);
        // Room for more results does no harm.
        ensure(counts.all(|other| other >= count), FI_EINVAL).map(|()| count)
    }
}

/// Where a list's first value is.
#[inline(always)]
fn first(list: &[fi_ioc]) -> Void {
    let piece = list.iter().find(|piece| piece.count > 0);
    piece.map_or(std::ptr::null_mut(), |piece| piece.addr)
}

/// The first `len` bytes of a list of values of `size` bytes.
fn pieces(list: &[fi_ioc], size: usize, mut len: usize) -> impl Iterator<Item = RawBytes> {
    let pieces = list.iter().map(move |piece| {
        let taken = piece.count.saturating_mul(size).min(len);
        len -= taken;
        RawBytes::new(piece.addr.cast(), taken)
    });
    pieces.filter(|piece| piece.len > 0)
}

impl Session<'_> {
    /// # Safety
    ///
    /// The operands must be readable now, and the results writable until the completion.
    #[inline(always)]
    pub unsafe fn atomic(&mut self, mut call: Call, place: Place, operands: Operands) -> Status {
        let arithmetic = arithmetic(operands.family, operands.datatype, operands.operation)?;
        let (size, count) = (arithmetic.size(), operands.count()?);
        ensure(count <= MAX_ATOMIC_BYTES / size, FI_EMSGSIZE)?;
        let fetches = operands.family != Family::Write;
        let way = if fetches {
            OpClass::Read
        } else {
            OpClass::Write
        };
        let mut report = self.prepare(&mut call, way, FI_ATOMIC)?;
        ensure(!call.has(FI_REMOTE_CQ_DATA), FI_EBADFLAGS)?;
        let target = self.target(&call, place)?;
        let is_injected = call.has(FI_INJECT) && !fetches;
        if is_injected {
            self.ensure_room_for_copy()?;
        }

        // The engine does not say whether an operation fetches, which a peer's counters tell apart.
        let is_native = count == 1
            && target.offset.is_multiple_of(size as u64)
            && self.books.lanes.requests(target.peer) == 0
            && !(fetches && self.books.dialect.counts_remote);
        if let Some(atomic) = native(&operands).filter(|_| is_native) {
            report.buffer = first(operands.results);
            // SAFETY: the caller's promise.
            let ticket = unsafe { self.post_native(target, atomic.map(first), size) };
            self.books.lanes.enter(ticket, target.peer).native += 1;
            self.track(ticket, report, Kind::Atomic, is_injected);
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.request_atomic(target, operands, (arithmetic, count), report) }
    }

    /// # Safety
    ///
    /// As for [`Session::atomic`].
    #[inline(never)]
    unsafe fn request_atomic(
        &mut self,
        target: Target,
        operands: Operands,
        (arithmetic, count): (Arithmetic, usize),
        report: CqInfo,
    ) -> Status {
        let (size, fetches) = (arithmetic.size(), operands.family != Family::Write);
        if self.books.lanes.requests(target.peer) >= MAX_REQUESTS {
            self.progress();
            return Err(FI_EAGAIN);
        }
        let header = Header {
            key: u64::from(target.key).into(),
            offset: target.offset.into(),
            count: (count as u32).into(),
            datatype: operands.datatype as u8,
            operation: operands.operation as u8,
            fetches: fetches.into(),
        };
        let (mut request, len) = (header.as_bytes().to_vec(), count * size);
        let values = pieces(operands.values, size, len).filter(|_| arithmetic.has_operand());
        for piece in values.chain(pieces(operands.expected, size, len)) {
            // SAFETY: the caller's promise.
            unsafe { SourceBuf::from_raw(piece.start, piece.len) }.append_to(&mut request);
        }
        self.books.lanes.last_serial += 1;
        let serial = self.books.lanes.last_serial;
        let filter = Filter::notice(reply_tag(serial)).from_peer(target.peer);
        let results = Vec::from_iter(pieces(operands.results, size, len));
        // SAFETY: the caller's promise.
        let ticket = unsafe { self.engine.post_recv_raw(filter, &results) };
        self.track(ticket, report, Kind::AtomicReply, false);
        let lane = self.books.lanes.enter(ticket, target.peer);
        lane.requests += 1;
        match lane.native {
            0 => self.send_requests([(target.peer, serial, request)]),
            _ => lane.held.push((target.peer, serial, request)),
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Each operand must be a readable value of `size` bytes.
    #[inline(always)]
    unsafe fn post_native(&mut self, at: Target, atomic: Atomic<Void>, size: usize) -> Ticket {
        // SAFETY: the caller's promise.
        unsafe {
            match size {
                4 => (self.engine)
                    .post_atomic(at, atomic.map(|it| it.cast::<u32>().read_unaligned())),
                _ => (self.engine)
                    .post_atomic(at, atomic.map(|it| it.cast::<u64>().read_unaligned())),
            }
        }
    }

    pub(super) fn send_requests(&mut self, requests: impl IntoIterator<Item = Request>) {
        for (to, serial, bytes) in requests {
            let ticket =
                (self.engine).post_send(to, Label::notice(REQUEST).with_data(serial), bytes);
            // If the peer goes, the receive of the reply fails too.
            self.track(ticket, CqInfo::NONE, Kind::Unreported, true);
        }
    }

    #[inline(always)]
    pub(super) fn native_ended(
        &mut self,
        (ticket, report): (Ticket, CqInfo),
        result: Result<&Message, &Error>,
        value: u64,
    ) {
        let into = report.buffer;
        // SAFETY: the caller of `atomic` keeps room for one value there, whose size this is.
        unsafe {
            match result {
                _ if report.way != OpClass::Read => {}
                Ok(done) if done.len == 4 => into.cast::<u32>().write_unaligned(value as u32),
                Ok(_) => into.cast::<u64>().write_unaligned(value),
                Err(_) => {}
            }
        }
        self.finish(report, result);
        let lane = self.books.lanes.of(ticket);
        lane.native -= 1;
        if lane.native == 0 && !lane.held.is_empty() {
            let held = std::mem::take(&mut lane.held);
            self.send_requests(held);
        }
    }

    pub(super) fn replied(
        &mut self,
        (ticket, report): (Ticket, CqInfo),
        result: Result<&Message, &Error>,
    ) {
        match result.map(|reply| reply.data) {
            Ok(Some(0)) | Err(_) => self.finish(report, result),
            Ok(Some(error)) if error == FI_EACCES as u64 => {
                self.fail_as(self.entry(report, None), report, FI_EACCES)
            }
            Ok(_) => self.fail_as(self.entry(report, None), report, FI_EIO),
        }
        self.books.lanes.of(ticket).requests -= 1;
    }
}
