//! Whether a program is polling its endpoint, and when the progress thread looks next.
//!
//! Each look interrupts the program's core for some microseconds. So looks are frequent only while
//! they pay, or while peers may be waiting on a window.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use tautline_transport::os::{Timer, fine_now};

/// The least time between two looks, and the most: with a window open, and without.
pub(crate) const QUICK: Duration = Duration::from_micros(300);
const WITH_WINDOWS: Duration = Duration::from_micros(900);
const SLOW: Duration = Duration::from_millis(20);
/// A program that is found outside its calls is away unless it polls within this long.
const TRIAL: Duration = Duration::from_micros(100);

#[derive(Debug, Default)]
pub(crate) struct Presence {
    has_polled: AtomicBool,
    has_windows: AtomicBool,
    /// Whether the progress thread waits for the endpoint's descriptors.
    is_listening: AtomicBool,
    /// Whether it was last woken for nothing that could not have waited. It then keeps to its timer.
    was_disturbed: AtomicBool,
    /// When the timer fires, in microseconds. It is 0 if that is not known.
    due: AtomicU64,
    /// Whether the last look began a trial, which the next one ends.
    is_on_trial: AtomicBool,
    /// What the time between looks exceeds [`QUICK`] by, in microseconds.
    slack: AtomicU32,
    /// What a call has said to the exit handler, if anything: 1 for no and 2 for yes.
    settled: AtomicU8,
    /// `None` without background progress.
    pub timer: Option<Timer>,
}

impl Presence {
    pub fn new(timer: Option<Timer>) -> Self {
        Self {
            timer,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn polled(&self) {
        self.has_polled.store(true, Relaxed);
    }

    pub fn forget_polls(&self) {
        self.has_polled.store(false, Relaxed);
    }

    /// The progress thread's look. Unless the program is away, it sets the time of the next.
    pub fn is_away(&self, is_in_call: bool) -> bool {
        self.is_listening.store(false, Relaxed);
        let early = Duration::from_micros(self.due.swap(0, Relaxed)).checked_sub(fine_now());
        if self.was_disturbed.swap(false, Relaxed) && early.is_some() {
            self.look_after(early);
            return false;
        }
        let is_away = !self.has_polled.swap(false, Relaxed);
        if !is_away {
            let begins_trial = !is_in_call && !self.is_on_trial.load(Relaxed);
            self.is_on_trial.store(begins_trial, Relaxed);
            self.look_after(Some(if begins_trial { TRIAL } else { self.slacken() }));
        }
        is_away
    }

    /// It holds until the next look.
    pub fn listens(&self) {
        self.is_listening.store(true, Relaxed);
    }

    pub fn is_listening(&self) -> bool {
        self.is_listening.load(Relaxed)
    }

    /// Precedes [`Presence::left`], which then puts off any look that is due.
    pub fn was_disturbed(&self) {
        self.due.store(0, Relaxed);
        self.was_disturbed.store(true, Relaxed);
    }

    pub fn was_helped(&self) {
        self.slack.store(0, Relaxed);
    }

    /// The program has left a call, and the progress thread was not watching for that.
    pub fn left(&self) {
        self.forget_polls();
        self.is_on_trial.store(false, Relaxed);
        self.look_within(self.slacken());
    }

    fn slacken(&self) -> Duration {
        let slack = Duration::from_micros(self.slack.load(Relaxed).into());
        let pause = (QUICK + slack).min(if self.has_windows() {
            WITH_WINDOWS
        } else {
            SLOW
        });
        let next = pause + pause / 4 - QUICK;
        self.slack.store(next.as_micros() as u32, Relaxed);
        pause
    }

    pub fn look_after(&self, pause: Option<Duration>) {
        if let Some(timer) = &self.timer {
            let due = pause.map(|pause| fine_now().saturating_add(pause).as_micros());
            timer.set(pause);
            self.due.store(
                due.and_then(|due| due.try_into().ok()).unwrap_or(0),
                Relaxed,
            );
        }
    }

    /// Sets the timer, unless it is due by then already.
    pub fn look_within(&self, pause: Duration) {
        let (now, due) = (fine_now(), Duration::from_micros(self.due.load(Relaxed)));
        if !(now..=now + pause).contains(&due) {
            self.look_after(Some(pause));
        }
    }

    pub fn has_windows(&self) -> bool {
        self.has_windows.load(Relaxed)
    }

    pub fn set_has_windows(&self, has_windows: bool) {
        if !self.has_windows.swap(has_windows, Relaxed) && has_windows {
            self.look_after(Some(QUICK));
        }
    }

    pub fn say_settled(&self, is_settled: bool) {
        self.settled.store(1 + u8::from(is_settled), Relaxed);
    }

    pub fn has_said_settled(&self) -> Option<bool> {
        self.settled
            .load(Relaxed)
            .checked_sub(1)
            .map(|yes| yes == 1)
    }
}
