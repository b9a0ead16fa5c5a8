//! Sends that wait for a peer to receive: making room for both sides, and saying what is in the way.
//!
//! A sender that has waited a while asks why. If the receiver is itself waiting the other way, it
//! takes the messages into its store. If both are blocked and neither has room, that is a deadlock.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use tautline_transport::PeerId;
use zerocopy::FromZeros;

use super::connection::{Control, Shortage, Stall};
use super::ops::{OpId, Task};
use super::state::State;
use super::wire::{self, MESSAGE_COST, SHORT_FRAME, Violation, backlog, stalled};
use crate::{Backlog, Event, Peer};

/// Questions come after this long, and then ever more rarely, down to one in the second time.
const QUESTION_GAPS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// A receiver that takes longer than this is not merely slow.
pub(crate) const LONG_STALL: Duration = Duration::from_secs(1);
/// The programs are told after this long, and of each later stall after twice as long.
const REPORT_AFTER: Duration = Duration::from_secs(2);
/// How many of the oldest messages are looked through for their tags.
const SAMPLE: usize = 256;

fn flags<const N: usize>(all: [(u64, bool); N]) -> u64 {
    all.into_iter()
        .filter(|(_, is_set)| *is_set)
        .map(|(flag, _)| flag)
        .sum()
}

impl State {
    fn is_blocked_on(&self, peer: PeerId) -> bool {
        self.blocked
            .as_ref()
            .is_some_and(|blocked| blocked.on == self.peers.handle(peer))
    }

    /// Takes the long messages of the peer that a blocking send waits for, as it may be doing the same.
    pub fn make_room_for(&mut self, peer: Peer) -> bool {
        self.peers.talking_to(peer).is_some() && self.keep_offers(peer.id(), false)
    }

    pub(super) fn review_senders(&mut self, now: Duration) {
        let mut senders = std::mem::take(&mut self.senders);
        senders.retain(|peer| self.review_sender(*peer, now).is_some());
        self.senders = senders;
    }

    /// `None` once nothing waits for the peer.
    fn review_sender(&mut self, peer: PeerId, now: Duration) -> Option<()> {
        let is_blocking = self.is_blocked_on(peer);
        let connection = self.peers.connection(peer)?;
        let is_full =
            !connection.affords(connection.sizes.eager) || connection.shortage == Shortage::Real;
        let waits = &mut connection.waits;
        waits.is_listed = waits.sends > 0 || waits.was_refused;
        if std::mem::take(&mut waits.has_moved) || !waits.is_listed {
            waits.stall = None;
        }
        waits.is_listed.then_some(())?;
        let (since, next_question) = (now, now + QUESTION_GAPS[0]);
        let stall = waits.stall.get_or_insert(Stall {
            since,
            next_question,
            ..Stall::default()
        });
        if now < stall.next_question {
            return Some(());
        }
        let waited = now - stall.since;
        stall.next_question = now + (waited / 2).clamp(QUESTION_GAPS[0], QUESTION_GAPS[1]);
        let is_news = !stall.is_reported && waited >= REPORT_AFTER * (1 << waits.reports.min(16));
        let question = flags([
            (stalled::FULL, is_full),
            (stalled::BLOCKING, is_blocking),
            (stalled::LONG, waited >= LONG_STALL),
            (stalled::REPORT, is_news),
        ]);
        if !std::mem::replace(&mut waits.is_asking, true) {
            self.say(peer, wire::STALLED, question);
        }
        // The peer may be waiting for a third, and that one for us.
        for at in (0..self.peers.connected().len()).filter(|_| is_blocking) {
            self.keep_offers(self.peers.connected()[at], false);
        }
        Some(())
    }

    pub(super) fn next_question(&mut self) -> Option<Duration> {
        let next = |peer: &PeerId| {
            let stall = self.peers.connection(*peer)?.waits.stall.as_ref();
            Some(stall.map_or(Duration::ZERO, |stall| stall.next_question))
        };
        self.senders.iter().filter_map(next).min()
    }

    pub(super) fn answer_stalled(&mut self, from: PeerId, question: u64) {
        let (asks, is_blocking) = (|flag| question & flag != 0, self.is_blocked_on(from));
        let Some(connection) = self.peers.connection(from) else {
            return;
        };
        let is_moving = connection.incoming > 0;
        let is_held = connection
            .waits
            .stall
            .as_ref()
            .is_some_and(|stall| stall.is_held);
        let is_mutual = is_held && !is_moving;
        let are_both_blocked = is_mutual && is_blocking && asks(stalled::BLOCKING);
        let stretches = are_both_blocked || (is_mutual && asks(stalled::LONG));
        let allowance = &mut connection.allowance;
        let lacks_credit = asks(stalled::FULL) && allowance.used > 0;
        let credit = lacks_credit
            .then(|| std::mem::take(&mut allowance.owed) + self.budget.widen(allowance, stretches));
        let is_relieved = connection.give_credit(credit.unwrap_or(0))
            | (is_mutual && self.keep_offers(from, stretches));
        let backlog = self.backlog(from);
        let Some(connection) = self.peers.connection(from) else {
            return;
        };
        let holds = !is_relieved && !is_moving && (lacks_credit || !connection.offers.is_empty());
        let (is_stuck, is_news) = (holds && are_both_blocked, holds && asks(stalled::REPORT));
        if let Some(stall) = &mut connection.waits.stall {
            stall.has_refused = is_stuck;
        }
        let flags = flags([
            (backlog::MOVING, is_moving),
            (backlog::HOLDS, holds),
            (backlog::STUCK, is_stuck),
            (backlog::REPORTED, is_news),
        ]);
        connection
            .control
            .push_back(Control::Backlog { flags, backlog });
        if is_news {
            self.report_backlog(from, backlog, true, lacks_credit);
        }
    }

