//! Ending operations early: cancelling, abandoning and closing.

#![forbid(unsafe_code)]

use tautline_transport::Transport;

use super::ops::{OpId, Stage};
use super::state::State;
use super::stream::Destination;
use super::unexpected::Body;
use super::{Engine, OWN, wire};
use crate::{Error, Peer, Stall};

impl State {
    /// Fails an operation that may be in its connection's queues. It stays there for now, since
    /// finding it would take as long as they are.
    pub(super) fn fail_queued(&mut self, id: OpId, why: Error) {
        let peer = self.ops[id.index].peer.id();
        self.fail(id.index, why);
        let Some(connection) = self.peers.connection(peer) else {
            return;
        };
        connection.ended_in_queues += 1;
        let sweeps =
            connection.ended_in_queues > (connection.outbox.len() + connection.requests.len()) / 2;
        for queue in [&mut connection.outbox, &mut connection.requests] {
            if sweeps {
                queue.retain(|id| self.ops.is_queued(*id));
                connection.ended_in_queues = 0;
            }
            self.ops.skip_ended(queue);
        }
        self.attend(peer);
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
            (Stage::Posted, _) => state.unpost(id.index, Error::Cancelled),
            (Stage::Queued, _) if !op.transfer.has_begun => state.fail_queued(id, Error::Cancelled),
            (Stage::Rendezvous, peer) => {
                state.say(peer, wire::RECALL, id.into());
                return false;
            }
            _ => return false,
        }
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
        if let Some(op) = self.state.ops.get(id) {
            op.transfer.rematch = None;
        }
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
            (Stage::Posted | Stage::Watching, _) => state.unpost(id.index, why),
            (Stage::Filling | Stage::Fetching | Stage::Claiming, _) => {
                state.unmatch(id.index);
            }
            (stage, peer) => {
                if stage == Stage::Rendezvous {
                    state.say(peer, wire::WITHDRAW, id.into());
                }
                let why = match why {
                    Error::Deadlock(_) => why,
                    _ if matches!(stage, Stage::Queued | Stage::Streaming) && !has_begun => {
                        Error::TimedOut(Stall::Unsent)
                    }
                    _ => unanswered,
                };
                state.fail_queued(id, why);
            }
        }
        self.deregister_finished();
        #[cfg(feature = "cuda")]
        self.state.hurry_on_device(id);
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
        state.unpack();
        state.closing = true;
        for index in 0..state.ops.capacity() as u32 {
            state.ops[index].transfer.rematch = None;
            if matches!(state.ops[index].stage, Stage::Posted | Stage::Watching) {
                state.unpost(index, Error::Cancelled);
            }
        }
        for index in Vec::from_iter(state.store.messages.iter().map(|(index, _)| index as u32)) {
            let unexpected = state.take_out(index);
            match unexpected.body {
                Body::Rendezvous(offer) => state.say(unexpected.from, wire::DECLINED, offer.theirs),
                Body::Bytes(bytes) if bytes.len() < unexpected.len => {
                    state.redirect_inflow(unexpected.from, Destination::Nowhere);
                }
                Body::Fetching {
                    taker: Some(taker), ..
                } => state.fail(taker.index, Error::Cancelled),
                _ => {}
            }
        }
        state.attend(OWN);
    }
}
