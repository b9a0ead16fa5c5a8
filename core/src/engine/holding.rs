//! Putting unexpected messages into the store and taking them out, with their credit and memory.

#![forbid(unsafe_code)]

use tautline_transport::Sink;
use tautline_transport::{Loss, LossKind, PeerId};

use super::connection::Offered;
use super::state::State;
use super::unexpected::{Body, Unexpected, UnexpectedId};
use super::wire::{self, MESSAGE_COST, Violation};
use crate::matching::{Envelope, Pattern};
use crate::{Error, Label, Message};

impl State {
    /// Stores a message, without entering it in the queue or its peer's list.
    #[inline]
    fn hold(&mut self, unexpected: Unexpected) -> u32 {
        let (from, index) = (unexpected.from, self.store.messages.vacant_key() as u32);
        self.peers.at(from).messages += 1;
        self.resize(from, 0, unexpected.size);
        self.budget.uncovered -= unexpected.cost;
        if let (Body::Rendezvous(offer), Some(connection)) =
            (&unexpected.body, self.peers.connection(from))
        {
            connection
                .offers
                .insert(offer.theirs, Offered::Unexpected(index));
            connection.has_new_offers = true;
        }
        self.store.messages.insert(unexpected) as u32
    }

    /// Counts a change in the memory that a peer's messages take, as far as no credit covers it.
    #[inline]
    pub(super) fn resize(&mut self, from: PeerId, before: usize, after: usize) {
        for sum in [
            &mut self.peers.at(from).held,
            &mut self.budget.held,
            &mut self.budget.uncovered,
        ] {
            *sum = *sum + after - before;
        }
        self.store.note_size(self.budget.held);
    }

    /// Moves the overflow's messages into the store.
    #[inline(always)]
    pub fn unpack(&mut self) {
        if !self.overflow.is_empty() {
            self.unpack_all();
        }
    }

    #[inline(never)]
    fn unpack_all(&mut self) {
        while let Some(packed) = self.overflow.pop() {
            let (from, bytes) = (packed.from(), self.overflow.bytes(&packed));
            let len = bytes.len();
            let Some(mut copy) = self.store.vector(len) else {
                self.turn_away(from);
                continue;
            };
            copy.extend_from_slice(bytes);
            let message = (from, packed.label(), len, packed.arrival);
            if let Err(violation) = self.enter(message, len + MESSAGE_COST, Body::Bytes(copy)) {
                self.lost(from, Loss::misbehaved(violation));
            }
        }
    }

    /// Stores the newest message, which `cost` of its sender's credit pays for.
    pub(super) fn store_unexpected(
        &mut self,
        from: PeerId,
        label: Label,
        len: usize,
        cost: usize,
        body: Body,
    ) -> Result<u32, Violation> {
        self.unpack();
        self.counters.unexpected += 1;
        let arrival = self.store.next_arrival();
        self.enter((from, label, len, arrival), cost, body)
    }

    #[inline]
    fn enter(
        &mut self,
        (from, label, len, arrival): (PeerId, Label, usize, u64),
        cost: usize,
        body: Body,
    ) -> Result<u32, Violation> {
        let connection = self.peers.connection(from);
        let connection =
            connection.filter(|with| with.allowance.used + cost <= with.allowance.whole);
        let connection = connection.ok_or("more than it had credit for")?;
        let allowance = &mut connection.allowance;
        allowance.used += cost;
        if allowance.used > allowance.whole / 2 {
            let more = self.budget.widen(allowance, false);
            if connection.give_credit(more) {
                self.attend(from);
            }
        }
        let (size, claimed, is_lagging) = (cost, false, false);
        let index = self.hold(Unexpected {
            from,
            label,
            len,
            cost,
            size,
            arrival,
            claimed,
            is_lagging,
            body,
        });
        self.store
            .links
            .push(&mut self.peers.at(from).unexpected, index);
        let envelope = Envelope::new(from.0, label);
        self.store.queue.push(index, envelope, arrival);
        self.tell_watcher(envelope, label, len);
        Ok(index)
    }

