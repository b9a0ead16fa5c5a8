//! Receives that wait for a message.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::list::Chains;
use super::{ANY_SOURCE, Envelope, Pattern, SHORT, Shape};
use crate::line::Line;
use crate::message::Class;

#[derive(Clone, Copy, Debug)]
struct Hashed {
    pattern: Pattern,
    /// Its place in the order of posting.
    rank: u64,
}

/// A receive in the line of its class.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waiting {
    tag: u64,
    compared: u64,
    source: u32,
    pub id: u32,
}

impl Waiting {
    /// A receive that a search has matched already.
    pub fn matched(id: u32) -> Self {
        Self {
            id,
            source: ANY_SOURCE,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn is_for_anyone(&self) -> bool {
        self.source == ANY_SOURCE
    }

    #[inline(always)]
    pub fn matches(&self, envelope: Envelope) -> bool {
        self.pattern(envelope.class).matches(envelope)
    }

    #[inline(always)]
    fn pattern(&self, class: Class) -> Pattern {
        let Self {
            tag,
            compared,
            source,
            ..
        } = *self;
        Pattern {
            tag,
            compared,
            source,
            class,
        }
    }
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
        let Pattern {
            tag,
            compared,
            source,
            class,
        } = pattern;
        self.of(class).fresh.push(Waiting {
            tag,
            compared,
            source,
            id,
        });
    }

    /// Removes and returns the oldest receive that matches.
    pub fn take(&mut self, envelope: Envelope) -> Option<u32> {
        self.of(envelope.class).search(envelope)
    }

    pub fn remove(&mut self, id: u32, class: Class) {
        self.of(class).remove(id, class);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// The newest receives, oldest first. All that are hashed are older still.
    fresh: Line<Waiting>,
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

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fresh.has_room()
    }

    /// The receives that a message must try first, in order. Empty if that takes a search.
    #[inline(always)]
    pub fn in_line(&self) -> &[Waiting] {
        if self.shapes.is_empty() {
            self.fresh.as_slice()
        } else {
            &[]
        }
    }

    /// Removes the first `count` of [`Queue::in_line`].
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.fresh.advance(count);
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<u32> {
        if self.shapes.is_empty() {
            let mut oldest = self.fresh.as_slice().iter().take(SHORT);
            match oldest.position(|one| one.matches(envelope)) {
                Some(at) => return Some(self.fresh.remove(at).id),
                None if self.fresh.as_slice().len() <= SHORT => return None,
                None => {}
            }
        }
        self.hash_fresh(envelope.class);
        let shapes = self.shapes.keys();
        let candidates = shapes.filter_map(|shape| self.chains.first(&envelope.seen_as(*shape)));
        let id = candidates.min_by_key(|id| self.hashed[*id as usize].map(|hashed| hashed.rank))?;
        self.unhash(id);
        Some(id)
    }

    fn remove(&mut self, id: u32, class: Class) {
        let waiting = self.fresh.as_slice().len();
        let newest = self
            .fresh
            .as_slice()
            .iter()
            .rev()
            .take(SHORT)
            .position(|other| other.id == id);
        if let Some(from_end) = newest {
            self.fresh.remove(waiting - 1 - from_end);
            return;
        }
        if waiting > SHORT {
            self.hash_fresh(class);
        }
        self.unhash(id);
    }

    fn hash_fresh(&mut self, class: Class) {
        for waiting in self.fresh.as_slice() {
            let (pattern, id) = (waiting.pattern(class), waiting.id);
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

    fn unhash(&mut self, id: u32) {
        let Some(Hashed { pattern, .. }) = self.hashed.get_mut(id as usize).and_then(Option::take)
        else {
            return;
        };
        self.chains.remove(pattern, id);
        if let Entry::Occupied(mut count) = self.shapes.entry(pattern.shape()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
