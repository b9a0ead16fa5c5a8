//! What a handler is given, and how a call can fail.

use std::fmt;

use bytes::Bytes;
use tokio::time::Instant;

/// One call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What to do. The numbers are the program's own.
    pub method: u32,
    /// The arguments.
    pub body: Bytes,
    /// When the caller stops waiting, and the handler is dropped.
    pub deadline: Option<Instant>,
    /// The server's number for the call. It gives none out twice.
    pub id: u64,
    /// The server's number for the client's connection.
    pub client: u64,
}

impl Request {
    /// A request with no deadline.
    pub fn new(method: u32, body: impl Into<Bytes>) -> Self {
        Self {
            method,
            body: body.into(),
            deadline: None,
            id: 0,
            client: 0,
        }
    }
}

/// Why a call failed. After all but [`Error::Connection`], the client goes on working.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The deadline passed. The handler is cancelled, unless it had finished.
    #[error("the call's deadline passed; the server may or may not have acted")]
    TimedOut,
    /// The handler gave this error, or panicked.
    #[error("the handler failed: {0}")]
    Failed(String),
    /// Nothing was sent.
    #[error(
        "a request of {len} bytes is past the server's limit of {limit}; raise its `max_bytes`"
    )]
    TooLong {
        /// The body's length.
        len: usize,
        /// The server's limit.
        limit: usize,
    },
    /// The connection has ended. Dial again.
    #[error(transparent)]
    Connection(#[from] crate::Error),
}

// Returning an error from `main`, or unwrapping it, prints `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
