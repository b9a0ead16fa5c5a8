//! What an endpoint keeps between waits: its policy, its deadline and its descriptors.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tautline_transport::Transport;
use tautline_transport::os::{Clock, Interest, Poller, Timer};

use crate::progress::ExitSignal;
use crate::{Config, Error, Result, Wait};

/// The most polls between looks at the clock.
pub(crate) const POLLS_PER_LOOK: u32 = 64;

/// About what a sleep and its wake-up cost.
pub(crate) const MAX_SPIN: Duration = Duration::from_micros(50);

/// Each spin in vain halves the next. One that pays restores it, and so do this many sleeps.
pub(crate) const SLEEPS_PER_FULL_SPIN: u64 = 16;

#[derive(Debug)]
pub(super) struct Waiter {
    /// Everything that can end a sleep. A spinning endpoint keeps it empty, as the kernel would
    /// otherwise tell it of every packet.
    pub poller: Arc<Poller>,
    /// It ends the program's own wait on `poller`.
    pub timer: Option<Timer>,
    /// Whether the progress thread has moved something since the program last prepared such a wait.
    pub has_news: bool,
    pub exit: Arc<ExitSignal>,
    pub(super) clock: Clock,
    pub policy: Wait,
    pub timeout: Option<Duration>,
    pub silence: Duration,
    pub deadline: Option<Instant>,
    /// How long the program had waited for the same thing before the current call.
    pub(super) waited: Duration,
    pub(super) spin: Duration,
    /// Polls between looks at the clock. A short spin needs frequent looks.
    pub(super) stride: u32,
    /// Short waits that may pass before one looks at the clock.
    pub(super) clock_skips: u8,
    /// Whether the last wait that grew long has not slept.
    pub(super) spinning: bool,
    pub(super) armed: bool,
    pub last_tick: Duration,
    pub(super) next_audit: Duration,
    /// Whether the last audit found no peer waited for, and nothing has happened since.
    pub(super) is_quiet: bool,
    /// Since when a limit has kept a peer out without a receiver being told.
    pub(super) short_since: Option<Duration>,
}

impl Waiter {
    pub fn new(
        link: &impl Transport,
        config: &Config,
        clock: Clock,
        exit: Arc<ExitSignal>,
    ) -> Result<Self> {
        let poller = Poller::new().map_err(|error| Error::os("creating a poll set", error))?;
        for fd in link
            .wait_fds()
            .into_iter()
            .chain([exit.as_fd()])
            .filter(|_| config.wait != Wait::Spin)
        {
            let added = poller.add(fd, 0, Interest::Read);
            added.map_err(|error| Error::os("filling a poll set", error))?;
        }
        Ok(Self {
            poller: Arc::new(poller),
            timer: None,
            has_news: false,
            exit,
            clock,
            policy: config.wait,
            timeout: config.timeout,
            silence: config.silence()?,
            deadline: None,
            waited: Duration::ZERO,
            spin: MAX_SPIN,
            stride: if config.wait == Wait::Block {
                1
            } else {
                POLLS_PER_LOOK
            },
            clock_skips: 0,
            spinning: false,
            armed: false,
            last_tick: Duration::MAX,
            next_audit: Duration::ZERO,
            is_quiet: false,
            short_since: None,
        })
    }

    pub(super) fn set_spin(&mut self, spin: Duration) {
        if self.policy == Wait::Adaptive {
            self.spin = spin;
            self.stride = ((POLLS_PER_LOOK as f32 * spin.div_duration_f32(MAX_SPIN)) as u32).max(2);
        }
    }

    pub(super) fn tell_of_news(&mut self) {
        if let (false, Some(timer)) = (std::mem::replace(&mut self.has_news, true), &self.timer) {
            timer.set(Some(Duration::ZERO));
        }
    }

    pub(super) fn audit_gap(&self) -> Duration {
        (self.silence / 16).clamp(Duration::from_millis(1), MAX_AUDIT_GAP)
    }
}

pub(super) const MAX_AUDIT_GAP: Duration = Duration::from_secs(1);
