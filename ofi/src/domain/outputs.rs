//! Completion queues and counters.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_int;

use slab::Slab;
use tautline::Peer;
use tautline_ofi_abi::{FI_CLASS_CQ, fi_cq_tagged_entry};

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

#[derive(Clone, Copy, Default)]
pub struct Counter {
    pub done: u64,
    pub failed: u64,
    /// Whether it has changed since the program last read it.
    pub is_fresh: bool,
}

#[derive(Default)]
pub struct Outputs {
    /// A queue's size is only a hint to programs, so these grow and lose nothing.
    pub queues: Slab<VecDeque<Entry>>,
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
            self.queues[queue].push_back(entry);
        }
    }
}
