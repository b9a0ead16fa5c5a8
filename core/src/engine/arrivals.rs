//! Messages that arrive: matching them to a receive, or holding them.

#![forbid(unsafe_code)]

use std::num::NonZero;

use tautline_hw::shared::SourceBuf;
use tautline_transport::{PeerId, Received};

use super::connection::Offered;
use super::ops::{Rematch, Stage};
use super::state::{Bound, State};
use super::stream::{Destination, Inflow};
use super::unexpected::{Body, Offer};
use super::wire::{self, MAX_EAGER, MESSAGE_COST, SHORT_FRAME, Violation};
use crate::matching::{Envelope, Waiting};
use crate::{Error, Label};

const TOO_EAGER: Violation = "a message too long to send unasked";

impl State {
    /// Stores a whole message that has no receive.
    pub(super) fn unexpected(
        &mut self,
        from: PeerId,
        frame: Received<'_>,
    ) -> Result<(), Violation> {
        let (label, payload) = wire::open_whole(frame).ok_or(SHORT_FRAME)?;
        let (len, cost) = (payload.len(), payload.len() + MESSAGE_COST);
        if self.closing {
            self.repay(from, cost);
        } else if len > MAX_EAGER {
            return Err(TOO_EAGER);
        } else if let Some(mut bytes) = self.room_for(from, len) {
            payload.append_to(&mut bytes);
            self.store_unexpected(from, label, len, cost, Body::Bytes(bytes))?;
        }
        Ok(())
    }

