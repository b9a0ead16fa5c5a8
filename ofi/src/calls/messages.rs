//! `fi_msg` and `fi_tagged`.
#![allow(clippy::too_many_arguments, reason = "libfabric's signatures")]

use tautline::{Filter, Label};
use tautline_abi::libfabric::*;

use super::{Object, piece, post, post_vector};
use crate::domain::{Call, Session, Tag};

type Ep = *mut fid_ep;
type Vector = *const iovec;

pub(super) static UNTAGGED: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};
pub(super) static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: trecv,
    recvv: trecvv,
    recvmsg: trecvmsg,
    send: tsend,
    sendv: tsendv,
    sendmsg: tsendmsg,
    inject: tinject,
    senddata: tsenddata,
    injectdata: tinjectdata,
};

/// A macro, so that the arguments are put together inside the closure; see `Member::shield`.
macro_rules! one {
    ($ep:expr, $operation:ident, $call:expr, $tag:expr, $start:expr, $len:expr $(,)?) => {
        post(
            $ep,
            #[inline(always)]
            move |session| session.$operation($call, $tag, &[piece($start, $len)]),
        )
    };
}

/// The short way for the calls that MPI moves small messages with. False leaves it to the long way.
#[inline(always)]
unsafe fn at_once(ep: Ep, start: impl FnOnce(&mut Session<'_>) -> bool) -> bool {
    let member = Object::<fid_ep>::own(ep);
    member.shield_in_place(
        #[inline(always)]
        move || {
            member.gate.try_transfer(
                #[inline(always)]
                |domain| match domain.session(member.index) {
                    Ok(mut session) => start(&mut session),
                    Err(_) => false,
                },
            )
        },
        false,
    )
}

#[inline(always)]
unsafe fn inject_at_once(
    ep: Ep,
    (from, len): (Bytes, usize),
    to: fi_addr_t,
    label: impl FnOnce() -> Label,
) -> bool {
    let bytes = std::slice::from_raw_parts(piece(from, len).start, len);
    at_once(
        ep,
        #[inline(always)]
        move |session| session.inject_at_once(to, label(), bytes),
    )
}

#[inline(never)]
unsafe fn send_many(ep: Ep, call: Call, tag: Tag, vector: Vector, len: usize) -> isize {
    post_vector(ep, (vector, len), |session, pieces| {
        session.send(call, tag, pieces)
    })
}

#[inline(never)]
unsafe fn receive_many(ep: Ep, call: Call, tag: Tag, vector: Vector, len: usize) -> isize {
    post_vector(ep, (vector, len), |session, pieces| {
        session.receive(call, tag, pieces)
    })
}

unsafe extern "C" fn recv(
    ep: Ep,
    to: Void,
    len: usize,
    _: Void,
    from: fi_addr_t,
    context: Void,
) -> isize {
    one!(ep, receive, Call::plain(from, context), None, to, len)
}

unsafe extern "C" fn recvv(
    ep: Ep,
    to: Vector,
    _: Descs,
    len: usize,
    from: fi_addr_t,
    context: Void,
) -> isize {
    receive_many(ep, Call::plain(from, context), None, to, len)
}

unsafe extern "C" fn recvmsg(ep: Ep, message: *const fi_msg, flags: u64) -> isize {
    let fi_msg {
        msg_iov,
        iov_count,
        addr,
        context,
        ..
    } = *message;
    receive_many(
        ep,
        Call::flagged(addr, context, flags, 0),
        None,
        msg_iov,
        iov_count,
    )
}

unsafe extern "C" fn send(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    to: fi_addr_t,
    context: Void,
) -> isize {
    one!(ep, send, Call::plain(to, context), None, from, len)
}

unsafe extern "C" fn sendv(
    ep: Ep,
    from: Vector,
    _: Descs,
    len: usize,
    to: fi_addr_t,
    context: Void,
) -> isize {
    send_many(ep, Call::plain(to, context), None, from, len)
}

unsafe extern "C" fn sendmsg(ep: Ep, message: *const fi_msg, flags: u64) -> isize {
    let fi_msg {
        msg_iov,
        iov_count,
        addr,
        context,
        data,
        ..
    } = *message;
    send_many(
        ep,
        Call::flagged(addr, context, flags, data),
        None,
        msg_iov,
        iov_count,
    )
}

unsafe extern "C" fn inject(ep: Ep, from: Bytes, len: usize, to: fi_addr_t) -> isize {
    one!(ep, send, Call::inject(to), None, from, len)
}

unsafe extern "C" fn senddata(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    data: u64,
    to: fi_addr_t,
    context: Void,
) -> isize {
    one!(
        ep,
        send,
        Call::plain(to, context).with_data(data),
        None,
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
) -> isize {
    one!(ep, send, Call::inject(to).with_data(data), None, from, len)
}

unsafe extern "C" fn trecv(
    ep: Ep,
    to: Void,
    len: usize,
    _: Void,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: Void,
) -> isize {
    let (filter, into) = (Filter::tag(tag).ignoring(ignore), piece(to, len));
    if at_once(
        ep,
        #[inline(always)]
        move |session| session.receive_at_once(Call::plain(from, context), filter, into),
    ) {
        return 0;
    }
    one!(
        ep,
        receive,
        Call::plain(from, context),
        Some((tag, ignore)),
        to,
        len
    )
}

unsafe extern "C" fn trecvv(
    ep: Ep,
    to: Vector,
    _: Descs,
    len: usize,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: Void,
) -> isize {
    receive_many(ep, Call::plain(from, context), Some((tag, ignore)), to, len)
}

unsafe extern "C" fn trecvmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    let message = &*message;
    let call = Call::flagged(message.addr, message.context, flags, 0);
    // Programs leave the vector of a peek unset.
    let len = if flags & (FI_PEEK | FI_DISCARD) == 0 {
        message.iov_count
    } else {
        0
    };
    receive_many(
        ep,
        call,
        Some((message.tag, message.ignore)),
        message.msg_iov,
        len,
    )
}

unsafe extern "C" fn tsend(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    to: fi_addr_t,
    tag: u64,
    context: Void,
) -> isize {
    one!(
        ep,
        send,
        Call::plain(to, context),
        Some((tag, 0)),
        from,
        len
    )
}

unsafe extern "C" fn tsendv(
    ep: Ep,
    from: Vector,
    _: Descs,
    len: usize,
    to: fi_addr_t,
    tag: u64,
    context: Void,
) -> isize {
    send_many(ep, Call::plain(to, context), Some((tag, 0)), from, len)
}

unsafe extern "C" fn tsendmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) -> isize {
    let message = &*message;
    let call = Call::flagged(message.addr, message.context, flags, message.data);
    send_many(
        ep,
        call,
        Some((message.tag, 0)),
        message.msg_iov,
        message.iov_count,
    )
}

unsafe extern "C" fn tinject(ep: Ep, from: Bytes, len: usize, to: fi_addr_t, tag: u64) -> isize {
    if inject_at_once(ep, (from, len), to, move || Label::tag(tag)) {
        return 0;
    }
    one!(ep, send, Call::inject(to), Some((tag, 0)), from, len)
}

unsafe extern "C" fn tsenddata(
    ep: Ep,
    from: Bytes,
    len: usize,
    _: Void,
    data: u64,
    to: fi_addr_t,
    tag: u64,
    context: Void,
) -> isize {
    one!(
        ep,
        send,
        Call::plain(to, context).with_data(data),
        Some((tag, 0)),
        from,
        len,
    )
}

unsafe extern "C" fn tinjectdata(
    ep: Ep,
    from: Bytes,
    len: usize,
    data: u64,
    to: fi_addr_t,
    tag: u64,
) -> isize {
    if inject_at_once(ep, (from, len), to, move || Label::tag(tag).with_data(data)) {
        return 0;
    }
    one!(
        ep,
        send,
        Call::inject(to).with_data(data),
        Some((tag, 0)),
        from,
        len,
    )
}
