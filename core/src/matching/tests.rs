//! Both queues against lists that are searched from the front.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Post(Filter),
    Arrive(u32, Label),
    Cancel(Index),
    /// A message is taken and put back, as when a receive times out in mid-transfer.
    Restore(Index),
}

fn class() -> impl Strategy<Value = Class> {
    select(
        &[
            Class::TAGGED,
            Class::TAGGED,
            Class::TAGGED,
            Class::UNTAGGED,
            Class::NOTICE,
        ][..],
    )
}

fn step(posts: u32, arrivals: u32) -> impl Strategy<Value = Step> {
    let ignore = select(&[0, 0, 0, 0, 0, 1, 6, 0xf0, u64::MAX][..]);
    let source = select(&[0, 1, 2, ANY_SOURCE][..]);
    let post = (class(), 0..40u64, ignore, source).prop_map(|(class, tag, ignore, number)| {
        let source = Peer {
            number,
            generation: 0,
        };
        Step::Post(Filter {
            tag,
            ignore,
            source,
            class,
        })
    });
    let arrive = (0..3u32, class(), 0..40u64)
        .prop_map(|(source, class, tag)| Step::Arrive(source, Label::new(class, tag)));
    prop_oneof![
        posts => post,
        arrivals => arrive,
        1 => any::<Index>().prop_map(Step::Cancel),
        1 => any::<Index>().prop_map(Step::Restore),
    ]
}

fn naive_match(filter: &Filter, source: u32, label: &Label) -> bool {
    filter.class == label.class()
        && (filter.tag ^ label.tag) & !filter.ignore == 0
        && [source, ANY_SOURCE].contains(&filter.source.number)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn matches_as_a_naive_matcher_does(
        steps in (2..20u32, 2..20u32).prop_flat_map(|(p, a)| prop::collection::vec(step(p, a), 0..500))
    ) {
        let (mut posted, mut unexpected) = (Posted::default(), UnexpectedQueue::default());
        let mut receives: Vec<(u32, Filter)> = Vec::new();
        let mut messages: Vec<(u32, u32, Label, u64)> = Vec::new();
        // Numbers are used again, as the engine's are.
        let mut ids = slab::Slab::new();
        for (now, step) in (1..).zip(steps) {
            match step {
                Step::Post(filter) => {
                    let at = messages.iter().position(|(_, from, label, _)| naive_match(&filter, *from, label));
                    let expected = at.map(|at| messages.remove(at).0);
                    prop_assert_eq!(unexpected.find(filter.into()), expected);
                    if let Some(id) = expected {
                        unexpected.remove(id);
                        ids.remove(id as usize);
                    } else {
                        let id = ids.insert(()) as u32;
                        posted.push(id, filter.into());
                        receives.push((id, filter));
                    }
                }
                Step::Arrive(from, label) => {
                    let at = receives.iter().position(|(_, filter)| naive_match(filter, from, &label));
                    let expected = at.map(|at| receives.remove(at).0);
                    let envelope = Envelope::new(from, label);
                    prop_assert_eq!(posted.take(envelope).map(|taken| taken.id), expected);
                    if let Some(id) = expected {
                        ids.remove(id as usize);
                    } else {
                        let id = ids.insert(()) as u32;
                        unexpected.push(id, Envelope::new(from, label), now);
                        messages.push((id, from, label, now));
                    }
                }
                Step::Cancel(at) if !receives.is_empty() => {
                    let (id, filter) = receives.remove(at.index(receives.len()));
                    posted.remove(id, filter.class);
                    ids.remove(id as usize);
                }
                Step::Restore(at) if !messages.is_empty() => {
                    let (id, from, label, arrival) = *at.get(&messages);
                    unexpected.remove(id);
                    unexpected.restore(id, Envelope::new(from, label), arrival);
                }
                _ => {}
            }
            let tagged = receives.iter().any(|(_, filter)| filter.class == Class::TAGGED);
            prop_assert_eq!(posted.of(Class::TAGGED).is_empty(), !tagged);
            prop_assert_eq!(unexpected.is_empty(), messages.is_empty());
        }
    }
}