    /// A peer's messages that wait here.
    fn backlog(&mut self, from: PeerId) -> wire::Backlog {
        let mut backlog = wire::Backlog::new_zeroed();
        let entry = self.peers.at(from);
        let (messages, first) = (entry.messages as usize, entry.unexpected.first);
        let mut bytes = entry.held - messages * MESSAGE_COST;
        for index in self.store.links.iter(first).take(SAMPLE) {
            let message = &self.store.messages[index as usize];
            // One that is only announced takes no room, and is in the way all the same.
            bytes = bytes.saturating_add(message.len.saturating_sub(message.size - MESSAGE_COST));
            let (named, tag) = (usize::from(backlog.tag_count), message.label.tag.into());
            if named < backlog::TAGS && !backlog.tags[..named].contains(&tag) {
                (backlog.tags[named], backlog.tag_count) = (tag, backlog.tag_count + 1);
            }
        }
        (backlog.messages, backlog.bytes) = ((messages as u64).into(), (bytes as u64).into());
        backlog
    }

    fn describe(&mut self, peer: PeerId, backlog: wire::Backlog, is_here: bool) -> Backlog {
        Backlog {
            who: self.who(peer),
            peer: self.peers.handle(peer),
            id: self.peers.at(peer).address.identity().id,
            is_here,
            messages: backlog.messages.get(),
            bytes: backlog.bytes.get(),
            tags: backlog
                .tags
                .iter()
                .take(backlog.tag_count.into())
                .map(|tag| tag.get())
                .collect(),
        }
    }

    /// A long message that waits for a late receive is everyday life in a parallel job.
    fn report_backlog(
        &mut self,
        peer: PeerId,
        backlog: wire::Backlog,
        is_here: bool,
        is_full: bool,
    ) {
        let backlog = self.describe(peer, backlog, is_here);
        self.note(Event::Blocked(Arc::new(backlog.clone())));
        match is_full {
            true => tracing::warn!("{backlog}"),
            false => tracing::info!("{backlog}"),
        }
    }

    pub(super) fn heard_backlog(
        &mut self,
        from: PeerId,
        answer: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (backlog, _) = payload.read::<wire::Backlog>().ok_or(SHORT_FRAME)?;
        let says = |flag| answer & flag != 0;
        let Some(connection) = self.peers.connection(from) else {
            return Ok(());
        };
        let is_full = !connection.affords(connection.sizes.eager);
        let waits = &mut connection.waits;
        std::mem::take(&mut waits.is_asking)
            .then_some(())
            .ok_or("an answer to no question")?;
        waits.has_moved |= says(backlog::MOVING);
        waits.reports += u32::from(says(backlog::REPORTED));
        let mut is_deadlock = false;
        if let Some(stall) = waits.stall.as_mut().filter(|_| !waits.has_moved) {
            stall.is_held = says(backlog::HOLDS);
            stall.is_reported |= says(backlog::REPORTED);
            is_deadlock = says(backlog::STUCK) && stall.has_refused && connection.incoming == 0;
        }
        if says(backlog::REPORTED) {
            self.report_backlog(from, backlog, false, is_full);
        }
        if is_deadlock && self.blocked.as_ref().is_some_and(|blocked| blocked.is_long) {
            self.say(from, wire::DEADLOCK, 0);
            self.heard_deadlock(from);
        }
        Ok(())
    }

    pub(super) fn heard_deadlock(&mut self, from: PeerId) {
        if self.is_blocked_on(from) {
            let backlog = self.backlog(from);
            let text = self.describe(from, backlog, true).to_string();
            self.blocked
                .iter_mut()
                .for_each(|blocked| blocked.deadlock = Some(text.as_str().into()));
        }
    }

    /// The sends to each peer for which none has got further since `before`.
    pub fn stalled_sends(&mut self, before: Duration) -> Vec<OpId> {
        let mut found = Vec::new();
        for &peer in &self.senders {
            if let Some(with) = self.peers.connection(peer)
                && !with.waits.has_moved
                && with
                    .waits
                    .stall
                    .as_ref()
                    .is_some_and(|stall| stall.since <= before)
            {
                let ops = self.op_links.iter(with.ops.first);
                found.extend(
                    ops.filter(|index| self.ops[*index].task == Task::Send)
                        .map(|index| self.ops.id(index)),
                );
            }
        }
        found
    }

    /// Says for whom some sends are, and what they hold.
    pub fn describe_sends(&mut self, sends: &[OpId]) -> Vec<Backlog> {
        let mut all = Vec::new();
        let ops = Vec::from_iter(sends.iter().map(|id| {
            let op = &self.ops[id.index];
            (op.peer.id(), op.label.tag, op.len as u64)
        }));
        for sends in ops.chunk_by(|a, b| a.0 == b.0) {
            let mut one = self.describe(sends[0].0, wire::Backlog::new_zeroed(), false);
            for &(_, tag, len) in sends {
                (one.messages, one.bytes) = (one.messages + 1, one.bytes + len);
                if one.tags.len() < backlog::TAGS && !one.tags.contains(&tag) {
                    one.tags.push(tag);
                }
            }
            all.push(one);
        }
        all
    }
}
