//! Learning how posted operations ended, and who came and went.

use tautline_transport::Transport;

use super::Endpoint;
use super::waiting::Awaiting;
use super::worker::Worker;
use crate::engine::{Op, OpId, Reporting, STALE_TICKET, State};
use crate::event::{Completion, Event};
use crate::{Message, Result};

/// Names a posted operation. It owns nothing, so losing it is safe; the operation's buffer then
/// stays with the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use = "wait for it, enqueue it or detach it"]
pub struct Ticket(pub(super) OpId);

impl Ticket {
    /// A small number for indexing a table. It is given out again once the operation's end has been
    /// collected.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.index as usize
    }
}

#[inline(always)]
pub(super) fn pop_event(state: &mut State) -> Option<Event> {
    if let Some(arrived) = state
        .peer_events
        .pop_front_if(|event| matches!(event, Event::Arrived(_)))
    {
        return Some(arrived);
    }
    while let Some(id) = state.finished.front() {
        state.finished.advance(1);
        let context = state.ops.context(id);
        if let Some(completion) = state.ops.collect(id) {
            return Some(Event::Done {
                context,
                completion,
            });
        }
    }
    state.peer_events.pop_front()
}

impl<T: Transport> Endpoint<T> {
    /// Waits for an operation to end.
    ///
    /// # Errors
    ///
    /// Only the wait's own: [`Error::TimedOut`](crate::Error::TimedOut), or those that end a blocking
    /// [`recv`](Endpoint::recv) from any source. The operation goes on, and the ticket stays good.
    #[inline(always)]
    pub fn wait(&mut self, ticket: Ticket) -> Result<Completion> {
        let mut worker = self.enter()?;
        if !worker.engine.state.ops.is_over(ticket.0) {
            worker.await_ticket(ticket)?;
        }
        match worker.engine.state.ops.collect(ticket.0) {
            Some(completion) => Ok(completion),
            None => Err(STALE_TICKET),
        }
    }

    /// Ends an operation as its blocking form would, and drops its buffer. Unlike
    /// [`wait`](Endpoint::wait), it abandons the operation if the deadline passes, so the memory of
    /// a raw one is free whatever the result. It is also the quickest way to collect one.
    ///
    /// # Errors
    ///
    /// Those of the blocking form.
    #[inline(always)]
    pub fn finish(&mut self, ticket: Ticket) -> Result<Message> {
        self.enter()?.see_through(ticket.0)
    }

    /// Makes progress if need be, and gives the operation's completion if it has ended.
    #[inline]
    pub fn test(&mut self, ticket: Ticket) -> Option<Completion> {
        let mut worker = match self.enter() {
            Ok(worker) => worker,
            Err(error) => return Some(Completion::failed(error)),
        };
        if !worker.engine.state.ops.is_over(ticket.0) {
            worker.progress();
        }
        worker.redeem(ticket)
    }

    /// Asks for an operation to end early. Its completion still has to be collected, and says
    /// [`Error::Cancelled`](crate::Error::Cancelled) if it had no effect.
    ///
    /// True means that it is cancelled. False means that it was too late, or, for a long send,
    /// that the peer is being asked.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        self.enter()
            .is_ok_and(|mut worker| worker.engine.cancel(ticket.0))
    }

    /// Ends an operation now and forgets it, so that its memory may go. Unlike a cancelled one, it
    /// may have had an effect. If a device is working on it, its peer is disconnected.
    pub fn abandon(&mut self, ticket: Ticket) {
        if let Some(mut worker) = self.try_enter() {
            worker.discard(ticket.0);
        }
    }

    /// Has the operation's end reported as an [`Event::Done`] with this `context`.
    #[inline(always)]
    pub fn enqueue(&mut self, ticket: Ticket, context: u64) {
        if let Some(mut worker) = self.try_enter() {
            worker
                .engine
                .state
                .redirect(ticket.0, Reporting::Event, context);
        }
    }

    /// Lets the operation finish unwatched, and then drops its buffer. If a send or a one-sided
    /// operation fails, the next [`flush`](Endpoint::flush) says so.
    #[inline]
    pub fn detach(&mut self, ticket: Ticket) {
        if let Some(mut worker) = self.try_enter() {
            worker.engine.state.redirect(ticket.0, Reporting::Nobody, 0);
        }
    }

    /// The context and message of the next [`Event::Done`], if that is a send, receive, put or get
    /// on raw memory that succeeded. It is much cheaper than [`Endpoint::take_event`], which gives
    /// whatever this leaves.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<(u64, Message)> {
        self.try_enter()?.take_success()
    }

    /// Polls the peer that was heard last, and gives what [`Endpoint::take_success`] then would. It
    /// is the quickest way to learn of an answer.
    ///
    /// It gives `None` while any [`Event::Done`] is waiting, and it does not keep the endpoint going,
    /// so follow `None` with [`Endpoint::progress`] and [`Endpoint::take_success`].
    #[inline(always)]
    pub fn catch_success(&mut self) -> Option<(u64, Message)> {
        let mut worker = self.try_enter()?;
        if !worker.engine.state.finished.is_empty() {
            return None;
        }
        worker.poll_hot(false);
        worker.take_success()
    }

    /// Whether [`Endpoint::take_event`] may have something to give.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.read(|worker| worker.engine.state.has_events())
            .unwrap_or(false)
    }

    /// Gives the next event if there is one, without making progress.
    #[inline(always)]
    pub fn take_event(&mut self) -> Option<Event> {
        pop_event(&mut self.try_enter()?.engine.state)
    }

    /// Makes progress if need be, and gives the next event if there is one.
    #[inline]
    pub fn try_next_event(&mut self) -> Option<Event> {
        let mut worker = self.try_enter()?;
        if worker.engine.state.finished.is_empty() {
            worker.progress();
        }
        pop_event(&mut worker.engine.state)
    }

    /// Waits for the next event.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`](crate::Error::TimedOut), or [`Error::System`](crate::Error::System) while a limit keeps new peers out.
    #[inline]
    pub fn next_event(&mut self) -> Result<Event> {
        let mut worker = self.enter()?;
        loop {
            if let Some(event) = pop_event(&mut worker.engine.state) {
                return Ok(event);
            }
            worker.await_event()?;
        }
    }
}

impl<T: Transport> Worker<T> {
    #[inline(always)]
    fn take_success(&mut self) -> Option<(u64, Message)> {
        let state = &mut self.engine.state;
        let id = state.finished.front()?;
        let context = state.ops.context(id);
        let message = state.ops.release(id, Op::is_plain_success)?.message();
        state.finished.advance(1);
        Some((context, message))
    }

    #[inline(never)]
    fn await_event(&mut self) -> Result<()> {
        self.poll_hot(true);
        match self.engine.state.has_events() {
            true => Ok(()),
            false => self.block(|engine| engine.state.has_events(), |_| Awaiting::Newcomers),
        }
    }

    #[inline(never)]
    fn await_ticket(&mut self, ticket: Ticket) -> Result<()> {
        self.poll_hot(true);
        match self.engine.state.ops.is_over(ticket.0) {
            true => Ok(()),
            false => self.await_op(ticket.0),
        }
    }

    #[inline]
    pub(super) fn redeem(&mut self, ticket: Ticket) -> Option<Completion> {
        let ops = &mut self.engine.state.ops;
        ops.is_over(ticket.0).then(|| {
            ops.collect(ticket.0)
                .unwrap_or_else(|| Completion::failed(STALE_TICKET))
        })
    }
}
