//! What a benchmark is asked to do, and how that can fail.

use std::time::Duration;

/// The most messages that are in flight before a reply is awaited.
pub(super) const WINDOW: usize = 64;

/// Long messages get a shorter window, so that a round stays brief.
pub(super) const WINDOW_BYTES: usize = 256 << 20;

/// The same when each message of a window needs a buffer of its own.
pub(super) const VERIFIED_WINDOW_BYTES: usize = 16 << 20;

/// Why a measurement failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call on the endpoint failed.
    #[error(transparent)]
    Endpoint(#[from] crate::Error),
    /// What arrived is not what was sent.
    #[error("verification failed: {0}")]
    Corrupt(String),
}

/// How messages flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// One each way in turn. The time of a message is half a round trip.
    PingPong,
    /// A window of them one way, then a short reply.
    Stream,
}

/// One measurement. Both sides must be given the same.
#[derive(Clone, Copy, Debug)]
pub struct Test {
    /// How messages flow.
    pub traffic: Traffic,
    /// Their length in bytes.
    pub size: usize,
    /// About how long to take, warm-up included.
    pub time: Duration,
    /// Checks every byte of every message. Otherwise both ends of one a round are checked.
    pub verify: bool,
    /// Sends each window inside [`Endpoint::batch`](crate::Endpoint::batch).
    pub batch: bool,
    /// Takes the buffers from [`Endpoint::alloc`](crate::Endpoint::alloc) instead of the heap.
    pub alloc: bool,
}

impl Test {
    /// How many messages the leader sends in a round.
    pub fn window(&self) -> usize {
        let bytes = match (self.traffic, self.verify) {
            (Traffic::PingPong, _) => return 1,
            (Traffic::Stream, true) => VERIFIED_WINDOW_BYTES,
            (Traffic::Stream, false) => WINDOW_BYTES,
        };
        (bytes / self.size.max(1)).clamp(1, WINDOW)
    }

    pub(super) fn nanoseconds_a_message(&self, took: Duration, rounds: u64) -> f64 {
        let messages = match self.traffic {
            Traffic::PingPong => 2,
            Traffic::Stream => self.window(),
        };
        took.as_nanos() as f64 / (rounds as f64 * messages as f64)
    }
}
