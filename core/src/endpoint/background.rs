//! An endpoint as the progress thread and the exit handler see it.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tautline_transport::gate::Gate;
use tautline_transport::os::{Interest, Poller, fine_now};
use tautline_transport::{Arm, Transport};

use super::worker::{Loan, Worker};
use crate::config::DEFAULT_SILENCE;
use crate::engine::State;
use crate::progress::{Member, Presence, QUICK};

/// How long one endpoint keeps the thread from the others.
const SLICE: Duration = Duration::from_micros(500);
/// The pause for a link that will not sleep, although nothing moves.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// Timers stretch to this while nothing moves, or a link that cannot wake us would cost 1% of a core.
const LONGEST_NAP: Duration = Duration::from_millis(50);

/// A timer that is due after the kernel's next tick is cheap. An earlier one has the processor's own
/// set again, which in a virtual machine takes longer than a hundred messages.
const UNHURRIED: Duration = Duration::from_millis(5);
/// So many calls take about that much longer while they may be the one that has to set it.
const UNHURRIED_CALLS: u8 = 128;

/// Fewer frames than this fit in any link, and so would have kept no peer waiting.
const USEFUL_WORK: u64 = 12;

pub(super) type Hook = Arc<dyn Fn() -> bool + Send + Sync>;

#[repr(C)]
pub(super) struct Shared<T> {
    pub gate: Gate<ManuallyDrop<Worker<T>>>,
    presence: Arc<Presence>,
    watch: Mutex<Watch>,
}

/// What the progress thread keeps about an endpoint.
#[derive(Default)]
pub(super) struct Watch {
    /// `None` without background progress, and once the endpoint is closing.
    poller: Option<Arc<Poller>>,
    /// The endpoint's descriptors, which are in that set only while the program is away. The kernel
    /// would otherwise tell it of every packet.
    fds: Vec<RawFd>,
    link_fds: usize,
    pub hook: Option<Hook>,
    is_hook_due: bool,
}

impl Watch {
    /// False if the kernel has no room for that.
    fn listen<T: Transport>(&mut self, worker: &Worker<T>, token: u64) -> bool {
        let count = self.link_fds + usize::from(worker.server.is_some());
        let Some(poller) = self.poller.as_ref().filter(|_| self.fds.len() < count) else {
            return true;
        };
        // A server's descriptor is the last, and none is ever taken away.
        let mut fds = worker.engine.link.wait_fds();
        fds.extend(worker.server.as_ref().map(|server| server.listener.as_fd()));
        fds.into_iter().skip(self.fds.len()).all(|fd| {
            let added = poller.add(fd, token, Interest::Read);
            added.map(|()| self.fds.push(fd.as_raw_fd())).is_ok()
        })
    }

    fn stop_listening(&mut self) {
        if let Some(poller) = &self.poller {
            for fd in self.fds.drain(..) {
                // SAFETY: the endpoint closes none of them before `retire`, which empties the list.
                poller.remove(unsafe { BorrowedFd::borrow_raw(fd) });
            }
        }
    }
}

impl<T: Transport> Shared<T> {
    pub fn new(worker: Worker<T>, poller: Option<Arc<Poller>>) -> Self {
        let link_fds = worker.engine.link.wait_fds().len();
        Self {
            presence: Arc::clone(&worker.presence),
            gate: Gate::new(ManuallyDrop::new(worker), |worker| worker.left()),
            watch: Mutex::new(Watch {
                poller,
                link_fds,
                ..Watch::default()
            }),
        }
    }

    pub fn watch(&self) -> MutexGuard<'_, Watch> {
        self.watch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the progress thread, if there is one, begin to look at the endpoint.
    pub fn start(&self, token: u64) -> std::io::Result<()> {
        if let (Some(poller), Some(timer)) = (&self.watch().poller, &self.presence.timer) {
            poller.add(timer, token, Interest::Arrival)?;
            timer.set(Some(QUICK));
        }
        Ok(())
    }

    /// Once this has returned, the progress thread leaves the endpoint alone.
    pub fn retire(&self) {
        let mut watch = self.watch();
        watch.stop_listening();
        if let (Some(poller), Some(timer)) = (watch.poller.take(), &self.presence.timer) {
            poller.remove(timer);
        }
    }

    fn serve(&self, watch: &mut Watch, token: u64) {
        let worker = self
            .presence
            .is_away(self.gate.seems_entered())
            .then(|| self.gate.ask())
            .flatten();
        let Some(mut worker) = worker else {
            return watch.stop_listening();
        };
        let mut pause = worker.stand_in(|| self.gate.is_recalled());
        // A hook takes the endpoint back, which would slow a long transfer for nothing.
        watch.is_hook_due |= !worker.engine.state.finished.is_empty();
        if watch.listen(&worker, token) {
            self.presence.listens();
        } else {
            pause = pause.into_iter().chain([QUICK]).min();
        }
        self.presence.look_after(pause);
    }
}

