//! `fi_rma`.
#![allow(clippy::too_many_arguments, reason = "libfabric's signatures")]

use tautline::RawBytes;
use tautline_abi::libfabric::*;

use super::{piece, post, post_vector};
use crate::domain::{Call, Place, Session};
use crate::status::{Status, ensure};

type Ep = *mut fid_ep;
type Vector = *const iovec;

pub(super) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject,
    writedata,
    injectdata,
};

#[inline(never)]
unsafe fn write_one(ep: Ep, call: Call, place: Place, from: Bytes, len: usize) -> isize {
    post(ep, |session| {
        session.write(call, place, &[piece(from, len)])
    })
}

unsafe fn post_message(
    ep: Ep,
    message: &fi_msg_rma,
    flags: u64,
    start: impl FnOnce(&mut Session<'_>, Call, Place, &[RawBytes]) -> Status,
) -> isize {
    post_vector(
        ep,
        (message.msg_iov, message.iov_count),
        |session, pieces| {
            ensure(message.rma_iov_count == 1, FI_EINVAL)?;
            let fi_rma_iov { addr, len, key } = *message.rma_iov;
            ensure(
                pieces.iter().map(|piece| piece.len).sum::<usize>() <= len,
                FI_EINVAL,
            )?;
            let call = Call::flagged(message.addr, message.context, flags, message.data);
            start(session, call, (addr, key), pieces)
        },
    )
}

unsafe extern "C" fn read(
    ep: Ep,
    to: Void,
    len: usize,
    _: Void,
    from: fi_addr_t,
    at: u64,
    key: u64,
    context: Void,
) -> isize {
    post(ep, |session| {
        session.read(Call::plain(from, context), (at, key), &[piece(to, len)])
    })
}

unsafe extern "C" fn readv(
    ep: Ep,
    to: Vector,
    _: Descs,
    len: usize,
    from: fi_addr_t,
    at: u64,
    key: u64,
    context: Void,
) -> isize {
    post_vector(ep, (to, len), |session, pieces| {
        session.read(Call::plain(from, context), (at, key), pieces)
    })
}

unsafe extern "C" fn readmsg(ep: Ep, message: *const fi_msg_rma, flags: u64) -> isize {
    post_message(ep, &*message, flags, |session, call, place, pieces| {
        session.read(call, place, pieces)
    })
}

unsafe extern "C" fn write(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    to: fi_addr_t,
    at: u64,
    key: u64,
    context: Void,
) -> isize {
    write_one(ep, Call::plain(to, context), (at, key), from, len)
}

unsafe extern "C" fn writev(
    ep: Ep,
    from: Vector,
    _: Descs,
    len: usize,
    to: fi_addr_t,
    at: u64,
    key: u64,
    context: Void,
) -> isize {
    post_vector(ep, (from, len), |session, pieces| {
        session.write(Call::plain(to, context), (at, key), pieces)
    })
}

unsafe extern "C" fn writemsg(ep: Ep, message: *const fi_msg_rma, flags: u64) -> isize {
    post_message(ep, &*message, flags, |session, call, place, pieces| {
        session.write(call, place, pieces)
    })
}

unsafe extern "C" fn inject(
    ep: Ep,
    from: Bytes,
    len: usize,
    to: fi_addr_t,
    at: u64,
    key: u64,
) -> isize {
    write_one(ep, Call::inject(to), (at, key), from, len)
}

unsafe extern "C" fn writedata(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    data: u64,
    to: fi_addr_t,
    at: u64,
    key: u64,
    context: Void,
) -> isize {
    write_one(
        ep,
        Call::plain(to, context).with_data(data),
        (at, key),
        from,
        len,
    )
}

unsafe extern "C" fn injectdata(
    ep: Ep,
    from: Bytes,
    len: usize,
    data: u64,
    to: fi_addr_t,
    at: u64,
    key: u64,
) -> isize {
    write_one(ep, Call::inject(to).with_data(data), (at, key), from, len)
}
