//! Messages that arrive: matching them to a receive, or holding them.

#![forbid(unsafe_code)]

use std::num::NonZero;

use tautline_hw::shared::SourceBuf;
use tautline_transport::{PeerId, Received, RemoteKey};

use super::ops::{Reporting, Stage};
use super::state::State;
use super::stream::{Destination, Inflow};
use super::unexpected::Body;
use super::wire::{self, MAX_EAGER, MESSAGE_COST, SHORT_FRAME, Violation};
use crate::matching::{Envelope, Waiting};
use crate::message::Class;
use crate::{Error, Label};

const NO_CREDIT: Violation = "more than it had credit for";
const TOO_EAGER: Violation = "a message too long to send unasked";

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
        let Some((peer, connection)) = self
            .peers
            .current(from)
            .filter(|(_, with)| with.failure.is_none())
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
        connection.liveness.heard();
        self.counters.count_received(count, total);
        if connection.owe(total + count * MESSAGE_COST) | has_orphans {
            std::hint::cold_path();
            self.follow_run(from, matched, class, count);
        }
        let queue = self.posted.of(class);
        if matched.is_none() {
            queue.advance(count);
        }
        self.stops_polling = queue.is_empty();
        count
    }

    /// Collects the receives of a run that nobody waits for, and returns credit that is due.
    #[inline(never)]
    fn follow_run(&mut self, from: PeerId, matched: Option<Waiting>, class: Class, count: usize) {
        for at in 0..count {
            let waiting = matched.unwrap_or_else(|| self.posted.of(class).in_line()[at]);
            if self.ops[waiting.id].report == Reporting::Nobody {
                self.forget(waiting.id);
            }
        }
        self.repay(from, 0);
    }

    /// Takes a whole message that is not for the receive at the head of the line.
    pub(super) fn whole(&mut self, from: PeerId, frame: Received<'_>) -> Result<(), Violation> {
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
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (len, cost) = (payload.len(), payload.len() + MESSAGE_COST);
        if self.closing {
            self.repay(from, cost);
        } else if len <= MAX_EAGER {
            let mut bytes = self.store.vector(len);
            payload.append_to(&mut bytes);
            self.store_unexpected(from, label, len, cost, Body::Bytes(bytes))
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
        let destination = if let Some(index) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.store.next_arrival();
            self.repay(from, cost);
            self.bind(index, from, label, len, arrival);
            Destination::Message(self.ops.id(index))
        } else if self.closing {
            self.repay(from, cost);
            Destination::Nowhere
        } else {
            let body = Body::Bytes(self.store.vector(len));
            Destination::Unexpected(
                self.store_unexpected(from, label, len, cost, body)
                    .ok_or(NO_CREDIT)?,
            )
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
        if let Some(index) = self.posted.take(Envelope::new(from.0, label)) {
            let arrival = self.store.next_arrival();
            self.repay(from, MESSAGE_COST);
            self.bind(index, from, label, len, arrival);
            self.fetch(index, theirs, remote);
        } else if self.closing {
            self.repay(from, MESSAGE_COST);
            self.say(from, wire::DECLINED, theirs);
        } else {
            let body = Body::Rendezvous { theirs, remote };
            self.store_unexpected(from, label, len, MESSAGE_COST, body)
                .ok_or(NO_CREDIT)?;
        }
        Ok(())
    }

    pub(super) fn say(&mut self, to: PeerId, kind: u8, word: u64) {
        if let Some(connection) = self.peers.connection(to) {
            connection.say(kind, word);
            self.attend(to);
        }
    }

    /// Ties a receive to a message whose bytes are still to come.
    fn bind(&mut self, index: u32, from: PeerId, label: Label, len: usize, arrival: u64) {
        let op = &mut self.ops[index];
        (op.peer, op.label, op.len) = (self.peers.handle(from), label, len);
        (op.stage, op.transfer.arrival, op.transfer.steps) = (Stage::Filling, arrival, 1);
    }

    fn fetch(&mut self, index: u32, theirs: u64, remote: Option<RemoteKey>) {
        let id = self.ops.id(index);
        let op = &mut self.ops[index];
        (op.stage, op.transfer.theirs, op.transfer.remote) = (Stage::Fetching, theirs, remote);
        op.transfer.missing = op.wanted();
        let from = op.peer.id();
        if let Some(connection) = self.peers.connection(from) {
            connection.matched.push_back(id);
            self.attend(from);
        }
    }

    /// Gives an unexpected message to a receive that is not in the queue.
    #[inline]
    pub(super) fn hand_over(&mut self, unexpected: u32, index: u32) {
        let unexpected = self.unhold(unexpected);
        match unexpected.body {
            Body::Bytes(bytes) => {
                let op = &mut self.ops[index];
                op.memory.write(0, bytes.as_slice().into());
                if bytes.len() == unexpected.len {
                    (op.peer, op.label, op.len) = (
                        self.peers.handle(unexpected.from),
                        unexpected.label,
                        unexpected.len,
                    );
                    self.received(index);
                } else {
                    self.bind(
                        index,
                        unexpected.from,
                        unexpected.label,
                        unexpected.len,
                        unexpected.arrival,
                    );
                    self.redirect_inflow(unexpected.from, Destination::Message(self.ops.id(index)));
                }
                self.store.recycle(bytes);
            }
            Body::Rendezvous { theirs, remote } => {
                self.bind(
                    index,
                    unexpected.from,
                    unexpected.label,
                    unexpected.len,
                    unexpected.arrival,
                );
                self.fetch(index, theirs, remote);
            }
            Body::Lost(why) => self.fail(index, why),
        }
    }

    /// The sender has given up on a rendezvous message, or asks to.
    #[cold]
    pub(super) fn called_off(&mut self, from: PeerId, op: u64, kind: u8) {
        let recall = kind == wire::RECALL;
        let named = self.unexpected_from(from, |unexpected| {
            matches!(unexpected.body, Body::Rendezvous { theirs, .. } if theirs == op)
                && !(recall && unexpected.claimed)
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
