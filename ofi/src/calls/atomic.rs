//! `fi_atomic`.
#![allow(clippy::too_many_arguments, reason = "libfabric's signatures")]

use std::ffi::c_int;
use std::ptr::null_mut;

use tautline_abi::libfabric::*;

use super::{code, post};
use crate::domain::{Call, Family, Operands, atomic_limits};
use crate::status::ensure;

type Ep = *mut fid_ep;
type Iocs = *const fi_ioc;
/// A datatype and an operation.
type What = (c_int, c_int);
/// The values, those to compare with, and room for the results. A family has the first, the first
/// and the last, or all three.
type Buffers<'a> = (&'a [fi_ioc], Option<&'a [fi_ioc]>, Option<&'a [fi_ioc]>);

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
        let limits = atomic_limits(family, datatype, operation)?;
        if !answer.is_null() {
            *answer = limits;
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

fn one(buffer: Bytes, count: usize) -> [fi_ioc; 1] {
    let addr = buffer.cast_mut();
    [fi_ioc { addr, count }]
}

unsafe fn list<'a>(vector: Iocs, len: usize) -> &'a [fi_ioc] {
    match vector.is_null() {
        true => &[],
        false => std::slice::from_raw_parts(vector, len),
    }
}

#[inline(always)]
fn operands<'a>(
    (datatype, operation): What,
    (values, expected, results): Buffers<'a>,
) -> Operands<'a> {
    Operands {
        family: match (expected, results) {
            (Some(_), _) => Family::Compare,
            (_, Some(_)) => Family::Fetch,
            _ => Family::Write,
        },
        datatype,
        operation,
        values,
        expected: expected.unwrap_or_default(),
        results: results.unwrap_or_default(),
    }
}

unsafe fn start_message(
    ep: Ep,
    message: &fi_msg_atomic,
    flags: u64,
    expected: Option<&[fi_ioc]>,
    results: Option<&[fi_ioc]>,
) -> isize {
    post(ep, |session| {
        ensure(message.rma_iov_count == 1, FI_EINVAL)?;
        let call = Call::flagged(message.addr, message.context, flags, 0);
        let buffers = (list(message.msg_iov, message.iov_count), expected, results);
        let (operands, remote) = (
            operands((message.datatype, message.op), buffers),
            *message.rma_iov,
        );
        ensure(operands.count()? <= remote.count, FI_EINVAL)?;
        session.atomic(call, (remote.addr, remote.key), operands)
    })
}

/// Defines calls that differ only in their buffers, whose arguments come before a common tail.
macro_rules! calls {
    ($($name:ident($($argument:tt: $type:ty),*) => $buffers:expr;)*) => {$(
        unsafe extern "C" fn $name(
            ep: Ep, $($argument: $type,)* to: fi_addr_t, at: u64, key: u64, datatype: c_int, op: c_int, context: Void,
        ) -> isize {
            post(ep, move |session| {
                session.atomic(Call::plain(to, context), (at, key), operands((datatype, op), $buffers))
            })
        }
    )*};
}

calls! {
    write(value: Bytes, count: usize, _: Void) => (&one(value, count), None, None);
    writev(values: Iocs, _: Descs, len: usize) => (list(values, len), None, None);
    readwrite(value: Bytes, count: usize, _: Void, result: Void, _: Void)
        => (&one(value, count), None, Some(&one(result, count)));
    readwritev(values: Iocs, _: Descs, len: usize, results: Iocs, _: Descs, results_len: usize)
        => (list(values, len), None, Some(list(results, results_len)));
    compwrite(value: Bytes, count: usize, _: Void, expected: Bytes, _: Void, result: Void, _: Void)
        => (&one(value, count), Some(&one(expected, count)), Some(&one(result, count)));
    compwritev(
        values: Iocs, _: Descs, len: usize, expected: Iocs, _: Descs, expected_len: usize,
        results: Iocs, _: Descs, results_len: usize
    ) => (list(values, len), Some(list(expected, expected_len)), Some(list(results, results_len)));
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
    post(ep, move |session| {
        let values = one(value, count);
        session.atomic(
            Call::inject(to),
            (at, key),
            operands((datatype, op), (&values, None, None)),
        )
    })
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
    start_message(ep, &*message, flags, None, Some(list(results, len)))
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
    let (expected, result) = (list(expected, expected_len), list(results, results_len));
    start_message(ep, &*message, flags, Some(expected), Some(result))
}
