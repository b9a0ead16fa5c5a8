//! Making progress, and waiting for it.

use std::time::{Duration, Instant};

use tautline_transport::{Arm, Transport};

use super::waiter::{MAX_AUDIT_GAP, MAX_SPIN, SLEEPS_PER_FULL_SPIN};
use super::worker::Worker;
use crate::engine::{Blocked, Engine, LONG_STALL, State};
use crate::{Error, Peer, Result, Stall, Wait};

/// How often to look for a change that no descriptor announces.
pub(super) const POLITE_PAUSE: Duration = Duration::from_micros(500);

/// With nothing to wait for, links still get a tick this often, to let go of idle registrations.
const IDLE_GAP: Duration = Duration::from_secs(10);
/// One peer's calls are answered one after the other, and so many at most in one go.
const CALLS_AT_ONCE: usize = 8;

/// Looks at one peer between two polls of all.
const HOT_SPINS: u32 = 30;

/// What a blocking call waits for, which decides what else may end it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaiting {
    /// Only the condition.
    Condition,
    /// A condition that changes with no wake-up.
    Unannounced,
    /// Sends to this peer. With `true`, also a condition that changes with no wake-up.
    Receiver(Peer, bool),
    /// A message from this peer, or from any.
    Message(Peer),
    /// Anything, a new peer included.
    Newcomers,
}

/// The state of one blocking call. It is filled in only once the call has waited a while.
#[derive(Default)]
struct WaitState {
    deadline: Option<Option<Instant>>,
    idle_since: Option<Instant>,
    blocked_since: Option<Instant>,
}

