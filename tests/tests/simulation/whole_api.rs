//! The [checker](tautline_tests::checker) on a lossy network, with stops, kills and reconnections.

use std::time::Duration;

use fastrand::Rng;
use tautline::{Endpoint, Transport};
use tautline_tests::checker::{ACTORS, Actor, Fact, judge};
use tautline_tests::simulation::{Conditions, World};

/// No stop lasts this long, so nobody may be found unreachable.
const SILENCE: Duration = Duration::from_secs(60);
/// Once faults have ended, every operation ends within this much simulated time.
const BOUND: Duration = Duration::from_secs(20);
const HOSTS: usize = 3;

/// A host's second NIC is on the cable whose number is this much higher.
const SECOND: u32 = 100;

type Open<T> = fn(&World, u32) -> Endpoint<T>;

struct Process<T: Transport> {
    actor: Actor<T>,
    /// Until then it computes, and only the progress thread runs. Or it is stopped, and nothing does.
    away_until: Duration,
    is_stopped: bool,
}

struct Run<T: Transport> {
    open: Open<T>,
    world: World,
    seed: u64,
    lens: [usize; 4],
    hosts: Vec<Process<T>>,
    /// The numbers of the actors on the hosts.
    numbers: Vec<usize>,
    started: usize,
    facts: Vec<Fact>,
}

impl<T: Transport> Run<T> {
    fn start(&mut self, host: usize) {
        let number = self.started;
        self.started += 1;
        let endpoint = (self.open)(&self.world, host as u32);
        let mut actor = Actor::new(endpoint, number, self.seed, &self.lens, false);
        for (other, &its) in self.hosts.iter_mut().zip(&self.numbers) {
            other
                .actor
                .meet(number, actor.endpoint.address(), actor.key);
            actor.meet(its, other.actor.endpoint.address(), other.actor.key);
        }
        self.hosts.insert(
            host,
            Process {
                actor,
                away_until: Duration::ZERO,
                is_stopped: false,
            },
        );
        self.numbers.insert(host, number);
    }

    /// Lets each process that can run do `work`, and says whether all gave true.
    fn round(&mut self, mut work: impl FnMut(&mut Actor<T>) -> bool) -> bool {
        self.world.step();
        let now = self.world.now();
        self.hosts.iter_mut().fold(true, |all, process| {
            let is_here = process.away_until <= now;
            if !is_here && !process.is_stopped {
                process.actor.endpoint.progress();
            }
            is_here && work(&mut process.actor) && all
        })
    }

    fn until(&mut self, mut work: impl FnMut(&mut Actor<T>) -> bool) {
        let began = self.world.now();
        while !self.round(&mut work) {
            assert!(
                self.world.now() - began < BOUND,
                "an operation waits without bound"
            );
        }
    }
}

/// With `cuts_cables`, the first host loses one of its two NICs now and then, for longer than `BOUND` too.
/// It gives the messages received and the failovers.
fn play<T: Transport>(seed: u64, open: Open<T>, cuts_cables: bool) -> [u64; 2] {
    let mut rng = Rng::with_seed(seed);
    // One run in eight has messages so long that they pause for short ones.
    let (max_body, longest) = if seed % 8 == 7 {
        (8000, 1_200_000)
    } else {
        (200, 9000)
    };
    let (kills, hangs_up) = (seed % 3 == 1, seed % 3 == 2);
    let conditions = Conditions {
        loss: rng.f32() * 0.05,
        max_body,
        ..Conditions::default()
    };
    let mut whole_at = Duration::ZERO;
    let mut run = Run {
        open,
        world: World::new(seed, conditions),
        seed,
        lens: [16, 2 * max_body, 20 * max_body, longest],
        hosts: Vec::new(),
        numbers: Vec::new(),
        started: 0,
        facts: Vec::new(),
    };
    (0..HOSTS).for_each(|host| run.start(host));
    if cuts_cables && !kills && !hangs_up {
        let addresses = Vec::from_iter(run.hosts.iter().map(|it| it.actor.endpoint.address()));
        run.until(|Actor { endpoint, .. }| {
            addresses.iter().all(|address| {
                endpoint
                    .peer(address)
                    .and_then(|it| endpoint.route(it))
                    .is_ok()
            })
        });
        let (world, met) = (run.world.clone(), run.world.now() + Duration::from_secs(1));
        run.until(|actor| !actor.endpoint.progress() && world.now() > met);
    }
    for _ in 0..200 {
        let host = rng.usize(..HOSTS);
        match rng.u8(..60) {
            0 | 1 => {
                run.hosts[host].away_until =
                    run.world.now() + Duration::from_millis(1 << rng.u32(..11));
                run.hosts[host].is_stopped = rng.bool();
            }
            2 if kills && run.started < ACTORS => {
                run.world.kill(host as u32);
                run.world.kill(host as u32 + SECOND);
                run.facts.append(&mut run.hosts.remove(host).actor.facts);
                run.numbers.remove(host);
                run.start(host);
            }
            3 => run.world.pass(Duration::from_millis(1 << rng.u32(..9))),
            // Only a peer that has been in touch knows of the second NIC.
            4..8 if cuts_cables && !kills && !hangs_up && whole_at <= run.world.now() => {
                let time = Duration::from_secs(1 << rng.u32(..6));
                run.world.partition(SECOND * rng.u32(..2), time);
                whole_at = run.world.now() + time;
            }
            _ => {}
        }
        run.round(|actor| {
            actor.step(hangs_up);
            true
        });
    }
    run.until(Actor::wind_down);
    run.until(Actor::wind_down);
    run.until(Actor::finish);
    run.hosts
        .iter_mut()
        .for_each(|process| run.facts.append(&mut process.actor.facts));
    let failovers = run
        .hosts
        .iter()
        .map(|process| process.actor.endpoint.counters().failovers);
    [judge(&run.facts, kills) as u64, failovers.sum()]
}

fn play_all<T: Transport>(open: Open<T>, cuts_cables: bool) -> [u64; 2] {
    tautline_tests::fuzzing::seeds(0..if cuts_cables { 16 } else { 64 }).fold(
        [0; 2],
        |sums, seed| {
            let failed = |_| panic!("run it again with TAUTLINE_SEEDS={seed}..{}", seed + 1);
            let [received, failovers] =
                std::panic::catch_unwind(|| play(seed, open, cuts_cables)).unwrap_or_else(failed);
            [sums[0] + received, sums[1] + failovers]
        },
    )
}

#[test]
fn every_operation_ends_in_bounded_time_and_each_message_arrives_once() {
    let [received, _] = play_all(
        |world, host| world.start::<false, false>(host, SILENCE).endpoint,
        false,
    );
    assert!(received > 0);
}

#[test]
fn the_same_holds_over_two_nics_that_fail() {
    let [received, failovers] = play_all(
        |world, host| world.start_multipath(&[host, host + SECOND], SILENCE),
        true,
    );
    assert!(received > 0 && failovers > 0);
}
