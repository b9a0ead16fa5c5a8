//! What can go wrong, each with its cause and remedy.

use std::fmt;
use std::sync::Arc;

use tautline_transport::{Loss, OpenError};

use crate::select::{InputError, NoProvider};
use crate::{Message, Peer};

/// The result of a Tautline call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Unless it says otherwise, the endpoint goes on working.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No provider meets the request. It holds every candidate's verdict.
    #[error(transparent)]
    NoProvider(#[from] NoProvider),
    /// A setting or an environment variable makes no sense.
    #[error(transparent)]
    Input(#[from] InputError),
    /// A resource or a limit of this process is in the way.
    #[error("{0}")]
    System(Arc<str>),
    /// This endpoint and the other have no provider in common.
    #[error(
        "no provider in common: this endpoint has {ours}, and the peer has {theirs}; \
         give both a common one with TAUTLINE_PROVIDER"
    )]
    NoRoute {
        /// This endpoint's providers.
        ours: Arc<str>,
        /// The peer's.
        theirs: Arc<str>,
    },
    /// Nothing was sent, for lack of room or credit.
    #[error("there is no room to send now; make progress or receive, then try again")]
    Busy,
    /// The message is too long for [`try_send`](crate::Endpoint::try_send).
    #[error(
        "{len} bytes is more than the {limit} that try_send takes on this route; use send or post_send"
    )]
    TooLong {
        /// The message's length.
        len: usize,
        /// The route's limit.
        limit: usize,
    },
    /// The buffer holds the start of the message, and the rest is discarded.
    #[error(
        "a message of {} bytes was cut to fit a buffer of {capacity}; \
         use a larger buffer, or probe for the length first",
        message.len
    )]
    Truncated {
        /// The message, with its whole length.
        message: Message,
        /// The buffer's length.
        capacity: usize,
    },
    /// The deadline passed.
    #[error("timed out {0}")]
    TimedOut(Stall),
    /// This endpoint and a peer each wait to send to the other, and neither has room for more.
    #[error(
        "deadlock: both sides wait to send, and neither has room for the other's messages: {0} before \
         sending, or raise the limits on unreceived messages"
    )]
    Deadlock(Arc<str>),
    /// The endpoint closed with messages that their peers did not receive.
    #[error("gave up on unreceived messages: {0}, or flush before closing to wait longer")]
    Undelivered(Arc<str>),
    /// The operation was cancelled before it had any effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The sender's deadline passed after this receive had matched its message.
    #[error("the sender gave up on the message before it was whole; it may send it again")]
    Withdrawn,
    /// The peer is gone. Its messages that had arrived can still be received.
    #[error("{0}")]
    PeerGone(Arc<Gone>),
    /// The target turned down a one-sided operation, which touched nothing.
    #[error("{0}")]
    Denied(Denial),
    /// A server could not be reached, or turned this endpoint away.
    #[error("{0}")]
    Dial(Arc<str>),
    /// A subscription has ended, and has no more messages.
    #[error("{0}")]
    Ended(End),
    /// The call was given something that it cannot use.
    #[error("{0}")]
    Invalid(&'static str),
}

// Returning an error from `main`, or unwrapping it, prints `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        Self::System(error.0.into())
    }
}

#[cfg(feature = "cuda")]
impl From<tautline_cuda::Error> for Error {
    fn from(error: tautline_cuda::Error) -> Self {
        Self::System(error.0)
    }
}

impl Error {
    pub(crate) const KEY_IN_USE: Self =
        Self::Invalid("another window has this key; revoke it or pick another");

    pub(crate) fn os(doing: &str, error: impl Into<std::io::Error>) -> Self {
        OpenError::os(doing, error).into()
    }
}

/// How far an operation had got when its deadline passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Stall {
    /// Nothing has changed, and the call can be repeated.
    #[error("waiting; nothing was lost, so the call can be repeated")]
    Waiting,
    /// The peer has seen nothing of the operation.
    #[error("before anything was sent; the peer is not polling, or not receiving what it holds")]
    Unsent,
    /// The peer may or may not have carried it out.
    #[error(
        "with no answer from the peer, which may or may not have acted; check that it polls and receives"
    )]
    Unanswered,
}

/// Why a one-sided operation was turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Denial {
    /// No window has the key.
    #[error("the peer has no window with this key; it was revoked, or belongs to another endpoint")]
    Key,
    /// The bytes are not all inside the window.
    #[error("the range is not inside the window, which has {window} bytes")]
    Range {
        /// The window's length.
        window: u64,
    },
    /// The window does not allow this kind of access.
    #[error("the window does not allow this; atomics need Access::ReadWrite")]
    Access,
    /// An atomic's address is not a multiple of its size.
    #[error("an atomic's address must be a multiple of its size")]
    Alignment,
    /// An atomic was aimed at GPU memory.
    #[error(
        "the window is in GPU memory, which takes no atomics; keep counters in a window of host memory"
    )]
    DeviceAtomic,
    /// The GPU that holds the window has failed. A put may have written some of its bytes.
    #[error("the peer's GPU failed to copy the window's bytes; its log says why")]
    DeviceFault,
}

/// Why a subscription to a [topic](crate::topic) has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum End {
    /// The publisher was dropped.
    #[error("the publisher has closed the topic")]
    Closed,
    /// The publisher's process ended first, or cannot be reached.
    #[error("the publisher has died or cannot be reached; subscribe again")]
    Lost,
    /// The subscriber fell the topic's whole depth behind.
    #[error(
        "this subscriber was evicted for being slow; subscribe again, or raise the topic's depth"
    )]
    Evicted,
    /// The publisher wrote something that makes no sense.
    #[error("the publisher has written garbage; restart it, and subscribe again")]
    Misbehaved,
}

/// A peer that is gone, and why.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{who} (over {provider}) {loss}")]
#[non_exhaustive]
pub struct Gone {
    /// The peer.
    pub peer: Peer,
    /// The id in its address.
    pub id: u64,
    /// The provider that served it.
    pub provider: &'static str,
    /// What happened.
    pub loss: Loss,
    pub(crate) who: String,
}
