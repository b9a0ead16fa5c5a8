//! Parting a receive from a message whose bytes do not come, so that neither is lost.
//!
//! A receive from any source goes on to another sender's message. The first is kept for later.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::time::Duration;

use tautline_transport::PeerId;

use super::connection::Connection;
use super::ops::{Op, OpId, Rematch, Stage, Task};
use super::state::{Bound, State};
use super::stream::Destination;
use super::unexpected::{Body, Offer, Unexpected};
use crate::matching::{Pattern, Waiting};
use crate::{Error, Peer, Stall};

/// A message whose bytes have not moved for this long gives way to any other,
const STALLED: Duration = Duration::from_millis(200);
/// and one that has taken this long to a much shorter one.
const SLOW: Duration = Duration::from_millis(400);

impl State {
    /// The message that a receive takes: the oldest that matches, unless that is known to lag.
    #[inline]
    pub(super) fn pick(&mut self, pattern: Pattern) -> Option<u32> {
        let oldest = self.store.queue.find(pattern)?;
        if self.store.messages[oldest as usize].is_lagging && pattern.is_for_anyone() {
            self.unpack();
            return self
                .pick_healthy(pattern, None, |it| Reverse(it.arrival))
                .or(Some(oldest));
        }
        Some(oldest)
    }

    /// The message for a receive that has waited in vain once, and must not again: the oldest whole
    /// one, or else the newest, whose sender was the last to be alive.
    fn pick_safest(&mut self, pattern: Pattern, except: Option<PeerId>) -> Option<u32> {
        self.pick_healthy(pattern, except, |it| {
            (it.is_whole().then_some(Reverse(it.arrival)), it.arrival)
        })
    }

    /// The best of each sender's oldest match, leaving out those that lag.
    #[cold]
    fn pick_healthy<K: Ord>(
        &mut self,
        pattern: Pattern,
        except: Option<PeerId>,
        merit: fn(&Unexpected) -> K,
    ) -> Option<u32> {
        let (queue, messages) = (&mut self.store.queue, &self.store.messages);
        let senders = self.peers.with_messages().filter(|id| Some(*id) != except);
        let firsts = senders.filter_map(|id| queue.find(pattern.only_from(id.0)));
        let healthy = firsts.filter(|index| !messages[*index as usize].is_lagging);
        healthy.max_by_key(|index| merit(&messages[*index as usize]))
    }

    /// Puts the message of a receive back, and ends the receive as timed out.
    pub(super) fn unmatch(&mut self, index: u32) {
        let op = &self.ops[index];
        let (id, from, label, len) = (op.id(index), op.peer.id(), op.label, op.len);
        let (theirs, arrival, place) = (op.transfer.theirs, op.arrival, op.transfer.place);
        let unexpected = match op.stage {
            Stage::Claiming => {
                let unexpected = &mut self.store.messages[theirs as usize];
                if let Body::Fetching { taker, .. } = &mut unexpected.body {
                    (*taker, unexpected.is_lagging) = (None, true);
                }
                theirs as u32
            }
            Stage::Fetching => {
                let (remote, needs_receive) = (op.transfer.remote, op.transfer.needs_receive);
                let body = Body::Rendezvous(Offer {
                    theirs,
                    remote,
                    needs_receive,
                });
                let unexpected = self.store_again(from, label, len, arrival, body);
                self.take_over(id, unexpected);
                unexpected
            }
            _ => {
                let inflow = self.peers.connection(from).and_then(|with| with.inflow);
                let arrived = inflow.map_or(0, |flow| flow.offset);
                if arrived > op.memory.len() {
                    // The buffer is full, so the receive is as complete as it will ever be.
                    return self.end(index);
                }
                let mut bytes = Vec::with_capacity(len);
                op.memory.gather(arrived, &mut bytes);
                let unexpected = self.store_again(from, label, len, arrival, Body::Bytes(bytes));
                self.divert_inflow(from, id, Destination::Unexpected(unexpected));
                unexpected
            }
        };
        if let Some(traffic) = self.peers.connection(from).map(|with| &mut with.traffic) {
            traffic.messages_received -= u64::from(traffic.messages_received == place);
            traffic.bytes_received = traffic.bytes_received.wrapping_sub(len as u64);
        }
        self.unclaim(unexpected, |state| {
            state.fail(index, Error::TimedOut(Stall::Waiting))
        });
    }

    /// Puts back the message of a receive that has succeeded, of which the program will not hear.
    pub fn take_back(&mut self, id: OpId) {
        let is_received = |op: &Op| op.task == Task::Receive && op.error.is_none();
        let Some(op) = self.ops.release(id, is_received) else {
            return;
        };
        let (peer, label, len, arrival) = (op.peer, op.label, op.len, op.arrival);
        let mut bytes = Vec::with_capacity(len);
        op.memory.gather(len, &mut bytes);
        if self.peers.entry(peer).is_ok() {
            self.counters.messages_received -= 1;
            self.counters.bytes_received -= len as u64;
            let index = self.store_again(peer.id(), label, len, arrival, Body::Bytes(bytes));
            self.store.messages[index as usize].is_lagging = false;
            self.unclaim(index, |_| {});
        }
    }

