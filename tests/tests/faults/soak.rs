//! Mixed traffic for a long time, with peers killed and restarted. `tests/lab/suites/soak` runs it.

use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;
use tautline::{Access, Atomic, Buffer, Endpoint, Filter, Label, Level, LossKind, Target, Wait};
use tautline_tests::endpoints::{TIMEOUT, config, loss, pattern};
use tautline_tests::process::{Child, Holdings, Line};

use crate::echo;

const PROVIDERS: [&str; 2] = ["shm", "tcp"];
const LONGEST: usize = 1 << 20;
/// A window starts with a counter.
const COUNTER: usize = 8;
/// An endpoint keeps up to 4 MiB of emptied buffers, and the reasons for its latest losses.
const HEAP_SLACK: usize = 6 << 20;

/// Sleeping at once keeps the whole run to about one core.
fn open(providers: &str) -> Endpoint {
    config(providers).wait(Wait::Block).open().unwrap()
}

/// Short lengths are as likely as long ones.
fn any_len(rng: &mut Rng) -> usize {
    let bits = rng.u32(..=LONGEST.ilog2());
    rng.usize(..=1 << bits)
}

pub fn partner(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    let window = endpoint.alloc(COUNTER + LONGEST).unwrap();
    let key = u64::from(endpoint.register(&window, Access::ReadWrite));
    line.say(endpoint.address()).say(key);
    echo::serve(&mut endpoint);
}

struct Partner {
    child: Child,
    window: Target,
    count: u64,
}

struct Soak {
    endpoint: Endpoint,
    rng: Rng,
    operations: u64,
    bytes: usize,
    kills: u64,
}

impl Soak {
    fn start(&mut self, provider: &str) -> Partner {
        let mut child = Child::spawn(partner, &[&provider]);
        let peer = self.endpoint.peer(&child.line.hear()).unwrap();
        assert_eq!(self.endpoint.route(peer).unwrap().provider, provider);
        Partner {
            window: Target::new(peer, child.line.hear::<u64>()),
            child,
            count: 0,
        }
    }

    /// The next operation's number and bytes.
    fn payload(&mut self) -> (u64, Vec<u8>) {
        let len = any_len(&mut self.rng);
        self.operations += 1;
        self.bytes += len;
        (self.operations, pattern(self.operations, len))
    }

    fn any_buffer(&mut self, bytes: &[u8]) -> Buffer {
        match self.rng.u8(..4) {
            0 => Vec::from_iter(bytes.chunks(70_001).map(Vec::from)).into(),
            1 if !bytes.is_empty() => {
                let shared = self.endpoint.alloc(bytes.len()).unwrap();
                shared.write(0, bytes);
                shared.into()
            }
            _ => bytes.to_vec().into(),
        }
    }

    /// Messages come back whole and in order. Only a kill may cut them short, and leaves no gap.
    fn burst(&mut self, partner: &Partner, kill: bool) {
        let peer = partner.window.peer;
        let mut flying = Vec::new();
        for _ in 0..self.rng.usize(1..=16) {
            let (number, bytes) = self.payload();
            let level = [Level::Local, Level::Delivered, Level::Matched][self.rng.usize(..3)];
            let (out, back) = (
                self.any_buffer(&bytes),
                self.any_buffer(&vec![0; bytes.len()]),
            );
            let (filter, label) = (Filter::ANY_TAG.from_peer(peer), Label::tag(number));
            let receive = self.endpoint.post_recv(filter, back);
            let send = self.endpoint.post_send(peer, label.until(level), out);
            flying.push((number, bytes, send, receive));
        }
        let fatal = kill.then(|| self.rng.usize(..flying.len()));
        let (mut killed, mut cut) = (false, false);
        for (at, (number, bytes, send, receive)) in flying.into_iter().enumerate() {
            if fatal == Some(at) {
                partner.child.signal(Signal::KILL);
                killed = true;
            }
            let [sent, back] = [send, receive].map(|ticket| self.endpoint.wait(ticket).unwrap());
            if let Ok(message) = back.result {
                assert_eq!(
                    (message.tag, message.len, cut),
                    (number, bytes.len(), false)
                );
                assert!(back.buffer.into_vec() == bytes, "{number} was changed");
            }
            cut |= back.result.is_err();
            for failed in [sent.result, back.result]
                .into_iter()
                .filter(Result::is_err)
            {
                assert!(killed, "{number}: {failed:?}");
                assert_ne!(loss(failed), LossKind::Misbehaved);
            }
        }
    }

