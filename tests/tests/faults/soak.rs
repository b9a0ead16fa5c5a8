//! Messages, page lists, topics and calls among four nodes on two hosts, while nodes are stopped, killed
//! and restarted and the rails between the hosts are cut. `tests/lab/suites/soak` makes the hosts.

mod calls;
mod feeds;
mod messages;
pub mod node;
mod rails;
mod visit;

use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;
use tautline_tests::endpoints::TIMEOUT;
use tautline_tests::process::{Child, Holdings};

use self::rails::{Cut, Rails};

/// Even nodes are on one host, and odd ones on the other.
const NODES: usize = 4;
/// The first nodes are never killed, so that anything that they leak adds up.
const LASTING: usize = 2;
const LONGEST_FAULT_MS: u64 = 3000;
const ROUNDS_PER_COUNT: u64 = 20;

/// What an idle node may keep: each of its three endpoints has up to 20 MiB of emptied buffers, and the
/// reasons for its latest losses.
const IDLE: Holdings = Holdings {
    descriptors: 0,
    mappings: 0,
    heap: 64 << 20,
};
/// What a busy node's holdings vary by, with the lanes in use and the messages under way. Its two endpoints
/// for messages each keep up to 1,024 mappings of a neighbour's memory, until that one goes.
const BUSY: Holdings = Holdings {
    descriptors: 32,
    mappings: 2 * 1024 + 32,
    heap: 128 << 20,
};

#[derive(Debug)]
enum Fault {
    Cut(usize, Cut),
    Stop(usize),
    /// It is restarted at once, on the same ports.
    Kill(usize),
}

struct Soak {
    rng: Rng,
    rails: Rails,
    nodes: Vec<Child>,
}

impl Soak {
    fn start(&mut self, node: usize) -> Child {
        let wrapper = ["ip", "netns", "exec", &self.rails.hosts[node % 2]];
        let mut child = Child::spawn_under(&wrapper, node::node, &[&node, &self.rng.u64(..)]);
        child.line.pause();
        child
    }

    fn pause(&mut self, most_ms: u64) {
        std::thread::sleep(Duration::from_millis(self.rng.u64(..most_ms)));
    }

    fn order(&mut self, node: usize, order: &str, other: usize) {
        let ip = self.rails.address(other % 2);
        self.nodes[node].line.say(order).say(other).say(ip);
    }

    /// Gives an order to the first node of each pair, about the second, and waits until all have obeyed.
    fn order_pairs(&mut self, order: &str, wanted: impl Fn(usize, usize) -> bool) {
        let pairs = (0..NODES).flat_map(|node| (0..NODES).map(move |other| (node, other)));
        let pairs = Vec::from_iter(pairs.filter(|&(a, b)| a != b && wanted(a, b)));
        for &(node, other) in &pairs {
            self.order(node, order, other);
        }
        for (node, _) in pairs {
            self.nodes[node].line.pause();
        }
    }

    fn choose_faults(&mut self) -> Vec<Fault> {
        let (rng, mut faults) = (&mut self.rng, Vec::new());
        let rail = rng.usize(..2);
        match rng.u8(..6) {
            0 => {}
            1 | 3 => faults.extend([0, 1].map(|rail| Fault::Cut(rail, Cut::silent(rng)))),
            // Beside a second cut, resets would rightly be taken for the peer's end.
            2 => faults.push(Fault::Cut(rail, Cut::Reset(rng.usize(..2)))),
            _ => faults.push(Fault::Cut(rail, Cut::silent(rng))),
        }
        faults.extend(rng.bool().then(|| Fault::Stop(rng.usize(..NODES))));
        faults.extend((rng.u8(..3) > 0).then(|| Fault::Kill(rng.usize(LASTING..NODES))));
        rng.shuffle(&mut faults);
        faults
    }

    fn kill(&mut self, node: usize) {
        self.nodes[node].kill();
        self.nodes[node] = self.start(node);
    }