    /// Has a receive from any source, whose message has come to nothing, wait for another.
    pub(super) fn repost(&mut self, waiting: Waiting) {
        self.unpack();
        let op = &mut self.ops[waiting.id];
        let (id, from, class) = (op.id(waiting.id), op.peer.id(), op.class);
        (op.stage, op.peer, op.error) = (Stage::Posted, Peer::ANY, None);
        self.divert_inflow(from, id, Destination::Nowhere);
        let pattern = waiting.pattern(class);
        let oldest = self.store.queue.find(pattern);
        match oldest.map(|oldest| self.pick_safest(pattern, None).unwrap_or(oldest)) {
            Some(unexpected) => self.hand_over(unexpected, waiting, true),
            None => self.posted.restore(waiting, class),
        }
    }

    fn is_still_bound(&mut self, bound: &Bound) -> bool {
        self.ops.get(bound.id).is_some_and(|op| {
            op.arrival == bound.arrival
                && matches!(op.stage, Stage::Filling | Stage::Fetching | Stage::Claiming)
        })
    }

    /// Makes room by dropping those that have ended, so that steady traffic allocates nothing.
    pub(super) fn note_bound(&mut self, new: Bound) {
        if self.bound.len() == self.bound.capacity() {
            let mut all = std::mem::take(&mut self.bound);
            all.retain(|bound| self.is_still_bound(bound));
            all.reserve(all.len() + 1);
            self.bound = all;
        }
        self.bound.push(new);
    }

    /// Notes which receives from any source are still waiting for bytes, and when those last came.
    pub(super) fn time_bound(&mut self, now: Duration) {
        let mut all = std::mem::take(&mut self.bound);
        all.retain_mut(|bound| {
            let steps = self.ops.steps(bound.id);
            let (_, moved_at) = bound.times.get_or_insert((now, now));
            if std::mem::replace(&mut bound.steps, steps) != steps {
                *moved_at = now;
            }
            self.is_still_bound(bound)
        });
        self.bound = all;
    }

    /// When one of them may next be found to lag.
    pub(super) fn next_lag(&self, now: Duration) -> Option<Duration> {
        // The newest are last, and have no times yet if they came since the last review.
        let newest = self.bound.last()?.times;
        newest.map_or(Some(now), |(_, moved_at)| {
            (now < moved_at + SLOW).then(|| now + STALLED / 2)
        })
    }

    /// True if any receive has gone on to another message.
    pub(super) fn rematch_lagging(&mut self, now: Duration) -> bool {
        // The newest must give way first. That changes the list, so the rest wait for the next look.
        (0..self.bound.len()).rev().any(|at| {
            let bound = self.bound[at];
            let (since, moved_at) = bound.times.unwrap_or((now, now));
            !self.store.queue.is_empty() && self.is_still_bound(&bound) && {
                let is_stalled =
                    now >= moved_at + STALLED && self.ops.steps(bound.id) == bound.steps;
                self.rematch(bound.id, is_stalled, now >= since + SLOW)
            }
        })
    }

    /// Moves a receive on to another sender's message, if it may and one is waiting. True if it did.
    pub fn rematch(&mut self, id: OpId, is_stalled: bool, is_slow: bool) -> bool {
        self.unpack();
        let Some(op) = self.ops.get(id) else {
            return false;
        };
        let (from, transfer) = (op.peer.id(), &op.transfer);
        let gives_way = op.stage == Stage::Claiming || is_stalled;
        let can_go_on = !transfer.needs_receive && self.budget.has_room_for(op.len);
        // Once a later message has been matched, giving this one back would break their order.
        let is_latest = |with: &mut Connection| with.traffic.messages_received == transfer.place;
        let may = (gives_way || (is_slow && can_go_on))
            && op.stage != Stage::Ending
            && transfer.in_flight == 0
            && self.peers.connection(from).is_some_and(is_latest);
        // Nor may it take a message that follows the one which a later receive has.
        let is_newest =
            |it: &Rematch| !it.is_reposted || !self.posted.of(op.class).has_overtaken(&it.waiting);
        let Some(rematch) = transfer.rematch.filter(|_| may).filter(is_newest) else {
            return false;
        };
        let (pattern, len) = (rematch.waiting.pattern(op.class), op.len);
        let other = self.pick_safest(pattern, Some(from));
        let is_better = |other: u32| {
            let other = &self.store.messages[other as usize];
            gives_way || other.is_whole() || other.len <= len / 8
        };
        let moves = other.is_some_and(is_better);
        if moves {
            self.unmatch(id.index);
        }
        moves
    }
}
