//! A peer is killed at a seeded point of each kind of operation.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tautline::{
    Access, Atomic, Buffer, Completion, Endpoint, Event, Filter, Label, Level, LossKind, Message,
    Peer, SharedBuffer, Target,
};
use tautline_tests::endpoints::{carry, eventually, loss, open, pattern, providers};
use tautline_tests::process::{Child, Holdings, Line};

use crate::echo::SIZES;

const WINDOW: usize = 1 << 20;
const DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send(Level),
    SendPieces,
    SendShared,
    Put,
    PutNotify,
    Get,
    Atomic,
    Receive,
}

const KINDS: [Kind; 9] = [
    Kind::Send(Level::Local),
    Kind::Send(Level::Delivered),
    Kind::Send(Level::Matched),
    Kind::SendPieces,
    Kind::SendShared,
    Kind::Put,
    Kind::PutNotify,
    Kind::Get,
    Kind::Atomic,
];

/// What both sides do to each other. Rounds go through every kind at every size.
struct Traffic {
    kind: Kind,
    len: usize,
    target: Target,
    started: u64,
    pending: HashMap<u64, Kind>,
    received: HashSet<u64>,
}

impl Traffic {
    fn begin(endpoint: &mut Endpoint, round: usize, target: Target) -> Self {
        let mut traffic = Self {
            kind: KINDS[round % KINDS.len()],
            len: SIZES[round % SIZES.len()],
            target,
            started: 0,
            pending: HashMap::new(),
            received: HashSet::new(),
        };
        for kind in [traffic.kind, Kind::Receive].repeat(DEPTH) {
            traffic.start(endpoint, kind);
        }
        traffic
    }

    fn start(&mut self, endpoint: &mut Endpoint, kind: Kind) {
        let (number, target, peer) = (self.started, self.target, self.target.peer);
        let bytes = pattern(number, self.len);
        let buffer = match self.kind {
            Kind::SendPieces => Vec::from_iter(bytes.chunks(70_001).map(Vec::from)).into(),
            Kind::SendShared => {
                let shared = endpoint.alloc(self.len).unwrap();
                shared.write(0, &bytes);
                shared.into()
            }
            _ => Buffer::Vec(bytes),
        };
        let ticket = match kind {
            Kind::Send(level) => endpoint.post_send(peer, Label::tag(number).until(level), buffer),
            Kind::SendPieces | Kind::SendShared => endpoint.post_send(peer, number, buffer),
            Kind::Put => endpoint.post_put(target, buffer),
            Kind::PutNotify => endpoint.post_put_notify(target, buffer, number),
            Kind::Get => endpoint.post_get(target, buffer),
            Kind::Atomic => endpoint.post_atomic(target, Atomic::Add(1u64)),
            Kind::Receive => endpoint.post_recv(Filter::ANY_TAG.from_peer(peer), buffer),
        };
        endpoint.enqueue(ticket, number);
        self.pending.insert(number, kind);
        self.started += 1;
    }

    /// The operation's kind, if it succeeded.
    fn end(&mut self, number: u64, completion: Completion) -> Option<Kind> {
        let kind = self.pending.remove(&number).expect("it ended twice");
        let bytes = completion.buffer.into_vec();
        assert_eq!(bytes.len(), if kind == Kind::Atomic { 0 } else { self.len });
        match completion.result {
            Ok(message) if kind == Kind::Receive => self.check(message, &bytes),
            Ok(_) => {}
            failed => return Some(loss(failed)).and(None),
        }
        Some(kind)
    }

    fn check(&mut self, message: Message, bytes: &[u8]) {
        assert!(bytes[..message.len] == pattern(message.tag, message.len));
        assert!(self.received.insert(message.tag), "it came twice");
    }
}

fn open_window(endpoint: &mut Endpoint) -> (SharedBuffer, u64) {
    let window = endpoint.alloc(WINDOW).unwrap();
    let key = endpoint.register(&window, Access::ReadWrite);
    (window, key.into())
}

pub fn victim(line: &mut Line) {
    let (provider, round): (String, usize) = (line.hear(), line.hear());
    let mut endpoint = open(&provider);
    let target = Target::new(endpoint.peer(&line.hear()).unwrap(), line.hear::<u64>());
    let path: String = line.hear();
    let promises = File::options().write(true).open(path).unwrap();
    let (_window, key) = open_window(&mut endpoint);
    line.say(endpoint.address()).say(key);
    let mut traffic = Traffic::begin(&mut endpoint, round, target);
    loop {
        let Event::Done {
            context,
            completion,
        } = endpoint.next_event().unwrap()
        else {
            continue;
        };
        let kind = traffic.end(context, completion).unwrap();
        // A network may still hold a message whose send is only locally complete.
        if matches!(kind, Kind::Send(level) if level != Level::Local || provider == "shm") {
            promises.write_at(&[1], context).unwrap();
        }
        traffic.start(&mut endpoint, kind);
    }
}