impl<T: Transport> Member for Shared<T> {
    fn visit(&self, token: u64) {
        /// Comes back after a panic, and does not spin on what caused it.
        struct Retry<'a>(MutexGuard<'a, Watch>, &'a Presence);

        impl Drop for Retry<'_> {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0.stop_listening();
                    self.1.look_after(Some(LONGEST_NAP));
                }
            }
        }

        let mut guard = Retry(self.watch(), &self.presence);
        if guard.0.poller.is_none() {
            return;
        }
        self.serve(&mut guard.0, token);
        let is_due = std::mem::take(&mut guard.0.is_hook_due);
        let hook = guard.0.hook.clone().filter(|_| is_due);
        drop(guard);
        if hook.is_some_and(|hook| !hook()) {
            self.watch().is_hook_due = true;
            self.presence.look_after(Some(QUICK));
        }
    }

    fn is_settled(&self, pushes: bool) -> Option<bool> {
        let Some(mut worker) = self.gate.try_lock() else {
            return self
                .gate
                .is_closed()
                .then_some(true)
                .or(self.presence.has_said_settled());
        };
        if pushes {
            worker.progress();
        }
        Some(worker.is_settled())
    }

    fn disown(&self) {
        self.gate.close();
    }
}

impl<T: Transport> Worker<T> {
    /// Makes progress for the program. It says how long it may sleep.
    fn stand_in(&mut self, is_recalled: impl Fn() -> bool) -> Option<Duration> {
        let work = |state: &State| {
            let whole = state.counters.messages_received + state.counters.unexpected;
            whole + state.happenings + state.services * USEFUL_WORK
        };
        let (now, before, mut turns) = (fine_now(), work(&self.engine.state), 0);
        let mut is_moving = self.tick_and_turn(self.waiter.clock.coarse());
        let has_moved = is_moving;
        while is_moving && !is_recalled() && fine_now() < now + SLICE {
            (is_moving, turns) = (self.engine.turn(), turns + 1);
        }
        self.waiter.is_quiet &= !has_moved && self.loan.is_some();
        if has_moved || self.loan.is_none() {
            self.publisher.fall_behind();
        }
        let arm = if is_moving {
            Arm::Ready
        } else {
            let publication = Arm::Sleep(self.time_to_publication());
            self.prepare_sleep(!self.waiter.is_quiet).and(publication)
        };
        self.presence.forget_polls();
        let loan = self.loan.get_or_insert(Loan {
            began: now,
            moved_at: None,
            work: 0,
        });
        loan.work += turns + work(&self.engine.state).saturating_sub(before);
        if has_moved {
            loan.moved_at = Some(now);
            self.waiter.tell_of_news();
        }
        let idle = now.saturating_sub(loan.moved_at.unwrap_or(loan.began));
        let least = match self.presence.has_windows() {
            true => SHORTEST_NAP,
            false => (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP),
        };
        match arm {
            Arm::Ready if has_moved => Some(Duration::ZERO),
            Arm::Ready => Some(least),
            Arm::Sleep(time) => time.map(|time| time.max(least)),
        }
    }

    /// Sees to the progress thread's next look. False if that can wait for a later call, because no
    /// work is left and any arrival still wakes the thread.
    fn left(&mut self) -> bool {
        let loan = self.loan.take();
        if let Some(loan) = loan {
            self.unhurried_calls = UNHURRIED_CALLS;
            match loan.work {
                0 => {}
                1..USEFUL_WORK => {
                    self.unhurried_calls = 0;
                    self.presence.was_disturbed();
                }
                // A program that only sends is back at once, and gains nothing from frequent looks.
                _ if fine_now() <= loan.began + QUICK => {}
                _ => self.presence.was_helped(),
            }
        }
        let can_wait = self.unhurried_calls > 0
            && self.waiter.armed
            && self.presence.is_listening()
            && self.engine.state.is_idle();
        if !can_wait {
            self.unhurried_calls = 0;
            self.presence.left();
            return true;
        }
        self.unhurried_calls -= 1;
        if loan.is_some() {
            self.presence.look_within(UNHURRIED);
        }
        false
    }

    /// Whether the process may end: every send that succeeded is safe, or has had its time.
    pub(super) fn is_settled(&mut self) -> bool {
        let (now, waiter) = (fine_now(), &self.waiter);
        let limit = waiter
            .timeout
            .unwrap_or(waiter.silence.min(DEFAULT_SILENCE));
        let waited = now.saturating_sub(*self.exit_began.get_or_insert(now));
        self.engine.link.flush();
        self.engine.has_flushed_all_messages() || waited > limit
    }
}
