//! The answers to one-sided operations that went by frames.
#![forbid(unsafe_code)]

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Access, PeerId};
use zerocopy::little_endian::U64;

use super::known_windows::KnownWindow;
use super::ops::{OpId, Stage, Task, Transfer};
use super::state::State;
use super::stream::Source;
use super::wire::{self, SHORT_FRAME, Violation};
use crate::{Denial, Error};

impl State {
    #[inline]
    pub(super) fn request_done(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        if !op.transfer.notifies {
            return self.end(id.index);
        }
        op.memory.clear();
        op.transfer = Transfer {
            has_begun: true,
            ..Transfer::NONE
        };
        self.queue_send(id);
    }

    pub(super) fn replied(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (reply, rest) = payload.read::<wire::Reply>().ok_or(SHORT_FRAME)?;
        let window = rest.read::<wire::WindowInfo>().and_then(|(info, _)| {
            let (remote, len) = (info.reachable.into(), info.len.get());
            Some(KnownWindow {
                remote,
                len,
                access: Access::from_code(info.access)?,
            })
        });
        self.settle(from, id, reply.outcome(), window.as_ref())
    }

    pub(super) fn heard_done(
        &mut self,
        from: PeerId,
        mut id: OpId,
        mut more: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        loop {
            self.settle(from, id, Ok(0), None)?;
            let Some((next, rest)) = more.read::<U64>() else {
                return Ok(());
            };
            (id, more) = (next.get().into(), rest);
        }
    }

    pub(super) fn got(
        &mut self,
        from: PeerId,
        id: OpId,
        bytes: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        match self.ops.with_peer(id, from, &[Stage::Requested]) {
            // Other requests' memory is only lent for reading.
            Some(op) if op.task == Task::Get && op.len == bytes.len() => op.memory.write(0, bytes),
            Some(_) => return Err("bytes that were not asked for"),
            None => {}
        }
        self.settle(from, id, Ok(0), None)
    }

    #[inline]
    fn settle(
        &mut self,
        from: PeerId,
        id: OpId,
        outcome: Result<u64, Denial>,
        window: Option<&KnownWindow>,
    ) -> Result<(), Violation> {
        let Some(connection) = self.peers.connection(from) else {
            return Ok(());
        };
        connection.unanswered =
            (connection.unanswered.checked_sub(1)).ok_or("a reply to no request")?;
        let op = self.ops.with_peer(id, from, &[Stage::Requested]);
        let Some(op) = op.filter(|op| op.transfer.replies_due > 0) else {
            return Ok(());
        };
        let streaming = connection.outflow.as_ref().map(|flow| flow.source);
        op.transfer.replies_due -= 1;
        if op.transfer.replies_due == 0 && matches!(streaming, Some(Source::Op(ours)) if ours == id)
        {
            return Err("a reply to a put that it had not seen whole");
        }
        if let Some(window) = window {
            connection.windows.insert(op.transfer.theirs, *window);
        } else if connection.has_rma && outcome.is_ok() && !connection.has_served_windows {
            connection.has_served_windows = true;
            self.counters.fallbacks += 1;
            connection.traffic.fallbacks += 1;
        }
        op.transfer.steps += 1;
        match outcome {
            Ok(value) if op.transfer.copy.is_empty() && op.transfer.replies_due == 0 => {
                if let Task::Atomic(..) = op.task {
                    op.label.data = value;
                }
                self.request_done(id);
            }
            Ok(_) => {}
            Err(denial) => self.fail_queued(id, Error::Denied(denial)),
        }
        Ok(())
    }
}
