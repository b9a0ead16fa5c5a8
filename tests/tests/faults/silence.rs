//! Peers that are stopped, or do not poll.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tautline::{Endpoint, Error, Filter, LossKind, Progress};
use tautline_tests::endpoints::{
    carry, config, eventually, loss, manual, open, pattern, providers,
};

use crate::echo::{self, SIZES};

/// Stops a peer for `pause` with every buffer on the way to it full.
pub fn survive_a_stop(provider: &str, pause: Duration) {
    const LEN: usize = 30_000;
    let mut endpoint = open(provider);
    let (child, peer) = echo::start(&mut endpoint, provider);
    echo::bounce(&mut endpoint, peer, &SIZES);
    child.stop();
    let sends = Vec::from_iter((0..600).map(|n| endpoint.post_send(peer, n, pattern(n, LEN))));
    let stuck = endpoint.within(pause, |endpoint| endpoint.flush(peer));
    assert!(matches!(stuck, Err(Error::TimedOut(_))), "{stuck:?}");
    child.signal(Signal::CONT);
    let mut bytes = vec![0; LEN];
    for (number, send) in (0..).zip(sends) {
        let message = endpoint.recv(Filter::ANY_TAG, &mut bytes).unwrap();
        assert!(message.tag == number && bytes == pattern(number, LEN));
        endpoint.wait(send).unwrap().result.unwrap();
    }
    echo::dismiss(&mut endpoint, peer, child);
}

#[test]
fn a_stopped_peer_survives_with_its_window_full() {
    for provider in ["shm", "tcp"] {
        survive_a_stop(provider, Duration::from_millis(300));
    }
}

#[test]
fn silence_past_the_deadline_is_unreachable() {
    const LIMIT: Duration = Duration::from_millis(200);
    type Call = fn(&mut Endpoint, tautline::Peer) -> tautline::Result<()>;
    let calls: [Call; 4] = [
        |endpoint, peer| endpoint.send(peer, 1, &vec![0; 4 << 20]),
        |endpoint, peer| endpoint.probe(Filter::tag(1).from_peer(peer)).map(drop),
        |endpoint, peer| endpoint.get(tautline::Target::new(peer, 1), &mut [0]),
        |endpoint, peer| loop {
            endpoint.send(peer, 1, &[0; 8000])?;
        },
    ];
    for provider in providers() {
        for call in calls {
            let mut endpoint = config(&provider).unreachable_after(LIMIT).open().unwrap();
            let (child, peer) = echo::start(&mut endpoint, &provider);
            child.stop();
            // Time in which nothing waited for it does not count.
            let _ = endpoint.within(LIMIT / 2, |endpoint| endpoint.recv(2, &mut []));
            std::thread::sleep(LIMIT / 2);
            let began = Instant::now();
            assert_eq!(loss(call(&mut endpoint, peer)), LossKind::Unreachable);
            assert!(began.elapsed() > LIMIT * 9 / 10);
        }
    }
}

#[test]
fn a_peer_that_polls_or_is_not_awaited_may_say_nothing() {
    const LIMIT: Duration = Duration::from_millis(400);
    for provider in ["shm", "tcp"] {
        let config = config(provider).progress(Progress::Manual);
        let mut endpoint = config.unreachable_after(LIMIT).open().unwrap();
        let (mut polling, mut idle) = (manual(provider), manual(provider));
        let (awaited, _) = carry(&mut endpoint, &mut polling, 8);
        let (unawaited, _) = carry(&mut endpoint, &mut idle, 8);
        let receive = endpoint.post_recv(Filter::tag(1).from_peer(awaited), Vec::<u8>::new());
        let began = Instant::now();
        while began.elapsed() < 2 * LIMIT {
            polling.progress();
            assert!(endpoint.test(receive).is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(carry(&mut endpoint, &mut idle, 8).0, unawaited);
    }
}

#[test]
fn shm_peers_that_hold_every_block_and_fifo_hold_up_nobody() {
    let (mut endpoint, mut bystander) = (open("shm"), open("shm"));
    let mut stopped = Vec::from_iter((0..60).map(|_| manual("shm")));
    let mut counts = Vec::new();
    for other in &mut stopped {
        let (peer, _) = carry(&mut endpoint, other, 8);
        let fits = |n: &u64| endpoint.try_send(peer, *n, &pattern(*n, 4000)).is_ok();
        counts.push((0..).take_while(fits).count() as u64);
    }
    for len in SIZES {
        carry(&mut endpoint, &mut bystander, len);
    }
    for (other, count) in stopped.iter_mut().zip(counts) {
        for number in 0..count {
            let mut bytes = vec![0; 4000];
            let message = eventually(|| other.try_recv(Filter::ANY_TAG, &mut bytes).unwrap());
            assert!(message.tag == number && bytes == pattern(number, 4000));
        }
    }
}
