//! Where ranks are, and what measuring a pair of them gives.

use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Where a rank runs.
#[derive(Clone)]
pub struct Place {
    /// The host's name, which containers and cloned images may share.
    pub name: String,
    /// The lowest rank with the same kernel and network namespace.
    pub host: usize,
    /// The lowest rank with the same kernel, and so the same processors.
    pub machine: usize,
}

/// Why a direction has no figures. Later ones say more about the cause.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes, IntoBytes, Immutable,
)]
#[repr(u8)]
pub enum Failure {
    None,
    Silent,
    Lost,
    LongMessages,
    NoRoute,
    NoEndpoint,
}

impl Failure {
    pub fn cause(self) -> Option<&'static str> {
        Some(match self {
            Self::None => return None,
            Self::Silent => "no answer",
            Self::Lost => "the connection was refused or lost",
            Self::LongMessages => "short messages pass and long ones do not; check the MTU",
            Self::NoRoute => "no provider in common",
            Self::NoEndpoint => "a rank could not open an endpoint",
        })
    }
}

/// One direction of a pair, as its sender saw it. Every rank is given every one, so it is small.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Reading {
    /// Half a round trip, in seconds.
    pub latency: f32,
    /// Bytes a second.
    pub rate: f32,
    pub failure: Failure,
    /// Whether the rank had to wait for a processor meanwhile, or to share its host's port.
    pub was_crowded: bool,
    /// The provider and device, as a place in the rank's own list of them.
    pub route: u8,
}

impl Reading {
    pub fn failed(failure: Failure) -> Self {
        Self {
            latency: 0.0,
            rate: 0.0,
            failure,
            was_crowded: false,
            route: u8::MAX,
        }
    }
}

/// Two ranks, the lower first.
pub type Ranks = [usize; 2];

/// A pair, with what each of its ranks saw as the sender.
#[derive(Clone, Copy)]
pub struct Pair {
    pub ranks: Ranks,
    pub readings: [Reading; 2],
    pub tries: u8,
}

impl Pair {
    pub fn failure(&self) -> Failure {
        self.readings[0].failure.max(self.readings[1].failure)
    }

    pub fn was_crowded(&self) -> bool {
        self.readings.iter().any(|reading| reading.was_crowded)
    }

    /// That of the slower direction.
    pub fn rate(&self) -> f64 {
        self.readings[0].rate.min(self.readings[1].rate).into()
    }

    /// Each round trip crosses both directions, so the quicker side was only less disturbed.
    pub fn latency(&self) -> f64 {
        (self.readings[0].latency.min(self.readings[1].latency)).into()
    }

    /// Keeps the best of each direction: a disturbance can only have made a figure worse.
    pub fn add(&mut self, again: [Reading; 2]) {
        self.tries += 1;
        for (kept, mut new) in self.readings.iter_mut().zip(again) {
            if kept.failure != Failure::None {
                *kept = new;
            } else if new.failure == Failure::None {
                new.latency = new.latency.min(kept.latency);
                new.rate = new.rate.max(kept.rate);
                new.was_crowded &= kept.was_crowded;
                *kept = new;
            }
        }
    }
}
