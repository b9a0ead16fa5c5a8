//! Completion queues and counters.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use slab::Slab;
use tautline::Peer;
use tautline_abi::libfabric::{FI_CLASS_CQ, fi_cq_tagged_entry};

/// A completion. Every other format is a prefix of the tagged one.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub tagged: fi_cq_tagged_entry,
    /// The endpoint and its peer. Few programs ask for the source, so it is looked up only then.
    pub source: Option<(u32, Peer)>,
    pub error: c_int,
    /// How much of a truncated message was discarded.
    pub overflow: usize,
}

/// A completion queue. Its size is only a hint to programs, so it grows and loses nothing.
///
/// Unlike a `VecDeque`, it writes an entry in place.
#[derive(Default)]
pub struct Entries {
    /// Empty, or a power of two long.
    ring: Vec<Entry>,
    head: usize,
    len: usize,
}

impl Entries {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&Entry> {
        self.ring.get(self.head).filter(|_| self.len > 0)
    }

    /// Removes the entry that [`Entries::front`] gave.
    #[inline(always)]
    pub fn pop(&mut self) {
        self.head = (self.head + 1) & (self.ring.len() - 1);
        self.len -= 1;
    }

    #[inline(always)]
    fn push(&mut self, entry: Entry) {
        if self.len == self.ring.len() {
            self.grow();
        }
        let at = (self.head + self.len) & (self.ring.len() - 1);
        self.ring[at] = entry;
        self.len += 1;
    }

    #[cold]
    fn grow(&mut self) {
        self.ring.rotate_left(std::mem::take(&mut self.head));
        self.ring.resize((2 * self.len).max(16), Entry::default());
    }

    /// Forgets the sources that an endpoint knew.
    pub fn forget_sources(&mut self, endpoint: u32) {
        for entry in &mut self.ring {
            entry.source.take_if(|(other, _)| *other == endpoint);
        }
    }
}

/// A program's call that reads a queue.
pub trait Reader {
    /// The queue's index.
    fn queue(&self) -> usize;
    fn has_room(&self) -> bool;
    /// Follows `has_room`.
    fn push(&mut self, entry: fi_cq_tagged_entry);
}

#[derive(Clone, Copy, Default)]
pub struct Counter {
    pub done: u64,
    pub failed: u64,
    /// Whether it has changed since the program last read it.
    pub is_fresh: bool,
}

#[derive(Default)]
pub struct Outputs {
    pub queues: Slab<Entries>,
    pub counters: Slab<Counter>,
}

/// Where the completions of one kind of operation go.
#[derive(Clone, Copy, Default)]
pub struct Outlet {
    pub queue: Option<usize>,
    pub counter: Option<usize>,
    /// Whether a success is queued only if its operation asks for that.
    pub is_selective: bool,
}

impl Outputs {
    /// Whether the queue or counter of this class and index has something new for the program.
    pub fn is_ready(&self, class: usize, index: usize) -> bool {
        match class {
            FI_CLASS_CQ => self
                .queues
                .get(index)
                .is_some_and(|queue| !queue.is_empty()),
            _ => self
                .counters
                .get(index)
                .is_some_and(|counter| counter.is_fresh),
        }
    }

    #[inline(always)]
    pub fn count(&mut self, outlet: &Outlet, is_success: bool) {
        if let Some(counter) = outlet.counter {
            let Counter {
                done,
                failed,
                is_fresh,
            } = &mut self.counters[counter];
            *is_fresh = true;
            let count = if is_success { done } else { failed };
            *count = count.wrapping_add(1);
        }
    }

    #[inline(always)]
    pub fn push(&mut self, outlet: &Outlet, entry: Entry) {
        if let Some(queue) = outlet.queue {
            self.queues[queue].push(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_keeps_its_order_when_it_grows_while_wrapped() {
        let (mut entries, mut expected) = (Entries::default(), 0..);
        for overflow in 0..1000 {
            entries.push(Entry {
                overflow,
                ..Entry::default()
            });
            if overflow % 3 == 0 {
                assert_eq!(entries.front().map(|entry| entry.overflow), expected.next());
                entries.pop();
            }
        }
    }
}
