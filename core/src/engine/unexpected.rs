//! The store of messages that came before their receives.

#![forbid(unsafe_code)]

use slab::Slab;
use tautline_transport::{PeerId, RemoteKey};

use super::State;
use crate::matching::{Envelope, Pattern, UnexpectedQueue};
use crate::{Error, Label, Message};

/// Bytes of emptied vectors that are kept, so that steady traffic allocates nothing.
const MAX_SPARE: usize = 4 << 20;
const MIN_CAPACITY: usize = 16;

/// Names a claimed message.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnexpectedId {
    index: u32,
    pub arrival: u64,
}

#[derive(Debug)]
pub(super) enum Body {
    /// What has come so far.
    Bytes(Vec<u8>),
    Rendezvous {
        theirs: u64,
        remote: Option<RemoteKey>,
    },
    /// It was claimed, and then its sender gave up or went.
    Lost(Error),
}

#[derive(Debug)]
pub(super) struct Unexpected {
    pub from: PeerId,
    pub label: Label,
    pub len: usize,
    /// The credit that it ties up.
    pub cost: usize,
    pub arrival: u64,
    pub claimed: bool,
    pub body: Body,
}

#[derive(Debug, Default)]
pub(super) struct UnexpectedStore {
    pub messages: Slab<Unexpected>,
    pub queue: UnexpectedQueue,
    /// The cost of the messages whose senders have gone.
    pub orphaned: usize,
    last_arrival: u64,
    /// By the logarithm of their capacity.
    spares: [Vec<Vec<u8>>; 20],
    spare_bytes: usize,
}

impl UnexpectedStore {
    #[inline]
    pub fn next_arrival(&mut self) -> u64 {
        self.last_arrival += 1;
        self.last_arrival
    }

    /// An empty vector with room for `len` bytes, which is at most the eager limit.
    #[inline]
    pub fn vector(&mut self, len: usize) -> Vec<u8> {
        let capacity = len.max(MIN_CAPACITY).next_power_of_two();
        let spare = self.spares[capacity.ilog2() as usize].pop();
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        spare.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    #[inline]
    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() <= MAX_SPARE {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spares[bytes.capacity().ilog2() as usize].push(bytes);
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
