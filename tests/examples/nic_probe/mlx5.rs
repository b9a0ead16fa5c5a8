//! Random requests of every kind, the same for libmlx5's data path and for ours.

use std::collections::VecDeque;

use fastrand::Rng;
use tautline::providers::mlx5_direct::Mlx5Rings;
use tautline::providers::rdma::abi::IBV_ACCESS_REMOTE_ATOMIC;
use tautline::providers::rdma::{Channel, Nic, QueuePair};
use tautline::providers::verbs::spec::limits;
use tautline::providers::verbs::{
    Completion, End, PathInfo, Purpose, Queues, Request, Shared, WORD,
};
use tautline_transport::Frame;

use crate::{Arena, device, digest, step};

/// Two queue pairs that are joined to each other, and the first one's sender.
struct Loop<Q: Queues> {
    sender: Q::Sender,
    _pairs: [QueuePair; 2],
}

impl<Q: Queues> Loop<Q> {
    fn new(queues: &mut Q, purposes: [Purpose; 2]) -> Self {
        // SAFETY: `run` drops its loops before the queues.
        let [(ours, sender, _), (theirs, ..)] =
            purposes.map(|purpose| unsafe { queues.create(purpose) }.unwrap());
        let nic = queues.shared().nic();
        let end = |pair: &QueuePair| End::new().with_queue_pair(pair.number());
        for (one, other) in [(&ours, &theirs), (&theirs, &ours)] {
            PathInfo::offered_by(nic)
                .join(nic, one, end(one), end(other))
                .unwrap();
        }
        Self {
            sender,
            _pairs: [ours, theirs],
        }
    }
}

struct Run<Q> {
    queues: Q,
    arena: Arena,
    /// The arena at the start of the batch, which the library runs sooner than we do.
    at_first: Vec<u8>,
    rng: Rng,
    /// The digests of the messages on their way.
    expected: VecDeque<u32>,
}

pub fn run<Q: Queues>(requests: usize, longest_batch: usize) {
    let nic = Nic::open(&device("mlx5_0")).unwrap();
    let channel = Channel::new(&nic).unwrap();
    let mut run = Run {
        queues: Q::open(Shared::new(&nic, &channel).unwrap()).unwrap(),
        arena: Arena::new(&nic, IBV_ACCESS_REMOTE_ATOMIC),
        at_first: Vec::new(),
        rng: Rng::with_seed(requests as u64),
        expected: VecDeque::new(),
    };
    let kinds = [[Purpose::Messages; 2], [Purpose::RmaQp, Purpose::Target]];
    let mut loops = kinds.map(|purposes| Loop::new(&mut run.queues, purposes));
    let mut posted = 0;
    while posted < requests {
        let which = usize::from(run.rng.u8(..5) == 0);
        let batch = run.rng.usize(1..=longest_batch);
        let ends_with_ring = batch > 1 && run.rng.bool();
        if which == 1 {
            run.at_first.clear();
            run.arena.bytes(0, Arena::SIZE).append_to(&mut run.at_first);
        }
        for left in (0..batch).rev() {
            // A failure costs a queue pair, so they come only after its rings have wrapped.
            let fails = posted > requests / 20 * 19 && run.rng.u8(..20) == 0;
            let (sender, more) = (&mut loops[which].sender, left > 0 || ends_with_ring);
            if which == 0 {
                run.send(sender, fails, left == 0, more)
            } else {
                run.access(sender, fails, left, more)
            }
            step(!more);
            posted += 1;
        }
        run.queues.ring(&mut loops[which].sender);
        step(true);
        if run.take_completions() {
            loops[which] = Loop::new(&mut run.queues, kinds[which]);
            run.expected.clear();
        }
        assert!(run.expected.is_empty(), "a message did not arrive");
        if run.rng.u8(..50) == 0 {
            while channel.take_event().is_some() {
                println!("event");
                run.queues.note_event();
            }
            assert!(run.queues.arm());
            step(true);
        }
    }
    run.arena.print_digest();
}

