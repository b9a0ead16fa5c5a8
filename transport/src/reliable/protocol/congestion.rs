//! What a sender learns of its path: how long a round trip takes, and how much fits in one.

use super::{ACK_DELAY, MAX_TIMEOUT, MICROSECOND, MILLISECOND, NEVER, Nanos};

/// The timeout before any round trip has been measured.
const FIRST_TIMEOUT: Nanos = MILLISECOND;
/// The least allowance for a round trip that is slower than usual.
const MIN_MARGIN: Nanos = 20 * MICROSECOND;
/// Doubling at each miss would let the luckier senders of an incast starve the rest.
const MISSES_PER_DOUBLING: u8 = 4;

const FIRST_WINDOW: u32 = 16;
const MIN_WINDOW: u32 = 2;
/// What one lost packet takes off the window.
const LOSS_PENALTY: u32 = 2;

/// The estimator of RFC 6298.
#[derive(Debug)]
pub struct RoundTrip {
    smoothed: Nanos,
    variation: Nanos,
    least: Nanos,
    timeout: Nanos,
}

impl RoundTrip {
    pub const UNKNOWN: Self = Self {
        smoothed: FIRST_TIMEOUT,
        variation: 0,
        least: NEVER,
        timeout: FIRST_TIMEOUT + MIN_MARGIN + ACK_DELAY,
    };

    #[inline(always)]
    pub fn record(&mut self, sample: Nanos) {
        // A very long sample says that one side was not polling, and little about the path.
        let sample = sample.min(8 * self.timeout());
        if self.least == NEVER {
            (self.smoothed, self.variation) = (sample, sample / 2);
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(sample)) / 4;
            self.smoothed = (7 * self.smoothed + sample) / 8;
        }
        self.least = self.least.min(sample);
        self.timeout = self.smoothed + (4 * self.variation).max(MIN_MARGIN) + ACK_DELAY;
    }

    /// How long to wait for an acknowledgement.
    #[inline(always)]
    pub fn timeout(&self) -> Nanos {
        self.timeout
    }

    /// The timeout after `misses` in a row. `dice` spreads out senders that lost packets together.
    #[inline]
    pub fn backed_off(&self, misses: u8, dice: u64) -> Nanos {
        let timeout = self.timeout();
        if misses == 0 {
            return timeout;
        }
        let doubled =
            (timeout << (misses / MISSES_PER_DOUBLING).min(16)).min(MAX_TIMEOUT.max(timeout));
        doubled - dice % (doubled / 4)
    }

    /// How old a packet must be to count as lost, once a later one has arrived.
    pub fn overdue(&self) -> Nanos {
        self.smoothed + (self.smoothed / 4).max(self.variation)
    }

    /// Whether no packet could have been there and back in `elapsed`.
    pub fn is_too_soon(&self, elapsed: Nanos) -> bool {
        self.least != NEVER && elapsed < self.least
    }
}

/// How many packets may be in flight.
///
/// It grows as TCP's does. It shrinks in proportion to what a round trip lost, by half at most:
/// an overflowing queue drops many packets and gets TCP's answer, while a stray loss costs little.
#[derive(Debug)]
pub struct Window {
    size: u32,
    max: u32,
    /// Below this it doubles with each round trip.
    threshold: u32,
    /// Arrivals towards the next step up.
    earned: u32,
    /// The least that the present round of losses may leave.
    floor: u32,
    /// Losses of packets with a later stamp begin a new round.
    round_ends: u64,
}

impl Window {
    pub fn new(max: u32) -> Self {
        Self {
            size: FIRST_WINDOW.min(max),
            max,
            threshold: max,
            earned: 0,
            floor: MIN_WINDOW,
            round_ends: 0,
        }
    }

    /// A window for a link that controls congestion by itself.
    pub fn fixed(size: u32) -> Self {
        Self {
            size,
            ..Self::new(size)
        }
    }

    #[inline(always)]
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Notes that `count` packets arrived, out of `in_flight`.
    #[inline(always)]
    pub fn arrived(&mut self, count: u32, in_flight: u32) {
        // A window that is not used has not been shown to fit.
        if 2 * in_flight < self.size {
            return;
        }
        if self.size < self.threshold {
            self.size = (self.size + count).min(self.threshold);
            return;
        }
        self.earned += count;
        if self.earned >= self.size {
            self.earned -= self.size;
            self.size = (self.size + 1).min(self.max);
        }
    }

    /// Notes the loss of the transmission `stamp`, when the latest is `latest`.
    pub fn lost(&mut self, stamp: u64, latest: u64) {
        if stamp > self.round_ends {
            self.round_ends = latest;
            self.floor = (self.size / 2).max(MIN_WINDOW);
        }
        self.size = self.size.saturating_sub(LOSS_PENALTY).max(self.floor);
        self.threshold = self.size;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_shrinks_by_what_was_lost_and_by_half_at_most() {
        let mut window = Window::fixed(100);
        window.lost(1, 100);
        assert_eq!(window.size(), 98);
        (2..=100).for_each(|stamp| window.lost(stamp, 100));
        assert_eq!(window.size(), 50);
        (101..=150).for_each(|stamp| window.lost(stamp, 150));
        assert_eq!(window.size(), 25);
    }

    #[test]
    fn a_pause_in_the_first_round_trip_does_not_set_the_timeout() {
        let mut trip = RoundTrip::UNKNOWN;
        trip.record(60_000 * MILLISECOND);
        assert!(trip.timeout() < MAX_TIMEOUT);
    }

    #[test]
    fn the_timeout_follows_the_path_and_shrugs_off_a_pause() {
        let mut trip = RoundTrip::UNKNOWN;
        (0..50).for_each(|_| trip.record(10 * MICROSECOND));
        trip.record(5000 * MILLISECOND);
        assert!(trip.timeout() < 2 * MILLISECOND);
        (0..50).for_each(|_| trip.record(30 * MILLISECOND));
        assert!((30 * MILLISECOND..40 * MILLISECOND).contains(&trip.timeout()));
    }
}
