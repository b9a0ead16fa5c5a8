//! Messages that arrive: matching them to a receive, or holding them.

#![forbid(unsafe_code)]

use std::num::NonZero;

use tautline_hw::shared::Payload;
use tautline_transport::{PeerId, Remote};

use super::State;
use super::held::Body;
use super::inflow::{Destination, Inflow};
use super::ops::Stage;
use super::wire::{self, MAX_EAGER, MESSAGE_COST, Offence, SHORT_FRAME};
use crate::matching::Envelope;
use crate::{Error, Label, Peer};

const NO_CREDIT: Offence = "more than it had credit for";
const TOO_EAGER: Offence = "a message too long to send unasked";

impl State {
    /// Gives a whole message to its receive. False if it has none.
    #[inline(always)]
    pub(super) fn deliver(&mut self, from: Peer, label: Label, bytes: Payload<'_>) -> bool {
        let queue = self.posted.of(label.class());
        let Some(index) = queue.take(Envelope::new(from.number, label)) else {
            return false;
        };
        self.sated = queue.is_empty();
        let op = &mut self.ops[index];
        (op.peer, op.label, op.len) = (from, label, bytes.len());
        op.memory.write(0, bytes);
        self.received(index);
        true
    }

    /// Keeps a whole message that has no receive.
    pub(super) fn unexpected(
        &mut self,
        from: PeerId,
        label: Label,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (len, cost) = (payload.len(), payload.len() + MESSAGE_COST);
        if self.closing {
            self.repay(from, cost);
        } else if len <= MAX_EAGER {
            let mut bytes = self.holding.vector(len);
            payload.append_to(&mut bytes);
            self.hold(from, label, len, cost, Body::Bytes(bytes))
                .ok_or(NO_CREDIT)?;
        } else {
            return Err(TOO_EAGER);
        }
        Ok(())
    }

    pub(super) fn opened(
        &mut self,
        from: PeerId,
        mut label: Label,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (opening, first) = payload.read::<wire::Opening>().ok_or(SHORT_FRAME)?;
        label.data = opening.data.get();
        let len = opening.len.get() as usize;
        if len > MAX_EAGER {
            return Err(TOO_EAGER);
        }
        self.expect_no_inflow(from)?;
        let cost = len + MESSAGE_COST;
        let destination = if let Some(index) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.holding.next_arrival();
            self.repay(from, cost);
            self.bind(index, from, label, len, arrival);
            Destination::Message(self.ops.id(index))
        } else if self.closing {
            self.repay(from, cost);
            Destination::Nowhere
        } else {
            let body = Body::Bytes(self.holding.vector(len));
            Destination::Held(self.hold(from, label, len, cost, body).ok_or(NO_CREDIT)?)
        };
        let mut inflow = Inflow::new(destination, 0, len);
        inflow.confirm = NonZero::new(opening.confirm.get());
        self.begin_inflow(from, inflow, first)
    }

    pub(super) fn announced(
        &mut self,
        from: PeerId,
        mut label: Label,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (announcement, rest) = payload.read::<wire::Announcement>().ok_or(SHORT_FRAME)?;
        let remote = rest.read::<wire::Reachable>().map(|(at, _)| at.into());
        let (len, theirs) = (announcement.len.get() as usize, announcement.op.get());
        label.data = announcement.data.get();
        if len > isize::MAX as usize {
            return Err("a message longer than any buffer");
        }
        if let Some(index) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.holding.next_arrival();
            self.repay(from, MESSAGE_COST);
            self.bind(index, from, label, len, arrival);
            self.fetch(index, theirs, remote);
        } else if self.closing {
            self.repay(from, MESSAGE_COST);
            self.say(from, wire::DECLINED, theirs);
        } else {
            let body = Body::Announced { theirs, remote };
            self.hold(from, label, len, MESSAGE_COST, body)
                .ok_or(NO_CREDIT)?;
        }
        Ok(())
    }

    pub(super) fn say(&mut self, to: PeerId, kind: u8, word: u64) {
        if let Some(conversation) = self.peers.conversation(to) {
            conversation.say(kind, word);
            self.attend(to);
        }
    }

    /// Ties a receive to a message whose bytes are still to come.
    fn bind(&mut self, index: u32, from: PeerId, label: Label, len: usize, arrival: u64) {
        let op = &mut self.ops[index];
        (op.peer, op.label, op.len) = (self.peers.handle(from), label, len);
        (op.stage, op.transfer.arrival, op.transfer.steps) = (Stage::Filling, arrival, 1);
    }

    fn fetch(&mut self, index: u32, theirs: u64, remote: Option<Remote>) {
        let id = self.ops.id(index);
        let op = &mut self.ops[index];
        (op.stage, op.transfer.theirs, op.transfer.remote) = (Stage::Fetching, theirs, remote);
        op.transfer.missing = op.wanted();
        let from = op.peer.id();
        if let Some(conversation) = self.peers.conversation(from) {
            conversation.matched.push_back(id);
            self.attend(from);
        }
    }

    /// Gives a held message to a receive that is not in the queue.
    #[inline]
    pub(super) fn hand_over(&mut self, held: u32, index: u32) {
        let held = self.unhold(held);
        match held.body {
            Body::Bytes(bytes) => {
                let op = &mut self.ops[index];
                op.memory.write(0, bytes.as_slice().into());
                if bytes.len() == held.len {
                    (op.peer, op.label, op.len) =
                        (self.peers.handle(held.from), held.label, held.len);
                    self.received(index);
                } else {
                    self.bind(index, held.from, held.label, held.len, held.arrival);
                    self.redirect_inflow(held.from, Destination::Message(self.ops.id(index)));
                }
                self.holding.recycle(bytes);
            }
            Body::Announced { theirs, remote } => {
                self.bind(index, held.from, held.label, held.len, held.arrival);
                self.fetch(index, theirs, remote);
            }
            Body::Lost(why) => self.fail(index, why),
        }
    }

    /// The sender has given up on an announced message, or asks to.
    #[cold]
    pub(super) fn called_off(&mut self, from: PeerId, op: u64, kind: u8) {
        let recall = kind == wire::RECALL;
        let named = self.held_from(from, |held| {
            matches!(held.body, Body::Announced { theirs, .. } if theirs == op)
                && !(recall && held.claimed)
        });
        if let Some(&index) = named.first() {
            self.lose(index, Error::Withdrawn);
            if recall {
                self.say(from, wire::RETURNED, op);
            }
        } else if !recall {
            let fetching = self.ops.pending().find(|(_, ours)| {
                ours.stage == Stage::Fetching
                    && ours.peer.id() == from
                    && ours.transfer.theirs == op
            });
            if let Some((id, _)) = fetching {
                self.fail(id.index, Error::Withdrawn);
            }
        }
    }
}
