//! Receives that wait for a message.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::list::{self, Chains, Ends, Links, NONE};
use super::{Envelope, Pattern, SHORT, Shape};

#[derive(Clone, Copy, Debug)]
struct Receive {
    pattern: Pattern,
    /// Its place among the hashed receives, from 1. They are always the oldest ones.
    rank: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Posted {
    receives: Vec<Receive>,
    links: Links,
    ends: Ends,
    chains: Chains,
    /// How many hashed receives have each shape.
    shapes: HashMap<Shape, usize>,
    last_rank: u64,
    newest_hashed: Option<u32>,
}

impl Posted {
    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        list::set(&mut self.receives, id, Receive { pattern, rank: 0 });
        self.links.insert(&mut self.ends, id, NONE);
    }

    /// Removes and returns the oldest receive that matches.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope) -> Option<u32> {
        let mut id = self.ends.first;
        if !self.receives.get(id as usize)?.pattern.matches(envelope) {
            id = self.search(envelope)?;
        }
        self.remove(id);
        Some(id)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: u32) {
        if self.receives[id as usize].rank != 0 {
            self.unhash(id);
        }
        self.links.remove(&mut self.ends, id);
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<u32> {
        if self.shapes.is_empty() {
            let mut all = self.links.iter(self.ends.first);
            let matches = |id: &u32| self.receives[*id as usize].pattern.matches(envelope);
            let found = all.by_ref().take(SHORT).find(matches);
            if found.is_some() || all.next().is_none() {
                return found;
            }
        }
        self.hash_the_rest();
        let shapes = self.shapes.keys();
        let candidates = shapes.filter_map(|shape| self.chains.first(&envelope.seen_as(*shape)));
        candidates.min_by_key(|id| self.receives[*id as usize].rank)
    }

    fn hash_the_rest(&mut self) {
        let first = self
            .newest_hashed
            .map_or(self.ends.first, |id| self.links.next(id));
        for id in self.links.iter(first) {
            let receive = &mut self.receives[id as usize];
            self.last_rank += 1;
            receive.rank = self.last_rank;
            self.chains.push(receive.pattern, id);
            *self.shapes.entry(receive.pattern.shape()).or_default() += 1;
            self.newest_hashed = Some(id);
        }
    }

    #[inline(never)]
    fn unhash(&mut self, id: u32) {
        let pattern = self.receives[id as usize].pattern;
        self.chains.remove(pattern, id);
        if let Entry::Occupied(mut count) = self.shapes.entry(pattern.shape()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if self.newest_hashed == Some(id) {
            self.newest_hashed = self.links.previous(id);
        }
    }
}
