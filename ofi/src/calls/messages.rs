//! `fi_msg` and `fi_tagged`.
#![allow(clippy::too_many_arguments, reason = "libfabric's signatures")]

use tautline::{Filter, Label};
use tautline_abi::libfabric::*;

use super::{Object, piece, post, post_vector};
use crate::domain::{Call, Session, Tag};

type Ep = *mut fid_ep;
type Vector = *const iovec;

/// Defines a table's calls. The tagged ones take more arguments, and are otherwise the same.
macro_rules! calls {
    ($table:ident, $message:ident $(, $tag:ident, $ignore:ident)?) => {
        use super::*;

        pub static OPS: $table = $table {
            size: size_of::<$table>(),
            recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata,
        };

        unsafe extern "C" fn recv(
            ep: Ep, to: Void, len: usize, _: Void, from: fi_addr_t, $($tag: u64, $ignore: u64,)? context: Void,
        ) -> isize {
            receive_one(ep, move || Call::plain(from, context), tag!($($tag, $ignore)?), to, len)
        }

        unsafe extern "C" fn recvv(
            ep: Ep, to: Vector, _: Descs, len: usize, from: fi_addr_t, $($tag: u64, $ignore: u64,)? context: Void,
        ) -> isize {
            receive_many(ep, Call::plain(from, context), tag!($($tag, $ignore)?), to, len)
        }

        unsafe extern "C" fn recvmsg(ep: Ep, message: *const $message, flags: u64) -> isize {
            let $message { msg_iov, iov_count, addr, context, $($tag, $ignore,)? .. } = *message;
            // Programs leave the vector of a peek unset.
            let len = if flags & (FI_PEEK | FI_DISCARD) == 0 { iov_count } else { 0 };
            receive_many(ep, Call::flagged(addr, context, flags, 0), tag!($($tag, $ignore)?), msg_iov, len)
        }

        unsafe extern "C" fn send(
            ep: Ep, from: Bytes, len: usize, _: Void, to: fi_addr_t, $($tag: u64,)? context: Void,
        ) -> isize {
            send_one(ep, move || Call::plain(to, context), tag!($($tag, 0)?), from, len)
        }

        unsafe extern "C" fn sendv(
            ep: Ep, from: Vector, _: Descs, len: usize, to: fi_addr_t, $($tag: u64,)? context: Void,
        ) -> isize {
            send_many(ep, Call::plain(to, context), tag!($($tag, 0)?), from, len)
        }

        unsafe extern "C" fn sendmsg(ep: Ep, message: *const $message, flags: u64) -> isize {
            let $message { msg_iov, iov_count, addr, context, data, $($tag,)? .. } = *message;
            send_many(ep, Call::flagged(addr, context, flags, data), tag!($($tag, 0)?), msg_iov, iov_count)
        }

        unsafe extern "C" fn senddata(
            ep: Ep, from: Bytes, len: usize, _: Void, data: u64, to: fi_addr_t, $($tag: u64,)? context: Void,
        ) -> isize {
            send_one(ep, move || Call::plain(to, context).with_data(data), tag!($($tag, 0)?), from, len)
        }

        unsafe extern "C" fn inject(ep: Ep, from: Bytes, len: usize, to: fi_addr_t, $($tag: u64)?) -> isize {
            inject_one(ep, to, tag!($($tag, 0)?), || None, from, len)
        }

        unsafe extern "C" fn injectdata(
            ep: Ep, from: Bytes, len: usize, data: u64, to: fi_addr_t, $($tag: u64)?
        ) -> isize {
            inject_one(ep, to, tag!($($tag, 0)?), move || Some(data), from, len)
        }
    };
}

macro_rules! tag {
    () => {
        None
    };
    ($tag:expr, $ignore:expr) => {
        Some(($tag, $ignore))
    };
}

pub(super) mod untagged {
    calls!(fi_ops_msg, fi_msg);
}

pub(super) mod tagged {
    calls!(fi_ops_tagged, fi_msg_tagged, tag, ignore);
}

/// The short way for the calls that MPI moves small messages with. False leaves it to the long way.
#[inline(always)]
unsafe fn at_once(ep: Ep, start: impl FnOnce(&mut Session<'_>) -> bool) -> bool {
    let member = Object::<fid_ep>::own(ep);
    member.shield_in_place(
        #[inline(always)]
        move || {
            member.try_transfer(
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

/// These take closures, so that each caller has a copy of its own, and puts its arguments together
/// inside the shield; see `Member::shield`.
#[inline(always)]
unsafe fn send_one(
    ep: Ep,
    call: impl FnOnce() -> Call,
    tag: Tag,
    from: Bytes,
    len: usize,
) -> isize {
    post(
        ep,
        #[inline(always)]
        move |session| session.send(call(), tag, &[piece(from, len)]),
    )
}

#[inline(always)]
unsafe fn inject_one(
    ep: Ep,
    to: fi_addr_t,
    tag: Tag,
    data: impl Fn() -> Option<u64> + Copy,
    from: Bytes,
    len: usize,
) -> isize {
    let bytes = std::slice::from_raw_parts(piece(from, len).start, len);
    if let Some((tag, _)) = tag
        && at_once(
            ep,
            #[inline(always)]
            move |session| {
                let label = Label::tag(tag);
                session.inject_at_once(
                    to,
                    data().map_or(label, |data| label.with_data(data)),
                    bytes,
                )
            },
        )
    {
        return 0;
    }
    let call = move || data().map_or(Call::inject(to), |data| Call::inject(to).with_data(data));
    send_one(ep, call, tag, from, len)
}

#[inline(always)]
unsafe fn receive_one(
    ep: Ep,
    call: impl Fn() -> Call + Copy,
    tag: Tag,
    to: Void,
    len: usize,
) -> isize {
    let into = piece(to, len);
    if let Some((tag, ignore)) = tag
        && at_once(
            ep,
            #[inline(always)]
            move |session| session.receive_at_once(call(), Filter::tag(tag).ignoring(ignore), into),
        )
    {
        return 0;
    }
    post(
        ep,
        #[inline(always)]
        move |session| session.receive(call(), tag, &[piece(to, len)]),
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
