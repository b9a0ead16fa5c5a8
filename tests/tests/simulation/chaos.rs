//! Random traffic through random faults. `TAUTLINE_SEEDS=17..18` runs one seed again.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::panic::catch_unwind;
use std::time::Duration;

use fastrand::Rng;
use tautline::{Address, Error, Event, Filter, LossKind, Peer, Ticket};
use tautline_tests::fuzzing::seeds;
use tautline_tests::simulation::{Conditions, Node, Tally, Wire, World, heap};

const SEEDS: Range<u64> = 0..3000;
/// No fault lasts this long, so nobody may be found unreachable.
const SILENCE: Duration = Duration::from_secs(60);
const DEADLINE: Duration = Duration::from_secs(50);
/// The longest message, in packets. It is past the eager limit.
const LONGEST: usize = 30;
/// What a whole run may have on the heap.
const MAX_HEAP: isize = 2 << 20;

/// What one endpoint has sent another. A message's tag names both its sender and its place.
#[derive(Debug, Default)]
struct Stream {
    lengths: Vec<usize>,
    /// The place after the last message received.
    next: usize,
    received: usize,
    /// How many must arrive even if the sender dies, since a flush has returned.
    flushed: usize,
}

struct Process<const RELIABLE: bool, const CHECKED: bool> {
    /// Its place in the order of starts.
    number: usize,
    node: Node<Wire<RELIABLE, CHECKED>>,
    peers: BTreeMap<usize, Peer>,
    receives: VecDeque<Ticket>,
    /// Until then it does not poll. Unless it is stopped, it makes progress in the background.
    away_until: Duration,
    is_stopped: bool,
    /// It exits as soon as it has flushed everything.
    is_leaving: bool,
}

struct Run<const RELIABLE: bool, const CHECKED: bool> {
    world: World,
    rng: Rng,
    max_body: usize,
    hosts: Vec<Option<Process<RELIABLE, CHECKED>>>,
    /// By process: its address, and whether it is alive.
    started: Vec<(Address, bool)>,
    streams: BTreeMap<(usize, usize), Stream>,
    unfinished_sends: BTreeMap<usize, usize>,
}

