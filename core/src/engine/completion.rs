//! Ending operations, and telling whoever waits for them.

#![forbid(unsafe_code)]

use super::connection::Offered;
use super::ops::{Op, OpId, Rematch, Reporting, Stage, Task, Transfer};
use super::state::State;
use crate::line::Line;
use crate::{Completion, Error, Result};

impl Op {
    /// Queues its event, if it has one. False if its end needs [`State::report_apart`].
    #[inline(always)]
    pub(super) fn report_to(&self, index: u32, finished: &mut Line<OpId>) -> bool {
        if self.report == Reporting::Event {
            finished.push(self.id(index));
        }
        self.is_reported_plainly()
    }

    #[inline(always)]
    pub(super) fn is_reported_plainly(&self) -> bool {
        matches!(self.report, Reporting::Ticket | Reporting::Event)
    }
}

impl State {
    /// Enters an operation in its connection's list.
    #[inline]
    pub(super) fn enlist(&mut self, index: u32) {
        let op = &mut self.ops[index];
        if let Some(connection) = self.peers.connection(op.peer.id())
            && !std::mem::replace(&mut op.is_listed, true)
        {
            self.op_links.push(&mut connection.ops, index);
            match op.task {
                Task::Receive => connection.incoming += 1,
                _ => connection.unflushed += 1,
            }
        }
    }

    #[inline]
    fn delist(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let is_listed = std::mem::take(&mut op.is_listed);
        let Some(connection) = self.peers.connection(op.peer.id()).filter(|_| is_listed) else {
            return;
        };
        self.op_links.remove(&mut connection.ops, index);
        if op.task == Task::Receive {
            connection.incoming -= 1;
            if connection.offers.get(&op.transfer.theirs) == Some(&Offered::Fetching(op.id(index)))
            {
                connection.offers.remove(&op.transfer.theirs);
            }
            return;
        }
        connection.unflushed -= 1;
        if op.task == Task::Send {
            connection.waits.sends -= 1;
            connection.waits.has_moved |= op.error.is_none();
        }
        self.has_undelivered |= op.error.is_some();
    }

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
            self.report_apart(index);
        }
    }

    /// Tells of the end of an operation that neither a ticket nor an event is enough for.
    #[inline(never)]
    pub(super) fn report_apart(&mut self, index: u32) {
        let op = &self.ops[index];
        let (id, is_receive, context) = (op.id(index), op.task == Task::Receive, op.context);
        match op.report {
            Reporting::Ticket | Reporting::Event => {}
            Reporting::Task => self.woken.push(index),
            #[cfg(feature = "cuda")]
            Reporting::Device => self.ended_on_device(id),
            Reporting::Store => {
                if let Some(completion) = self.ops.collect(id) {
                    self.kept(context as u32, id, completion);
                }
            }
            Reporting::Nobody => {
                if let Some(Completion {
                    result: Err(error), ..
                }) = self.ops.collect(id)
                    && !is_receive
                    && !matches!(error, Error::Cancelled)
                {
                    self.keep_for_flush(self.ops[index].peer, error);
                }
            }
        }
    }

    /// Changes who learns of an operation's end, unless that is no longer its ticket or the name is
    /// stale. True if it did.
    #[inline(always)]
    pub fn redirect(&mut self, id: OpId, report: Reporting, context: u64) -> bool {
        let has_ticket = |op: &&mut Op| matches!(op.report, Reporting::Ticket | Reporting::Task);
        let Some(op) = self.ops.get(id).filter(has_ticket) else {
            #[cfg(feature = "cuda")]
            return self.redirect_on_device(id, report, context);
            #[cfg(not(feature = "cuda"))]
            return false;
        };
        (op.report, op.context) = (report, context);
        if op.stage == Stage::Done {
            std::hint::cold_path();
            self.report(id.index);
        }
        true
    }

    /// Fails if a send or a request has lost its peer, and the program has yet to collect that.
    pub fn check_uncollected(&mut self) -> Result<()> {
        let mut all = self.ops.all().take_while(|_| self.has_undelivered);
        let lost = all.find_map(|(_, op)| match op.error.as_deref() {
            Some(error @ Error::PeerGone(_)) if op.task != Task::Receive => Some(error.clone()),
            _ => None,
        });
        drop(all);
        self.has_undelivered = lost.is_some();
        lost.map_or(Ok(()), Err)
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
        self.happenings += 1;
        self.delist(index);
        let op = &mut self.ops[index];
        let rematch = op.transfer.rematch;
        op.transfer = Transfer::NONE;
        // A program that collects tickets in turn would find its messages out of order, or wait for
        // this one while later ones are full. Events come in the order of their ends anyway.
        let goes_on = |it: &Rematch| match op.error.as_deref().filter(|_| it.is_reposted) {
            Some(Error::Withdrawn | Error::PeerGone(_)) if op.reporting() != Reporting::Event => {
                !self.posted.of(op.class).has_overtaken(&it.waiting)
            }
            error => error.is_some(),
        };
        if let Some(rematch) = rematch.filter(goes_on) {
            return self.repost(rematch.waiting);
        }
        op.memory.shrink();
        match (op.task, &op.error) {
            (Task::Receive, None) if op.report != Reporting::Store => self.received(index),
            _ => {
                op.stage = Stage::Done;
                self.report(index);
            }
        }
    }
}
