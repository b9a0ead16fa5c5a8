//! Clocks for fast paths and for simulations.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// A source of monotonic time: the system's by default.
#[derive(Clone, Default)]
pub struct Clock(Option<Arc<dyn Fn() -> Duration + Send + Sync>>);

impl Clock {
    /// A clock that a simulation moves.
    pub fn simulated(now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(now)))
    }

    /// Whether it is not the system's.
    pub fn is_simulated(&self) -> bool {
        self.0.is_some()
    }

    /// As [`coarse_now`].
    #[inline]
    pub fn coarse(&self) -> Duration {
        self.0.as_ref().map_or_else(coarse_now, |now| now())
    }

    /// As [`fine_now`].
    #[inline]
    pub fn fine(&self) -> Duration {
        self.0.as_ref().map_or_else(fine_now, |now| now())
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_simulated() {
            "Clock(simulated)"
        } else {
            "Clock(system)"
        })
    }
}

/// A reading is trusted as a base for rates if this many of its own durations have passed since.
const PRECISION: u64 = 4096;
/// A rate is used for this many times the span that it was measured over, at most.
const FORESIGHT: u64 = 8;
/// And for no more than these, so that a counter that changes its pace misleads only briefly.
const MAX_TICKS: u64 = 1 << 30;
const MAX_NANOS: u64 = 400_000_000;

/// Follows a monotonic clock by the processor's counter, which is several times cheaper to read.
///
/// It asks the real clock a few times a second, and never goes back.
#[derive(Debug)]
pub struct FineClock {
    /// The counter and the time at the last reading that was kept, and how long that reading took.
    ticks: u64,
    nanos: u64,
    doubt: u64,
    /// Nanoseconds a tick, times 2^32.
    rate: u64,
    /// The ticks for which the rate is used.
    reach: u64,
    latest: u64,
    is_exact: bool,
}

impl FineClock {
    /// With `is_exact`, it asks the real clock every time, as a simulation needs.
    pub fn new(is_exact: bool) -> Self {
        Self {
            ticks: u64::MAX,
            nanos: 0,
            doubt: 0,
            rate: 0,
            reach: 0,
            latest: 0,
            is_exact,
        }
    }

    /// The time in nanoseconds, as `real` would give it.
    #[inline(always)]
    pub fn now(&mut self, real: impl FnOnce() -> u64) -> u64 {
        self.read(counter, real)
    }

    #[inline(always)]
    fn read(&mut self, counter: impl Fn() -> u64, real: impl FnOnce() -> u64) -> u64 {
        let elapsed = counter().wrapping_sub(self.ticks);
        let now = if elapsed < self.reach {
            self.nanos + ((elapsed * self.rate) >> 32)
        } else {
            self.ask(counter, real)
        };
        self.latest = self.latest.max(now);
        self.latest
    }

    #[cold]
    fn ask(&mut self, counter: impl Fn() -> u64, real: impl FnOnce() -> u64) -> u64 {
        let (ticks, nanos) = (counter(), real());
        let doubt = counter().wrapping_sub(ticks).max(1);
        let span = ticks.saturating_sub(self.ticks);
        if self.is_exact {
            return nanos;
        } else if span / PRECISION >= doubt.saturating_add(self.doubt) && nanos > self.nanos {
            let rate = (u128::from(nanos - self.nanos) << 32) / u128::from(span);
            self.rate = u64::try_from(rate).unwrap_or(u64::MAX).max(1);
            let longest = MAX_TICKS.min((MAX_NANOS << 32) / self.rate);
            self.reach = span.saturating_mul(FORESIGHT).min(longest);
        } else if ticks < self.ticks || doubt < self.doubt / 2 {
            self.reach = 0;
        } else {
            return nanos;
        }
        (self.ticks, self.nanos, self.doubt) = (ticks, nanos, doubt);
        nanos
    }
}

#[inline(always)]
fn counter() -> u64 {
    // SAFETY: Linux lets every process read the counter, as its own vDSO does.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        let ticks = std::arch::x86_64::_rdtsc();
        #[cfg(target_arch = "aarch64")]
        let ticks = {
            let ticks;
            std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack));
            ticks
        };
        ticks
    }
}

/// Monotonic time that advances with the kernel's tick, and costs a few nanoseconds to read.
#[inline]
pub fn coarse_now() -> Duration {
    read_clock(ClockId::MonotonicCoarse)
}

/// Monotonic time to the nanosecond, which costs a few tens of them to read.
#[inline]
pub fn fine_now() -> Duration {
    read_clock(ClockId::Monotonic)
}

#[inline]
fn read_clock(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Runs for 3 s. Returns the last second's greatest error, and how often it asked in all.
    fn follow(counter_at: impl Fn(u64) -> u64) -> (u64, u32) {
        let (time, asked) = (Cell::new(5_000_000_000), Cell::new(0));
        let (mut clock, mut rng) = (FineClock::new(false), fastrand::Rng::with_seed(1));
        let (mut before, mut worst) = (0, 0);
        while time.get() < 8_000_000_000 {
            time.set(time.get() + rng.u64(..100_000));
            let real = || {
                // Now and then the thread is preempted in the middle.
                let delay = if asked.get() % 5 == 0 { 4_000_000 } else { 30 };
                asked.set(asked.get() + 1);
                time.set(time.get() + delay);
                time.get()
            };
            let now = clock.read(|| counter_at(time.get()), real);
            assert!(now >= before);
            before = now;
            if time.get() > 7_000_000_000 {
                worst = worst.max(now.abs_diff(time.get()));
            }
        }
        (worst, asked.get())
    }

    #[test]
    fn follows_fast_and_slow_counters_and_seldom_asks() {
        for megahertz in [25, 1000, 3700] {
            let (error, asked) = follow(|nanos| nanos * megahertz / 1000);
            assert!(error < 2000 && asked < 100, "{error} ns, {asked} times");
        }
    }

    #[test]
    fn recovers_from_a_counter_that_jumps() {
        let after_jump = |nanos: u64| nanos > 5_500_000_000;
        let back = follow(|nanos| 3 * nanos - u64::from(after_jump(nanos)) * 9_000_000_000);
        let forward = follow(|nanos| 3 * nanos + u64::from(after_jump(nanos)) * (1 << 50));
        assert!(back.0 < 2000 && forward.0 < 2000, "{back:?} {forward:?}");
    }
}
