//! One subscriber's way through a ring.
//!
//! Its cursor names the message that it holds or wants next. It stores the cursor and then finds the
//! message; the publisher overwrites the slot and then loads the cursor. With a fence on each side,
//! either the subscriber sees that the message is gone, or the publisher leaves its buffer alone.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use tautline_hw::shared::Mapped;

use super::bell::Bell;
use super::ring::{Found, Ring};
use super::terms::{MAX_SEQUENCE, Slow};
use crate::End;

/// A subscriber that has been lapped tries so many of the next messages first.
const NEAR_MISS: u32 = 8;

/// A page that one subscriber writes and its publisher reads.
pub(super) type Cursor = Mapped<AtomicU64>;

/// What a publisher shares with all its subscribers.
#[derive(Debug)]
pub(super) struct Queue {
    pub ring: Ring,
    pub bell: Mapped<Bell>,
}

/// A message that a subscriber has taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Taken {
    pub sequence: u64,
    /// Where it starts among the buffers.
    pub offset: usize,
    pub len: usize,
}

#[derive(Debug)]
pub(super) struct Reader {
    pub queue: Arc<Queue>,
    cursor: Arc<Cursor>,
    next: u64,
    holds: bool,
}

impl Reader {
    /// The cursor must be at `first`.
    pub fn new(queue: Arc<Queue>, cursor: Arc<Cursor>, first: u64) -> Self {
        Self {
            queue,
            cursor,
            next: first,
            holds: false,
        }
    }

    /// Lets go of the message that was taken last.
    #[inline(always)]
    pub fn release(&mut self) {
        if std::mem::take(&mut self.holds) {
            self.cursor.store(self.next, Release);
            fence(SeqCst);
            if self.queue.ring.header().is_waiting.load(Relaxed) != 0 {
                self.queue.bell.tell_of_room();
            }
        }
    }

    /// The next message, whose bytes stay as they are until the next call.
    #[inline(always)]
    pub fn take(&mut self) -> Result<Option<Taken>, End> {
        self.release();
        match self.queue.ring.find(self.next) {
            Found::NotYet => Ok(None),
            Found::At { buffer, len } => self.hold(buffer, len),
            Found::Overwritten => self.catch_up(),
        }
    }

    #[inline(always)]
    fn hold(&mut self, buffer: usize, len: usize) -> Result<Option<Taken>, End> {
        let ring = &self.queue.ring;
        ring.buffer(buffer, len)
            .ok_or(End::Misbehaved)?
            .as_source()
            .prefetch();
        let taken = Taken {
            sequence: self.next,
            offset: ring.offset_of(buffer),
            len,
        };
        (self.next, self.holds) = (self.next + 1, true);
        Ok(Some(taken))
    }

    /// Moves to the oldest message. Where the publisher keeps overwriting that first, it aims ever
    /// further ahead.
    #[cold]
    fn catch_up(&mut self) -> Result<Option<Taken>, End> {
        let depth = self.queue.ring.shape.depth as u64;
        for tries in 0..u32::BITS {
            // Reading the head takes a cache line from the publisher, and a near miss needs none.
            let head = if tries < NEAR_MISS {
                self.next + depth
            } else {
                self.queue.ring.head()
            };
            let lead = (1 << (tries.saturating_sub(NEAR_MISS) / 2)) - 1;
            if !(self.next + depth..MAX_SEQUENCE).contains(&head) {
                return Err(End::Misbehaved);
            } else if self.queue.ring.shape.slow == Slow::Evict {
                return Err(End::Evicted);
            }
            self.next = (head - depth + (depth - 1).min(lead)).max(self.next + 1);
            self.holds = true;
            self.release();
            match self.queue.ring.find(self.next) {
                Found::NotYet => break,
                Found::At { buffer, len } => return self.hold(buffer, len),
                Found::Overwritten => {}
            }
        }
        Ok(None)
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.queue.ring.find(self.next) != Found::NotYet
    }

    pub fn sleep(&self, limit: Duration) {
        let Queue { ring, bell } = &*self.queue;
        bell.await_message(ring.header(), limit, || ring.is_closed() || self.has_news());
    }
}
