//! When a publisher or a subscriber spins, sleeps and gives up.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::endpoint::{DIAL_TIMEOUT, MAX_SPIN, POLLS_PER_LOOK, SLEEPS_PER_FULL_SPIN};
use crate::{Config, Error, Result, Stall, Wait};

/// How long a publisher is waited for.
pub(super) fn joining_time(config: &Config) -> Duration {
    config.timeout.unwrap_or(DIAL_TIMEOUT)
}

#[derive(Debug)]
pub(super) struct Waiter {
    policy: Wait,
    pub timeout: Option<Duration>,
    /// Sleeps since a spin last paid. Each halves the next spin.
    sleeps: u64,
}

/// One wait.
#[derive(Default)]
pub(super) struct Waiting {
    began: Option<Instant>,
    spun: Duration,
    has_slept: bool,
}

impl Waiter {
    pub fn new(config: &Config) -> Self {
        Self {
            policy: config.wait,
            timeout: config.timeout,
            sleeps: 0,
        }
    }

    /// Polls for a moment, without a look at the clock.
    #[inline(always)]
    pub fn spin(&self, mut is_done: impl FnMut() -> bool) -> bool {
        let polls = if self.policy == Wait::Block {
            1
        } else {
            POLLS_PER_LOOK
        };
        (0..polls).any(|_| {
            is_done() || {
                std::hint::spin_loop();
                false
            }
        })
    }

    /// Follows a spin in vain, and says how long to sleep now, if at all.
    pub fn pause(&mut self, waiting: &mut Waiting) -> Result<Option<Duration>> {
        let now = Instant::now();
        let waited = now - *waiting.began.get_or_insert(now);
        let left = self.timeout.unwrap_or(Duration::MAX).saturating_sub(waited);
        let spin = MAX_SPIN / (1 << (self.sleeps % SLEEPS_PER_FULL_SPIN));
        match self.policy {
            _ if left.is_zero() => return Err(Error::TimedOut(Stall::Waiting)),
            Wait::Spin if waited - waiting.spun > MAX_SPIN => {
                waiting.spun = waited;
                std::thread::yield_now();
            }
            Wait::Spin => {}
            Wait::Adaptive if waited < spin => {}
            Wait::Adaptive | Wait::Block => {
                self.sleeps += u64::from(!std::mem::replace(&mut waiting.has_slept, true));
                return Ok(Some(left));
            }
        }
        Ok(None)
    }

    /// Ends a wait that has got what it wanted.
    #[inline(always)]
    pub fn finish(&mut self, waiting: &Waiting) {
        if waiting.began.is_some() && !waiting.has_slept {
            self.sleeps = 0;
        }
    }
}
