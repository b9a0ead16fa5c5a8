//! The conformance suite and the benchmark's verification catch providers that misbehave.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use tautline::bench::{self, Bench, Test, Traffic};
use tautline::conformance::{Options, Summary, Verdict, run_in_threads};
use tautline::providers::tcp::Tcp;
use tautline::select::Request;
use tautline::{Address, Caps, Config, Endpoint, Filter, Loss, Transport};
use tautline_tests::endpoints::{eventually, pattern};
use tautline_transport::{
    Busy, Described, Driver, Frame, LinkCounters, OpenError, PeerId, Route, Setup, Sink,
};

/// Only guards against hangs.
const PATIENT: Duration = Duration::from_secs(60);
/// For runs that are bound to stall.
const BRIEF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
enum Vice {
    None,
    /// Flips one bit in the middle of each frame with at least so many bytes.
    Corrupt(usize),
    /// These two pick on one frame, by its number.
    Drop(u32),
    Duplicate(u32),
    /// Lets the next frame overtake each that has this tag.
    Reorder(u64),
    /// Panics at the first frame.
    Panic,
}

thread_local!(static VICE: Cell<Vice> = const { Cell::new(Vice::None) });

/// TCP with a vice. It queues what it takes, so that a vice never has to wait for room.
struct Faulty {
    link: Tcp,
    vice: Vice,
    frames: u32,
    queue: VecDeque<(PeerId, u8, u64, Vec<u8>)>,
    held: Option<(PeerId, u8, u64, Vec<u8>)>,
    /// The last frame's.
    word: u64,
}

impl Driver for Faulty {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        Ok(Self {
            link: Tcp::open(setup)?,
            vice: VICE.get(),
            frames: 0,
            queue: Default::default(),
            held: None,
            word: 0,
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.link.iface_address()
    }

    fn missing_caps(&self) -> Caps {
        Caps::WAIT_FD
    }
}

tautline_transport::no_rma!(Faulty);

impl tautline_transport::Wait for Faulty {
    tautline_transport::forward!(Wait, {.link});
}

impl Transport for Faulty {
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, _more: bool) -> Result<(), Busy> {
        if !self.queue.is_empty() {
            return Err(Busy);
        }
        let mut bytes = vec![0; frame.payload_len()];
        frame.copy_to(bytes.as_mut_slice().into());
        self.frames += 1;
        let previous = std::mem::replace(&mut self.word, frame.word);
        let mut copy = (to, frame.kind, frame.word, bytes);
        match self.vice {
            Vice::Corrupt(least) if copy.3.len() >= least => {
                copy.3[frame.payload_len() / 2] ^= 1;
                self.queue.push_back(copy);
            }
            Vice::Panic if self.frames == 1 => panic!("a bug in the provider"),
            Vice::Drop(at) if at == self.frames => {}
            Vice::Duplicate(at) if at == self.frames => self.queue.extend([copy.clone(), copy]),
            // Only in a run of tags: other frames' words are ids, which vary with timing.
            Vice::Reorder(tag) if (previous, frame.word) == (tag - 1, tag) => {
                self.held = Some(copy);
            }
            _ => self
                .queue
                .extend([copy].into_iter().chain(self.held.take())),
        }
        self.flush();
        Ok(())
    }

    fn flush(&mut self) {
        while let Some((to, kind, word, bytes)) = self.queue.front() {
            let frame = Frame {
                kind: *kind,
                word: *word,
                head: &[],
                body: bytes.as_slice().into(),
            };
            if self.link.try_send(*to, frame, false).is_err() {
                return;
            }
            self.queue.pop_front();
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (moved, waiting) = (self.link.poll(sink), self.queue.len());
        self.queue.extend(self.held.take());
        self.flush();
        moved || self.queue.len() < waiting
    }

    fn has_backlog(&self, peer: PeerId) -> bool {
        !self.queue.is_empty() || self.link.has_backlog(peer)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.queue.is_empty() && self.link.is_flushed(peer)
    }

    fn disconnect(&mut self, peer: PeerId) {
        (self.queue, self.held) = Default::default();
        self.link.disconnect(peer);
    }

    fn reaches(&self, address: &Address) -> bool {
        self.link.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.link.connect(peer, address, own)
    }

    fn route(&self, peer: PeerId) -> Route {
        self.link.route(peer)
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        self.link.tick(now, sink);
    }

    fn counters(&self) -> LinkCounters {
        self.link.counters()
    }
}

fn config() -> Config {
    let request = Request::new().device("lo");
    Config::new().request(request).timeout(PATIENT)
}

fn open(config: &Config, vice: Vice) -> tautline::Result<Endpoint<Faulty>> {
    VICE.set(vice);
    config.open_as(Tcp::SPEC)
}

fn options(timeout: Duration) -> Options {
    Options::default().quick(true).timeout(timeout)
}

fn check(vice: Vice, timeout: Duration) -> Summary {
    run_in_threads(&config(), |config| open(config, vice), options(timeout)).unwrap()
}

#[track_caller]
fn verdict<'a>(summary: &'a Summary, case: &str) -> &'a Verdict {
    let mut outcomes = summary.outcomes.iter();
    &outcomes.find(|one| one.name == case).unwrap().verdict
}

