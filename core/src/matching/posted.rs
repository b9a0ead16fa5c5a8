//! Receives that wait for a message.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::line::Line;
use super::list::Chains;
use super::{Envelope, Pattern, SHORT, Shape};
use crate::message::Class;

#[derive(Clone, Copy, Debug)]
struct Hashed {
    pattern: Pattern,
    /// Its place in the order of posting.
    rank: u64,
}

/// Each class has its own queue, so that a standing receive of one does not slow the others.
#[derive(Debug, Default)]
pub(crate) struct Posted([Queue; Class::COUNT]);

impl Posted {
    #[inline(always)]
    pub fn of(&mut self, class: Class) -> &mut Queue {
        &mut self.0[class.index()]
    }

    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        self.of(pattern.class).fresh.push((pattern, id));
    }

    /// Removes and returns the oldest receive that matches.
    pub fn take(&mut self, envelope: Envelope) -> Option<u32> {
        self.of(envelope.class).take(envelope)
    }

    pub fn remove(&mut self, id: u32) {
        let _ = self.0.iter_mut().any(|queue| queue.remove(id));
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// The newest receives, oldest first. All that are hashed are older still.
    fresh: Line<(Pattern, u32)>,
    hashed: Vec<Option<Hashed>>,
    chains: Chains,
    /// How many hashed receives have each shape.
    shapes: HashMap<Shape, usize>,
    last_rank: u64,
}

impl Queue {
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

    fn take(&mut self, envelope: Envelope) -> Option<u32> {
        if self.shapes.is_empty() {
            let mut oldest = self.fresh.as_slice().iter().take(SHORT);
            match oldest.position(|(pattern, _)| pattern.matches(envelope)) {
                Some(at) => return Some(self.fresh.remove(at).1),
                None if self.fresh.as_slice().len() <= SHORT => return None,
                None => {}
            }
        }
        self.hash_fresh();
        let shapes = self.shapes.keys();
        let candidates = shapes.filter_map(|shape| self.chains.first(&envelope.seen_as(*shape)));
        let id = candidates.min_by_key(|id| self.hashed[*id as usize].map(|hashed| hashed.rank))?;
        self.unhash(id);
        Some(id)
    }

    /// False if the receive is not in this queue.
    fn remove(&mut self, id: u32) -> bool {
        let waiting = self.fresh.as_slice().len();
        let newest = self
            .fresh
            .as_slice()
            .iter()
            .rev()
            .take(SHORT)
            .position(|(_, other)| *other == id);
        if let Some(from_end) = newest {
            self.fresh.remove(waiting - 1 - from_end);
            return true;
        }
        if waiting > SHORT {
            self.hash_fresh();
        }
        self.unhash(id)
    }

    fn hash_fresh(&mut self) {
        for &(pattern, id) in self.fresh.as_slice() {
            self.last_rank += 1;
            let rank = self.last_rank;
            self.hashed
                .resize(self.hashed.len().max(id as usize + 1), None);
            self.hashed[id as usize] = Some(Hashed { pattern, rank });
            self.chains.push(pattern, id);
            *self.shapes.entry(pattern.shape()).or_default() += 1;
        }
        self.fresh.clear();
    }

    fn unhash(&mut self, id: u32) -> bool {
        let Some(Hashed { pattern, .. }) = self.hashed.get_mut(id as usize).and_then(Option::take)
        else {
            return false;
        };
        self.chains.remove(pattern, id);
        if let Entry::Occupied(mut count) = self.shapes.entry(pattern.shape()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        true
    }
}