fn content(tag: u64, len: usize) -> Vec<u8> {
    // A period that no packet length is a multiple of shows up a misplaced piece.
    let mut period = [0; 251];
    Rng::with_seed(tag).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn conditions(rng: &mut Rng) -> Conditions {
    let mut chance = |most: f32| f32::from(rng.bool()) * rng.f32() * most;
    Conditions {
        loss: chance(0.3),
        duplication: chance(0.2),
        corruption: chance(0.1),
        refusal: chance(0.2),
        max_body: [128, 200, 1452][rng.usize(..3)],
        delay: Duration::from_micros(1 << rng.u32(..12)),
        jitter: Duration::from_micros(u64::from(rng.bool()) << rng.u32(..11)),
        buffer: 4096 << rng.u32(..8),
        ..Conditions::default()
    }
}

impl<const RELIABLE: bool, const CHECKED: bool> Run<RELIABLE, CHECKED> {
    fn start(&mut self, host: usize) {
        let mut node = self.world.start(host as u32, SILENCE);
        let room = LONGEST * self.max_body;
        let post = |_| node.endpoint.post_recv(Filter::ANY_TAG, vec![0; room]);
        let receives = (0..self.rng.usize(1..4)).map(post).collect();
        self.started.push((node.endpoint.address(), true));
        self.hosts[host] = Some(Process {
            number: self.started.len() - 1,
            node,
            peers: BTreeMap::new(),
            receives,
            away_until: Duration::ZERO,
            is_stopped: false,
            is_leaving: false,
        });
    }

    /// Without `says_goodbye`, as by SIGKILL.
    fn end(&mut self, host: usize, says_goodbye: bool) {
        if !says_goodbye {
            self.world.kill(host as u32);
        }
        if let Some(process) = self.hosts[host].take() {
            self.started[process.number].1 = false;
        }
        self.world.kill(host as u32);
    }

    fn send(&mut self, host: usize) {
        let to = self.rng.usize(..self.started.len());
        let Some(process) = &mut self.hosts[host] else {
            return;
        };
        if process.is_leaving || process.number == to || process.away_until > self.world.now() {
            return;
        }
        let endpoint = &mut process.node.endpoint;
        let add = || endpoint.peer(&self.started[to].0).unwrap();
        let peer = *process.peers.entry(to).or_insert_with(add);
        let stream = self.streams.entry((process.number, to)).or_default();
        for _ in 0..self.rng.usize(1..4) {
            let longest = [16, 2 * self.max_body, LONGEST * self.max_body];
            let longest = longest[self.rng.usize(..7) / 3];
            let len = self.rng.usize(..=longest);
            let tag = (process.number << 32 | stream.lengths.len()) as u64;
            stream.lengths.push(len);
            let ticket = endpoint.post_send(peer, tag, content(tag, len));
            endpoint.enqueue(ticket, to as u64);
            *self.unfinished_sends.entry(process.number).or_default() += 1;
        }
    }

    fn act(&mut self) {
        let host = self.rng.usize(..self.hosts.len());
        let time = Duration::from_micros(1 << self.rng.u32(6..20));
        match (self.rng.u8(..24), &mut self.hosts[host]) {
            (_, None) => self.start(host),
            (0, _) => self.world.partition(host as u32, time),
            (1, _) => self.end(host, false),
            (2, Some(process)) => process.is_leaving = true,
            (3 | 4, Some(process)) => {
                process.away_until = self.world.now() + time;
                process.is_stopped = self.rng.bool();
            }
            _ => self.send(host),
        }
    }

    fn poll(&mut self, host: usize) {
        let Some(process) = &mut self.hosts[host] else {
            return;
        };
        if process.away_until > self.world.now() {
            if !process.is_stopped {
                process.node.endpoint.progress();
            }
            return;
        }
        let (own, endpoint) = (process.number, &mut process.node.endpoint);
        let is_dead = |id| {
            let mut started = self.started.iter();
            started.any(|(address, is_alive)| address.identity().id == id && !is_alive)
        };
        while let Some(event) = endpoint.try_next_event() {
            match event {
                Event::Done {
                    context,
                    completion,
                } => {
                    *self.unfinished_sends.entry(own).or_default() -= 1;
                    let is_alive = self.started[context as usize].1;
                    assert!(completion.result.is_ok() || !is_alive, "{completion:?}");
                }
                Event::Gone(gone) => {
                    assert!(is_dead(gone.id), "a live peer {}", gone.loss);
                    assert_eq!(gone.loss.kind, LossKind::Exited, "{gone}");
                }
                _ => {}
            }
        }
        while let Some(completion) = endpoint.test(process.receives[0]) {
            let buffer = completion.buffer.into_vec();
            match completion.result {
                Ok(message) => {
                    let (from, place) = (message.tag as usize >> 32, message.tag as u32 as usize);
                    let stream = self.streams.get_mut(&(from, own)).expect("it was sent");
                    // A dead sender's long message fails, and its later short ones still come.
                    let may_skip = !self.started[from].1 && stream.next >= stream.flushed;
                    assert!(place == stream.next || (may_skip && place > stream.next));
                    let expected = content(message.tag, stream.lengths[place]);
                    assert!(buffer[..message.len] == expected, "message {place} differs");
                    (stream.next, stream.received) = (place + 1, stream.received + 1);
                }
                Err(Error::PeerGone(gone)) => assert!(is_dead(gone.id), "{gone}"),
                Err(error) => panic!("{error}"),
            }
            process.receives.pop_front();
            let ticket = endpoint.post_recv(Filter::ANY_TAG, buffer);
            process.receives.push_back(ticket);
        }
        let is_idle = self
            .unfinished_sends
            .get(&own)
            .is_none_or(|count| *count == 0);
        // A flush that times out is slow, so try only now and then.
        if process.is_leaving && is_idle && self.rng.u8(..8) == 0 {
            for (&to, &peer) in &process.peers {
                match endpoint.flush(peer) {
                    Ok(()) => {
                        let stream = self.streams.entry((own, to)).or_default();
                        stream.flushed = stream.lengths.len();
                    }
                    Err(Error::TimedOut(_)) => return,
                    Err(_) => {}
                }
            }
            let says_goodbye = self.rng.bool();
            self.end(host, says_goodbye);
        }
    }

    fn step(&mut self) {
        self.world.step();
        (0..self.hosts.len()).for_each(|host| self.poll(host));
    }

    fn is_done(&self) -> bool {
        let is_alive = |process: usize| self.started[process].1;
        let has_arrived = |(&(from, to), stream): (&(usize, usize), &Stream)| {
            let owed = if is_alive(from) {
                stream.lengths.len()
            } else {
                stream.flushed
            };
            !is_alive(to) || stream.received >= owed
        };
        let mut sends = self.unfinished_sends.iter();
        self.streams.iter().all(has_arrived)
            && sends.all(|(&process, &count)| count == 0 || !is_alive(process))
            && self
                .hosts
                .iter()
                .flatten()
                .all(|process| !process.is_leaving)
    }

    fn go(seed: u64) -> Tally {
        let heap_before = heap::held();
        let mut rng = Rng::with_seed(seed);
        let conditions = conditions(&mut rng);
        let mut run = Self {
            world: World::new(rng.u64(..), conditions),
            max_body: conditions.max_body,
            hosts: (0..rng.usize(2..4)).map(|_| None).collect(),
            rng,
            started: Vec::new(),
            streams: BTreeMap::new(),
            unfinished_sends: BTreeMap::new(),
        };
        (0..run.hosts.len()).for_each(|host| run.start(host));
        for _ in 0..run.rng.usize(4..16) {
            run.act();
            (0..run.rng.usize(..8)).for_each(|_| run.step());
        }
        while !run.is_done() {
            run.step();
            assert!(
                run.world.now() < DEADLINE,
                "{conditions:?}: {:?}",
                run.streams
            );
            assert!(heap::held() - heap_before < MAX_HEAP);
        }
        run.world.tally()
    }
}

fn run_seed(seed: u64) -> Tally {
    let run = match seed % 4 {
        0 => Run::<true, true>::go,
        1 => Run::<false, true>::go,
        _ => Run::<false, false>::go,
    };
    catch_unwind(|| run(seed)).unwrap_or_else(|_| {
        panic!(
            "seed {seed} failed; run it again with TAUTLINE_SEEDS={seed}..{}",
            seed + 1
        )
    })
}

#[test]
fn every_message_arrives_once_and_in_order() {
    let seeds = seeds(SEEDS);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for first in 0..threads {
            let share = seeds.clone().skip(first).step_by(threads);
            scope.spawn(|| share.map(run_seed).for_each(drop));
        }
    });
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..20 {
        assert_eq!(run_seed(seed), run_seed(seed));
    }
}
