//! Two endpoints with two NICs each, whose cables are pulled and put back.

use std::time::Duration;

use fastrand::Rng;
use tautline::{
    Access, Atomic, Endpoint, Error, Event, LossKind, Multipath, Peer, Reliable, Target, Ticket,
};
use tautline_tests::endpoints::pattern;
use tautline_tests::simulation::{Conditions, Lossy, World};

const SILENCE: Duration = Duration::from_secs(300);
const FAILOVER: Duration = Duration::from_secs(2);
/// Each endpoint's cables. Its address names only the first.
const CABLES: [[u32; 2]; 2] = [[0, 100], [1, 101]];

struct Pair {
    world: World,
    ends: [Endpoint<Multipath<Reliable<Lossy>>>; 2],
    peer: Peer,
}

impl Pair {
    fn new(seed: u64, conditions: Conditions, cables: [[u32; 2]; 2]) -> Self {
        let world = World::new(seed, conditions);
        let mut ends = cables.map(|cables| world.start_multipath(&cables, SILENCE));
        let address = ends[1].address();
        Self {
            peer: ends[0].peer(&address).unwrap(),
            world,
            ends,
        }
    }

    fn step(&mut self) {
        self.world.step();
        self.ends.iter_mut().for_each(|end| _ = end.progress());
    }

    fn finish(&mut self, end: usize, ticket: Ticket) -> tautline::Completion {
        let began = self.world.now();
        loop {
            if let Some(completion) = self.ends[end].test(ticket) {
                return completion;
            }
            assert!(self.world.now() - began < 10 * FAILOVER, "it hangs");
            self.step();
        }
    }

    /// Sends messages at once and checks them, with `meanwhile` after a few steps. It gives the time taken.
    fn carry(&mut self, lens: &[usize], steps: u32, meanwhile: impl FnOnce(&mut Self)) -> Duration {
        let began = self.world.now();
        let post = |(seed, &len)| {
            (
                self.ends[0].post_send(self.peer, 1, pattern(seed, len)),
                self.ends[1].post_recv(1, vec![0; len]),
            )
        };
        let tickets = Vec::from_iter((0..).zip(lens).map(post));
        (0..steps).for_each(|_| self.step());
        meanwhile(self);
        for ((send, receive), (seed, &len)) in tickets.into_iter().zip((0..).zip(lens)) {
            let received = self.finish(1, receive);
            assert_eq!(received.result.unwrap().len, len);
            assert!(received.buffer.into_vec() == pattern(seed, len));
            self.finish(0, send).result.unwrap();
        }
        self.world.now() - began
    }

    fn rest(&mut self, time: Duration) {
        let until = self.world.now() + time;
        while self.world.now() < until {
            self.step();
        }
    }

    /// Each move of the first endpoint's traffic: where to, and whether because of a failure.
    fn moves(&mut self) -> Vec<(String, bool)> {
        let events = std::iter::from_fn(|| self.ends[0].try_next_event());
        let moves = events.filter_map(|event| match event {
            Event::Rerouted(to) => Some((to.device.clone(), to.failure.is_some())),
            _ => None,
        });
        moves.collect()
    }
}

#[test]
fn traffic_leaves_a_dead_path_within_two_seconds_and_comes_back() {
    for seed in tautline_tests::fuzzing::seeds(0..24) {
        let mut rng = Rng::with_seed(seed);
        let mut pair = Pair::new(
            seed,
            Conditions {
                loss: rng.f32() * 0.01,
                ..Conditions::default()
            },
            CABLES,
        );
        let window = pair.ends[1].alloc(8).unwrap();
        let counter = Target::new(pair.peer, pair.ends[1].register(&window, Access::ReadWrite));
        pair.carry(&[8], 0, |_| {});
        pair.rest(Duration::from_millis(100));

        let lens = Vec::from_iter(
            (0..40)
                .map(|_| rng.usize(..1 << rng.clone().u32(4..16)))
                .chain([200_000]),
        );
        let adds =
            Vec::from_iter((0..20).map(|_| pair.ends[0].post_atomic(counter, Atomic::Add(1u64))));
        let taken = pair.carry(&lens, rng.u32(..8), |pair| {
            pair.world
                .partition(CABLES[seed as usize % 2][0], 5 * FAILOVER)
        });
        assert!(taken < FAILOVER, "seed {seed}: {taken:?}");
        for (before, add) in (0..).zip(adds) {
            assert_eq!(pair.finish(0, add).fetched, before, "seed {seed}");
        }
        pair.rest(Duration::from_millis(200));
        assert_eq!(pair.moves(), [("cable100".into(), true)], "seed {seed}");

        pair.rest(7 * FAILOVER);
        pair.carry(&lens, 0, |_| {});
        assert_eq!(pair.moves(), [("cable0".into(), false)], "seed {seed}");
        assert_eq!(pair.ends[0].counters().failovers, 1);
    }
}

#[test]
fn a_long_message_takes_both_nics_and_outlasts_either() {
    for cut in [None, Some(0), Some(3)] {
        let mut pair = Pair::new(
            1,
            Conditions {
                max_body: 8000,
                gigabits: 1,
                ..Conditions::default()
            },
            [[0, 2], [1, 3]],
        );
        pair.carry(&[1 << 20], 0, |_| {});
        pair.rest(Duration::from_millis(100));
        let taken = pair.carry(&[8 << 20, 8], 500, |pair| {
            cut.into_iter()
                .for_each(|cable| pair.world.partition(cable, SILENCE))
        });
        let on_one = Duration::from_nanos(8 * (8 << 20));
        assert!(
            taken < cut.map_or(on_one.div_f32(1.8), |_| FAILOVER),
            "{cut:?}: {taken:?}"
        );
    }
}

#[test]
fn a_peer_that_no_path_reaches_is_unreachable_and_the_error_lists_them() {
    let mut pair = Pair::new(1, Conditions::default(), CABLES);
    pair.world.partition(CABLES[1][0], SILENCE);
    let receive = pair.ends[0].post_recv(tautline::Filter::tag(1).from_peer(pair.peer), vec![0; 8]);
    let Err(Error::PeerGone(gone)) = pair.finish(0, receive).result else {
        panic!("it was not given up");
    };
    assert_eq!(gone.loss.kind, LossKind::Unreachable);
    assert_eq!(gone.loss.detail.matches("no answer").count(), 2, "{gone}");
}