impl<T: Transport> Worker<T> {
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        self.presence.polled();
        if self.engine.batching {
            self.engine.link.flush();
        }
        let now = self.waiter.clock.coarse();
        if now != self.waiter.last_tick {
            return self.tick_and_turn(now);
        }
        self.engine.turn()
    }

    /// Takes in the peers that are calling, before a connection begins or ends. A call that was made
    /// for one connection would otherwise be paired with the next, which spoils both.
    pub(super) fn answer_calls(&mut self) {
        let now = self.waiter.clock.coarse();
        let _ = (0..CALLS_AT_ONCE).all(|_| self.tick_and_turn(now));
    }

    #[cold]
    pub(super) fn tick_and_turn(&mut self, now: Duration) -> bool {
        let news = |state: &State| (state.counters, state.happenings);
        let before = news(&self.engine.state);
        self.tick(now);
        self.engine.turn() || news(&self.engine.state) != before
    }

    #[cold]
    fn tick(&mut self, now: Duration) {
        let (engine, waiter) = (&mut self.engine, &mut self.waiter);
        if std::mem::take(&mut waiter.armed) {
            engine.link.disarm();
        }
        waiter.last_tick = now;
        let was_short = engine.state.out_of_resources.take();
        engine.link.tick(now, &mut engine.state);
        if let Some(server) = &mut self.server {
            server.answer(now, &mut engine.state, &mut engine.link);
        }
        match (&engine.state.out_of_resources, was_short) {
            (Some(why), None) => {
                tracing::warn!("{why}");
                waiter.short_since = Some(now);
            }
            (None, _) => waiter.short_since = None,
            _ => {}
        }
        if now >= waiter.next_audit {
            waiter.next_audit = now + waiter.audit_gap();
            // An answer may be waiting, if this endpoint is the one that has not been polling.
            engine.turn();
            waiter.is_quiet = !engine.state.watch_silence(now, waiter.silence);
        }
        engine.review(now);
        self.publish_if_due(now);
        if self.waiter.exit.is_raised() {
            let is_settled = self.is_settled();
            self.presence.say_settled(is_settled);
        }
    }

    /// Makes progress until `done`, the deadline, or something that `awaiting` makes hopeless.
    #[inline(always)]
    pub(super) fn block(
        &mut self,
        mut done: impl FnMut(&mut Engine<T>) -> bool,
        awaiting: impl Fn(&mut Engine<T>) -> Awaiting,
    ) -> Result<()> {
        if self.engine.batching {
            self.engine.link.flush();
        }
        let mut wait_state = WaitState::default();
        let mut moved = false;
        // A run of short waits must tick too.
        let mut polls = if self.waiter.clock_skips == 0 {
            1
        } else {
            self.waiter.stride
        };
        self.waiter.clock_skips = self.waiter.clock_skips.saturating_sub(1);
        let mut outcome = Ok(());
        while outcome.is_ok() && !done(&mut self.engine) {
            self.presence.polled();
            if self.engine.turn() {
                moved = true;
            } else if self.waiter.stride > HOT_SPINS
                && let Some(has_moved) = self.spin_hot()
            {
                moved |= has_moved;
                polls = polls.saturating_sub(HOT_SPINS).max(1);
                if has_moved && self.waiter.clock_skips > 0 && done(&mut self.engine) {
                    break;
                }
            } else {
                std::hint::spin_loop();
            }
            polls -= 1;
            if polls == 0 {
                let awaiting = awaiting(&mut self.engine);
                outcome = self.look_up(
                    &mut wait_state,
                    std::mem::take(&mut moved),
                    awaiting,
                    &mut done,
                );
                polls = self.waiter.stride;
            }
        }
        if wait_state.blocked_since.is_some() {
            self.engine.state.blocked = None;
        }
        outcome
    }

    /// Waits a moment for the peer that was heard last, so that its next frame takes the short way.
    /// It says whether one came, unless no link waits like that.
    #[inline(never)]
    fn spin_hot(&mut self) -> Option<bool> {
        let news = |state: &State| {
            state.counters.messages_received + state.counters.unexpected + state.happenings
        };
        let before = news(&self.engine.state);
        let has_spun = self.engine.turn_hot(HOT_SPINS);
        has_spun.then(|| news(&self.engine.state) != before)
    }

    /// Polls the peer that was heard last, for a moment or only once. Now and then it does nothing,
    /// so that a run of answers that come at once  cannot put off the clock. It leaves other peers waiting,
    /// and so does not keep the progress thread away.
    #[inline(always)]
    pub(super) fn poll_hot(&mut self, waits: bool) {
        if let Some(clock_skips) = self.waiter.clock_skips.checked_sub(1) {
            self.waiter.clock_skips = clock_skips;
            self.engine
                .turn_hot(if waits { self.waiter.stride / 2 } else { 0 });
        } else if !waits {
            self.waiter.clock_skips = u8::MAX;
        }
    }

    /// For conditions that can come true with no traffic, such as the kernel's queue running empty.
    pub(super) fn block_politely(
        &mut self,
        done: impl FnMut(&mut Engine<T>) -> bool,
    ) -> Result<()> {
        self.block(done, |_| Awaiting::Unannounced)
    }

    /// Lets the engine know that the program will receive nothing until a peer has.
    fn wait_for_receiver(&mut self, on: Peer, waited: Duration) -> Result<()> {
        let state = &mut self.engine.state;
        let deadlock = state
            .blocked
            .take()
            .filter(|_| !waited.is_zero())
            .and_then(|it| it.deadlock);
        state.blocked = Some(Blocked {
            on,
            is_long: waited.saturating_add(self.waiter.waited) >= LONG_STALL,
            deadlock: None,
        });
        deadlock.map_or(Ok(()), |text| Err(Error::Deadlock(text)))
    }

    /// The slow part of waiting: the clock, the deadline, and sleep.
    #[cold]
    fn look_up(
        &mut self,
        wait_state: &mut WaitState,
        moved: bool,
        awaiting: Awaiting,
        done: &mut dyn FnMut(&mut Engine<T>) -> bool,
    ) -> Result<()> {
        let (ticks, now) = (self.waiter.clock.coarse(), Instant::now());
        self.waiter.clock_skips = u8::MAX;
        let waiter = &self.waiter;
        let own_deadline = || waiter.timeout.and_then(|timeout| now.checked_add(timeout));
        let deadline = *wait_state
            .deadline
            .get_or_insert_with(|| own_deadline().into_iter().chain(waiter.deadline).min());
        let left = deadline.map(|deadline| deadline.saturating_duration_since(now));
        let expired = left == Some(Duration::ZERO);
        let deserted = awaiting == Awaiting::Message(Peer::ANY)
            && self.server.is_none()
            && self.engine.state.deserted.is_some();
        // Before giving up, accept any peer that is waiting to connect.
        if ticks != self.waiter.last_tick || expired || deserted {
            self.tick(ticks);
        }
        let moved = self.engine.turn() | moved;
        if done(&mut self.engine) {
            return Ok(());
        }
        if let Some(error) = self.engine.state.deserted.take_if(|_| deserted) {
            return Err(error);
        }
        if let (Awaiting::Message(_) | Awaiting::Newcomers, Some(error)) =
            (awaiting, &self.engine.state.out_of_resources)
            && self
                .waiter
                .short_since
                .is_some_and(|since| ticks.saturating_sub(since) >= MAX_AUDIT_GAP)
        {
            self.waiter.short_since = Some(ticks);
            return Err(error.clone());
        }
        if let Awaiting::Receiver(peer, _) = awaiting {
            self.wait_for_receiver(peer, now - *wait_state.blocked_since.get_or_insert(now))?;
        }
        if expired {
            return Err(Error::TimedOut(Stall::Waiting));
        }
        if moved {
            wait_state.idle_since = None;
            return Ok(());
        }
        if wait_state.idle_since.is_none() && std::mem::replace(&mut self.waiter.spinning, true) {
            self.waiter.set_spin(MAX_SPIN);
        }
        let idle = now.duration_since(*wait_state.idle_since.get_or_insert(now));
        let has_spun = self.waiter.policy == Wait::Block || idle >= self.waiter.spin;
        if let Awaiting::Receiver(peer, _) = awaiting
            && has_spun
            && self.engine.state.make_room_for(peer)
        {
            return Ok(());
        }
        match self.waiter.policy {
            Wait::Spin if idle >= MAX_SPIN => {
                // If the peer shares this core, nothing else would let it run for milliseconds.
                std::thread::yield_now();
                wait_state.idle_since = None;
            }
            Wait::Spin => {}
            Wait::Adaptive if idle < self.waiter.spin => {}
            Wait::Adaptive | Wait::Block => {
                let is_unannounced = matches!(
                    awaiting,
                    Awaiting::Unannounced | Awaiting::Receiver(_, true)
                );
                let pause = is_unannounced.then_some(POLITE_PAUSE);
                self.sleep(Arm::Sleep(left).and(Arm::Sleep(pause)));
            }
        }
        Ok(())
    }

    fn sleep(&mut self, limit: Arm) {
        if let Arm::Sleep(time) = self.prepare_sleep(true).and(limit) {
            self.engine.state.counters.sleeps += 1;
            self.waiter.spinning = false;
            self.waiter
                .poller
                .wait(time.unwrap_or(Duration::MAX))
                .for_each(drop);
            self.waiter.set_spin(
                match self.engine.state.counters.sleeps % SLEEPS_PER_FULL_SPIN {
                    0 => MAX_SPIN,
                    _ => self.waiter.spin / 2,
                },
            );
        }
        self.tick(self.waiter.clock.coarse());
        // What the tick read may end the call, and its sender may be waiting for our answer.
        self.engine.turn();
    }

    /// Must follow a turn in which nothing moved.
    pub(super) fn prepare_sleep(&mut self, audits: bool) -> Arm {
        let Arm::Sleep(review) = self.engine.review(self.waiter.clock.coarse()) else {
            return Arm::Ready;
        };
        self.waiter.armed = true;
        let listener = self.server.as_ref().and_then(|server| server.retry_after());
        let audit = Some(if audits {
            self.waiter.audit_gap()
        } else {
            IDLE_GAP
        });
        let own = [review, listener, audit].into_iter().flatten().min();
        self.engine.link.arm().and(Arm::Sleep(own))
    }
}
