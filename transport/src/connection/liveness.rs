//! Deciding when a quiet peer is probed, and when it is given up.

use std::time::Duration;

use crate::{Address, Mark};

/// How long an endpoint that has no connection with us is called, if a peer may be silent for `silence`.
/// One that should answer at once is given up early, since its path is then the likely fault.
pub fn calling_time(address: &Address, silence: Duration) -> Duration {
    match address.has_mark(Mark::Attentive) {
        true => silence.min(Duration::from_secs(15)).max(silence / 20),
        false => silence,
    }
}

/// What a check of a peer's liveness calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
    /// Nothing.
    Fine,
    /// Asking it for a sign of life.
    Probe,
    /// Giving it up.
    Silent,
}

/// How long a peer has been quiet while this process was there to listen.
#[derive(Debug, Default)]
pub struct Liveness {
    was_heard: bool,
    checked_at: Option<Duration>,
    quiet: Duration,
    /// What `quiet` was at the last probe.
    probed: Duration,
    probes: u32,
}

impl Liveness {
    /// Notes a sign of life.
    #[inline(always)]
    pub fn heard(&mut self) {
        self.was_heard = true;
    }

    /// Whether there has been a sign of life since the last check.
    pub fn was_heard(&self) -> bool {
        self.was_heard
    }

    /// How long it has been quiet, if the last probe was the first to follow an unanswered one.
    pub fn first_lapse(&self) -> Option<Duration> {
        (self.probes == 2).then_some(self.quiet)
    }

    /// Probes come after `interval` of silence, and then ever more rarely, so that few pile up at a
    /// peer that is stopped. The peer is silent after `limit`.
    pub fn check(&mut self, now: Duration, interval: Duration, limit: Duration) -> Pulse {
        let elapsed = now.saturating_sub(self.checked_at.replace(now).unwrap_or(now));
        if std::mem::take(&mut self.was_heard) {
            (self.quiet, self.probed, self.probes) = Default::default();
            return Pulse::Fine;
        }
        // After a long gap it is this process that was away, and the peer gets time to answer.
        self.quiet += elapsed.min(limit / 4);
        if self.quiet >= limit && self.probed > Duration::ZERO {
            Pulse::Silent
        } else if self.quiet - self.probed >= interval.min(limit / 4).max(self.quiet / 8) {
            self.probed = self.quiet.max(Duration::from_nanos(1));
            self.quiet = self.probed;
            self.probes = self.probes.saturating_add(1);
            Pulse::Probe
        } else {
            Pulse::Fine
        }
    }
}
