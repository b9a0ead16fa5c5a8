//! Seeing an operation on borrowed memory to its end, so that the borrow may end too.

use crate::Stall;
use std::time::Duration;

use tautline_transport::Transport;

use super::waiting::Awaiting;
use super::worker::Worker;
use crate::engine::{Engine, Op, OpId, STALE_TICKET};
use crate::{Error, Message, Result};

/// Past its deadline, a transfer goes on for as long as it moves at least this often.
const GRACE: Duration = Duration::from_millis(100);
/// How long a device may take over a copy that is no longer wanted before its peer is cut off.
const DEVICE_GRACE: Duration = Duration::from_secs(1);

/// Runs `work`, and then `last` even if `work` panics.
pub(super) fn finally<S, R>(
    subject: &mut S,
    work: impl FnOnce(&mut S) -> R,
    last: impl FnMut(&mut S),
) -> R {
    struct Guard<'a, S, F: FnMut(&mut S)>(&'a mut S, F);
    impl<S, F: FnMut(&mut S)> Drop for Guard<'_, S, F> {
        fn drop(&mut self) {
            (self.1)(self.0);
        }
    }
    work(Guard(subject, last).0)
}

/// Abandons an operation if a panic unwinds past it.
struct Unwinding<'a, T: Transport>(&'a mut Worker<T>, OpId);

impl<T: Transport> Drop for Unwinding<'_, T> {
    fn drop(&mut self) {
        self.0.discard(self.1);
    }
}

impl<T: Transport> Worker<T> {
    #[inline(never)]
    pub(super) fn await_op(&mut self, id: OpId) -> Result<()> {
        let awaiting = |engine: &mut Engine<T>| {
            let ops = &mut engine.state.ops;
            let receiver = ops
                .awaited_receiver(id)
                .map(|peer| Awaiting::Receiver(peer, false));
            ops.awaited_source(id)
                .map(Awaiting::Message)
                .or(receiver)
                .unwrap_or(Awaiting::Condition)
        };
        self.block(|engine| engine.state.ops.is_over(id), awaiting)
    }

    /// Waits for an operation and collects it. On return the engine has let go of its memory.
    #[inline(always)]
    pub(super) fn see_through(&mut self, id: OpId) -> Result<Message> {
        self.collect_message(id)
            .map_or_else(|| self.wait_and_collect(id), Ok)
    }

    #[inline(always)]
    fn collect_message(&mut self, id: OpId) -> Option<Message> {
        self.engine
            .state
            .ops
            .release(id, Op::is_plain)
            .map(|op| op.message())
    }

    /// Waits for an operation, and collects it only if it has failed.
    #[inline(always)]
    pub(super) fn see_to_success(&mut self, id: OpId) -> Result<()> {
        if !self.engine.state.ops.is_over(id) {
            self.wait_for_end(id);
        }
        match self.engine.state.ops.release(id, |op| !op.is_plain()) {
            Some(failed) => failed.take_completion().result.map(drop),
            None => Ok(()),
        }
    }

    #[inline(never)]
    fn wait_for_end(&mut self, id: OpId) {
        self.poll_for(id, true);
        if !self.engine.state.ops.is_over(id) {
            self.await_end(id);
        }
    }

    #[inline(never)]
    fn wait_and_collect(&mut self, id: OpId) -> Result<Message> {
        self.poll_for(id, true);
        self.collect_message(id)
            .map_or_else(|| self.collect_result(id), Ok)
    }

    #[inline(always)]
    fn poll_for(&mut self, id: OpId, waits: bool) {
        if !self.engine.state.ops.is_over(id) {
            self.guarding(
                id,
                #[inline(always)]
                |worker| worker.poll_hot(waits),
            );
        }
    }

    /// Sees a receive through if a message has begun to arrive for it, and keeps coming.
    #[inline(never)]
    pub(super) fn see_through_if_matched(&mut self, id: OpId) -> Result<Option<Message>> {
        self.poll_for(id, false);
        self.collect_message(id)
            .map_or_else(|| self.collect_if_matched(id), |message| Ok(Some(message)))
    }

    #[inline(never)]
    fn collect_if_matched(&mut self, id: OpId) -> Result<Option<Message>> {
        if !self.engine.state.ops.is_over(id) {
            self.guarding(id, |worker| _ = worker.progress());
            if self.engine.withdraw(id) {
                return Ok(None);
            }
        }
        if !self.engine.state.ops.is_over(id) {
            self.guarding(id, |worker| {
                worker.give_up(id, Error::TimedOut(Stall::Waiting))
            });
        }
        match self.collect_result(id) {
            Err(Error::TimedOut(_)) => Ok(None),
            result => result.map(Some),
        }
    }

    #[inline(never)]
    fn collect_result(&mut self, id: OpId) -> Result<Message> {
        if !self.engine.state.ops.is_over(id) {
            self.await_end(id);
        }
        self.engine
            .state
            .ops
            .collect(id)
            .ok_or(STALE_TICKET)?
            .result
    }

    /// Runs `work`, and abandons an operation if that panics.
    #[inline(always)]
    pub(super) fn guarding(&mut self, id: OpId, work: impl FnOnce(&mut Self)) {
        let guard = Unwinding(self, id);
        work(guard.0);
        std::mem::forget(guard);
    }

    /// Waits until the operation has ended, which the deadline forces.
    #[inline(always)]
    pub(super) fn await_end(&mut self, id: OpId) {
        self.guarding(id, |worker| {
            if let Err(why) = worker.await_op(id) {
                worker.give_up(id, why);
            }
        });
    }

    #[cold]
    pub(super) fn give_up(&mut self, id: OpId, why: Error) {
        let mut seen = 0;
        while let steps = self.engine.state.ops.steps(id)
            && steps != seen
        {
            seen = steps;
            self.overtime(GRACE, |engine| engine.state.ops.is_over(id));
            if self.engine.state.ops.steps(id) == seen && self.engine.state.rematch(id, true, true)
            {
                seen = 0;
            }
        }
        if self.engine.copying_with(id).is_some() {
            self.overtime(DEVICE_GRACE, |engine| engine.copying_with(id).is_none());
        }
        self.engine.abandon(id, why);
    }

    /// Ends and forgets a receive, unless it has its whole message or a device is bringing that.
    #[cfg(feature = "tokio")]
    pub(super) fn give_back(&mut self, id: OpId) -> bool {
        let can = !self.engine.state.ops.is_over(id) && self.engine.copying_with(id).is_none();
        if can {
            self.engine.abandon(id, Error::Cancelled);
        }
        can && self
            .engine
            .state
            .ops
            .release(id, Op::has_timed_out)
            .map(Op::take_completion)
            .is_some()
    }

    /// Ends an operation at once, and forgets it.
    pub(super) fn discard(&mut self, id: OpId) {
        if !self.engine.state.ops.is_over(id) {
            self.engine.abandon(id, Error::Cancelled);
        }
        self.engine.state.ops.collect(id);
    }
}