    /// Several faults together, after which all traffic must move again.
    fn round(&mut self, faults: &[Fault]) {
        let victim = faults.iter().find_map(|fault| match fault {
            Fault::Kill(node) => Some(*node),
            _ => None,
        });
        self.order_pairs("mourn", |_, other| Some(other) == victim);
        for fault in faults {
            self.pause(400);
            match *fault {
                Fault::Cut(rail, cut) => self.rails.cut(rail, cut),
                Fault::Stop(node) => self.nodes[node].stop(),
                Fault::Kill(node) => self.kill(node),
            }
        }
        self.pause(LONGEST_FAULT_MS);
        self.nodes.iter().for_each(|node| node.signal(Signal::CONT));
        self.rails.keep_one_cut_at_most(self.rng.usize(..2));
        if let Some(victim) = victim {
            // This life ends while it is connecting.
            self.order(victim, "meet", self.rng.clone().usize(..LASTING));
            self.pause(40);
            // An endpoint offers only the NICs that are up when it opens.
            self.rails.mend();
            self.kill(victim);
            self.order_pairs("leave", |_, other| other == victim);
            if self.rng.u8(..4) == 0 {
                let cut = Cut::Swallow(self.rng.usize(..2));
                self.rails.cut(self.rng.usize(..2), cut);
            }
            self.order_pairs("meet", |node, other| [node, other].contains(&victim));
        }
        self.order_pairs("check", |_, _| true);
        self.rails.mend();
    }

    fn holdings(&mut self, node: usize) -> Holdings {
        self.order(node, "count", node);
        let line = &mut self.nodes[node].line;
        Holdings {
            descriptors: line.hear(),
            mappings: line.hear(),
            heap: line.hear(),
        }
    }

    /// Sockets and buffers are given back during later polls, so this waits for that.
    fn assert_no_growth(&mut self, before: [Holdings; LASTING], slack: Holdings) {
        let began = Instant::now();
        for (node, before) in before.into_iter().enumerate() {
            let mut now = self.holdings(node);
            while now.descriptors > before.descriptors + slack.descriptors
                || now.mappings > before.mappings + slack.mappings
                || now.heap > before.heap + slack.heap
            {
                assert!(began.elapsed() < TIMEOUT, "{before:?} grew to {now:?}");
                std::thread::sleep(Duration::from_millis(50));
                now = self.holdings(node);
            }
            println!("node {node} held {before:?}, and holds {now:?}");
        }
    }
}

#[test]
#[ignore = "lab"]
fn nothing_is_lost_and_nothing_grows() {
    let setting = |name| std::env::var(name).expect("run tests/lab/run soak");
    let length = Duration::from_secs(setting("LAB_SECONDS").parse().unwrap());
    let mut soak = Soak {
        rng: Rng::with_seed(setting("LAB_SEED").parse().unwrap()),
        rails: Rails::new(["LAB_NEAR", "LAB_FAR"].map(setting)),
        nodes: Vec::new(),
    };
    soak.nodes = Vec::from_iter((0..NODES).map(|node| soak.start(node)));
    let idle = std::array::from_fn(|node| soak.holdings(node));
    soak.order_pairs("meet", |_, _| true);
    let busy = std::array::from_fn(|node| soak.holdings(node));

    let began = Instant::now();
    for round in (1..).take_while(|_| began.elapsed() < length) {
        let faults = soak.choose_faults();
        println!("{:.1?}: {faults:?}", began.elapsed());
        soak.round(&faults);
        if round % ROUNDS_PER_COUNT == 0 {
            soak.assert_no_growth(busy, BUSY);
        }
    }
    soak.order_pairs("leave", |_, _| true);
    soak.assert_no_growth(idle, IDLE);
    for node in 0..LASTING {
        soak.order(node, "report", node);
        println!("node {node}: {}", soak.nodes[node].line.hear::<String>());
    }
}