    fn put_get_and_count(&mut self, partner: &mut Partner) {
        let (number, bytes) = self.payload();
        let offset = COUNTER + self.rng.usize(..=LONGEST - bytes.len());
        let (place, mut back) = (partner.window.at(offset as u64), vec![0; bytes.len()]);
        self.endpoint.put(place, &bytes).unwrap();
        self.endpoint.get(place, &mut back).unwrap();
        assert!(back == bytes, "put {number} was changed");
        let before = self.endpoint.atomic(partner.window, Atomic::Add(1u64));
        assert_eq!(before.unwrap(), partner.count);
        partner.count += 1;
    }

    /// One life of a partner for each provider, beside those that last.
    fn generation(&mut self, lasting: &mut [Partner; 2]) {
        let mut doomed = PROVIDERS.map(|provider| self.start(provider));
        for _ in 0..self.rng.usize(..12) {
            for partner in lasting.iter_mut().chain(&mut doomed) {
                self.burst(partner, false);
                self.put_get_and_count(partner);
            }
        }
        for partner in doomed {
            self.burst(&partner, true);
            let end = Filter::ANY_TAG.from_peer(partner.window.peer);
            loss(self.endpoint.recv(end, &mut []));
            self.kills += 1;
        }
        while self.endpoint.try_next_event().is_some() {}
    }
}

pub fn keeper(line: &mut Line) {
    let (began, length) = (Instant::now(), Duration::from_secs(line.hear()));
    let mut soak = Soak {
        endpoint: open(&PROVIDERS.join(",")),
        rng: Rng::with_seed(1),
        operations: 0,
        bytes: 0,
        kills: 0,
    };
    let mut lasting = PROVIDERS.map(|provider| soak.start(provider));
    for partner in &mut lasting {
        for _ in 0..20 {
            soak.burst(partner, false);
            soak.put_get_and_count(partner);
        }
    }
    let first = Holdings::now();
    loop {
        soak.generation(&mut lasting);
        // Sockets and dropped buffers are given back during later polls.
        let (mut now, ended) = (Holdings::now(), Instant::now());
        while now.descriptors > first.descriptors
            || now.mappings > first.mappings
            || now.heap > first.heap + HEAP_SLACK
        {
            assert!(ended.elapsed() < TIMEOUT, "{first:?} grew to {now:?}");
            std::thread::sleep(Duration::from_millis(1));
            soak.endpoint.progress();
            now = Holdings::now();
        }
        let is_over = began.elapsed() >= length;
        line.say(is_over);
        if is_over {
            let (operations, mib, kills) = (soak.operations, soak.bytes >> 20, soak.kills);
            eprintln!("{operations} round trips, {mib} MiB, {kills} kills: {first:?}, {now:?}");
            break;
        }
    }
    for partner in lasting {
        echo::dismiss(&mut soak.endpoint, partner.window.peer, partner.child);
    }
}

#[test]
#[ignore = "lab"]
fn nothing_is_lost_and_nothing_grows() {
    let seconds = std::env::var("LAB_SECONDS").expect("run tests/lab/run soak");
    let mut child = Child::spawn(keeper, &[&seconds]);
    // It reports each generation, since a long silence counts as a hang.
    while !child.line.hear::<bool>() {}
    child.finish();
}
