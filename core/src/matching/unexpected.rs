//! Messages that wait for a receive.

use super::list::{self, Chains, Ends, Links, NONE};
use super::{Envelope, Pattern, SHORT, Shape};

/// Shapes that have an index at once. Another one takes over the index used longest ago.
const MAX_INDEXES: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Waiting {
    envelope: Envelope,
    arrival: u64,
}

/// The oldest messages, up to `newest`, hashed for receives of one shape.
#[derive(Debug)]
struct Index {
    shape: Shape,
    chains: Chains<Pattern>,
    newest: Option<u32>,
}

#[derive(Debug, Default)]
pub(crate) struct UnexpectedQueue {
    messages: Vec<Waiting>,
    links: Links,
    ends: Ends,
    /// The one used last comes first.
    indexes: Vec<Index>,
}

impl UnexpectedQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ends.first == NONE
    }

    /// Adds the newest message.
    #[inline]
    pub fn push(&mut self, id: u32, envelope: Envelope, arrival: u64) {
        list::set(&mut self.messages, id, Waiting { envelope, arrival });
        self.links.push(&mut self.ends, id);
    }

    /// Puts a message back in its place among the others.
    pub fn restore(&mut self, id: u32, envelope: Envelope, arrival: u64) {
        list::set(&mut self.messages, id, Waiting { envelope, arrival });
        let is_later = |other| self.messages[other as usize].arrival > arrival;
        self.links.insert_in_order(&mut self.ends, id, is_later);
        for index in self
            .indexes
            .iter_mut()
            .filter(|index| index.newest.is_some_and(is_later))
        {
            index
                .chains
                .insert_in_order(envelope.seen_as(index.shape), id, is_later);
        }
    }

    /// The oldest message that matches.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<u32> {
        let oldest = self.messages.get(self.ends.first as usize)?;
        if pattern.matches(oldest.envelope) {
            return Some(self.ends.first);
        }
        self.search(pattern)
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<u32> {
        let shape = pattern.shape();
        let known = self.indexes.iter().position(|index| index.shape == shape);
        if known.is_none() {
            let mut all = self.links.iter(self.ends.first);
            let matches = |id: &u32| pattern.matches(self.messages[*id as usize].envelope);
            let found = all.by_ref().take(SHORT).find(matches);
            if found.is_some() || all.next().is_none() {
                return found;
            }
        }
        let at = known.unwrap_or_else(|| self.start_index(shape));
        self.indexes[..=at].rotate_right(1);
        let index = &mut self.indexes[0];
        let first = index
            .newest
            .map_or(self.ends.first, |id| self.links.next(id));
        for id in self.links.iter(first) {
            index
                .chains
                .push(self.messages[id as usize].envelope.seen_as(shape), id);
            index.newest = Some(id);
        }
        index.chains.first(&pattern)
    }

    fn start_index(&mut self, shape: Shape) -> usize {
        let full = self.indexes.len() == MAX_INDEXES;
        let mut chains = self
            .indexes
            .pop_if(|_| full)
            .map(|index| index.chains)
            .unwrap_or_default();
        chains.clear();
        let newest = None;
        self.indexes.push(Index {
            shape,
            chains,
            newest,
        });
        self.indexes.len() - 1
    }

    #[inline]
    pub fn remove(&mut self, id: u32) {
        let Waiting { envelope, arrival } = self.messages[id as usize];
        for index in &mut self.indexes {
            if index
                .newest
                .is_some_and(|newest| arrival <= self.messages[newest as usize].arrival)
            {
                index.chains.remove(envelope.seen_as(index.shape), id);
            }
            if index.newest == Some(id) {
                index.newest = self.links.previous(id);
            }
        }
        self.links.remove(&mut self.ends, id);
    }
}
