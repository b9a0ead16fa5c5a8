//! The result of a run, as JSON and in words.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use serde::Serialize;

use super::judge::{Usual, Verdict, is_local};
use super::reading::{Pair, Place, Ranks};
use super::survey::Survey;
use crate::output::{printable, si};

/// How many hosts, and how many pairs, the text names.
const MOST_LINES: usize = 40;

#[derive(Serialize)]
pub struct Report<'a> {
    ranks: usize,
    rounds: usize,
    /// Whether some pairs were left out.
    sampled: bool,
    bad_hosts: Vec<HostEntry<'a>>,
    pairs: Vec<PairEntry<'a>>,
    #[serde(skip)]
    survey: &'a Survey<'a>,
    #[serde(skip)]
    places: &'a [Place],
}

#[derive(Serialize)]
struct HostEntry<'a> {
    host: &'a str,
    ranks: Vec<usize>,
    verdict: Verdict,
    pairs: usize,
    pairs_at_fault: usize,
}

#[derive(Serialize)]
struct PairEntry<'a> {
    ranks: Ranks,
    hosts: [&'a str; 2],
    latency_ns: Option<f64>,
    gb_per_s: Option<f64>,
    verdict: Verdict,
    /// From the first rank, and from the second.
    gb_per_s_each_way: Option<[f64; 2]>,
    routes: [Option<&'a str>; 2],
    tries: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'static str>,
}

impl<'a> Report<'a> {
    pub fn new(survey: &'a Survey, places: &'a [Place], routes: &'a [Vec<String>]) -> Self {
        let pairs = survey.pairs.iter().map(|pair| {
            let cause = pair.failure().cause();
            let route = |side: usize| {
                let known = routes.get(pair.ranks[side])?;
                Some(known.get(usize::from(pair.readings[side].route))?.as_str())
            };
            let figure = |value| cause.is_none().then_some(value);
            let each_way = pair.readings.map(|it| f64::from(it.rate) / 1e9);
            PairEntry {
                ranks: pair.ranks,
                hosts: pair.ranks.map(|rank| places[rank].name.as_str()),
                latency_ns: figure((pair.latency() * 1e9).round()),
                gb_per_s: figure(pair.rate() / 1e9),
                verdict: survey.judge.verdict(pair),
                gb_per_s_each_way: cause.is_none().then_some(each_way),
                routes: [route(0), route(1)],
                tries: pair.tries,
                cause,
            }
        });
        let mut ranks_on = HashMap::<usize, Vec<usize>>::new();
        for (rank, place) in places.iter().enumerate() {
            ranks_on.entry(place.host).or_default().push(rank);
        }
        let bad_hosts = survey.judge.bad_hosts(&survey.pairs).into_iter();
        let bad_hosts = bad_hosts.map(|bad| HostEntry {
            host: &places[bad.host].name,
            ranks: ranks_on.remove(&bad.host).unwrap_or_default(),
            verdict: bad.verdict(),
            pairs: bad.pairs.iter().sum(),
            pairs_at_fault: bad.pairs[1..].iter().sum(),
        });
        Self {
            ranks: places.len(),
            rounds: survey.rounds,
            sampled: survey.pairs.len() < all_pairs(places.len()),
            bad_hosts: bad_hosts.collect(),
            pairs: pairs.collect(),
            survey,
            places,
        }
    }

    fn entries(&self) -> impl Iterator<Item = (&Pair, &PairEntry<'_>)> {
        self.survey.pairs.iter().zip(&self.pairs)
    }

    fn usual_line(&self, f: &mut fmt::Formatter<'_>, usual: Usual, local: bool) -> fmt::Result {
        let kind = self.entries();
        let kind = Vec::from_iter(kind.filter(|(pair, _)| is_local(self.places, pair) == local));
        let routes = kind.iter().flat_map(|(_, entry)| entry.routes).flatten();
        let routes = Vec::from_iter(BTreeSet::from_iter(routes).into_iter().take(4));
        write!(
            f,
            "\nUsual {}: {} and {}, over {}",
            if local {
                "within a host"
            } else {
                "between hosts"
            },
            si(usual.rate, "B/s"),
            si(usual.latency, "s"),
            printable(&routes.join(", ")),
        )?;
        match kind.len() {
            1 => write!(
                f,
                "\n  One pair has none to be compared with; see --min-rate"
            ),
            _ => Ok(()),
        }
    }

    fn host_line(&self, bad: &HostEntry) -> String {
        let host = self.places[bad.ranks[0]].host;
        let is_its = |pair: &&Pair| pair.ranks.iter().any(|at| self.places[*at].host == host);
        let working = self.survey.faults().filter(is_its);
        let working = working.filter(|pair| pair.failure().cause().is_none());
        let mut working = Vec::from_iter(working);
        working.sort_by(|a, b| a.rate().total_cmp(&b.rate()));
        let cause = || self.survey.faults().filter(is_its).map(Pair::failure).max();
        let how = match working.get(working.len() / 2) {
            Some(pair) if bad.verdict == Verdict::Slow => {
                format!("{} and {}", si(pair.rate(), "B/s"), si(pair.latency(), "s"))
            }
            _ => cause().and_then(|it| it.cause()).unwrap_or_default().into(),
        };
        format!(
            "{} host: {}, in {} of its {} pairs: {how}",
            bad.verdict.word(),
            name(self.places, bad.ranks[0]),
            bad.pairs_at_fault,
            bad.pairs,
        )
    }
}

/// A rank's host and number.
pub fn name(places: &[Place], rank: usize) -> String {
    format!("{} (rank {rank})", printable(&places[rank].name))
}

/// A pair's ranks and figures, in words.
pub fn describe(places: &[Place], pair: &Pair) -> String {
    let [a, b] = pair.ranks.map(|rank| name(places, rank));
    let [there, back] = pair.readings.map(|it| si(it.rate.into(), "B/s"));
    let figures = format!("{there} there, {back} back, {}", si(pair.latency(), "s"));
    let how = pair.failure().cause().unwrap_or(&figures);
    format!("{a} and {b}: {how}")
}

fn all_pairs(ranks: usize) -> usize {
    ranks * (ranks - 1) / 2
}

fn list(
    f: &mut fmt::Formatter<'_>,
    count: usize,
    lines: impl Iterator<Item = String>,
) -> fmt::Result {
    (lines.take(MOST_LINES)).try_for_each(|line| write!(f, "\n{line}"))?;
    match count.saturating_sub(MOST_LINES) {
        0 => Ok(()),
        more => write!(f, "\n  and {more} more, which --json lists"),
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ranks, rounds, judge) = (self.ranks, self.rounds, &self.survey.judge);
        let (tested, all) = (self.pairs.len(), all_pairs(ranks));
        write!(
            f,
            "Tested {tested} of the {all} pairs of {ranks} ranks, in {rounds} rounds"
        )?;
        for (usual, local) in [(judge.between_hosts, false), (judge.within_a_host, true)] {
            usual.map_or(Ok(()), |usual| self.usual_line(f, usual, local))?;
        }
        if self.survey.faults().next().is_none() {
            return write!(f, "\nNo fault was found");
        }
        let hosts = self.bad_hosts.iter();
        list(f, hosts.len(), hosts.map(|bad| self.host_line(bad)))?;

        let blamed = BTreeSet::from_iter(self.bad_hosts.iter().flat_map(|bad| &bad.ranks));
        let unexplained = |pair: &&Pair| {
            is_local(self.places, pair) || !pair.ranks.iter().any(|rank| blamed.contains(rank))
        };
        let pairs = Vec::from_iter(self.survey.faults().filter(unexplained));
        let line = |pair: &&Pair| {
            let verdict = judge.verdict(pair).word();
            format!("{verdict} pair: {}", describe(self.places, pair))
        };
        list(f, pairs.len(), pairs.iter().map(line))
    }
}
