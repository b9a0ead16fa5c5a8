//! A whole run: every pair once, and then the outliers again. It does no I/O, and every rank
//! follows it on the same figures, so all agree on what comes next.

use std::collections::HashMap;

use anyhow::Result;

use super::judge::{Judge, Usual, Verdict, is_local};
use super::reading::{Pair, Place, Reading};
use super::schedule::{self, Round};

const TRIES_IF_SLOW: u8 = 3;
/// Each costs a timeout.
const TRIES_IF_UNREACHABLE: u8 = 2;

/// How many sound pairs show what a pair reaches alone.
const REFERENCES: usize = 16;

pub struct Survey<'a> {
    /// In the order of their ranks.
    pub pairs: Vec<Pair>,
    pub judge: Judge<'a>,
    /// Those of all passes.
    pub rounds: usize,
}

impl Survey<'_> {
    pub fn faults(&self) -> impl Iterator<Item = &Pair> {
        (self.pairs.iter()).filter(|pair| self.judge.verdict(pair) != Verdict::Ok)
    }
}

/// `pass` measures some rounds, and gives each pair's readings in the same order.
pub fn run<'a>(
    places: &'a [Place],
    first: Vec<Round>,
    floor: Option<f64>,
    mut pass: impl FnMut(&[Round]) -> Result<Vec<[Reading; 2]>>,
) -> Result<Survey<'a>> {
    let measured = first.iter().flatten().zip(pass(&first)?);
    let mut pairs = Vec::from_iter(measured.map(|(&ranks, readings)| Pair {
        ranks,
        readings,
        tries: 1,
    }));
    pairs.sort_by_key(|pair| pair.ranks);
    let judge = Judge::new(places, &pairs, floor);
    let mut survey = Survey {
        pairs,
        judge,
        rounds: first.len(),
    };
    // A slow port that a suspect has to itself would pass for a sound one that is shared.
    let has_shared_ports = places
        .iter()
        .enumerate()
        .any(|(rank, place)| place.host != rank);
    if has_shared_ports && survey.faults().next().is_some() {
        let is_sound =
            |pair: &&Pair| !is_local(places, pair) && survey.judge.verdict(pair) == Verdict::Ok;
        let mut sound = Vec::from_iter(survey.pairs.iter().filter(is_sound).map(|pair| pair.ranks));
        fastrand::Rng::with_seed(0).shuffle(&mut sound);
        sound.truncate(REFERENCES);
        if let Some(rounds) = schedule::alone(&sound, places).filter(|rounds| !rounds.is_empty()) {
            let measured = rounds.iter().flatten().zip(pass(&rounds)?);
            let alone = Vec::from_iter(measured.map(|(&ranks, readings)| Pair {
                ranks,
                readings,
                tries: 1,
            }));
            survey.judge.alone = Usual::of(alone.iter());
            survey.rounds += rounds.len();
        }
    }
    loop {
        let suspects = |verdict, tries| {
            let pairs = survey.pairs.iter().filter(|pair| pair.tries < tries);
            let pairs = pairs.filter(|pair| survey.judge.verdict(pair) == verdict);
            Vec::from_iter(pairs.map(|pair| pair.ranks))
        };
        let slow = suspects(Verdict::Slow, TRIES_IF_SLOW);
        let mut rounds = schedule::together(&suspects(Verdict::Unreachable, TRIES_IF_UNREACHABLE));
        let alone = schedule::alone(&slow, places);
        let shares_ports = alone.is_none();
        rounds.extend(alone.unwrap_or_else(|| schedule::together(&slow)));
        if rounds.is_empty() {
            return Ok(survey);
        }
        let again = HashMap::<_, _>::from_iter(rounds.iter().flatten().zip(pass(&rounds)?));
        for pair in &mut survey.pairs {
            if let Some(&readings) = again.get(&pair.ranks) {
                pair.add(readings);
                pair.readings[0].was_crowded |= shares_ports;
            }
        }
        survey.rounds += rounds.len();
    }
}
