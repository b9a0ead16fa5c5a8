//! A publisher's list of its subscribers.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex};

use tautline_hw::shared::Mapped;
use tautline_transport::os::memory_file;

use super::reader::{Cursor, Queue};
use super::terms::{Refusal, Slow};
use crate::locking::lock;

#[derive(Debug, Default)]
struct Seats {
    cursors: Vec<Arc<Cursor>>,
    /// Under [`Slow::Wait`], the publisher gets this far before it looks here again.
    limit: u64,
}

/// The publisher takes its lock once for a batch of messages.
#[derive(Debug)]
pub(super) struct Roster {
    pub queue: Arc<Queue>,
    seats: Mutex<Seats>,
}

/// One subscriber's place in the roster.
#[derive(Debug)]
pub(super) struct Seat {
    pub roster: Arc<Roster>,
    pub cursor: Arc<Cursor>,
    pub first: u64,
}

impl Roster {
    pub fn new(queue: Arc<Queue>) -> Self {
        Self {
            queue,
            seats: Mutex::default(),
        }
    }

    /// A new seat, and the file that holds its cursor.
    pub fn admit(self: &Arc<Self>) -> Result<(Seat, OwnedFd), Refusal> {
        let open = || -> io::Result<(Cursor, _)> {
            let file = memory_file(size_of::<u64>() as u64)?;
            Ok((Mapped::new(&file)?, file))
        };
        let (cursor, file) = open().map_err(|_| Refusal::Short)?;
        // Its page is faulted in before the publisher can be kept waiting.
        cursor.store(0, Relaxed);
        let (cursor, shape) = (Arc::new(cursor), self.queue.ring.shape);
        let mut seats = lock(&self.seats);
        if seats.cursors.len() == shape.max_subscribers {
            return Err(Refusal::Full);
        }
        let oldest = seats.limit.saturating_sub(shape.depth as u64);
        let first = oldest.max(self.queue.ring.head().saturating_sub(shape.history as u64));
        cursor.store(first, Relaxed);
        seats.cursors.push(Arc::clone(&cursor));
        let roster = Arc::clone(self);
        Ok((
            Seat {
                roster,
                cursor,
                first,
            },
            file,
        ))
    }

    /// Shows each subscriber's cursor, which may be garbage.
    pub fn each_cursor(&self, mut show: impl FnMut(u64)) {
        // Pairs with the fence in `Reader::release`.
        fence(SeqCst);
        for cursor in &lock(&self.seats).cursors {
            show(cursor.load(Acquire));
        }
    }

    /// How far the publisher may go without overwriting a message that a subscriber wants, or that
    /// would be a newcomer's history.
    pub fn limit(&self) -> u64 {
        let (head, shape) = (self.queue.ring.head(), self.queue.ring.shape);
        let (depth, mut seats) = (shape.depth as u64, lock(&self.seats));
        let ends = seats
            .cursors
            .iter()
            .map(|it| it.load(Acquire).saturating_add(depth));
        let furthest = head + (depth - shape.history as u64).max(1);
        seats.limit = ends.filter(|end| *end >= head).fold(furthest, u64::min);
        seats.limit
    }

    /// How many subscribers there are, not counting those evicted.
    pub fn count(&self) -> usize {
        let (ring, mut count) = (&self.queue.ring, 0);
        let oldest = match ring.shape.slow {
            Slow::Evict => ring.head().saturating_sub(ring.shape.depth as u64),
            _ => 0,
        };
        self.each_cursor(|cursor| count += usize::from(cursor >= oldest));
        count
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let is_another = |cursor: &Arc<Cursor>| !Arc::ptr_eq(cursor, &self.cursor);
        lock(&self.roster.seats).cursors.retain(is_another);
        self.roster.queue.bell.tell_of_room();
    }
}
