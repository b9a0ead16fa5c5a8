//! How an operation ended, and what else an event loop hears of.

use std::fmt;
use std::sync::Arc;

use crate::{Buffer, Error, Gone, Message, Peer, Result};

/// How a posted operation ended.
#[derive(Debug)]
#[must_use = "the operation may have failed: look at `result`"]
#[non_exhaustive]
pub struct Completion {
    /// The message that was sent or received. A one-sided operation gives its peer and length.
    pub result: Result<Message>,
    /// The buffer that was posted, whatever the result.
    pub buffer: Buffer,
    /// The value before an atomic operation.
    pub fetched: u64,
}

impl Completion {
    #[cold]
    pub(super) fn failed(error: Error) -> Self {
        Self {
            result: Err(error),
            buffer: Buffer::Empty,
            fetched: 0,
        }
    }
}

/// Something for an event loop to act on.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// An operation that was [enqueued](crate::Endpoint::enqueue) has ended.
    Done {
        /// The number that it was enqueued with.
        context: u64,
        /// How it ended.
        completion: Completion,
    },
    /// A peer has connected to this endpoint.
    Arrived(Peer),
    /// A peer has gone. The events of its operations come first.
    Gone(Arc<Gone>),
    /// Unreceived messages have kept a sender waiting for seconds. Both sides get this.
    Blocked(Arc<Backlog>),
    /// A peer's traffic has left a path that failed, or gone back to it. Nothing was lost.
    Rerouted(Arc<Reroute>),
}

/// A move of one peer's traffic to another path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reroute {
    /// The peer.
    pub peer: Peer,
    /// The provider that serves it now.
    pub provider: &'static str,
    /// The device that does.
    pub device: String,
    /// Which path failed, and how. `None` if the traffic has gone back to one that had.
    pub failure: Option<String>,
    pub(crate) who: String,
}

impl fmt::Display for Reroute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            who,
            provider,
            device,
            ..
        } = self;
        match &self.failure {
            Some(failure) => write!(
                f,
                "{who} is now reached over {provider} on {device}, after a failure of {failure}"
            ),
            None => write!(f, "{who} is reached over {provider} on {device} again"),
        }
    }
}

/// One sender's messages that wait for receives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Backlog {
    /// The other side.
    pub peer: Peer,
    /// The id in its address.
    pub id: u64,
    /// Whether this endpoint is the receiver.
    pub is_here: bool,
    /// How many messages there are.
    pub messages: u64,
    /// About how many bytes they have.
    pub bytes: u64,
    /// Up to four tags, from the oldest messages.
    pub tags: Vec<u64>,
    pub(crate) who: String,
}

impl fmt::Display for Backlog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            who: peer,
            messages,
            bytes,
            ..
        } = self;
        let tags = Vec::from_iter(self.tags.iter().map(|tag| format!("{tag:#x}"))).join(", ");
        let (who, remedy) = match self.is_here {
            true => (
                format!("{peer} is waiting, as this endpoint has not received"),
                "receive or discard them",
            ),
            false => (
                format!("{peer} has not received"),
                "it must receive or discard them",
            ),
        };
        write!(
            f,
            "{who} {messages} message(s) of {bytes} bytes, the oldest with tags [{tags}]; {remedy}"
        )
    }
}
