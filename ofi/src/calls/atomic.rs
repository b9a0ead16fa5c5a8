//! `fi_atomic`. Each call takes one element, as `fi_query_atomic` says.
#![allow(clippy::too_many_arguments, reason = "libfabric's signatures")]

use std::ffi::c_int;
use std::ptr::null_mut;

use tautline_abi::libfabric::*;

use super::{code, post};
use crate::domain::{Call, Family, Operands, Place, atomic_size};
use crate::status::{Status, ensure};

type Ep = *mut fid_ep;
type Iocs = *const fi_ioc;
/// A datatype and an operation.
type What = (c_int, c_int);
/// The values, those to compare with, and room for the results. A family has the first, the first
/// and the last, or all three.
type Buffers = (Status<Void>, Option<Status<Void>>, Option<Status<Void>>);

pub(super) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: valid::<0>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
};

pub(super) unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: c_int,
    operation: c_int,
    answer: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    code(|| {
        let family = match flags {
            0 => Family::Write,
            FI_FETCH_ATOMIC => Family::Fetch,
            FI_COMPARE_ATOMIC => Family::Compare,
            _ => return Err(FI_EOPNOTSUPP),
        };
        let size = atomic_size(family, datatype, operation)?;
        if !answer.is_null() {
            *answer = fi_atomic_attr { count: 1, size };
        }
        Ok(())
    })
}

unsafe extern "C" fn valid<const FLAGS: u64>(
    _: Ep,
    datatype: c_int,
    operation: c_int,
    count: *mut usize,
) -> c_int {
    let mut answer = fi_atomic_attr::default();
    let status = query(null_mut(), datatype, operation, &mut answer, FLAGS);
    *count = answer.count;
    status
}

fn one(buffer: Bytes, count: usize) -> Status<Void> {
    ensure(count == 1, FI_EMSGSIZE).map(|()| buffer.cast_mut())
}

unsafe fn only(vector: Iocs, len: usize) -> Status<Void> {
    ensure(len == 1 && !vector.is_null(), FI_EMSGSIZE)?;
    one((*vector).addr, (*vector).count)
}

#[inline(never)]
unsafe fn start(
    ep: Ep,
    call: Call,
    place: Place,
    (datatype, operation): What,
    buffers: Buffers,
) -> isize {
    post(ep, |session| {
        let (value, expected, result) = buffers;
        let operands = Operands {
            family: match (expected, result) {
                (Some(_), _) => Family::Compare,
                (_, Some(_)) => Family::Fetch,
                _ => Family::Write,
            },
            datatype,
            operation,
            // A read has no operand, and need not name one.
            value: if operation == FI_ATOMIC_READ {
                null_mut()
            } else {
                value?
            },
            expected: expected.unwrap_or(Ok(null_mut()))?,
            result: result.unwrap_or(Ok(null_mut()))?,
        };
        session.atomic(call, place, operands)
    })
}

unsafe fn start_message(
    ep: Ep,
    message: &fi_msg_atomic,
    flags: u64,
    expected: Option<Status<Void>>,
    result: Option<Status<Void>>,
) -> isize {
    if message.rma_iov_count != 1 || (*message.rma_iov).count != 1 {
        return -FI_EMSGSIZE as isize;
    }
    let call = Call::flagged(message.addr, message.context, flags, 0);
    let place = ((*message.rma_iov).addr, (*message.rma_iov).key);
    let buffers = (only(message.msg_iov, message.iov_count), expected, result);
    start(ep, call, place, (message.datatype, message.op), buffers)
}

/// Defines calls that differ only in their buffers, whose arguments come before a common tail.
macro_rules! calls {
    ($($name:ident($($argument:tt: $type:ty),*) => $buffers:expr;)*) => {$(
        unsafe extern "C" fn $name(
            ep: Ep, $($argument: $type,)* to: fi_addr_t, at: u64, key: u64, datatype: c_int, op: c_int, context: Void,
        ) -> isize {
            start(ep, Call::plain(to, context), (at, key), (datatype, op), $buffers)
        }
    )*};
}

calls! {
    write(value: Bytes, count: usize, _: Void) => (one(value, count), None, None);
    writev(values: Iocs, _: Descs, len: usize) => (only(values, len), None, None);
    readwrite(value: Bytes, count: usize, _: Void, result: Void, _: Void)
        => (one(value, count), None, Some(one(result, count)));
    readwritev(values: Iocs, _: Descs, len: usize, results: Iocs, _: Descs, results_len: usize)
        => (only(values, len), None, Some(only(results, results_len)));
    compwrite(value: Bytes, count: usize, _: Void, expected: Bytes, _: Void, result: Void, _: Void)
        => (one(value, count), Some(one(expected, count)), Some(one(result, count)));
    compwritev(
        values: Iocs, _: Descs, len: usize, expected: Iocs, _: Descs, expected_len: usize,
        results: Iocs, _: Descs, results_len: usize
    ) => (only(values, len), Some(only(expected, expected_len)), Some(only(results, results_len)));
}

unsafe extern "C" fn inject(
    ep: Ep,
    value: Bytes,
    count: usize,
    to: fi_addr_t,
    at: u64,
    key: u64,
    datatype: c_int,
    op: c_int,
) -> isize {
    start(
        ep,
        Call::inject(to),
        (at, key),
        (datatype, op),
        (one(value, count), None, None),
    )
}

unsafe extern "C" fn writemsg(ep: Ep, message: *const fi_msg_atomic, flags: u64) -> isize {
    start_message(ep, &*message, flags, None, None)
}

unsafe extern "C" fn readwritemsg(
    ep: Ep,
    message: *const fi_msg_atomic,
    results: Iocs,
    _: Descs,
    len: usize,
    flags: u64,
) -> isize {
    start_message(ep, &*message, flags, None, Some(only(results, len)))
}

unsafe extern "C" fn compwritemsg(
    ep: Ep,
    message: *const fi_msg_atomic,
    expected: Iocs,
    _: Descs,
    expected_len: usize,
    results: Iocs,
    _: Descs,
    results_len: usize,
    flags: u64,
) -> isize {
    let (expected, result) = (only(expected, expected_len), only(results, results_len));
    start_message(ep, &*message, flags, Some(expected), Some(result))
}
