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

/// How messages flow. In all but the first two, every byte is written and read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traffic {
    /// One each way in turn. The time of a message is half a round trip.
    PingPong,
    /// A window of them one way, then a short reply.
    Stream,
    /// A ping-pong in which each side first works for up to 1 µs. That is left out of the time.
    Call,
    /// A ping-pong that starts every 25 µs, timed from when it was due.
    Feed,
    /// Both sides send at once.
    Halo,
    /// A short question, whose answer's sender then computes for 2 ms. Only the asker is timed.
    Overlap,
    /// A stream of lengths up to the size, most of them far shorter.
    Mixed,
    /// A stream whose receives are posted after its messages have come.
    Late,
    /// A stream whose receives are posted in another order.
    Shuffled,
    /// A window of puts, and then a message on which their target reads them.
    Put,
    /// One get at a time.
    Get,
    /// One atomic addition at a time.
    Add,
}

impl Traffic {
    /// Whether single rounds are timed too, for their percentiles.
    pub(super) fn has_percentiles(self) -> bool {
        matches!(self, Self::PingPong | Self::Feed)
    }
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
        use Traffic::*;
        let bytes = match self.traffic {
            PingPong | Call | Feed | Halo | Overlap | Get | Add => return 1,
            Stream if !self.verify => WINDOW_BYTES,
            Stream | Mixed | Late | Shuffled | Put => VERIFIED_WINDOW_BYTES,
        };
        (bytes / self.size.max(1)).clamp(1, WINDOW)
    }

    pub(super) fn touches_all(&self) -> bool {
        self.verify || !matches!(self.traffic, Traffic::PingPong | Traffic::Stream)
    }

    pub(super) fn nanoseconds_a_message(&self, took: Duration, rounds: u64) -> f64 {
        let messages = match self.traffic {
            Traffic::PingPong | Traffic::Call | Traffic::Feed => 2,
            _ => self.window(),
        };
        took.as_nanos() as f64 / (rounds as f64 * messages as f64)
    }
}
