//! Messages that arrive: matching them to a receive, or holding them.

#![forbid(unsafe_code)]

use std::num::NonZero;

use tautline_hw::shared::Payload;
use tautline_transport::{PeerId, Received, Remote};

use super::State;
use super::held::Body;
use super::inflow::{Destination, Inflow};
use super::ops::{Report, Stage};
use super::wire::{self, MAX_EAGER, MESSAGE_COST, Offence, SHORT_FRAME};
use crate::matching::{Envelope, Waiting};
use crate::message::Class;
use crate::{Error, Label};

const NO_CREDIT: Offence = "more than it had credit for";
const TOO_EAGER: Offence = "a message too long to send unasked";

impl State {
    /// The one way in for whole messages that have receives. It takes frames of the last kind for as
    /// long as they match in order, and says how many. `matched` takes the place of the line.
    ///
    /// It finds a receive before it asks for a frame, so that a transport which waits inside `frames`
    /// leaves little to do when the frame comes.
    #[inline(always)]
    pub(super) fn deliver<'a>(
        &mut self,
        from: PeerId,
        matched: Option<Waiting>,
        mut frames: impl Iterator<Item = Received<'a>>,
    ) -> usize {
        let Some((peer, conversation)) = self
            .peers
            .current(from)
            .filter(|(_, with)| with.doom.is_none())
        else {
            return 0;
        };
        let (kind, ops) = (self.last_whole, self.ops.as_mut_slice());
        let class = wire::label(kind, 0).class();
        let queue = self.posted.of(class);
        let line = if matched.is_some() {
            matched.as_slice()
        } else {
            queue.in_line()
        };
        let (mut count, mut total, mut has_orphans) = (0, 0, false);
        // A bound of one frame leaves no loop.
        for waiting in line.iter().take(frames.size_hint().1.unwrap_or(usize::MAX)) {
            let op = &mut ops[waiting.id as usize];
            let Some((label, bytes)) = frames
                .next()
                .filter(|frame| frame.kind == kind)
                .and_then(|frame| wire::open_whole(Received { kind, ..frame }))
                .filter(|(label, _)| waiting.matches(Envelope::new(from.0, *label)))
            else {
                break;
            };
            if waiting.is_for_anyone() {
                op.peer = peer;
            }
            (op.label, op.len) = (label, bytes.len());
            op.memory.write(0, bytes);
            (count, total) = (count + 1, total + bytes.len());
            op.end_receive(bytes.len());
            has_orphans |= !op.report_to(waiting.id, &mut self.finished);
        }
        if count == 0 {
            return 0;
        }
        conversation.liveness.heard();
        self.counters.count_received(count, total);
        if conversation.owe(total + count * MESSAGE_COST) | has_orphans {
            std::hint::cold_path();
            self.follow_run(from, matched, class, count);
        }
        let queue = self.posted.of(class);
        if matched.is_none() {
            queue.advance(count);
        }
        self.sated = queue.is_empty();
        count
    }

    /// Collects the receives of a run that nobody waits for, and returns credit that is due.
    #[inline(never)]
    fn follow_run(&mut self, from: PeerId, matched: Option<Waiting>, class: Class, count: usize) {
        for at in 0..count {
            let waiting = matched.unwrap_or_else(|| self.posted.of(class).in_line()[at]);
            if self.ops[waiting.id].report == Report::Nobody {
                self.forget(waiting.id);
            }
        }
        self.repay(from, 0);
    }

    /// Takes a whole message that is not for the receive at the head of the line.
    pub(super) fn whole(&mut self, from: PeerId, frame: Received<'_>) -> Result<(), Offence> {
        let (label, bytes) = wire::open_whole(frame).ok_or(SHORT_FRAME)?;
        self.last_whole = frame.kind;
        let Some(index) = self.posted.take(Envelope::new(from.0, label)) else {
            return self.unexpected(from, label, bytes);
        };
        self.deliver(from, Some(Waiting::matched(index)), std::iter::once(frame));
        Ok(())
    }

    /// Keeps a whole message that has no receive.
    fn unexpected(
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
