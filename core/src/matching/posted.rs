//! Receives that wait for a message.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::list::{self, Chains};
use super::{Envelope, Pattern, SHORT, Shape};

#[derive(Clone, Copy, Debug)]
struct Hashed {
    pattern: Pattern,
    /// Its place in the order of posting.
    rank: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Posted {
    /// The newest receives, oldest first. All that are hashed are older still.
    fresh: VecDeque<(Pattern, u32)>,
    hashed: Vec<Hashed>,
    chains: Chains,
    /// How many hashed receives have each shape.
    shapes: HashMap<Shape, usize>,
    last_rank: u64,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        self.fresh.push_back((pattern, id));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.shapes.is_empty()
    }

    /// The oldest receive of all, if it matches and is known without a search.
    #[inline(always)]
    pub fn next_in_line(&self, envelope: Envelope) -> Option<u32> {
        let (pattern, id) = self.fresh.front()?;
        (self.shapes.is_empty() && pattern.matches(envelope)).then_some(*id)
    }

    /// Removes what `next_in_line` gave.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.fresh.pop_front();
    }

    /// Removes and returns the oldest receive that matches.
    pub fn take(&mut self, envelope: Envelope) -> Option<u32> {
        if self.shapes.is_empty() {
            let mut oldest = self.fresh.iter().take(SHORT);
            match oldest.position(|(pattern, _)| pattern.matches(envelope)) {
                Some(at) => return self.fresh.remove(at).map(|(_, id)| id),
                None if self.fresh.len() <= SHORT => return None,
                None => {}
            }
        }
        self.hash_fresh();
        let shapes = self.shapes.keys();
        let candidates = shapes.filter_map(|shape| self.chains.first(&envelope.seen_as(*shape)));
        let id = candidates.min_by_key(|id| self.hashed[*id as usize].rank)?;
        self.unhash(id);
        Some(id)
    }

    pub fn remove(&mut self, id: u32) {
        let newest = self
            .fresh
            .iter()
            .rev()
            .take(SHORT)
            .position(|(_, other)| *other == id);
        if let Some(from_end) = newest {
            self.fresh.remove(self.fresh.len() - 1 - from_end);
        } else {
            self.hash_fresh();
            self.unhash(id);
        }
    }

    fn hash_fresh(&mut self) {
        for (pattern, id) in self.fresh.drain(..) {
            self.last_rank += 1;
            let rank = self.last_rank;
            list::set(&mut self.hashed, id, Hashed { pattern, rank });
            self.chains.push(pattern, id);
            *self.shapes.entry(pattern.shape()).or_default() += 1;
        }
    }

    fn unhash(&mut self, id: u32) {
        let pattern = self.hashed[id as usize].pattern;
        self.chains.remove(pattern, id);
        if let Entry::Occupied(mut count) = self.shapes.entry(pattern.shape()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
