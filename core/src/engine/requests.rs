//! The initiator's side of one-sided operations.
//!
//! A window is first reached by frames. If the link could do better, the target's reply says how.

#![forbid(unsafe_code)]

use tautline_hw::shared::Payload;
use tautline_transport::{Access, Frame, PeerId, Transport};

use super::conversation::KnownWindow;
use super::memory::Lent;
use super::ops::{Op, OpId, Stage, Task};
use super::outflow::{Source, lead};
use super::sink::{Offence, SHORT_FRAME};
use super::wire::{self, Head, MAX_REQUESTS};
use super::{Engine, Pass, State};
use crate::{Error, Label, Target};

/// Windows of one peer that are remembered. One more starts afresh.
const MAX_KNOWN_WINDOWS: usize = 4096;

impl State {
    pub(super) fn request_done(&mut self, id: OpId, value: u64) {
        let op = &mut self.ops[id.index];
        match op.task {
            Task::Put { notify: true } => {
                op.memory.clear();
                op.transfer = Default::default();
                return self.queue_send(id);
            }
            Task::Atomic(..) => op.len = value as usize,
            _ => {}
        }
        self.end(id.index);
    }

    pub(super) fn replied(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (reply, rest) = payload.read::<wire::Reply>().ok_or(SHORT_FRAME)?;
        let Some(conversation) = self.peers.conversation(from) else {
            return Ok(());
        };
        conversation.unanswered = conversation
            .unanswered
            .checked_sub(1)
            .ok_or("a reply to no request")?;
        let Some(op) = self.ops.with_peer(id, from, &[Stage::Requested]) else {
            return Ok(());
        };
        let streaming = conversation.outflow.as_ref().map(|flow| flow.source);
        if matches!(streaming, Some(Source::Op(ours)) if ours == id) {
            return Err("a reply to a put that it had not seen whole");
        }
        if let Some((info, _)) = rest.read::<wire::WindowInfo>()
            && let (Some(remote), Some(access)) =
                (info.reachable.remote(), Access::from_code(info.access))
        {
            if conversation.windows.len() == MAX_KNOWN_WINDOWS {
                conversation.windows.clear();
            }
            let len = info.len.get();
            conversation.windows.insert(
                op.transfer.theirs,
                KnownWindow {
                    remote,
                    len,
                    access,
                },
            );
        }
        match reply.outcome() {
            Ok(value) => self.request_done(id, value),
            Err(denial) => self.fail(id.index, Error::Denied(denial)),
        }
        Ok(())
    }
}

impl KnownWindow {
    /// Anything doubtful goes by frames, so that the target can say what is wrong with it.
    fn admits(&self, op: &Op) -> bool {
        let (len, needed) = match op.task {
            Task::Put { .. } => (op.len, Access::Write),
            Task::Get => (op.len, Access::Read),
            Task::Atomic(_, width) if op.transfer.offset.is_multiple_of(width as u64) => {
                (width as usize, Access::ReadWrite)
            }
            _ => return false,
        };
        let end = op.transfer.offset.checked_add(len as u64);
        len > 0 && self.access.allows(needed) && end.is_some_and(|end| end <= self.len)
    }
}

impl<T: Transport> Engine<T> {
    /// `label` is for the notification of a put.
    #[inline]
    pub fn post_request(&mut self, task: Task, at: Target, label: Label, lent: Lent<'_>) -> OpId {
        let (id, op) = self.state.ops.begin(task, Stage::Queued, at.peer, lent);
        (op.label, op.len) = (label, op.memory.len());
        (op.transfer.theirs, op.transfer.offset) = (at.key.into(), at.offset);
        match self.converse(at.peer) {
            Ok(conversation) => {
                conversation.requests.push_back(id);
                conversation.unflushed += 1;
                self.state.ops[id.index].outgoing = true;
                self.state.counters.one_sided += 1;
                self.starting(id.index, |engine| engine.serve_now(at.peer.id()));
            }
            Err(error) => self.state.fail(id.index, error),
        }
        id
    }

    pub(super) fn send_requests(&mut self, to: PeerId, pass: &mut Pass) {
        while let Some(conversation) = self.state.peers.conversation(to) {
            let Some(&id) = conversation.requests.front() else {
                return;
            };
            let op = &mut self.state.ops[id.index];
            // A direct operation would overtake those that are on their way by frames.
            let known = conversation.windows.get(&op.transfer.theirs);
            let known = known.filter(|_| conversation.unanswered == 0 && !op.transfer.emulated);
            if let Some(window) = known.filter(|window| window.admits(op)) {
                (op.stage, op.transfer.remote) = (Stage::Direct, Some(window.remote));
                op.transfer.copy = 0..op.len;
                conversation.requests.pop_front();
                conversation.copies.push_back(id);
                continue;
            }
            let first = op
                .memory
                .at(0)
                .payload()
                .take(conversation.sizes.after_head);
            let body = lead(first, op.len);
            let streams = matches!(op.task, Task::Put { .. }) && body.len() < op.len;
            let may_stream = !streams || conversation.may_start_stream();
            if pass.link_full || conversation.unanswered >= MAX_REQUESTS || !may_stream {
                return;
            }
            // A short put is a stream that ends at once, and streams do not nest.
            if matches!(op.task, Task::Put { .. }) && conversation.outflow.is_some() {
                return;
            }
            let (key, offset, len) = (op.transfer.theirs, op.transfer.offset, op.len);
            let request = wire::Request {
                key: key.into(),
                offset: offset.into(),
                len: (len as u64).into(),
            };
            let (kind, head, body) = match op.task {
                Task::Put { .. } => (wire::PUT, Head::of(&request), body),
                Task::Get => (wire::GET, Head::of(&request), Payload::EMPTY),
                Task::Atomic(atomic, width) => {
                    let request = wire::AtomicRequest::new(key, offset, atomic, width);
                    (wire::ATOMIC, Head::of(&request), Payload::EMPTY)
                }
                Task::Send | Task::Receive => unreachable!("messages never join the requests"),
            };
            if !self.emit(
                to,
                Frame {
                    body,
                    ..head.frame(kind, id.into())
                },
                pass,
            ) {
                return;
            }
            self.state.ops[id.index].stage = Stage::Requested;
            if let Some(conversation) = self.state.peers.conversation(to) {
                conversation.requests.pop_front();
                conversation.unanswered += 1;
            }
            if streams {
                self.start_own_stream(to, id, 0..len);
            }
        }
    }
}
