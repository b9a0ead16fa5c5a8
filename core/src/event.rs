//! How an operation ended, and what else an event loop hears of.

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
}
