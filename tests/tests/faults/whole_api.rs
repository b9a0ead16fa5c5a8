//! The [checker](tautline_tests::checker) in real processes, which compute, are stopped and are killed.

use std::time::Duration;

use rustix::process::Signal;
use tautline_tests::checker::{Actor, Fact, judge};
use tautline_tests::endpoints::{eventually, open, providers};
use tautline_tests::process::{Child, Line};

const LENS: [usize; 5] = [16, 3000, 30_000, 200_000, 1_200_000];

/// Does as it is told, a line at a time, and answers each with its news.
pub fn actor(line: &mut Line) {
    let (provider, number, seed): (String, usize, u64) = (line.hear(), line.hear(), line.hear());
    let (mut actor, hangs_up) = (
        Actor::new(open(&provider), number, seed, &LENS, true),
        line.hear(),
    );
    line.say(actor.endpoint.address()).say(actor.key);
    let mut rng = fastrand::Rng::with_seed(seed + number as u64);
    loop {
        match line.hear::<String>().as_str() {
            "meet" => actor.meet(line.hear(), line.hear(), line.hear()),
            "play" => (0..40).for_each(|_| {
                actor.step(hangs_up);
                // Long enough for the progress thread to take over, now and then.
                std::thread::sleep(Duration::from_micros([0, 0, 0, 1000][rng.usize(..4)]));
            }),
            "wind down" => drop(line.say(actor.wind_down())),
            "finish" => eventually(|| actor.finish().then_some(())),
            _ => return,
        }
        line.say(serde_json::to_string(&std::mem::take(&mut actor.facts)).unwrap());
    }
}

struct Run {
    children: Vec<(Child, [String; 3])>,
    started: usize,
    facts: Vec<Fact>,
}

impl Run {
    fn hear(&mut self, at: usize) {
        let news: String = self.children[at].0.line.hear();
        self.facts
            .extend(serde_json::from_str::<Vec<Fact>>(&news).unwrap());
    }

    fn start(&mut self, provider: &str, seed: u64, hangs_up: bool) {
        let mut child = Child::spawn(actor, &[&provider, &self.started, &seed, &hangs_up]);
        let card = [
            self.started.to_string(),
            child.line.hear(),
            child.line.hear(),
        ];
        self.children.push((child, card));
        self.started += 1;
        let new = self.children.len() - 1;
        for (host, guest) in (0..new).flat_map(|old| [(old, new), (new, old)]) {
            let [number, address, key] = self.children[guest].1.clone();
            self.children[host]
                .0
                .line
                .say("meet")
                .say(number)
                .say(address)
                .say(key);
            self.hear(host);
        }
    }

    fn tell_all(&mut self, order: &str) {
        self.children
            .iter_mut()
            .for_each(|(child, _)| _ = child.line.say(order));
    }

    fn is_wound_down(&mut self) -> bool {
        self.tell_all("wind down");
        (0..self.children.len()).fold(true, |all, at| {
            let is_idle: bool = self.children[at].0.line.hear();
            self.hear(at);
            all && is_idle
        })
    }
}

fn play(provider: &str, seed: u64) -> usize {
    let (kills, hangs_up, mut rng) = (seed % 3 == 1, seed % 3 == 2, fastrand::Rng::with_seed(seed));
    let mut run = Run {
        children: Vec::new(),
        started: 0,
        facts: Vec::new(),
    };
    (0..3).for_each(|_| run.start(provider, seed, hangs_up));
    for round in 0..8 {
        run.tell_all("play");
        std::thread::sleep(Duration::from_micros(rng.u64(..5000)));
        let victim = rng.usize(..3);
        if kills && round % 3 == 1 {
            drop(run.children.remove(victim));
            (0..2).for_each(|at| run.hear(at));
            run.start(provider, seed, hangs_up);
            continue;
        }
        run.children[victim].0.stop();
        std::thread::sleep(Duration::from_millis([1, 1, 20, 250][rng.usize(..4)]));
        run.children[victim].0.signal(Signal::CONT);
        (0..3).for_each(|at| run.hear(at));
    }
    eventually(|| (run.is_wound_down() && run.is_wound_down()).then_some(()));
    run.tell_all("finish");
    (0..3).for_each(|at| run.hear(at));
    judge(&run.facts, kills)
}

#[test]
fn every_operation_ends_and_each_message_arrives_once() {
    let seeds = std::env::var("TAUTLINE_TEST_RUNS").map_or(3, |runs| runs.parse().unwrap());
    for (provider, seed) in providers()
        .iter()
        .flat_map(|name| (0..seeds).map(move |seed| (name, seed)))
    {
        println!("{provider}, seed {seed}");
        assert!(play(provider, seed) > 0);
    }
}
