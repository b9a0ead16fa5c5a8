//! Ending operations early: cancelling, abandoning and closing.

#![forbid(unsafe_code)]

use tautline_transport::Transport;

use super::ops::{OpId, Stage};
use super::state::State;
use super::stream::Destination;
use super::unexpected::{Body, Unexpected};
use super::{Engine, OWN, wire};
use crate::matching::Envelope;
use crate::{Error, Peer, Stall};

impl State {
    pub(super) fn dequeue(&mut self, id: OpId) {
        if let Some(connection) = self.peers.connection(self.ops[id.index].peer.id()) {
            connection.outbox.retain(|other| *other != id);
            connection.requests.retain(|other| *other != id);
            self.attend(self.ops[id.index].peer.id());
        }
    }

    /// Takes a message back from the receive that had matched it, so that it is not lost.
    fn unmatch(&mut self, index: u32) {
        let op = &self.ops[index];
        let (from, label, len, arrival) = (op.peer.id(), op.label, op.len, op.transfer.arrival);
        let arrived = self
            .peers
            .connection(from)
            .and_then(|with| with.inflow)
            .map_or(0, |flow| flow.offset);
        let filling = op.stage == Stage::Filling;
        let body = if !filling {
            Body::Rendezvous {
                theirs: op.transfer.theirs,
                remote: op.transfer.remote,
            }
        } else if arrived <= op.memory.len() {
            let mut bytes = self.store.vector(len);
            op.memory.gather(arrived, &mut bytes);
            Body::Bytes(bytes)
        } else {
            // The buffer is full, so the receive is as complete as it will ever be.
            return self.end(index);
        };
        let unexpected = self.store(Unexpected {
            from,
            label,
            len,
            cost: 0,
            arrival,
            claimed: false,
            body,
        });
        if filling {
            self.redirect_inflow(from, Destination::Unexpected(unexpected));
        }
        let envelope = Envelope::new(from.0, label);
        self.store.queue.restore(unexpected, envelope, arrival);
        self.fail(index, Error::TimedOut(Stall::Waiting));
        if let Some(other) = self.posted.take(envelope) {
            self.hand_over(unexpected, other);
        }
    }
}

impl<T: Transport> Engine<T> {
    /// True if the operation is certain to end as cancelled.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let state = &mut self.state;
        let Some(op) = state.ops.get(id) else {
            return false;
        };
        match (op.stage, op.peer.id()) {
            (Stage::Posted, _) => state.posted.remove(id.index, state.ops[id.index].class),
            (Stage::Queued, _) if !op.transfer.has_begun => state.dequeue(id),
            (Stage::Rendezvous, peer) => {
                state.say(peer, wire::RECALL, id.into());
                return false;
            }
            _ => return false,
        }
        state.fail(id.index, Error::Cancelled);
        self.deregister_finished();
        true
    }

    /// The peer whose device is working on an operation's memory.
    pub fn copying_with(&mut self, id: OpId) -> Option<Peer> {
        let op = self.state.ops.get(id)?;
        (op.transfer.in_flight > 0).then_some(op.peer)
    }

    /// Ends an operation now, whatever that takes, because its memory is about to go.
    #[cold]
    pub fn abandon(&mut self, id: OpId, why: Error) {
        if let Some(peer) = self.copying_with(id) {
            self.disconnect(
                peer,
                "its device did not finish an operation that had timed out",
            );
        }
        let state = &mut self.state;
        let Some(op) = state.ops.get(id) else {
            return;
        };
        let (unanswered, has_begun) = (Error::TimedOut(Stall::Unanswered), op.transfer.has_begun);
        match (op.stage, op.peer.id()) {
            (Stage::Free | Stage::Done | Stage::Ending, _) => {}
            (Stage::Posted, _) => {
                state.posted.remove(id.index, state.ops[id.index].class);
                state.fail(id.index, why);
            }
            (Stage::Filling | Stage::Fetching, _) => state.unmatch(id.index),
            (stage, peer) => {
                if stage == Stage::Rendezvous {
                    state.say(peer, wire::WITHDRAW, id.into());
                }
                state.dequeue(id);
                let unsent = matches!(stage, Stage::Queued | Stage::Streaming) && !has_begun;
                state.fail(
                    id.index,
                    if unsent {
                        Error::TimedOut(Stall::Unsent)
                    } else {
                        unanswered
                    },
                );
            }
        }
        self.deregister_finished();
        self.serve();
    }

    /// Moves an operation on before its caller has learnt its name. If a log subscriber or a
    /// provider panics meanwhile, nobody else could make it let go of borrowed memory.
    #[inline(always)]
    pub(super) fn starting(&mut self, index: u32, work: impl FnOnce(&mut Self)) {
        struct Unwinding<'a, T: Transport>(&'a mut Engine<T>, u32);
        impl<T: Transport> Drop for Unwinding<'_, T> {
            fn drop(&mut self) {
                self.0
                    .abandon(self.0.state.ops.id(self.1), Error::Cancelled);
            }
        }
        let guard = Unwinding(self, index);
        work(guard.0);
        std::mem::forget(guard);
    }

    /// Stops receiving, so that peers who wait for this endpoint do not keep it from closing.
    pub fn begin_closing(&mut self) {
        let state = &mut self.state;
        state.closing = true;
        let posted = state
            .ops
            .pending()
            .filter(|(_, op)| op.stage == Stage::Posted);
        for id in posted.map(|(id, _)| id).collect::<Vec<_>>() {
            state.posted.remove(id.index, state.ops[id.index].class);
            state.fail(id.index, Error::Cancelled);
        }
        for index in state
            .store
            .messages
            .iter()
            .map(|(index, _)| index as u32)
            .collect::<Vec<_>>()
        {
            let unexpected = state.unhold(index);
            match unexpected.body {
                Body::Rendezvous { theirs, .. } => {
                    state.say(unexpected.from, wire::DECLINED, theirs)
                }
                Body::Bytes(bytes) if bytes.len() < unexpected.len => {
                    state.redirect_inflow(unexpected.from, Destination::Nowhere)
                }
                _ => {}
            }
        }
        state.attend(OWN);
    }
}
