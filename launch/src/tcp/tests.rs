use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use proptest::prelude::*;

use super::frame::Frame;
use super::*;
use crate::Job;
use crate::stream::Stream;
use crate::tests::{BRIEF, PATIENT, exercise};

/// A loopback address that no other test or test process uses.
fn unused_address() -> String {
    static PORT: AtomicU16 = AtomicU16::new(20_000);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let host = format!("127.{}.{middle}.{low}", high + 1);
    let ports = std::iter::repeat_with(|| PORT.fetch_add(1, Ordering::Relaxed));
    let mut addresses = ports.map(|port| format!("{host}:{port}"));
    addresses.find(|a| TcpListener::bind(a).is_ok()).unwrap()
}

type Joining = JoinHandle<Result<Job>>;

fn start_with(at: &str, place: (usize, usize), token: &'static str, limit: Duration) -> Joining {
    let at = at.to_owned();
    thread::spawn(move || Job::rendezvous(&at, place.0, place.1, Some(token), limit))
}

fn start(at: &str, rank: usize, size: usize) -> Joining {
    start_with(at, (rank, size), "secret", PATIENT)
}

fn form<const SIZE: usize>() -> [Job; SIZE] {
    let at = unused_address();
    std::array::from_fn(|rank| start(&at, rank, SIZE)).map(|rank| rank.join().unwrap().unwrap())
}

fn exercise_all(ranks: impl IntoIterator<Item = Joining>) {
    thread::scope(|scope| {
        for rank in ranks {
            scope.spawn(|| exercise(rank.join().unwrap().unwrap()));
        }
    });
}

/// Waits for rank 0 to listen.
fn call(at: &str) -> TcpStream {
    let deadline = Deadline::after(PATIENT);
    loop {
        match TcpStream::connect(at) {
            Ok(socket) => return socket,
            Err(error) => assert!(!deadline.passed(), "{error}"),
        }
        thread::sleep(Duration::from_millis(2));
    }
}

fn hello(rank: usize, size: usize) -> Vec<u8> {
    let (place, token) = (Place { rank, size }, b"secret".to_vec());
    Frame::Hello { place, token }.encode()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, expected: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn ranks_start_in_any_order_and_reuse_the_port() {
    let at = unused_address();
    exercise_all([4, 2, 0, 1, 3].map(|rank| start(&at, rank, 5)));
    exercise_all([1, 0].map(|rank| start(&at, rank, 2)));
}

#[test]
fn strangers_cost_nothing() {
    let at = unused_address();
    let hub = start(&at, 0, 2);
    let mut strangers: Vec<_> = (0..150).map(|_| call(&at)).collect();
    let huge = b"tautrv1\x01\xff\xff\xff\xff";
    let (early, outside) = (Frame::GiveUp.encode(), hello(7, 2));
    for garbage in [&b"GET /\r\n"[..], huge, &early, &outside, &hello(0, 2)] {
        let mut stranger = call(&at);
        stranger.write_all(garbage).unwrap();
        stranger.read_to_end(&mut Vec::new()).unwrap();
    }
    strangers.push(call(&at));
    strangers
        .last()
        .unwrap()
        .write_all(&hello(1, 2)[..15])
        .unwrap();
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0);
    exercise_all([hub, start(&at, 1, 2)]);
}

#[test]
fn a_wrong_token_or_size_is_refused_and_the_job_goes_on() {
    let at = unused_address();
    let hub = start(&at, 0, 2);
    for token in ["", "secre", "secreT", "secrets"] {
        let intruder = start_with(&at, (1, 2), token, PATIENT);
        assert_fails(intruder.join().unwrap(), "token differs");
    }
    assert_fails(
        start(&at, 1, 3).join().unwrap(),
        "size 3, but rank 0's has 2",
    );
    exercise_all([hub, start(&at, 1, 2)]);
}

#[test]
fn a_token_may_come_straight_from_a_file() {
    let at = unused_address();
    let _hub = start(&at, 0, 2);
    let member = start_with(&at, (1, 2), "\u{feff}secret\r\n", PATIENT);
    member.join().unwrap().unwrap();
}