#[track_caller]
fn assert_fails(summary: &Summary, case: &str, words: &str) {
    let failed = matches!(verdict(summary, case), Verdict::Failed(why) if why.contains(words));
    assert!(failed && !summary.conforms(), "{summary}");
}

#[test]
fn a_sound_provider_passes_the_cases_for_what_it_offers() {
    let summary = check(Vice::None, PATIENT);
    assert!(summary.conforms(), "{summary}");
    let lacking = Verdict::Skipped("the provider does not offer wait_fd".into());
    assert_eq!(verdict(&summary, "wait-fd"), &lacking);
    assert_eq!(summary.unexercised, Caps::REMOTE_COMM);
    for limit in [summary.route.max_try_send, summary.route.max_eager] {
        assert!((limit - 1..=limit + 1).all(|size| summary.sizes.contains(&size)));
    }
}

#[test]
fn corruption_fails_each_case_that_it_touches_and_the_run_goes_on() {
    let summary = check(Vice::Corrupt(1000), PATIENT);
    for case in ["untagged", "tagged-expected", "vectored", "put-and-get"] {
        assert_fails(&summary, case, "should be 0x");
    }
    assert_eq!(verdict(&summary, "atomics-64"), &Verdict::Passed);
}

#[test]
fn a_dropped_frame_ends_the_run_instead_of_hanging_it() {
    let summary = check(Vice::Drop(50), BRIEF);
    assert_eq!(summary.failed(), 1, "{summary}");
    assert!(summary.to_string().contains("within the timeout"));
    assert!(matches!(verdict(&summary, "flush"), Verdict::Skipped(_)));
}

#[test]
fn a_duplicated_frame_fails() {
    // Only the first two endpoints have the vice, as it would stall a later case.
    let opened = AtomicUsize::new(0);
    let open_next = |config: &Config| match opened.fetch_add(1, Ordering::Relaxed) {
        0 | 1 => open(config, Vice::Duplicate(50)),
        _ => open(config, Vice::None),
    };
    let summary = run_in_threads(&config(), open_next, options(PATIENT)).unwrap();
    assert_eq!(summary.failed(), 1, "{summary}");
    assert_fails(&summary, "tagged-expected", "surplus message");
}

#[test]
fn a_send_that_panics_as_it_starts_lets_go_of_its_bytes() {
    let mut from = open(&config(), Vice::Panic).unwrap();
    let mut to = open(&config(), Vice::None).unwrap();
    let peer = from.peer(&to.address()).unwrap();
    let send = AssertUnwindSafe(|| from.send(peer, 1, &pattern(1, 100)));
    assert!(catch_unwind(send).is_err());
    from.send(peer, 2, &[]).unwrap();
    let first = eventually(|| {
        from.progress();
        to.try_recv(Filter::ANY_TAG, &mut [0; 100]).unwrap()
    });
    assert_eq!(first.tag, 2, "freed bytes were sent");
}

#[test]
fn reordered_frames_fail() {
    let summary = check(Vice::Reorder(150), PATIENT);
    assert_fails(&summary, "ordering", "cut to fit");
    assert_fails(
        &summary,
        "back-pressure",
        "(151, 100), and should be (150, 100)",
    );
}

/// Gives the errors of both sides.
fn measure(vice: Vice, traffic: Traffic, size: usize, verify: bool) -> Vec<bench::Error> {
    let test = Test {
        traffic,
        size,
        time: Duration::from_millis(10),
        verify,
        batch: false,
        alloc: false,
    };
    let [first, second] = [(); 2].map(|()| open(&config(), vice).unwrap());
    let addresses = (first.address(), second.address());
    let bench = |mut endpoint: Endpoint<Faulty>, address| {
        let peer = endpoint.peer(&address).unwrap();
        Bench::new(endpoint, peer)
    };
    let follower = thread::spawn(move || bench(second, addresses.0).follow(&test).err());
    let leader = bench(first, addresses.1).lead(&test).err();
    leader.into_iter().chain(follower.join().unwrap()).collect()
}

#[test]
fn corruption_fails_the_benchmark() {
    let caught = |errors: Vec<_>| errors.iter().any(|e| matches!(e, bench::Error::Corrupt(_)));
    for traffic in [Traffic::PingPong, Traffic::Stream] {
        assert!(measure(Vice::None, traffic, 4096, true).is_empty());
        assert!(caught(measure(Vice::Corrupt(9), traffic, 4096, true)));
        // The middle of so short a message is in a stamp, which is always checked.
        assert!(caught(measure(Vice::Corrupt(9), traffic, 12, false)));
    }
}
