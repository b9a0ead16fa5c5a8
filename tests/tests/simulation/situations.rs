//! One fault at a time, with the bound that it must keep to.

use std::time::Duration;

use tautline::{Error, Event, Filter, LossKind, Peer};
use tautline_tests::simulation::{Conditions, Lossy, Node, World, heap, traffic};

const SILENCE: Duration = Duration::from_secs(300);
const SECOND: Duration = Duration::from_secs(1);

/// Two endpoints that have exchanged a message.
struct Pair {
    world: World,
    near: Node<Lossy>,
    far: Node<Lossy>,
    to_far: Peer,
}

impl Pair {
    fn new(conditions: Conditions) -> Self {
        let world = World::new(7, conditions);
        let (mut near, far): (Node<Lossy>, _) = (world.start(0, SILENCE), world.start(1, SILENCE));
        let to_far = near.endpoint.peer(&far.endpoint.address()).unwrap();
        let mut pair = Self {
            world,
            near,
            far,
            to_far,
        };
        pair.exchange(0);
        pair
    }

    /// Steps until `done`, and returns how long that took.
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) -> Duration {
        let began = self.world.now();
        while !done(self) {
            self.world.step();
            assert!(self.world.now() - began < 2 * SILENCE, "it hangs");
        }
        self.world.now() - began
    }

    fn take(&mut self) -> Option<u64> {
        let found = self.far.endpoint.try_recv(Filter::ANY_TAG, &mut [0; 8]);
        found.unwrap().map(|message| message.tag)
    }

    fn exchange(&mut self, tag: u64) -> Duration {
        self.near.endpoint.try_send(self.to_far, tag, b"x").unwrap();
        self.until(|pair| {
            pair.near.endpoint.progress();
            pair.take()
                .inspect(|found| assert_eq!(*found, tag))
                .is_some()
        })
    }

    fn idle(&mut self, time: Duration) {
        let end = self.world.now() + time;
        self.until(|pair| {
            pair.near.endpoint.progress();
            pair.far.endpoint.progress();
            pair.world.now() >= end
        });
    }

    /// How and after how long the near endpoint learns that its peer is gone.
    fn loss(&mut self, mut meanwhile: impl FnMut()) -> (LossKind, Duration) {
        let mut kind = None;
        let time = self.until(|pair| {
            meanwhile();
            if let Some(Event::Gone(gone)) = pair.near.endpoint.try_next_event() {
                kind = Some(gone.loss.kind);
            }
            kind.is_some()
        });
        (kind.unwrap(), time)
    }
}

#[test]
fn an_idle_peer_that_is_killed_is_reported_within_a_second() {
    let mut pair = Pair::new(Conditions::default());
    pair.idle(SECOND);
    pair.world.kill(1);
    let (kind, time) = pair.loss(|| ());
    assert!(
        kind == LossKind::Exited && time < SECOND,
        "{kind:?} {time:?}"
    );
}

#[test]
fn a_restarted_peer_is_not_taken_for_the_old_one() {
    let mut pair = Pair::new(Conditions::default());
    let mut reborn: Node<Lossy> = pair.world.start(1, SILENCE);
    pair.near.endpoint.try_send(pair.to_far, 1, b"x").unwrap();
    let (kind, time) = pair.loss(|| assert!(reborn.endpoint.try_next_event().is_none()));
    assert!(
        kind == LossKind::Exited && time < SECOND,
        "{kind:?} {time:?}"
    );
    assert!(reborn.endpoint.counters().rejected > 0);
    assert!(pair.near.endpoint.flush(pair.to_far).is_err());
}

#[test]
fn silence_is_unreachable_only_after_the_deadline() {
    let mut pair = Pair::new(Conditions::default());
    pair.world.partition(1, 2 * SILENCE);
    let (kind, time) = pair.loss(|| ());
    assert_eq!(kind, LossKind::Unreachable);
    assert!(
        (SILENCE - SECOND..SILENCE + SECOND).contains(&time),
        "{time:?}"
    );
}

