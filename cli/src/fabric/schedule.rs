//! Which pairs are measured at the same time.

use std::collections::HashSet;

use super::reading::{Place, Ranks};

/// Pairs of which no two share a rank.
pub type Round = Vec<Ranks>;

/// A larger job is sampled, unless the user asks for more.
const MOST_RANKS_IN_FULL: usize = 256;
const SAMPLED_ROUNDS: usize = 32;
/// Every rank keeps every pair's figures.
const MOST_PAIRS: usize = 1 << 22;

/// The rounds of a round-robin tournament, in which each pair meets once, or some of them.
pub fn first_pass(ranks: usize, wanted: Option<usize>) -> Result<Vec<Round>, String> {
    let circle = (ranks - 1) | 1;
    let usual = match ranks {
        ..=MOST_RANKS_IN_FULL => circle,
        _ => SAMPLED_ROUNDS,
    };
    let count = wanted.unwrap_or(usual).min(circle);
    let most = MOST_PAIRS / (ranks / 2);
    if count > most && wanted.is_some() {
        return Err(format!(
            "a run takes {MOST_PAIRS} pairs at most; with {ranks} ranks, give --rounds {most} or fewer"
        ));
    }
    // Evenly spaced rounds could fall in step with the racks, and never cross between some.
    let mut turns = Vec::from_iter(0..circle);
    fastrand::Rng::with_seed(0).shuffle(&mut turns);
    let round = |&turn: &usize| {
        let opposite =
            (1..=circle / 2).map(|by| [turn + by, turn + circle - by].map(|n| n % circle));
        let with_centre = (circle < ranks).then_some([turn, circle]);
        let pairs = opposite.chain(with_centre);
        pairs.map(|[a, b]| [a.min(b), a.max(b)]).collect()
    };
    Ok(turns[..count.min(most)].iter().map(round).collect())
}

/// Rounds in which each pair has its hosts to itself, unless that takes too many.
pub fn alone(pairs: &[Ranks], places: &[Place]) -> Option<Vec<Round>> {
    pack(pairs, |rank| places[rank].host, 2 * MOST_RANKS_IN_FULL)
}

/// As few rounds as the ranks allow.
pub fn together(pairs: &[Ranks]) -> Vec<Round> {
    pack(pairs, |rank| rank, usize::MAX).unwrap_or_default()
}

/// Puts each pair in the first round in which the seats of both its ranks are free.
fn pack(pairs: &[Ranks], seat: impl Fn(usize) -> usize, most: usize) -> Option<Vec<Round>> {
    let (mut rounds, mut taken) = (Vec::<Round>::new(), HashSet::new());
    for &pair in pairs {
        let seats = |round| pair.map(|rank| (round, seat(rank)));
        let free = (0..most).find(|&at| seats(at).iter().all(|seat| !taken.contains(seat)))?;
        taken.extend(seats(free));
        rounds.resize_with(rounds.len().max(free + 1), Round::new);
        rounds[free].push(pair);
    }
    Some(rounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pair_meets_once_in_about_as_many_rounds_as_ranks() {
        for ranks in (2..40).chain([255, 256]) {
            let rounds = first_pass(ranks, None).unwrap();
            assert_eq!(rounds.len(), ranks - 1 + ranks % 2);
            for round in &rounds {
                let busy = HashSet::<_>::from_iter(round.iter().flatten());
                assert_eq!(busy.len(), 2 * round.len());
            }
            let mut met = rounds.concat();
            met.sort();
            let all = (0..ranks).flat_map(|a| (a + 1..ranks).map(move |b| [a, b]));
            assert_eq!(met, Vec::from_iter(all));
        }
    }

    #[test]
    fn too_many_pairs_are_refused() {
        let refusal = first_pass(10_000, Some(usize::MAX)).unwrap_err();
        assert!(refusal.contains("--rounds 838"), "{refusal}");
    }
}