/// Returns how long after the kill the last operation ended.
fn outlive(endpoint: &mut Endpoint, provider: &str, key: u64, round: usize) -> Duration {
    let promises = tempfile::NamedTempFile::new().unwrap();
    let (address, path) = (endpoint.address(), promises.path().display());
    let mut child = Child::spawn(victim, &[&provider, &round, &address, &key, &path]);
    let peer = endpoint.peer(&child.line.hear()).unwrap();
    let mut traffic = Traffic::begin(endpoint, round, Target::new(peer, child.line.hear::<u64>()));

    // Counting completions makes the point independent of the load, and the delay spreads it.
    let mut rng = fastrand::Rng::with_seed(round as u64);
    let (mut countdown, delay) = (rng.usize(..24).saturating_sub(3), rng.u64(..400));
    let mut step = |endpoint: &mut Endpoint, event| match event {
        Event::Done {
            context,
            completion,
        } => {
            let kind = traffic.end(context, completion).expect("it is alive");
            traffic.start(endpoint, kind);
            1
        }
        Event::Gone(gone) => panic!("{gone}"),
        _ => 0,
    };
    while countdown > 0 {
        let event = endpoint.next_event().unwrap();
        countdown -= step(endpoint, event);
    }
    let due = Instant::now() + Duration::from_micros(delay);
    while Instant::now() < due {
        endpoint.try_next_event().map(|event| step(endpoint, event));
    }
    child.signal(Signal::KILL);
    let killed = Instant::now();
    loop {
        match endpoint.next_event().unwrap() {
            Event::Done {
                context,
                completion,
            } => {
                if let Some(Kind::Receive) = traffic.end(context, completion) {
                    traffic.start(endpoint, Kind::Receive);
                }
            }
            Event::Gone(gone) => break assert_eq!(gone.peer, peer),
            _ => {}
        }
    }
    let took = killed.elapsed();
    assert_eq!(traffic.pending, HashMap::new(), "they outlast their peer");
    take_leftovers(endpoint, peer, &mut traffic);
    for (number, promised) in (0..).zip(std::fs::read(&promises).unwrap()) {
        assert!(promised == 0 || traffic.received.contains(&number));
    }
    took
}

fn take_leftovers(endpoint: &mut Endpoint, peer: Peer, traffic: &mut Traffic) {
    let mut bytes = vec![0; traffic.len];
    loop {
        match endpoint.recv(Filter::ANY_TAG.from_peer(peer), &mut bytes) {
            Ok(message) => traffic.check(message, &bytes),
            failed => return assert_ne!(loss(failed), LossKind::Misbehaved),
        }
    }
}

pub fn survivor(line: &mut Line) {
    let (provider, rounds): (String, usize) = (line.hear(), line.hear());
    let mut endpoint = open(&provider);
    let mut bystander = open(&provider);
    let (_window, key) = open_window(&mut endpoint);
    // A long message, since a link may make queues for the first.
    let (near, _) = carry(&mut endpoint, &mut bystander, WINDOW);
    carry(&mut bystander, &mut endpoint, 8);
    // The heap keeps one mapping for each size of small buffer.
    let holdings = |endpoint: &mut Endpoint| {
        (6..=17).for_each(|log| drop(endpoint.alloc(1 << log)));
        Holdings::now()
    };
    let baseline = holdings(&mut endpoint);
    let mut slowest = Duration::ZERO;
    for round in 0..rounds {
        let attempt =
            std::panic::AssertUnwindSafe(|| outlive(&mut endpoint, &provider, key, round));
        let took = std::panic::catch_unwind(attempt);
        slowest = slowest.max(took.unwrap_or_else(|_| panic!("{provider}, round {round}")));
        carry(&mut endpoint, &mut bystander, SIZES[round % SIZES.len()]);
    }
    carry(&mut bystander, &mut endpoint, 8);
    endpoint
        .flush(near)
        .expect("others' deaths are not its concern");
    // There may be fewer: a mapping goes once forks have used up all of its blocks.
    let after = eventually(|| {
        endpoint.progress();
        Some(holdings(&mut endpoint)).filter(|now| {
            now.descriptors <= baseline.descriptors && now.mappings <= baseline.mappings
        })
    });
    // For reuse, the store keeps up to 4 MiB of emptied buffers, the overflow 2, and a link its own.
    // The last 1,024 losses keep their reasons too.
    assert!(
        after.heap < baseline.heap + (12 << 20),
        "{provider}: {baseline:?} grew to {after:?}"
    );
    eprintln!("{provider}: {rounds} kills, the slowest noticed in {slowest:?}; {after:?}");
}

pub fn kill_peers(rounds: usize) {
    for provider in providers() {
        Child::spawn(survivor, &[&provider, &rounds]).finish();
    }
}

pub fn window_owner(line: &mut Line) {
    let mut endpoint = open("shm");
    let (_window, key) = open_window(&mut endpoint);
    line.say(endpoint.address()).say(key);
    crate::echo::serve(&mut endpoint);
}

#[test]
fn a_loop_of_direct_operations_notices_that_its_target_is_gone() {
    let (mut endpoint, mut child) = (open("shm"), Child::spawn(window_owner, &[]));
    let peer = endpoint.peer(&child.line.hear()).unwrap();
    let lock = Target::new(peer, child.line.hear::<u64>());
    endpoint.atomic(lock, Atomic::Load::<u64>).unwrap();
    drop(child);
    let error = eventually(|| endpoint.atomic(lock, Atomic::Load::<u64>).err());
    assert_eq!(loss::<()>(Err(error)), LossKind::Exited);
}

#[test]
fn every_operation_ends_once_and_nothing_is_left() {
    let rounds = std::env::var("TAUTLINE_TEST_KILLS").map(|rounds| rounds.parse().unwrap());
    kill_peers(rounds.unwrap_or(5 * KINDS.len() * SIZES.len()));
}
