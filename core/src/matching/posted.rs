//! Receives that wait for a message.

use super::hashed::Hashed;
use super::{Envelope, Pattern, SHORT, Waiting};
use crate::line::Line;
use crate::message::Class;

/// Up to this many receives are walked to find one source's. More are hashed, once.
const WALKED: usize = 64;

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
        Waiting::new(id, pattern, self.last_rank)
    }

    #[inline(always)]
    pub fn push(&mut self, id: u32, pattern: Pattern) {
        let waiting = self.rank(id, pattern);
        self.of(pattern.class).fresh.push(waiting);
    }

    /// Notes that the newest receive has found its message waiting.
    #[inline(always)]
    pub fn note_late(&mut self, class: Class) {
        self.last_rank += 1;
        self.of(class).newest_matched = self.last_rank;
    }

    /// Puts a receive back in its place among the others.
    pub fn restore(&mut self, waiting: Waiting, class: Class) {
        let queue = self.of(class);
        queue.hash_fresh(class);
        queue.hashed.restore(waiting, class);
    }

    /// Removes and returns the oldest receive that matches.
    #[inline(always)]
    pub fn take(&mut self, envelope: Envelope) -> Option<Waiting> {
        let queue = self.of(envelope.class);
        let waiting = match queue.first() {
            Some(first) if first.matches(envelope) => {
                queue.advance(1);
                return Some(first);
            }
            None if queue.hashed.is_empty() => return None,
            None if queue.fresh.is_empty() => queue.hashed.take(envelope)?,
            _ => queue.search(envelope)?,
        };
        queue.note_matched(&waiting);
        Some(waiting)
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
            found.extend(queue.hashed.naming(source).chain(fresh.map(|one| one.id)));
        }
        found
    }

    /// Each receive, with the tag that it asks for.
    pub fn tags(&self) -> impl Iterator<Item = (u32, u64)> {
        let queues = self.queues.iter();
        let all = queues.flat_map(|queue| queue.hashed.iter().chain(queue.fresh.as_slice()));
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
            queue.hashed.sources().chain(fresh.map(|one| one.source))
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// The newest receives, oldest first. All that are hashed are older still.
    fresh: Line<Waiting>,
    hashed: Hashed,
    /// The highest rank that has had a message.
    newest_matched: u64,
}

impl Queue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.hashed.is_empty()
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fresh.has_room()
    }

    /// The receive that a message must try first, unless finding that takes a search.
    #[inline(always)]
    pub fn first(&self) -> Option<Waiting> {
        self.fresh.front().filter(|_| self.hashed.is_empty())
    }

    #[inline(always)]
    pub fn note_matched(&mut self, receive: &Waiting) {
        self.newest_matched = self.newest_matched.max(receive.rank);
    }

    /// Whether a receive that was posted after this one has had a message.
    pub fn has_overtaken(&self, receive: &Waiting) -> bool {
        self.newest_matched > receive.rank
    }

    /// The receives that messages must try first, in order. Empty if that takes a search.
    #[inline(always)]
    pub fn in_line(&self) -> &[Waiting] {
        if self.hashed.is_empty() {
            self.fresh.as_slice()
        } else {
            &[]
        }
    }

    /// Removes the first `count` of [`Queue::in_line`], which have had messages.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.newest_matched = self.newest_matched.max(self.fresh.get(count - 1).rank);
        self.fresh.advance(count);
    }

    #[inline(never)]
    fn search(&mut self, envelope: Envelope) -> Option<Waiting> {
        if !self.fresh.is_empty() {
            let fresh = self.fresh.as_slice();
            if self.hashed.is_empty() {
                match fresh
                    .iter()
                    .take(SHORT)
                    .position(|one| one.matches(envelope))
                {
                    Some(at) => return Some(self.fresh.remove(at)),
                    None if fresh.len() <= SHORT => return None,
                    None => {}
                }
            }
            self.hash_fresh(envelope.class);
        }
        self.hashed.take(envelope)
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
        self.hashed.remove(id, class);
    }

    #[inline(never)]
    fn hash_fresh(&mut self, class: Class) {
        self.hashed.extend(self.fresh.as_slice(), class);
        self.fresh.clear();
    }
}