    /// Stores a message that a receive has given back, in its place among its peer's. It is claimed.
    pub(super) fn store_again(
        &mut self,
        from: PeerId,
        label: Label,
        len: usize,
        arrival: u64,
        body: Body,
    ) -> u32 {
        self.unpack();
        let size = MESSAGE_COST + if let Body::Bytes(_) = body { len } else { 0 };
        let (cost, claimed, is_lagging) = (0, true, true);
        let index = self.hold(Unexpected {
            from,
            label,
            len,
            cost,
            size,
            arrival,
            claimed,
            is_lagging,
            body,
        });
        let is_later = |other| self.store.messages[other as usize].arrival > arrival;
        self.store
            .links
            .insert_in_order(&mut self.peers.at(from).unexpected, index, is_later);
        index
    }

    /// Lets a claimed message be matched again: by whatever `first` does, and then by posted receives.
    pub(super) fn unclaim(&mut self, index: u32, first: impl FnOnce(&mut Self)) {
        let unexpected = &mut self.store.messages[index as usize];
        unexpected.claimed = false;
        let Unexpected {
            label,
            len,
            arrival,
            ..
        } = *unexpected;
        let envelope = unexpected.envelope();
        self.store.queue.restore(index, envelope, arrival);
        first(self);
        if self
            .store
            .messages
            .get(index as usize)
            .is_some_and(|it| it.arrival == arrival && !it.claimed)
        {
            match self.posted.take(envelope) {
                Some(waiting) => self.hand_over(index, waiting, true),
                None => self.tell_watcher(envelope, label, len),
            }
        }
    }

    /// Room for an eager message. If there is none, its sender's connection ends.
    #[inline]
    pub(super) fn room_for(&mut self, from: PeerId, len: usize) -> Option<Vec<u8>> {
        let room = (!self.budget.is_exhausted())
            .then(|| self.store.vector(len))
            .flatten();
        if room.is_none() {
            self.turn_away(from);
        }
        room
    }

    #[cold]
    pub(super) fn turn_away(&mut self, peer: PeerId) {
        let why = format!(
            "memory has run out, with {} bytes of unreceived messages here; receive or discard them, \
             or raise Config::total_unexpected_limit",
            self.budget.held
        );
        self.part_with(peer, Loss::new(LossKind::Limit, why), wire::BYE_FULL);
    }

    /// Takes a message out, and gives its credit back.
    #[inline]
    pub(super) fn take_out(&mut self, index: u32) -> Unexpected {
        let unexpected = self.store.messages.remove(index as usize);
        if !unexpected.claimed {
            self.store.queue.remove(index);
        }
        let (from, entry) = (unexpected.from, self.peers.at(unexpected.from));
        entry.messages -= 1;
        self.store.links.remove(&mut entry.unexpected, index);
        self.budget.uncovered += unexpected.cost;
        self.resize(from, unexpected.size, 0);
        if let Some(connection) = self.peers.connection(from) {
            connection.allowance.used -= unexpected.cost;
            if let Body::Rendezvous(offer) = &unexpected.body {
                connection.offers.remove(&offer.theirs);
            }
        }
        self.repay(from, unexpected.cost);
        unexpected
    }

    /// Drops a message that can no longer be completed. A claim on it keeps the reason.
    #[cold]
    pub(super) fn lose(&mut self, index: u32, why: Error) {
        let unexpected = &mut self.store.messages[index as usize];
        match unexpected.body {
            Body::Fetching {
                taker: Some(taker), ..
            } => {
                self.take_out(index);
                self.fail(taker.index, why);
            }
            _ if unexpected.claimed => {
                let body = std::mem::replace(&mut unexpected.body, Body::Lost(why));
                if let (Body::Rendezvous(offer), Some(with)) =
                    (body, self.peers.connection(unexpected.from))
                {
                    with.offers.remove(&offer.theirs);
                }
            }
            _ => drop(self.take_out(index)),
        }
    }

    #[inline]
    pub(super) fn repay(&mut self, to: PeerId, cost: usize) {
        if self
            .peers
            .connection(to)
            .is_some_and(|with| with.allowance.owe(cost))
        {
            self.attend(to);
        }
    }

    /// The numbers of one peer's messages, oldest first.
    pub(super) fn unexpected_from(&mut self, from: PeerId) -> impl Iterator<Item = u32> {
        self.store.links.iter(self.peers.at(from).unexpected.first)
    }

    /// Describes the message that a receive would take, and with `claim` takes it out of matching.
    pub(super) fn look(
        &mut self,
        pattern: Pattern,
        claim: bool,
    ) -> Option<(Message, UnexpectedId)> {
        self.unpack();
        let index = self.pick(pattern)?;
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
