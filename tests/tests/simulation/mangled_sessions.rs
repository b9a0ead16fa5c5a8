//! Sessions over two rails that fail and recover, with frames mangled below the router.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use tautline::{Endpoint, Event, Filter, Multipath, Peer, Reliable, Ticket, Transport};
use tautline_tests::endpoints::pattern;
use tautline_tests::fuzzing::{mangle, mangle_number, seeds};
use tautline_tests::simulation::{Conditions, Lossy, World, heap};
use tautline_transport::{Address, Busy, Frame, Loss, PeerId, Route, Sink, forward};

const SILENCE: Duration = Duration::from_secs(5);
/// The second rail's frames are shorter, so that a failover needs fragments.
const CABLES: [[u32; 2]; 2] = [[0, 100], [1, 101]];
/// The kinds of the router's own frames.
const ROUTER: std::ops::RangeInclusive<u8> = 0xe0..=0xe7;
/// A tag that no mangled message of an earlier session has.
const FRESH: u64 = 0xf2e5_4f2e_54f2;
/// Several times what is ever sent.
const MAX_HEAP: isize = 64 << 20;

struct Mangler {
    link: Reliable<Lossy>,
    rng: Rng,
    /// One of the router's frames in so many is mangled. The engine's are many more, and mostly spared.
    odds: u32,
    is_on: Arc<AtomicBool>,
}

impl Transport for Mangler {
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let rng = &mut self.rng;
        let odds = self.odds * if ROUTER.contains(&frame.kind) { 1 } else { 16 };
        if !self.is_on.load(Relaxed) || rng.u32(..odds) > 0 {
            return self.link.try_send(to, frame, more);
        }
        let (mut kind, mut word, mut bytes) = (frame.kind, frame.word, frame.head.to_vec());
        frame.body.append_to(&mut bytes);
        if rng.bool() {
            self.link.try_send(to, frame, more)?;
        }
        for _ in 0..rng.u8(..3) {
            match rng.u8(..3) {
                0 => kind = rng.u8(ROUTER),
                1 => word = mangle_number(rng, word),
                _ => mangle(rng, &mut bytes),
            }
        }
        bytes.truncate(self.link.route(to).max_frame);
        if kind != Frame::STREAM || !bytes.is_empty() {
            let (head, body) = (&[][..], bytes.as_slice().into());
            let _ = self.link.try_send(
                to,
                Frame {
                    kind,
                    word,
                    head,
                    body,
                },
                more,
            );
        }
        Ok(())
    }

    fn reaches(&self, address: &Address) -> bool {
        self.link.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.link.connect(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.link.disconnect(peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        self.link.route(peer)
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.link.poll(sink)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.link.is_flushed(peer)
    }

    fn flush(&mut self) {
        self.link.flush();
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        self.link.tick(now, sink);
    }
}

impl tautline_transport::Wait for Mangler {
    forward!(Wait, { .link });
}

tautline_transport::no_rma!(Mangler);

struct Pair {
    world: World,
    ends: [Endpoint<Multipath<Mangler>>; 2],
    /// Operations that have not ended.
    pending: usize,
}

impl Pair {
    fn peer_of(&mut self, end: usize) -> Peer {
        let address = self.ends[1 - end].address();
        self.ends[end].peer(&address).unwrap()
    }

    fn post(&mut self, from: usize, tag: u64, len: usize) -> [Ticket; 2] {
        let (receiver, sender) = (self.peer_of(from), self.peer_of(1 - from));
        let filter = Filter::tag(tag).from_peer(sender);
        [
            self.ends[from].post_send(receiver, tag, pattern(tag, len)),
            self.ends[1 - from].post_recv(filter, vec![0; len]),
        ]
    }

    fn run(&mut self, time: Duration) {
        let until = self.world.now() + time;
        while self.world.now() < until {
            self.world.step();
            for end in &mut self.ends {
                while let Some(event) = end.try_next_event() {
                    self.pending -= usize::from(matches!(event, Event::Done { .. }));
                }
            }
        }
    }

    fn part(&mut self) {
        for end in 0..2 {
            let peer = self.peer_of(end);
            self.ends[end].abort(peer);
        }
    }
}

fn play(seed: u64) {
    let (mut rng, held) = (Rng::with_seed(seed), heap::held());
    let conditions = Conditions {
        max_body: 8000,
        ..Conditions::default()
    };
    let (world, is_on) = (
        World::new(seed, conditions),
        Arc::new(AtomicBool::new(true)),
    );
    let odds = 1 << rng.u32(1..7);
    let ends = CABLES.map(|cables| {
        world.start_multipath_over(&cables, SILENCE, |link| Mangler {
            link,
            rng: rng.fork(),
            odds,
            is_on: Arc::clone(&is_on),
        })
    });
    let mut pair = Pair {
        world,
        ends,
        pending: 0,
    };
    for _ in 0..30 {
        let from = rng.usize(..2);
        let len = rng.choice([0, 8, 7000, 7000, 30_000, 400_000]).unwrap();
        for (ticket, end) in pair.post(from, 1, len).into_iter().zip([from, 1 - from]) {
            pair.ends[end].enqueue(ticket, 0);
            pair.pending += 1;
        }
        if rng.u8(..8) == 0 {
            let cable = rng.choice(CABLES.as_flattened()).unwrap();
            pair.world.partition(*cable, Duration::from_secs(1));
        }
        pair.run(Duration::from_micros(1 << rng.u32(..20)));
        assert!(heap::held() - held < MAX_HEAP);
    }

    is_on.store(false, Relaxed);
    pair.run(Duration::from_secs(1));
    pair.part();
    pair.run(SILENCE);
    assert_eq!(pair.pending, 0, "an operation outlasts its peer");
    let [_, receive] = pair.post(0, FRESH, 300_000);
    pair.run(Duration::from_secs(1));
    let received = pair.ends[1].test(receive).expect("they cannot meet again");
    received.result.unwrap();
    assert!(received.buffer.into_vec() == pattern(FRESH, 300_000));
}

#[test]
fn mangled_frames_end_a_session_at_worst_and_the_next_one_works() {
    for seed in seeds(0..40) {
        assert!(
            std::panic::catch_unwind(|| play(seed)).is_ok(),
            "seed {seed}"
        );
    }
}
