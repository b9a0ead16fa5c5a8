//! Two engines do random things to each other over a wire in memory, which may mangle frames.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tautline::providers::tcp::spec::SPEC;
use tautline::{
    Access, Address, Atomic, Buffer, Config, Endpoint, Error, Event, Filter, Label, Level, Loss,
    LossKind, Peer, Piece, SharedBuffer, Target, Ticket, Transport, Wait,
};
use tautline_hw::shared::DestBuf;
use tautline_tests::endpoints::{loss, pattern};
use tautline_tests::fuzzing::{mangle, seeds};
use tautline_transport::os::Clock;
use tautline_transport::{
    Arm, Busy, Frame, Identity, Mr, OneSided, PeerId, Plan, RemoteKey, Route, Sink, Started,
};

const LENS: [usize; 7] = [0, 8, 120, 300, 1000, 1001, 40_000];
const WINDOW: usize = 40_000;
/// Bytes on each side of a window, which nothing may touch.
const GUARD: usize = 64;
/// What a borrowed buffer holds once it has been given back.
const RETURNED: u8 = 0xee;

thread_local! {
    /// So many calls of the wires from now, one panics.
    static FUSE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// The payload of a panic that the test itself has caused.
struct Planted;

fn burn_fuse() {
    if FUSE.replace(FUSE.get().and_then(|left| left.checked_sub(1))) == Some(0) {
        resume_unwind(Box::new(Planted));
    }
}

type Queue = Arc<Mutex<VecDeque<(u8, u64, Vec<u8>)>>>;

struct Wire {
    outgoing: Queue,
    incoming: Queue,
    /// One frame in so many is mangled, or none.
    mangling: Option<u32>,
    peer: Option<PeerId>,
    /// Copies that a pretended device will turn down later.
    copies: Vec<u64>,
    rng: Rng,
}

impl Wire {
    fn mangle(&mut self) {
        let (mut queue, rng) = (self.outgoing.lock().unwrap(), &mut self.rng);
        let (mut kind, mut word, mut bytes) = queue.pop_back().unwrap();
        match rng.u8(..8) {
            0 => return,
            1 => queue.push_back((kind, word, bytes.clone())),
            2 => {
                kind = rng
                    .choice([0x80..=0x9f, 0xc0..=0xc3])
                    .map_or(0, |kinds| rng.u8(kinds))
            }
            3 => kind ^= 1 << rng.u8(..8),
            4 => word ^= rng.choice([1, 2, 3, 1 << 32, u64::MAX]).unwrap(),
            5 if rng.bool() => bytes.resize(rng.usize(..60), 0),
            5 | 6 => mangle(rng, &mut bytes),
            _ => {
                let values = [0, 1, 999, 40_001, u64::MAX, u64::MAX / 2, rng.u64(..)];
                if let Some(field) = bytes.as_chunks_mut().0.get_mut(rng.usize(..4)) {
                    *field = rng.choice(values).unwrap().to_le_bytes();
                }
            }
        }
        queue.push_back((kind, word, bytes));
    }
}

impl Transport for Wire {
    fn reaches(&self, _: &Address) -> bool {
        true
    }

    fn connect(&mut self, peer: PeerId, _: &Address, _: &Address) -> Result<(), Loss> {
        self.peer = Some(peer);
        Ok(())
    }

    fn disconnect(&mut self, _: PeerId) {
        self.peer = None;
        self.copies.clear();
    }

    fn route(&self, _: PeerId) -> Route {
        Route {
            has_late_writes: false,
            reaches_gpu: false,
            spec: &SPEC,
            device: String::new(),
            mode: "",
            max_frame: Frame::MIN_CAPACITY,
            max_stream_frame: 700,
            max_eager: 1000,
            max_copy: 9000,
        }
    }

    fn try_send(&mut self, _: PeerId, frame: Frame<'_>, _: bool) -> Result<(), Busy> {
        burn_fuse();
        assert!(frame.kind != Frame::STREAM || !frame.body.is_empty());
        if self.outgoing.lock().unwrap().len() >= 12 {
            return Err(Busy);
        }
        let mut bytes = frame.head.to_vec();
        frame.body.append_to(&mut bytes);
        assert!(!bytes.ends_with(&[RETURNED; 8]), "returned bytes were sent");
        self.outgoing
            .lock()
            .unwrap()
            .push_back((frame.kind, frame.word, bytes));
        if self.mangling.is_some_and(|odds| self.rng.u32(..odds) == 0) {
            self.mangle();
        }
        Ok(())
    }

    fn flush(&mut self) {
        burn_fuse();
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        burn_fuse();
        let mut queue = self.incoming.lock().unwrap();
        let count = queue.len().min(self.rng.usize(1..12));
        for (kind, word, bytes) in queue.drain(..count) {
            if let Some(peer) = self.peer {
                sink.frame(peer, kind, word, bytes.as_slice().into());
            }
        }
        let copy = self.copies.pop();
        copy.inspect(|token| sink.finished(*token, Started::Refused));
        count > 0 || copy.is_some()
    }

    fn is_flushed(&mut self, _: PeerId) -> bool {
        true
    }
}

impl tautline_transport::Bulk for Wire {
    fn is_better_offered(&mut self, _: PeerId, _: usize) -> bool {
        self.rng.bool()
    }

    fn plan(
        &mut self,
        _: PeerId,
        _: Option<RemoteKey>,
        _: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        Plan {
            pull: self.rng.choice([0, len / 2, len]).unwrap(),
            push: self.rng.bool(),
            hint: 0,
        }
    }
}

// SAFETY: it never touches registered memory.
unsafe impl tautline_transport::Memory for Wire {
    unsafe fn register_mr(&mut self, _: PeerId, _: DestBuf<'_>, _: Access) -> Option<Mr> {
        burn_fuse();
        self.rng.bool().then(|| Mr {
            link: 0,
            handle: 0,
            remote: RemoteKey::default(),
        })
    }

    fn deregister_mr(&mut self, _: Mr, _: bool) {}
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Send,
    Receive,
    OneSided,
}

struct Side {
    endpoint: Endpoint<Wire>,
    peer: Peer,
    guarded: SharedBuffer,
    key: u64,
    started: u64,
    pending: HashMap<u64, (Role, usize, Ticket)>,
    sent: Vec<u64>,
    received: Vec<u64>,
    honest: bool,
}

impl Side {
    fn start(&mut self, rng: &mut Rng, role: Role, key: u64) {
        let (number, len) = (self.started, rng.choice(LENS).unwrap());
        let bytes = pattern(number, len);
        let buffer = match rng.bool() {
            true => Buffer::Vec(bytes),
            false => Buffer::Pieces(bytes.chunks(len / 3 + 1).map(Vec::from).collect()),
        };
        let level = rng
            .choice([Level::Local, Level::Delivered, Level::Matched])
            .unwrap();
        let at = Target::new(self.peer, key).at(rng.choice([0, 0, 8, 39_999]).unwrap());
        let pieces = Piece {
            local: 0,
            remote: 1,
            len: len / 20,
        }
        .strided(rng.usize(..20), len / 20, rng.u64(..2100));
        let endpoint = &mut self.endpoint;
        let (ticket, len) = match (role, rng.u8(..6)) {
            (Role::Send, _) => {
                let label = Label::tag(number % 3).with_data(number).until(level);
                (endpoint.post_send(self.peer, label, buffer), len)
            }
            (Role::Receive, _) => {
                let filter = rng
                    .choice([Filter::ANY_TAG, Filter::tag(number % 3)])
                    .unwrap();
                let filter = filter.from_peer(self.peer);
                let claim = rng
                    .bool()
                    .then(|| endpoint.try_claim(filter).ok()?)
                    .flatten();
                endpoint.progress();
                match claim {
                    Some(claim) => (endpoint.post_claimed(claim, buffer), len),
                    None => (endpoint.post_recv(filter, buffer), len),
                }
            }
            (_, 0) => (endpoint.post_put(at, buffer), len),
            (_, 1) => (
                endpoint.post_put_notify(at, buffer, Label::notice(0).until(level)),
                len,
            ),
            (_, 2) => (endpoint.post_get(at, buffer), len),
            (_, 3) => (
                endpoint.post_put_pieces(at, buffer.into_vec(), pieces, None),
                len,
            ),
            (_, 4) => (
                endpoint.post_get_pieces(at, buffer.into_vec(), pieces, None),
                len,
            ),
            _ => (endpoint.post_atomic(at, Atomic::Add(1u64)), 0),
        };
        endpoint.enqueue(ticket, number);
        self.pending.insert(number, (role, len, ticket));
        self.started += 1;
    }

    /// Lends buffers to a scope that an error or a panic ends early, and gives them back.
    fn lend(&mut self, rng: &mut Rng, other: &mut Side) -> [Vec<u8>; 4] {
        let mut buffers = [(); 4].map(|()| pattern(0, rng.choice(LENS).unwrap()));
        let [sent, received, put, got] = &mut buffers;
        let (peer, at) = (self.peer, Target::new(self.peer, other.key));
        FUSE.set(rng.bool().then(|| rng.u32(..30)));
        let scope = AssertUnwindSafe(|| {
            self.endpoint.scope::<()>(|scope| {
                let operations = [
                    scope.send(peer, rng.u64(..3), sent),
                    scope.recv(Filter::ANY_TAG, received),
                    scope.put(at, put),
                    scope.get(at, got),
                ];
                for _ in 0..rng.u8(..8) {
                    let fuse = FUSE.take();
                    other.collect();
                    FUSE.set(fuse);
                    let _ = scope.wait(rng.choice(operations).unwrap());
                }
                if rng.bool() {
                    FUSE.set(Some(0));
                    burn_fuse();
                }
                Err(Error::Cancelled)
            })
        });
        if let Err(panic) = catch_unwind(scope) {
            assert!(panic.is::<Planted>());
        }
        FUSE.take();
        buffers.iter_mut().for_each(|bytes| bytes.fill(RETURNED));
        buffers
    }

    fn collect(&mut self) {
        while let Some(event) = self.endpoint.try_next_event() {
            let (number, completion) = match event {
                Event::Done {
                    context,
                    completion,
                } => (context, completion),
                _ if !self.honest => continue,
                event => panic!("{event:?}"),
            };
            let (role, len, _) = self.pending.remove(&number).expect("it ended twice");
            let bytes = completion.buffer.into_vec();
            assert_eq!(bytes.len(), len);
            assert!(role != Role::Send || bytes == pattern(number, len));
            match (role, completion.result) {
                _ if !self.honest => {}
                (Role::Send, Ok(_)) => self.sent.push(number),
                (Role::Receive, Ok(message) | Err(Error::Truncated { message, .. })) => {
                    let (number, len) = (message.data.unwrap(), message.len.min(len));
                    assert!(bytes[..len] == pattern(number, len));
                    self.received.push(number);
                }
                (_, Ok(_) | Err(Error::Cancelled | Error::Denied(_) | Error::Withdrawn)) => {}
                (_, Err(error)) => panic!("{error}"),
            }
        }
    }

    fn is_sending(&self) -> bool {
        self.pending
            .values()
            .any(|(role, ..)| *role != Role::Receive)
    }
}

fn pair(rng: &mut Rng, mangling: Option<u32>) -> ([Side; 2], [Queue; 2]) {
    let queues = [Queue::default(), Queue::default()];
    let address = |id| {
        Address::new(Identity {
            id,
            secret: 0,
            host: [0; 6],
        })
    };
    let config = Config::new().wait(Wait::Spin).timeout(Duration::ZERO);
    let sides = [0, 1].map(|side| {
        let wire = Wire {
            outgoing: queues[side].clone(),
            incoming: queues[1 - side].clone(),
            mangling,
            peer: None,
            copies: Vec::new(),
            rng: rng.fork(),
        };
        let mut endpoint = Endpoint::over(
            wire,
            address(side as u64),
            &config,
            Clock::simulated(|| Duration::ZERO),
        )
        .unwrap();
        let peer = endpoint.peer(&address(1 - side as u64)).unwrap();
        endpoint.route(peer).unwrap();
        let guarded = endpoint.alloc(WINDOW + 2 * GUARD).unwrap();
        let key = endpoint.register(&guarded.slice(GUARD..GUARD + WINDOW), Access::ReadWrite);
        Side {
            endpoint,
            peer,
            guarded,
            key: key.into(),
            started: 0,
            pending: HashMap::new(),
            sent: Vec::new(),
            received: Vec::new(),
            honest: mangling.is_none(),
        }
    });
    (sides, queues)
}

fn play(seed: u64, mangling: Option<u32>) {
    let mut rng = Rng::with_seed(seed);
    let (mut sides, _) = pair(&mut rng, mangling);
    for _ in 0..300 {
        rng.shuffle(&mut sides);
        let [side, other] = &mut sides;
        match rng.u8(..24) {
            0..2 => side.start(&mut rng, Role::Send, 0),
            2..4 => side.start(&mut rng, Role::Receive, 0),
            4 => side.start(&mut rng, Role::OneSided, other.key),
            5 => {
                let recent = side.started.wrapping_sub(rng.u64(1..6));
                side.pending
                    .get(&recent)
                    .map(|op| side.endpoint.cancel(op.2));
            }
            6 if rng.u8(..30) == 0 => drop(side.endpoint.revoke(side.key.into())),
            _ => side.collect(),
        }
    }
    if mangling.is_none() {
        settle(&mut sides, &mut rng);
    }
    for mut side in sides {
        side.honest = false;
        let _ = side.endpoint.disconnect(side.peer);
        side.collect();
        assert!(side.pending.is_empty(), "an operation outlasts its peer");
        let bytes = side.guarded.to_vec();
        assert_eq!([&bytes[..GUARD], &bytes[GUARD + WINDOW..]], [[0; GUARD]; 2]);
    }
}

/// Receives all that is left: exactly the messages whose sends succeeded must have arrived.
fn settle(sides: &mut [Side; 2], rng: &mut Rng) {
    let mut quiet = 0;
    for round in 0.. {
        assert!(round < 100_000, "the two are stuck");
        sides.reverse();
        let [side, other] = sides;
        if side.endpoint.try_probe(Filter::ANY_TAG).unwrap().is_some() {
            side.start(rng, Role::Receive, 0);
        }
        if let Some(claim) = side.endpoint.try_claim(Filter::notice(0)).unwrap() {
            side.endpoint.discard_claimed(claim);
        }
        side.collect();
        let behind = side.received.len() < other.sent.len();
        quiet = if side.is_sending() || behind {
            0
        } else {
            quiet + 1
        };
        if quiet == 20 {
            break;
        }
    }
    for _ in 0..2 {
        sides.reverse();
        sides[0].sent.sort_unstable();
        sides[1].received.sort_unstable();
        assert_eq!(sides[0].sent, sides[1].received);
    }
}

pub fn play_all(count: u64, mangling: Option<u32>) {
    for seed in seeds(0..count) {
        let played = catch_unwind(|| play(seed, mangling));
        assert!(played.is_ok(), "seed {seed}, mangling {mangling:?}");
    }
}

#[test]
fn random_operations_and_cancellations_lose_and_repeat_nothing() {
    play_all(150, None);
}

#[test]
fn borrowed_memory_is_let_go_whatever_panics_and_whatever_the_peer_says() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (mut sides, _) = pair(&mut rng, Some([40, u32::MAX][seed as usize % 2]));
        let mut returned = Vec::new();
        for _ in 0..60 {
            rng.shuffle(&mut sides);
            let [side, other] = &mut sides;
            match rng.u8(..8) {
                0 => side.start(&mut rng, Role::Send, 0),
                1 => side.start(&mut rng, Role::Receive, 0),
                2 => returned.extend(side.lend(&mut rng, other)),
                // These are for the sanitizer to watch.
                3 => drop(side.lend(&mut rng, other)),
                _ => side.collect(),
            }
        }
        for mut side in sides {
            let _ = side.endpoint.disconnect(side.peer);
        }
        let is_intact = |bytes: &Vec<u8>| *bytes == vec![RETURNED; bytes.len()];
        assert!(returned.iter().all(is_intact));
    }
}

