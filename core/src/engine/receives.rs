//! Posting receives, and looking at unexpected messages.

#![forbid(unsafe_code)]

use tautline_transport::Transport;

use super::Engine;
use super::memory::Lent;
use super::ops::{OpId, Stage, Task};
use super::unexpected::UnexpectedId;
use crate::{Error, Filter, Message, Peer, Result};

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
