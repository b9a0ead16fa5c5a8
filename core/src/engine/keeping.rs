//! Fetching a rendezvous message into the store, with no receive of the program's.
//!
//! That frees a sender which this endpoint is itself waiting for, or whose eager message found the link
//! full, and keeps the bytes that a receive had got when it gave up.

#![forbid(unsafe_code)]

use tautline_transport::PeerId;

use super::connection::Offered;
use super::memory::Lent;
use super::ops::{OpId, Reporting, Stage, Task};
use super::state::State;
use super::stream::Destination;
use super::unexpected::{Body, Offer, Unexpected};
use super::wire;
use crate::Completion;

impl State {
    /// Gives a rendezvous message a receive of the store's, which has yet to ask for it.
    fn provide_for(&mut self, index: u32) -> Option<(OpId, Offer)> {
        let unexpected = &self.store.messages[index as usize];
        let (from, label, len) = (unexpected.from, unexpected.label, unexpected.len);
        let offer = match unexpected.body {
            Body::Rendezvous(offer) if !offer.needs_receive && self.budget.has_room_for(len) => {
                offer
            }
            _ => return None,
        };
        let bytes = Lent::Owned(self.store.zeroes(len)?.into());
        let (id, op) = self.ops.begin(
            Task::Receive,
            Stage::Fetching,
            self.peers.handle(from),
            bytes,
        );
        (op.label, op.len, op.report, op.context) = (label, len, Reporting::Store, index.into());
        let unexpected = &mut self.store.messages[index as usize];
        unexpected.body = Body::Fetching {
            by: id,
            taker: None,
        };
        unexpected.size += len;
        self.resize(from, 0, len);
        self.enlist(id.index);
        Some((id, offer))
    }

    /// Fetches as many of a peer's rendezvous messages as its share has room for. True if any.
    pub(super) fn keep_offers(&mut self, from: PeerId, stretches: bool) -> bool {
        let Some(connection) = self
            .peers
            .connection(from)
            .filter(|with| !with.offers.is_empty())
        else {
            return false;
        };
        if !(std::mem::take(&mut connection.has_new_offers) || stretches) {
            return false;
        }
        let mut waiting =
            Vec::from_iter(
                connection
                    .offers
                    .values()
                    .filter_map(|offered| match offered {
                        Offered::Unexpected(index) => Some(*index),
                        Offered::Fetching(_) => None,
                    }),
            );
        waiting.sort_unstable_by_key(|index| self.store.messages[*index as usize].arrival);
        (waiting.into_iter()).fold(false, |any, index| self.keep_offer(index, stretches) | any)
    }

    /// Fetches one of them, if its peer's share has room. True if it does.
    pub(super) fn keep_offer(&mut self, index: u32, stretches: bool) -> bool {
        let Unexpected { from, len, .. } = self.store.messages[index as usize];
        let fits = (self.budget).has_share_for(self.peers.at(from).held, len, stretches);
        let kept = fits.then(|| self.provide_for(index)).flatten();
        kept.map(|(id, offer)| self.fetch(id.index, offer))
            .is_some()
    }

    /// Has the store go on with the message that a receive was fetching, if there is room.
    pub(super) fn take_over(&mut self, receive: OpId, index: u32) {
        let op = &self.ops[receive.index];
        let (from, theirs, attempt) = (op.peer.id(), op.transfer.theirs, op.transfer.attempt);
        let (missing, carries_on) = (
            op.transfer.missing,
            op.transfer.fills_in_order && op.wanted() == op.len,
        );
        match self.provide_for(index) {
            Some((id, _)) if carries_on => {
                let in_part = self.divert_inflow(from, receive, Destination::Part(id));
                let op = &mut self.ops[id.index];
                (op.transfer.theirs, op.transfer.attempt, op.transfer.missing) =
                    (theirs, attempt, missing);
                let (into, arrived) = (
                    op.memory.unbroken(),
                    (op.len - missing).saturating_add(in_part),
                );
                self.ops[receive.index].memory.copy_to(into.take(arrived));
                self.peers
                    .connection(from)
                    .map(|with| with.offers.insert(theirs, Offered::Fetching(id)));
            }
            kept => {
                self.divert_inflow(from, receive, Destination::Nowhere);
                if attempt != 0 {
                    self.say(from, wire::STOP, theirs);
                }
                if let Some((id, offer)) = kept {
                    self.fetch(id.index, offer);
                }
            }
        }
    }

    /// The store's own receive has ended.
    pub(super) fn kept(&mut self, index: u32, id: OpId, completion: Completion) {
        let Some(unexpected) = self.store.messages.get_mut(index as usize) else {
            return;
        };
        let taker = match unexpected.body {
            Body::Fetching { by, taker } if by == id => taker,
            _ => return,
        };
        if let Err(why) = completion.result {
            return self.lose(index, why);
        }
        (unexpected.body, unexpected.is_lagging) =
            (Body::Bytes(completion.buffer.into_vec()), false);
        if let Some(taker) = taker
            && let Body::Bytes(bytes) = self.take_out(index).body
        {
            self.ops[taker.index]
                .memory
                .write(0, bytes.as_slice().into());
            self.store.recycle(bytes);
            self.end(taker.index);
        }
    }
}
