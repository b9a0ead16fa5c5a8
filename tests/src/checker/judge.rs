//! What must hold of all that the actors of one run have seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// How a send ended, as far as that promises anything.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// It arrives unless the connection ends.
    Accepted,
    /// The peer has it.
    Confirmed,
    /// It never arrives.
    Cancelled,
}

/// Something that an actor has seen. Actors go by their numbers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the judge shows what each field means")]
pub enum Fact {
    Sent {
        from: usize,
        to: usize,
        number: u64,
        outcome: Outcome,
    },
    Received {
        from: usize,
        to: usize,
        number: u64,
        tag: u64,
        place: u64,
    },
    /// A receive timed out, and so may have given its message back to those from `next` on.
    GaveUp {
        by: usize,
        place: u64,
        next: u64,
    },
    /// An atomic ended, with the value that it found if it is known to have been done.
    Added {
        to: usize,
        before: Option<u64>,
    },
    /// One ended the connection with the other on purpose.
    Parted {
        a: usize,
        b: usize,
    },
    /// One was told that the other had gone.
    Lost {
        a: usize,
        b: usize,
    },
    Survived {
        actor: usize,
        count: u64,
    },
}

/// Panics unless delivery was exactly once and in order, and gives the number of messages received.
pub fn judge(facts: &[Fact], has_kills: bool) -> usize {
    let (mut survivors, mut parted, mut received) =
        (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
    let (mut gave_up, mut lanes, mut is_calm) =
        (Vec::new(), BTreeMap::<_, Vec<_>>::new(), !has_kills);
    for fact in facts {
        match *fact {
            Fact::Survived { actor, count } => drop(survivors.insert(actor, count)),
            Fact::Parted { a, b } => parted.extend([(a, b), (b, a)]),
            Fact::GaveUp { by, place, next } => gave_up.push((by, place, next)),
            Fact::Lost { .. } => is_calm = false,
            Fact::Received {
                from,
                to,
                number,
                tag,
                place,
            } => {
                assert!(received.insert((from, to, number)), "twice: {fact:?}");
                lanes
                    .entry((from, to, tag))
                    .or_default()
                    .push((place, number));
            }
            _ => {}
        }
    }
    let stood = |a, b| {
        survivors.contains_key(&a) && survivors.contains_key(&b) && !parted.contains(&(a, b))
    };
    let mut found = BTreeSet::new();
    for fact in facts {
        match *fact {
            Fact::Sent {
                from,
                to,
                number,
                outcome,
            } if survivors.contains_key(&to) => {
                let has_arrived = received.contains(&(from, to, number));
                // A peer that hangs up drops what its link has taken and it has not yet read.
                let is_owed = stood(from, to)
                    || (outcome == Outcome::Confirmed && !parted.contains(&(from, to)));
                match outcome {
                    Outcome::Cancelled => assert!(!has_arrived, "it arrived: {fact:?}"),
                    _ => assert!(has_arrived || !is_owed, "lost: {fact:?}"),
                }
            }
            Fact::Lost { a, b } => assert!(!stood(a, b), "a live peer: {fact:?}"),
            Fact::Added {
                to,
                before: Some(before),
            } => {
                assert!(
                    found.insert((to, before)),
                    "done at once with another: {fact:?}"
                );
                assert!(
                    survivors.get(&to).is_none_or(|count| before < *count),
                    "{fact:?}"
                );
            }
            _ => {}
        }
    }
    for (&actor, &count) in survivors.iter().filter(|_| !has_kills) {
        let tries = facts
            .iter()
            .filter(|fact| matches!(fact, Fact::Added { to, .. } if *to == actor));
        assert!(
            count <= tries.count() as u64,
            "an atomic on {actor} was done twice"
        );
    }
    // A receive that outlives its sender counts as posted anew.
    for ((from, to, _), lane) in lanes.iter_mut().filter(|_| is_calm && parted.is_empty()) {
        lane.sort_unstable();
        for pair in lane.windows(2) {
            let [(earlier, first), (later, second)] = [pair[0], pair[1]];
            let gave_back = |&(by, place, next): &(usize, u64, u64)| {
                by == *to && place < later && next > earlier
            };
            assert!(
                first < second || gave_up.iter().any(gave_back),
                "{from} to {to} out of order: {pair:?}"
            );
        }
    }
    received.len()
}