#[test]
fn time_spent_stopped_is_no_peers_silence() {
    let mut pair = Pair::new(Conditions::default());
    pair.world.partition(1, 3 * SILENCE + SECOND);
    pair.idle(SECOND);
    pair.world.pass(3 * SILENCE);
    pair.exchange(1);
}

#[test]
fn traffic_resumes_soon_after_a_partition() {
    let mut pair = Pair::new(Conditions::default());
    pair.world.partition(1, 10 * SECOND);
    assert!(pair.exchange(1) < 10 * SECOND + SECOND / 2);
}

#[test]
fn a_lost_packet_is_repeated_while_its_sender_is_away() {
    let mut pair = Pair::new(Conditions::default());
    pair.world.partition(1, SECOND);
    pair.near.endpoint.send(pair.to_far, 1, b"x").unwrap();
    pair.until(|pair| {
        pair.near.endpoint.progress();
        pair.take() == Some(1)
    });
}

#[test]
fn a_peer_that_calls_again_after_a_lost_goodbye_is_served() {
    let mut pair = Pair::new(Conditions::default());
    pair.idle(SECOND);
    pair.world.partition(1, SECOND / 100);
    pair.near.endpoint.disconnect(pair.to_far).unwrap();
    pair.to_far = pair
        .near
        .endpoint
        .peer(&pair.far.endpoint.address())
        .unwrap();
    assert!(pair.exchange(1) < SECOND);
}

#[test]
fn the_last_acknowledgement_leaves_with_the_receiver() {
    let Pair {
        world,
        mut near,
        far,
        to_far,
    } = Pair::new(Conditions::default());
    drop(far);
    world.kill(1);
    for _ in 0..100 {
        world.step();
        near.endpoint.progress();
    }
    assert!(matches!(
        near.endpoint.route(to_far),
        Err(Error::PeerGone(_) | Error::Invalid(_))
    ));
    near.endpoint.close().unwrap();
}

#[test]
fn replays_and_damage_are_counted_and_admit_nobody() {
    let mut pair = Pair::new(Conditions {
        duplication: 1.0,
        corruption: 0.2,
        ..Conditions::default()
    });
    for tag in 1..200 {
        pair.exchange(tag);
    }
    pair.until(|pair| {
        pair.far.endpoint.progress();
        pair.near.endpoint.flush(pair.to_far).is_ok()
    });
    pair.near.endpoint.disconnect(pair.to_far).unwrap();
    pair.idle(3 * SECOND);
    let events = std::iter::from_fn(|| pair.far.endpoint.try_next_event());
    assert_eq!(
        events
            .filter(|event| matches!(event, Event::Arrived(_)))
            .count(),
        1
    );
    assert_eq!(pair.take(), None);
    let rejected = pair.near.endpoint.counters().rejected + pair.far.endpoint.counters().rejected;
    assert!(rejected >= 150 + pair.world.tally().corrupted, "{rejected}");
}

#[test]
fn a_flood_at_an_absent_receiver_takes_bounded_memory_and_outlasts_a_lap_of_numbers() {
    const COUNT: u64 = 70_000;
    let mut pair = Pair::new(Conditions {
        loss: 0.01,
        duplication: 0.01,
        ..Conditions::default()
    });
    let (before, back_at) = (heap::held(), pair.world.now() + 5 * SECOND);
    let (mut sent, mut received) = (0, 0);
    pair.until(|pair| {
        pair.near.endpoint.progress();
        while sent < COUNT && pair.near.endpoint.try_send(pair.to_far, sent, b"x").is_ok() {
            sent += 1;
        }
        if pair.world.now() < back_at {
            assert!(sent < COUNT / 10);
        } else {
            while let Some(tag) = pair.take() {
                assert_eq!(tag, received);
                received += 1;
            }
        }
        assert!(heap::held() - before < 2 << 20);
        received == COUNT
    });
}

