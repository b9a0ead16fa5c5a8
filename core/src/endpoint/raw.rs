//! Operations on memory that the caller keeps alive, for bindings and for buffers used many times
//! at once.

use std::hint::black_box;

use tautline_transport::{Access, SourceBuf, Transport};

use super::{Claim, Endpoint, Key, Target, Ticket};
use crate::engine::{Engine, Lent, OpId, View};
use crate::{Custodian, Error, Filter, Label, Peer, Result};

/// An address and a length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBytes {
    /// The first byte.
    pub start: *mut u8,
    /// How many bytes.
    pub len: usize,
}

impl RawBytes {
    /// The bytes at `start`. Sends and puts never write through it.
    #[inline(always)]
    pub fn new(start: *const u8, len: usize) -> Self {
        let start = start.cast_mut();
        Self { start, len }
    }
}

/// # Safety
///
/// As [`View::new`], for each piece.
#[inline(always)]
unsafe fn with_lent<R>(pieces: &[RawBytes], start: impl FnOnce(Lent<'_>) -> R) -> R {
    // SAFETY: passed on to the caller.
    let view = |piece: &RawBytes| unsafe { View::new(piece.start, piece.len) };
    match pieces {
        [only] => start(Lent::One(view(only))),
        _ => start(Lent::Pieces(&mut pieces.iter().map(view))),
    }
}

/// # Safety
///
/// As [`with_lent`].
#[inline(never)]
unsafe fn queue_send<T: Transport>(
    engine: &mut Engine<T>,
    to: Peer,
    label: Label,
    pieces: &[RawBytes],
) -> Ticket {
    // SAFETY: passed on to the caller.
    Ticket(unsafe { with_lent(pieces, |lent| engine.post_send(to, label, lent)) })
}

/// Each of these has one condition: the memory stays valid until the operation's completion has
/// been collected or the endpoint dropped, and meanwhile no Rust reference to it is used that the
/// operation's access would conflict with. Operations may overlap each other.
impl<T: Transport> Endpoint<T> {
    /// As [`Endpoint::post_send`]. `None` means that the message has been sent already.
    ///
    /// # Safety
    ///
    /// The pieces must stay readable until the operation has ended.
    #[inline(always)]
    pub unsafe fn post_send_raw(
        &mut self,
        to: Peer,
        label: impl Into<Label>,
        pieces: &[RawBytes],
    ) -> Option<Ticket> {
        let label = label.into();
        let Some(mut worker) = self.try_enter() else {
            return Some(Ticket(OpId::default()));
        };
        // SAFETY: passed on to the caller.
        unsafe {
            if let [only] = pieces
                && worker
                    .engine
                    .send_at_once(to, label, SourceBuf::from_raw(only.start, only.len))
            {
                return None;
            }
            std::hint::cold_path();
            Some(match *pieces {
                [RawBytes { start, len }] => queue_send(
                    &mut worker.engine,
                    to,
                    label.behind_barrier(),
                    &[RawBytes {
                        start: black_box(start),
                        len,
                    }],
                ),
                _ => queue_send(&mut worker.engine, to, label.behind_barrier(), pieces),
            })
        }
    }

    /// As [`Endpoint::post_recv`].
    ///
    /// # Safety
    ///
    /// The pieces must stay writable until the operation has ended.
    #[inline(always)]
    pub unsafe fn post_recv_raw(
        &mut self,
        filter: impl Into<Filter>,
        pieces: &[RawBytes],
    ) -> Ticket {
        // SAFETY: passed on to the caller.
        self.post(
            #[inline(always)]
            |worker| unsafe {
                with_lent(
                    pieces,
                    #[inline(always)]
                    |lent| worker.engine.post_receive(filter.into(), lent),
                )
            },
        )
    }

    /// As [`Endpoint::post_claimed`].
    ///
    /// # Safety
    ///
    /// The pieces must stay writable until the operation has ended.
    pub unsafe fn post_claimed_raw(&mut self, claim: Claim, pieces: &[RawBytes]) -> Ticket {
        // SAFETY: passed on to the caller.
        self.post(|worker| unsafe {
            with_lent(pieces, |lent| {
                worker.engine.post_claimed(&claim.id, None, lent)
            })
        })
    }

    /// As [`Endpoint::post_put`], or with a label as [`Endpoint::post_put_notify`].
    ///
    /// # Safety
    ///
    /// The pieces must stay readable until the operation has ended.
    #[inline]
    pub unsafe fn post_put_raw(
        &mut self,
        at: Target,
        pieces: &[RawBytes],
        notify: Option<Label>,
    ) -> Ticket {
        // SAFETY: passed on to the caller.
        self.post(
            #[inline(always)]
            |worker| unsafe {
                with_lent(
                    pieces,
                    #[inline(always)]
                    |lent| worker.start_put(at, notify, lent),
                )
            },
        )
    }

    /// As [`Endpoint::post_get`].
    ///
    /// # Safety
    ///
    /// The pieces must stay writable until the operation has ended.
    #[inline]
    pub unsafe fn post_get_raw(&mut self, at: Target, pieces: &[RawBytes]) -> Ticket {
        // SAFETY: passed on to the caller.
        self.post(
            #[inline(always)]
            |worker| unsafe {
                with_lent(
                    pieces,
                    #[inline(always)]
                    |lent| worker.start_get(at, lent),
                )
            },
        )
    }

    /// As [`Endpoint::register`], for any memory and under a key of the caller's choice.
    ///
    /// # Safety
    ///
    /// The memory must allow `access` until the key is revoked or the endpoint dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the key is in use.
    pub unsafe fn register_raw(
        &mut self,
        key: Key,
        memory: RawBytes,
        access: Access,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.open_raw(key, memory, access, None) }
    }

    /// As [`Endpoint::register_raw`], with a custodian. No link reaches such a window directly.
    ///
    /// # Safety
    ///
    /// As for that call, but only of the bytes that the custodian admits.
    ///
    /// # Errors
    ///
    /// As that call.
    pub unsafe fn register_raw_with(
        &mut self,
        key: Key,
        memory: RawBytes,
        access: Access,
        custodian: impl Custodian + 'static,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.open_raw(key, memory, access, Some(Box::new(custodian))) }
    }

    unsafe fn open_raw(
        &mut self,
        key: Key,
        memory: RawBytes,
        access: Access,
        custodian: Option<Box<dyn Custodian>>,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        let view = unsafe { View::new(memory.start, memory.len) };
        let mut worker = self.enter()?;
        match worker.open_window(key.into(), view, access, None) {
            true => {
                worker.engine.set_custodian(key.into(), custodian);
                Ok(())
            }
            false => Err(Error::KEY_IN_USE),
        }
    }
}
