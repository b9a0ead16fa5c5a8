//! Tells a slow pair from a sound one, and a bad host from a bad pair.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::reading::{Failure, Pair, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Slow,
    Unreachable,
}

impl Verdict {
    pub fn word(self) -> &'static str {
        ["ok", "slow", "unreachable"][self as usize]
    }
}

/// How far from the usual figures a sound pair can be.
struct Tolerance {
    rate: f64,
    latency: f64,
    /// Seconds on top, for a few more switches or a processor's waking.
    slack: f64,
}

/// It catches a port at half its speed.
const ALONE: Tolerance = Tolerance {
    rate: 1.6,
    latency: 3.0,
    slack: 20e-6,
};

/// Figures then depend on where and when the scheduler ran the two ranks.
const CROWDED: Tolerance = Tolerance {
    rate: 6.0,
    latency: 6.0,
    slack: 300e-6,
};

/// What sound pairs of one kind reach.
#[derive(Clone, Copy)]
pub struct Usual {
    pub rate: f64,
    pub latency: f64,
}

impl Usual {
    /// The figures that a tenth of the pairs beat. A median would not do: of four hosts, a bad one
    /// is in half the pairs.
    pub fn of<'a>(pairs: impl Iterator<Item = &'a Pair>) -> Option<Self> {
        let (mut rates, mut latencies) = (Vec::new(), Vec::new());
        for pair in pairs.filter(|pair| pair.failure() == Failure::None) {
            rates.push(pair.readings[0].rate.max(pair.readings[1].rate));
            latencies.push(pair.latency());
        }
        rates.sort_by(|a, b| b.total_cmp(a));
        latencies.sort_by(f64::total_cmp);
        let tenth = rates.len() / 10;
        Some(Self {
            rate: (*rates.get(tenth)?).into(),
            latency: latencies[tenth],
        })
    }
}

pub struct Judge<'a> {
    places: &'a [Place],
    pub between_hosts: Option<Usual>,
    pub within_a_host: Option<Usual>,
    /// As `between_hosts` with the ports to themselves, if ranks had to share those in the first pass.
    pub alone: Option<Usual>,
    /// The least rate that the user accepts.
    floor: f64,
}

impl<'a> Judge<'a> {
    pub fn new(places: &'a [Place], pairs: &[Pair], floor: Option<f64>) -> Self {
        let usual = |local| Usual::of(pairs.iter().filter(|pair| is_local(places, pair) == local));
        Self {
            places,
            between_hosts: usual(false),
            within_a_host: usual(true),
            alone: None,
            floor: floor.unwrap_or(0.0),
        }
    }

    pub fn usual(&self, pair: &Pair) -> Option<Usual> {
        match is_local(self.places, pair) {
            true => self.within_a_host,
            false if pair.tries > 1 && !pair.was_crowded() => self.alone.or(self.between_hosts),
            false => self.between_hosts,
        }
    }

    pub fn verdict(&self, pair: &Pair) -> Verdict {
        if pair.failure() != Failure::None {
            return Verdict::Unreachable;
        }
        let [a, b] = pair.ranks.map(|rank| self.places[rank].machine);
        let within = match a == b || pair.was_crowded() {
            true => CROWDED,
            false => ALONE,
        };
        let stands_out = self.usual(pair).is_some_and(|usual| {
            pair.rate() < usual.rate / within.rate
                || pair.latency() > usual.latency * within.latency + within.slack
        });
        match stands_out || pair.rate() < self.floor {
            true => Verdict::Slow,
            false => Verdict::Ok,
        }
    }

    /// The hosts that are at fault with nearly every other host that they met, and at least two.
    pub fn bad_hosts(&self, pairs: &[Pair]) -> Vec<BadHost> {
        let mut hosts = BTreeMap::<usize, BadHost>::new();
        for pair in pairs.iter().filter(|pair| !is_local(self.places, pair)) {
            let ([a, b], verdict) = (pair.ranks, self.verdict(pair));
            for [rank, other] in [[a, b], [b, a]] {
                let host = hosts.entry(self.places[rank].host).or_default();
                host.host = self.places[rank].host;
                host.pairs[verdict as usize] += 1;
                if verdict != Verdict::Ok {
                    host.partners.insert(self.places[other].host);
                }
            }
        }
        let is_bad = |host: &BadHost| {
            let [ok, slow, unreachable] = host.pairs;
            host.partners.len() >= 2 && slow + unreachable > 3 * ok
        };
        hosts.into_values().filter(is_bad).collect()
    }
}

#[derive(Default)]
pub struct BadHost {
    /// As [`Place::host`].
    pub host: usize,
    /// How many of its pairs with other hosts have each verdict.
    pub pairs: [usize; 3],
    partners: BTreeSet<usize>,
}

impl BadHost {
    pub fn verdict(&self) -> Verdict {
        match self.pairs {
            [_, slow, unreachable] if slow >= unreachable => Verdict::Slow,
            _ => Verdict::Unreachable,
        }
    }
}

pub fn is_local(places: &[Place], pair: &Pair) -> bool {
    places[pair.ranks[0]].host == places[pair.ranks[1]].host
}
