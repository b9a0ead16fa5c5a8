//! Receives that wait for a message.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::list::Chains;
use super::{ANY_SOURCE, Envelope, Pattern, SHORT, Shape};
use crate::line::Line;
use crate::message::Class;

/// Up to this many receives are walked to find one source's. More are hashed, once.
const WALKED: usize = 64;

/// A receive in the line of its class.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waiting {
    tag: u64,
    compared: u64,
    source: u32,
    pub id: u32,
    /// Its place in the order of posting.
    pub rank: u64,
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
    pub fn pattern(&self, class: Class) -> Pattern {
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
pub(crate) struct Posted {
    queues: [Queue; Class::COUNT],
    last_rank: u64,
}

impl Posted {
    #[inline(always)]
    pub fn of(&mut self, class: Class) -> &mut Queue {
        &mut self.queues[class.index()]
    }

    /// Describes the newest receive, without entering it.
    #[inline(always)]
    pub fn rank(&mut self, id: u32, pattern: Pattern) -> Waiting {
        self.last_rank += 1;
        let Pattern {
            tag,
            compared,
            source,
            ..
        } = pattern;
        Waiting {
            tag,
            compared,
            source,
            id,
            rank: self.last_rank,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        let waiting = self.rank(id, pattern);
        self.of(pattern.class).fresh.push(waiting);
    }

    /// Puts a receive back in its place among the others.
    pub fn restore(&mut self, waiting: Waiting, class: Class) {
        let queue = self.of(class);
        queue.hash_fresh(class);
        let rank = |other: u32| queue.hashed[other as usize].map(|other| other.rank);
        let is_later = |other| rank(other) > Some(waiting.rank);
        queue
            .chains
            .insert_in_order(waiting.pattern(class), waiting.id, is_later);
        queue.note_hashed(waiting, class);
    }

    /// Removes and returns the oldest receive that matches.
    pub fn take(&mut self, envelope: Envelope) -> Option<Waiting> {
        let queue = self.of(envelope.class);
        queue
            .search(envelope)
            .inspect(|taken| queue.note_matched(taken))
    }

    pub fn remove(&mut self, id: u32, class: Class) {
        self.of(class).remove(id, class);
    }

    /// The receives that name a source.
    pub fn naming(&mut self, source: u32) -> Vec<u32> {
        let mut found = Vec::new();
        for class in Class::ALL {
            let queue = self.of(class);
            if queue.fresh.as_slice().len() > WALKED {
                queue.hash_fresh(class);
            }
            let fresh = queue
                .fresh
                .as_slice()
                .iter()
                .filter(|one| one.source == source);
            found.extend(
                queue
                    .sources
                    .members(&source)
                    .chain(fresh.map(|one| one.id)),
            );
        }
        found
    }

    /// Each receive, with the tag that it asks for.
    pub fn tags(&self) -> impl Iterator<Item = (u32, u64)> {
        let queues = self.queues.iter();
        let all =
            queues.flat_map(|queue| queue.hashed.iter().flatten().chain(queue.fresh.as_slice()));
        all.map(|one| (one.id, one.tag))
    }

    /// The sources that receives name, some of them more than once.
    pub fn sources(&self) -> impl Iterator<Item = u32> {
        self.queues.iter().flat_map(|queue| {
            let fresh = queue
                .fresh
                .as_slice()
                .iter()
                .filter(|one| !one.is_for_anyone());
            queue.sources.keys().chain(fresh.map(|one| one.source))
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// The newest receives, oldest first. All that are hashed are older still.
    fresh: Line<Waiting>,
    hashed: Vec<Option<Waiting>>,
    chains: Chains<Pattern>,
    /// The hashed receives that name a source, by that.
    sources: Chains<u32>,
    /// How many hashed receives have each shape.
    shapes: HashMap<Shape, usize>,
    /// The highest rank that has had a message.
    newest_matched: u64,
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

    #[inline(always)]
    pub fn note_matched(&mut self, receive: &Waiting) {
        self.newest_matched = self.newest_matched.max(receive.rank);
    }

    /// Whether a receive that was posted after this one has had a message.
    pub fn has_overtaken(&self, receive: &Waiting) -> bool {
        self.newest_matched > receive.rank
    }

    /// Removes the first `count` of [`Queue::in_line`], of which the last is `newest`.
    #[inline(always)]
    pub fn advance(&mut self, count: usize, newest: Waiting) {
        self.note_matched(&newest);
        self.fresh.advance(count);
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<Waiting> {
        if self.shapes.is_empty() {
            let mut oldest = self.fresh.as_slice().iter().take(SHORT);
            match oldest.position(|one| one.matches(envelope)) {
                Some(at) => return Some(self.fresh.remove(at)),
                None if self.fresh.as_slice().len() <= SHORT => return None,
                None => {}
            }
        }
        self.hash_fresh(envelope.class);
        let shapes = self.shapes.keys();
        let candidates = shapes.filter_map(|shape| self.chains.first(&envelope.seen_as(*shape)));
        let id = candidates.min_by_key(|id| self.hashed[*id as usize].map(|hashed| hashed.rank))?;
        self.unhash(id, envelope.class)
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
        self.unhash(id, class);
    }

    fn hash_fresh(&mut self, class: Class) {
        for at in 0..self.fresh.as_slice().len() {
            let waiting = self.fresh.as_slice()[at];
            self.chains.push(waiting.pattern(class), waiting.id);
            self.note_hashed(waiting, class);
        }
        self.fresh.clear();
    }

    fn note_hashed(&mut self, waiting: Waiting, class: Class) {
        let at = waiting.id as usize;
        self.hashed.resize(self.hashed.len().max(at + 1), None);
        self.hashed[at] = Some(waiting);
        *self
            .shapes
            .entry(waiting.pattern(class).shape())
            .or_default() += 1;
        if !waiting.is_for_anyone() {
            self.sources.push(waiting.source, waiting.id);
        }
    }

    fn unhash(&mut self, id: u32, class: Class) -> Option<Waiting> {
        let waiting = self.hashed.get_mut(id as usize)?.take()?;
        let pattern = waiting.pattern(class);
        self.chains.remove(pattern, id);
        if !waiting.is_for_anyone() {
            self.sources.remove(waiting.source, id);
        }
        if let Entry::Occupied(mut count) = self.shapes.entry(pattern.shape()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some(waiting)
    }
}