    pub(super) fn opened(
        &mut self,
        from: PeerId,
        mut label: Label,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (opening, first) = payload.read::<wire::Opening>().ok_or(SHORT_FRAME)?;
        label.data = opening.data.get();
        let len = opening.len.get() as usize;
        if len > MAX_EAGER {
            return Err(TOO_EAGER);
        }
        self.expect_no_inflow(from)?;
        let cost = len + MESSAGE_COST;
        let destination = if let Some(waiting) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.store.next_arrival();
            self.repay(from, cost);
            self.bind(waiting, true, (from, label, len, arrival));
            Destination::Message(self.ops.id(waiting.id))
        } else if self.closing {
            self.repay(from, cost);
            Destination::Nowhere
        } else if let Some(bytes) = self.room_for(from, len) {
            Destination::Unexpected(self.store_unexpected(
                from,
                label,
                len,
                cost,
                Body::Bytes(bytes),
            )?)
        } else {
            return Ok(());
        };
        let mut inflow = Inflow::new(destination, 0, len);
        inflow.confirm = NonZero::new(opening.confirm.get());
        self.begin_inflow(from, inflow, first)
    }

    pub(super) fn got_rts(
        &mut self,
        from: PeerId,
        mut label: Label,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (rts, rest) = payload.read::<wire::Rts>().ok_or(SHORT_FRAME)?;
        let remote = rest.read::<wire::Reachable>().map(|(at, _)| at.into());
        let (len, theirs) = (rts.len.get() as usize, rts.op.get());
        label.data = rts.data.get();
        if len > isize::MAX as usize {
            return Err("a message longer than any buffer");
        }
        if theirs == 0
            || self
                .peers
                .connection(from)
                .is_some_and(|with| with.offers.contains_key(&theirs))
        {
            return Err("two messages of one name");
        }
        let offer = Offer {
            theirs,
            remote,
            needs_receive: rts.needs_receive != 0,
        };
        if let Some(waiting) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.store.next_arrival();
            self.repay(from, MESSAGE_COST);
            self.bind(waiting, true, (from, label, len, arrival));
            self.fetch(waiting.id, offer);
        } else if self.closing {
            self.repay(from, MESSAGE_COST);
            self.say(from, wire::DECLINED, theirs);
        } else if self.budget.is_exhausted() {
            self.turn_away(from);
        } else {
            let body = Body::Rendezvous(offer);
            let index = self.store_unexpected(from, label, len, MESSAGE_COST, body)?;
            if rts.is_eager != 0 {
                self.keep_offer(index, false);
            }
        }
        Ok(())
    }

    pub(super) fn say(&mut self, to: PeerId, kind: u8, word: u64) {
        if let Some(connection) = self.peers.connection(to) {
            connection.say(kind, word);
            self.attend(to);
        }
    }

    /// Counts a message as matched, and says how many of its sender's have been.
    #[inline]
    fn count_matched(&mut self, from: PeerId, len: usize) -> u64 {
        self.peers.connection(from).map_or(0, |with| {
            with.traffic.bytes_received = with.traffic.bytes_received.wrapping_add(len as u64);
            with.traffic.messages_received += 1;
            with.traffic.messages_received
        })
    }

    /// Ties a receive to a message whose bytes are still to come.
    fn bind(
        &mut self,
        waiting: Waiting,
        is_reposted: bool,
        (from, label, len, arrival): (PeerId, Label, usize, u64),
    ) {
        let place = self.count_matched(from, len);
        let op = &mut self.ops[waiting.id];
        (op.peer, op.label, op.len, op.stage) =
            (self.peers.handle(from), label, len, Stage::Filling);
        (op.arrival, op.transfer.place, op.transfer.steps) = (arrival, place, 1);
        if waiting.is_for_anyone() {
            op.transfer.rematch = Some(Rematch {
                waiting,
                is_reposted,
            });
            let (id, steps, times) = (op.id(waiting.id), 1, None);
            self.note_bound(Bound {
                id,
                arrival,
                steps,
                times,
            });
        }
        self.enlist(waiting.id);
    }

    pub(super) fn fetch(&mut self, index: u32, offer: Offer) {
        let op = &mut self.ops[index];
        (op.stage, op.transfer.missing) = (Stage::Fetching, op.wanted());
        Offer {
            theirs: op.transfer.theirs,
            remote: op.transfer.remote,
            needs_receive: op.transfer.needs_receive,
        } = offer;
        let (id, from) = (op.id(index), op.peer.id());
        if let Some(connection) = self.peers.connection(from) {
            connection
                .offers
                .insert(offer.theirs, Offered::Fetching(id));
            connection.matched.push_back(id);
            self.attend(from);
        }
    }

    /// Gives an unexpected message to a receive that is not in the queue. See [`Rematch::is_reposted`].
    #[inline]
    pub(super) fn hand_over(&mut self, index: u32, waiting: Waiting, is_reposted: bool) {
        let (id, unexpected) = (
            self.ops.id(waiting.id),
            &mut self.store.messages[index as usize],
        );
        let (from, label, len) = (unexpected.from, unexpected.label, unexpected.len);
        let message = (from, label, len, unexpected.arrival);
        self.posted.of(label.class()).note_matched(&waiting);
        if let Body::Fetching { taker, .. } = &mut unexpected.body {
            *taker = Some(id);
            if !std::mem::replace(&mut unexpected.claimed, true) {
                self.store.queue.remove(index);
            }
            self.bind(waiting, is_reposted, message);
            let op = &mut self.ops[id.index];
            return (op.stage, op.transfer.theirs) = (Stage::Claiming, index.into());
        }
        match self.take_out(index).body {
            Body::Bytes(bytes) => {
                let op = &mut self.ops[id.index];
                op.memory.write(0, bytes.as_slice().into());
                if bytes.len() == len {
                    (op.peer, op.label, op.len) = (self.peers.handle(from), label, len);
                    op.arrival = message.3;
                    self.count_matched(from, len);
                    self.received(id.index);
                } else {
                    self.bind(waiting, is_reposted, message);
                    self.redirect_inflow(from, Destination::Message(id));
                }
                self.store.recycle(bytes);
            }
            Body::Rendezvous(offer) => {
                self.bind(waiting, is_reposted, message);
                self.fetch(id.index, offer);
            }
            Body::Lost(why) => self.fail(id.index, why),
            Body::Fetching { .. } => {}
        }
    }

    /// The sender has given up on a rendezvous message, or asks to.
    #[cold]
    pub(super) fn called_off(&mut self, from: PeerId, send: u64, kind: u8) {
        let recall = kind == wire::RECALL;
        match self
            .peers
            .connection(from)
            .and_then(|with| with.offers.get(&send).copied())
        {
            Some(Offered::Unexpected(index))
                if !(recall && self.store.messages[index as usize].claimed) =>
            {
                self.lose(index, Error::Withdrawn);
                if recall {
                    self.say(from, wire::RETURNED, send);
                }
            }
            Some(Offered::Fetching(id))
                if !recall && self.ops[id.index].stage == Stage::Fetching =>
            {
                self.fail(id.index, Error::Withdrawn);
            }
            _ => {}
        }
    }
}
