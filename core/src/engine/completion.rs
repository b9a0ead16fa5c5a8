//! Ending operations, and telling whoever waits for them.

#![forbid(unsafe_code)]

use super::ops::{Op, OpId, Reporting, Stage, Task, Transfer};
use super::state::State;
use crate::line::Line;
use crate::{Completion, Error};

impl Op {
    /// Queues its event, if it has one. False if nobody is to learn of its end.
    #[inline(always)]
    pub(super) fn report_to(&self, index: u32, finished: &mut Line<OpId>) -> bool {
        if self.report == Reporting::Event {
            finished.push(self.id(index));
        }
        self.report != Reporting::Nobody
    }
}

impl State {
    /// Ends a receive that needs no clearing up.
    #[inline(always)]
    pub(super) fn received(&mut self, index: u32) {
        let op = &mut self.ops[index];
        self.counters.count_received(1, op.len);
        op.end_receive(op.len);
        self.report(index);
    }

    /// Tells of an operation's end, unless its ticket will.
    #[inline(always)]
    pub(super) fn report(&mut self, index: u32) {
        if !self.ops[index].report_to(index, &mut self.finished) {
            self.forget(index);
        }
    }

    /// Collects an operation that nobody waits for.
    #[inline(never)]
    pub(super) fn forget(&mut self, index: u32) {
        let is_receive = self.ops[index].task == Task::Receive;
        if let Some(Completion {
            result: Err(error), ..
        }) = self.ops.collect(self.ops.id(index))
            && !is_receive
            && !matches!(error, Error::Cancelled)
        {
            self.keep_for_flush(self.ops[index].peer, error);
        }
    }

    /// Changes who learns of an operation's end, once. False if the name is stale.
    #[inline(always)]
    pub fn redirect(&mut self, id: OpId, report: Reporting, context: u64) -> bool {
        let Some(op) = self.ops.get(id).filter(|op| op.report == Reporting::Ticket) else {
            return false;
        };
        (op.report, op.context) = (report, context);
        if op.stage == Stage::Done {
            std::hint::cold_path();
            self.report(id.index);
        }
        true
    }

    #[cold]
    pub(super) fn fail(&mut self, index: u32, error: Error) {
        self.ops[index].set_error(error);
        self.end(index);
    }

    /// Ends any operation that is out of the matcher, as soon as its memory is its own again.
    pub(super) fn end(&mut self, index: u32) {
        let op = &mut self.ops[index];
        op.stage = Stage::Ending;
        if op.transfer.in_flight > 0 {
            return;
        }
        if op.transfer.mr.is_some() {
            self.deregistering.push(self.ops.id(index));
            return self.attend(super::OWN);
        }
        op.transfer = Transfer::default();
        op.memory.shrink();
        if std::mem::take(&mut op.outgoing)
            && let Some(connection) = self.peers.connection(op.peer.id())
        {
            connection.unflushed -= 1;
        }
        match (op.task, &op.error) {
            (Task::Receive, None) => self.received(index),
            _ => {
                op.stage = Stage::Done;
                self.report(index);
            }
        }
    }
}