#[test]
fn a_reply_in_the_middle_of_a_put_ends_the_connection() {
    const PUT: u8 = 0x8b;
    const REPLY: u8 = 0x8e;
    let ([mut side, _other], queues) = pair(&mut Rng::with_seed(0), None);
    let label = Label::tag(0).until(Level::Matched);
    let at = Target::new(side.peer, 0);
    let put = side.endpoint.post_put_notify(at, vec![0; WINDOW], label);
    let frames = std::mem::take(&mut *queues[0].lock().unwrap());
    let &(_, word, _) = frames.iter().find(|frame| frame.0 == PUT).unwrap();
    queues[1]
        .lock()
        .unwrap()
        .push_back((REPLY, word, vec![0; 9]));
    let done = side.endpoint.test(put).unwrap();
    assert_eq!(loss(done.result), LossKind::Misbehaved);
}

#[test]
fn mangled_frames_cause_nothing_worse_than_a_lost_peer() {
    play_all(300, Some(15));
    play_all(150, Some(150));
}

impl tautline_transport::Wait for Wire {
    fn wait_fds(&self) -> Vec<std::os::fd::BorrowedFd<'_>> {
        Vec::new()
    }

    fn arm(&mut self) -> Arm {
        Arm::Ready
    }
}

// SAFETY: it never touches an operation's memory.
unsafe impl tautline_transport::Rma for Wire {
    unsafe fn one_sided(
        &mut self,
        _: &PeerId,
        _: RemoteKey,
        _: u64,
        _: OneSided<'_>,
        token: u64,
    ) -> Started {
        burn_fuse();
        let outcomes = [Started::Pending, Started::Busy, Started::Unsupported];
        let outcome = self.rng.choice(outcomes).unwrap();
        self.copies
            .extend((outcome == Started::Pending).then_some(token));
        outcome
    }
}
