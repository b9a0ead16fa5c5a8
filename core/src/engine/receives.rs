//! Posting receives, and looking at unexpected messages.

#![forbid(unsafe_code)]

use tautline_transport::{PeerId, Transport};

use super::Engine;
use super::memory::Lent;
use super::ops::{OpId, Stage, Task};
use super::state::State;
use super::unexpected::UnexpectedId;
use crate::engine::unexpected::{Body, Unexpected};
use crate::matching::{Envelope, Pattern};
use crate::{Error, Filter, Label, Message, Peer, Result};

impl<T: Transport> Engine<T> {
    #[inline(always)]
    pub fn post_receive(&mut self, filter: Filter, lent: Lent<'_>) -> OpId {
        let state = &mut self.state;
        let source = filter.source;
        let is_watched = source == Peer::ANY || state.peers.talking_to(source).is_some();
        let has_room = state.ops.has_room() && state.posted.of(filter.class).has_room();
        if !(is_watched && has_room && state.store.queue.is_empty()) {
            std::hint::cold_path();
            return self.post_in_full(filter.behind_barrier(), lent.behind_barrier());
        }
        let (id, op) = state.ops.begin(Task::Receive, Stage::Posted, source, lent);
        op.class = filter.class;
        state.posted.push(id.index, filter.into());
        id
    }

    #[inline(never)]
    fn post_in_full(&mut self, filter: Filter, lent: Lent<'_>) -> OpId {
        let ops = &mut self.state.ops;
        let (id, op) = ops.begin(Task::Receive, Stage::Posted, filter.source, lent);
        op.class = filter.class;
        let index = id.index;
        let unexpected = self
            .check_source(filter.source)
            .map(|()| self.state.store.queue.find(filter.into()));
        match unexpected {
            Ok(Some(unexpected)) => self.take_unexpected(unexpected, index),
            _ => match unexpected.and_then(|_| self.watch_source(filter.source)) {
                Ok(()) => self.state.posted.push(index, filter.into()),
                Err(error) => self.state.fail(index, error),
            },
        }
        id
    }

    #[inline]
    fn check_source(&mut self, source: Peer) -> Result<()> {
        match source {
            Peer::ANY => Ok(()),
            _ => self.state.peers.entry(source).map(drop),
        }
    }

    /// Only a connection can tell us that the peer we wait for has gone.
    fn watch_source(&mut self, source: Peer) -> Result<()> {
        match source {
            Peer::ANY => Ok(()),
            _ => self.ensure_connected(source).map(drop),
        }
    }

    /// The sender may be waiting for our answer or our credit, and the program may not poll soon.
    #[inline]
    fn take_unexpected(&mut self, unexpected: u32, index: u32) {
        let from = self.state.store.messages[unexpected as usize].from;
        self.state.hand_over(unexpected, index);
        if self
            .state
            .peers
            .connection(from)
            .is_some_and(|with| with.attended)
        {
            self.starting(index, |engine| _ = engine.serve());
        }
    }

    pub fn post_claimed(&mut self, claim: &UnexpectedId, lent: Lent<'_>) -> OpId {
        let (id, _) = self
            .state
            .ops
            .begin(Task::Receive, Stage::Filling, Peer::ANY, lent);
        match self.state.claimed(claim) {
            Some(unexpected) => self.take_unexpected(unexpected, id.index),
            None => self.state.fail(
                id.index,
                Error::Invalid("this claim belongs to another endpoint"),
            ),
        }
        id
    }

    /// Fails if nothing matches and the one peer that could send it is gone.
    pub fn look(&mut self, filter: Filter, claim: bool) -> Result<Option<(Message, UnexpectedId)>> {
        self.check_source(filter.source)?;
        match self.state.look(filter.into(), claim) {
            None => self.watch_source(filter.source).map(|()| None),
            found => Ok(found),
        }
    }
}

impl State {
    /// Stores a message, without entering it in the queue.
    #[inline]
    pub(super) fn store(&mut self, unexpected: Unexpected) -> u32 {
        self.peers.at(unexpected.from).messages += 1;
        if let Some(connection) = self.peers.connection(unexpected.from) {
            connection.unexpected += unexpected.cost;
        }
        self.store.messages.insert(unexpected) as u32
    }

    /// Stores the newest message. `None` if its sender had no credit for it.
    #[inline]
    pub(super) fn store_unexpected(
        &mut self,
        from: PeerId,
        label: Label,
        len: usize,
        cost: usize,
        body: Body,
    ) -> Option<u32> {
        if self.peers.connection(from)?.unexpected + cost > self.credit_limit {
            return None;
        }
        let (arrival, claimed) = (self.store.next_arrival(), false);
        let index = self.store(Unexpected {
            from,
            label,
            len,
            cost,
            arrival,
            claimed,
            body,
        });
        self.store
            .queue
            .push(index, Envelope::new(from.0, label), arrival);
        self.counters.unexpected += 1;
        // The sender's first credit is only a part of what it may have.
        self.repay(from, 0);
        Some(index)
    }

    /// Takes a message out, and gives its credit back.
    #[inline]
    pub(super) fn unhold(&mut self, index: u32) -> Unexpected {
        let unexpected = self.store.messages.remove(index as usize);
        if !unexpected.claimed {
            self.store.queue.remove(index);
        }
        self.peers.at(unexpected.from).messages -= 1;
        match self.peers.connection(unexpected.from) {
            Some(connection) => connection.unexpected -= unexpected.cost,
            None => self.store.orphaned -= unexpected.cost,
        }
        self.repay(unexpected.from, unexpected.cost);
        unexpected
    }

    /// Drops a message that can no longer be completed. A claim on it keeps the reason.
    #[cold]
    pub(super) fn lose(&mut self, index: u32, why: Error) {
        match &mut self.store.messages[index as usize] {
            unexpected if unexpected.claimed => unexpected.body = Body::Lost(why),
            _ => drop(self.unhold(index)),
        }
    }

    #[inline]
    pub(super) fn repay(&mut self, to: PeerId, cost: usize) {
        if self.peers.connection(to).is_some_and(|with| with.owe(cost)) {
            self.attend(to);
        }
    }

    /// The numbers of the messages from one peer that `wanted` picks.
    pub(super) fn unexpected_from(
        &self,
        from: PeerId,
        wanted: impl Fn(&Unexpected) -> bool,
    ) -> Vec<u32> {
        let all = self.store.messages.iter();
        let picked = all.filter(|(_, unexpected)| unexpected.from == from && wanted(unexpected));
        picked.map(|(index, _)| index as u32).collect()
    }

    /// Describes the oldest message that matches, and with `claim` takes it out of matching.
    pub(super) fn look(
        &mut self,
        pattern: Pattern,
        claim: bool,
    ) -> Option<(Message, UnexpectedId)> {
        let index = self.store.queue.find(pattern)?;
        let unexpected = &mut self.store.messages[index as usize];
        if claim {
            unexpected.claimed = true;
            self.store.queue.remove(index);
        }
        let message = unexpected
            .label
            .describe(self.peers.handle(unexpected.from), unexpected.len);
        let arrival = unexpected.arrival;
        Some((message, UnexpectedId { index, arrival }))
    }

    pub(super) fn claimed(&self, id: &UnexpectedId) -> Option<u32> {
        let unexpected = self.store.messages.get(id.index as usize)?;
        (unexpected.claimed && unexpected.arrival == id.arrival).then_some(id.index)
    }
}