#[test]
fn a_duplicate_rank_is_named_to_all() {
    let at = unused_address();
    let hub = start(&at, 0, 3);
    drop(call(&at));
    assert_fails(start(&at, 0, 3).join().unwrap(), "start rank 0 only once");
    for rank in [hub, start(&at, 1, 3), start(&at, 1, 3)] {
        assert_fails(rank.join().unwrap(), "rank 1 joined twice");
    }
}

#[test]
fn a_rank_that_leaves_early_may_come_back() {
    let at = unused_address();
    let hub = start(&at, 0, 3);
    call(&at).write_all(&hello(1, 3)).unwrap();
    exercise_all([hub, start(&at, 1, 3), start(&at, 2, 3)]);
}

#[test]
fn ranks_that_never_join_are_named() {
    let alone = |rank, size| Job::rendezvous(&unused_address(), rank, size, None, BRIEF);
    assert_fails(alone(0, 3), "ranks 1, 2 to join");
    assert_fails(alone(0, 100), "15, 16 and 83 more");
    assert_fails(alone(1, 2), "waiting for rank 0");

    let at = unused_address();
    let hub = start(&at, 0, 3);
    let mut impatient = Stream::new(call(&at));
    let deadline = Deadline::after(PATIENT);
    let words = [hello(1, 3), Frame::GiveUp.encode()].concat();
    impatient.send(&words, deadline).unwrap();
    let expected = format!("rank 1 timed out waiting for rank 2 to join at {at}");
    assert_fails(hub.join().unwrap(), &expected);
    let told = impatient.receive(Frame::parse, deadline).unwrap();
    assert_eq!(told, Frame::TimedOut(expected));
}

#[test]
fn a_rank_that_misses_a_barrier_is_named_to_all() {
    let [mut hub, mut early, _absent] = form();
    early.set_timeout(BRIEF);
    let early = thread::spawn(move || early.barrier());
    assert_fails(hub.barrier(), "rank 1 timed out waiting for rank 2");
    assert!(matches!(early.join().unwrap(), Err(Error::TimedOut(_))));

    let [mut hub, mut late] = form();
    hub.set_timeout(BRIEF);
    assert_fails(hub.barrier(), "waiting for rank 1");
    assert_fails(late.barrier(), "waiting for rank 1");
}

#[test]
fn a_barrier_does_not_pass_for_a_gather() {
    let [mut hub, mut member] = form();
    let member = thread::spawn(move || member.barrier());
    assert_fails(hub.all_gather(b""), "rank 1 is out of step");
    assert_fails(member.join().unwrap(), "rank 1 is out of step");
}

#[test]
fn a_rank_that_leaves_is_named_to_all() {
    let [mut hub, mut stayer, leaver] = form();
    leaver.abort();
    assert_fails(hub.all_gather(b"x"), "rank 2 left the job");
    drop(hub);
    assert_fails(stayer.barrier(), "rank 2 left the job");

    let [hub, mut stayer] = form();
    drop(hub);
    assert_fails(stayer.barrier(), "rank 0 at 127.");
}

#[test]
fn a_member_redials_after_a_hang_up_and_recognizes_another_service() {
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let member = start(&service.local_addr().unwrap().to_string(), 1, 2);
    drop(service.accept());
    let (mut socket, _) = service.accept().unwrap();
    socket.write_all(b"SSH-2.0\r\n").unwrap();
    assert_fails(member.join().unwrap(), "is not rank 0");
}

#[test]
fn malformed_arguments_are_refused_at_once() {
    for address in ["", "host", "host:0", "host:65536", ":7", "tcp://host:7"] {
        assert_fails(Job::rendezvous(address, 1, 2, None, PATIENT), "HOST:PORT");
    }
    let token = "x".repeat(MAX_TOKEN_LEN + 1);
    let outcome = Job::rendezvous("127.0.0.1:1", 1, 2, Some(&token), PATIENT);
    assert_fails(outcome, "at most");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_frame_is_refused_or_consumed_whole(kind in 0..8u8, body: Vec<u8>, cut: prop::sample::Index) {
        let len = (body.len() as u32).to_be_bytes();
        let bytes = [&b"tautrv1"[..], &[kind], &len, &body].concat();
        prop_assert_eq!(Frame::parse(&bytes[..cut.index(bytes.len())]).unwrap(), None);
        if let Ok(parsed) = Frame::parse(&bytes) {
            prop_assert_eq!(parsed.unwrap().1, bytes.len());
        }
    }
}