#[test]
fn a_faultless_path_sees_one_packet_a_message_and_no_repeat() {
    let mut pair = Pair::new(Conditions::default());
    let to_near = pair
        .far
        .endpoint
        .peer(&pair.near.endpoint.address())
        .unwrap();
    let counts = |pair: &Pair| {
        (
            pair.world.tally().sent,
            pair.near.endpoint.counters().retransmits,
        )
    };
    let before = counts(&pair);
    for tag in 1..=500 {
        pair.exchange(tag);
        pair.far.endpoint.try_send(to_near, tag, b"x").unwrap();
        pair.until(|pair| {
            pair.near
                .endpoint
                .try_recv(tag, &mut [0])
                .unwrap()
                .is_some()
        });
    }
    let after = counts(&pair);
    assert!(
        after.0 - before.0 < 1020 && after.1 == before.1,
        "{before:?} {after:?}"
    );
}

#[test]
fn repeats_stop_on_a_path_that_has_become_slow() {
    let mut pair = Pair::new(Conditions::default());
    pair.idle(SECOND);
    pair.world
        .change(|conditions| conditions.delay = SECOND / 100);
    let mut repeats = Vec::new();
    for tag in 1..=30 {
        pair.exchange(tag);
        pair.idle(SECOND / 20);
        repeats.push(pair.near.endpoint.counters().retransmits);
    }
    assert!(repeats[0] > 0 && repeats[29] == repeats[19], "{repeats:?}");
}

#[test]
fn one_percent_loss_leaves_most_of_the_bandwidth() {
    let conditions = Conditions {
        loss: 0.01,
        ..Conditions::default()
    };
    let outcome = traffic::run(conditions, &[(0, 1)], Duration::from_millis(20));
    assert!(outcome.utilisation > 0.6, "{outcome:?}");
}

#[test]
fn an_incast_shares_the_cable_and_keeps_it_full() {
    let conditions = Conditions {
        buffer: 64 << 10,
        ..Conditions::default()
    };
    let streams: Vec<_> = (1..=8).map(|host| (host, 0)).collect();
    let outcome = traffic::run(conditions, &streams, Duration::from_millis(30));
    assert!(
        outcome.utilisation > 0.85 && outcome.fairness > 0.9,
        "{outcome:?}"
    );
    assert!(
        outcome.overflow > 0.0 && outcome.overflow < 0.1,
        "{outcome:?}"
    );
}

#[test]
fn an_idle_peer_takes_at_most_256_bytes() {
    let bytes = traffic::bytes_per_idle_peer(100_000);
    assert!((64.0..=256.0).contains(&bytes), "{bytes}");
}

#[test]
fn a_receive_that_keeps_giving_up_moves_its_message_once() {
    const LEN: usize = 2 << 20;
    let packets = |tries: usize| {
        let mut pair = Pair::new(Conditions::default());
        let bytes = tautline_tests::endpoints::pattern(1, LEN);
        let send = pair.near.endpoint.post_send(pair.to_far, 1, bytes.clone());
        pair.near.endpoint.detach(send);
        for _ in 0..tries {
            let receive = pair.far.endpoint.post_recv(1, vec![0; LEN]);
            pair.idle(Duration::from_micros(100));
            assert!(pair.far.endpoint.test(receive).is_none());
            pair.far.endpoint.abandon(receive);
        }
        let receive = pair.far.endpoint.post_recv(1, vec![0; LEN]);
        pair.until(|pair| {
            pair.near.endpoint.progress();
            let done = pair.far.endpoint.test(receive);
            done.map(|done| assert!(done.buffer.into_vec() == bytes))
                .is_some()
        });
        pair.world.tally().sent
    };
    let (at_once, with_retries) = (packets(0), packets(10));
    assert!(
        with_retries < at_once + at_once / 50,
        "{at_once} {with_retries}"
    );
}