impl<Q: Queues> Run<Q> {
    fn send(&mut self, to: &mut Q::Sender, fails: bool, is_last: bool, more: bool) {
        let (offset, immediate) = (
            self.rng.usize(..Arena::SIZE / 2),
            self.rng.u32(..).to_ne_bytes(),
        );
        if fails || self.rng.u8(..8) == 0 {
            let len = if fails {
                limits::BUFFER_SIZE + 1
            } else {
                self.length(limits::BUFFER_SIZE)
            };
            self.expected
                .push_back(digest(self.arena.bytes(offset, len)));
            // SAFETY: the arena outlives the queue pair, and a batch is shorter than its depth.
            return unsafe {
                self.queues.post(
                    to,
                    Request::Send { immediate },
                    self.arena.piece(offset, len),
                    more,
                )
            }
            .unwrap();
        }
        let len = self.rng.usize(WORD..=limits::MAX_INLINE);
        let mut bytes = Vec::new();
        self.arena.bytes(offset, len).append_to(&mut bytes);
        self.expected.push_back(digest(bytes[..].into()));
        let (word, payload) = bytes.split_first_chunk().unwrap();
        let (head, body) = payload.split_at(self.rng.usize(..=payload.len()) * self.rng.usize(..2));
        let frame = Frame {
            kind: 0,
            word: u64::from_le_bytes(*word),
            head,
            body: body.into(),
        };
        // SAFETY: it fits inline, and each batch ends with a completion.
        unsafe {
            self.queues
                .send_inline(to, immediate, frame, self.rng.bool() || is_last, more)
        }
        .unwrap();
    }

    fn access(&mut self, to: &mut Q::Sender, fails: bool, place: usize, more: bool) {
        // The library copies a short read only when polled, so those of a batch must not overlap.
        const ROOM: usize = 1024;
        let half = Arena::SIZE / 2;
        let (local, remote) = (
            place * ROOM + self.rng.usize(..ROOM / 4),
            half + self.rng.usize(..half / 16) * 8,
        );
        let (address, key) = (
            Arena::START + remote as u64,
            self.arena.region.remote_key ^ u32::from(fails),
        );
        let (first, _) = self.at_first[remote..].split_first_chunk().unwrap();
        let at_first = u64::from_ne_bytes(*first);
        let (len, operand) = (self.length(ROOM / 4 * 3), self.rng.u64(..));
        let (request, len) = match self.rng.u8(..4) {
            0 => (Request::Write { address, key }, len),
            1 => (Request::Read { address, key }, len),
            2 => (
                Request::FetchAdd {
                    address,
                    key,
                    add: operand,
                },
                8,
            ),
            _ => (
                Request::CompareSwap {
                    address,
                    key,
                    expected: at_first,
                    new: operand,
                },
                8,
            ),
        };
        // SAFETY: the arena outlives the queue pair, and a batch is shorter than its depth.
        unsafe {
            self.queues
                .post(to, request, self.arena.piece(local, len), more)
        }
        .unwrap();
    }

    /// Short lengths are likelier, since completions carry those themselves.
    fn length(&mut self, longest: usize) -> usize {
        let longest = if self.rng.bool() { longest } else { 70 };
        self.rng.usize(..=longest)
    }

    /// Prints every completion, and says whether one was a failure.
    fn take_completions(&mut self) -> bool {
        let mut has_failed = false;
        while let Some(completion) = self.queues.take() {
            let buffer = match completion {
                Completion::Received {
                    pair,
                    buffer,
                    immediate,
                    bytes,
                } => {
                    println!("received {pair} {immediate:?} {}", bytes.len());
                    assert_eq!(
                        Some(digest(bytes)),
                        self.expected.pop_front(),
                        "a message changed on its way"
                    );
                    Some(buffer)
                }
                Completion::Done { pair } => {
                    println!("done {pair}");
                    None
                }
                Completion::Failed {
                    pair,
                    buffer,
                    failure,
                } => {
                    println!("failed {pair} {failure:?} {}", buffer.is_some());
                    has_failed = true;
                    buffer
                }
            };
            // SAFETY: it is from this completion.
            buffer
                .into_iter()
                .for_each(|buffer| unsafe { self.queues.recycle(buffer) });
        }
        has_failed
    }
}

/// Posts `requests` writes of `len` bytes with no doorbell between them, for the model to object to.
pub fn misuse(requests: usize, len: usize) {
    let nic = Nic::open(&device("mlx5_0")).unwrap();
    let mut queues =
        Mlx5Rings::open(Shared::new(&nic, &Channel::new(&nic).unwrap()).unwrap()).unwrap();
    let arena = Arena::new(&nic, 0);
    let mut pair = Loop::new(&mut queues, [Purpose::RmaQp, Purpose::Target]);
    let request = Request::Write {
        address: Arena::START,
        key: arena.region.remote_key,
    };
    for _ in 0..requests {
        // SAFETY: only the model sees the ring, and it checks before it acts.
        unsafe { queues.post(&mut pair.sender, request, arena.piece(1, len), true) }.unwrap();
    }
    queues.ring(&mut pair.sender);
    step(true);
}
