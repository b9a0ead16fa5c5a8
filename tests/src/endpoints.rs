//! Opening and driving endpoints in tests.

use std::time::{Duration, Instant};

use tautline::select::Request;
use tautline::{Config, Endpoint, Error, LossKind, Peer, Progress, Result};

/// A deadline against hangs, which a loaded machine still meets.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The provider lists to test: the words of `TAUTLINE_TEST_PROVIDERS`, or `shm` and `tcp`.
pub fn providers() -> Vec<String> {
    let lists = std::env::var("TAUTLINE_TEST_PROVIDERS").unwrap_or("shm tcp".into());
    lists.split_whitespace().map(Into::into).collect()
}

/// Settings that stay on loopback unless `TAUTLINE_DEVICE` names a device. For a link that cannot
/// report an exit, `TAUTLINE_TEST_SILENCE_MS` sets [`Config::unreachable_after`].
pub fn config(providers: &str) -> Config {
    let request = Request::new().providers(providers).loopback_only(true);
    let config = Config::new().request(request).timeout(TIMEOUT);
    match std::env::var("TAUTLINE_TEST_SILENCE_MS") {
        Ok(millis) => config.unreachable_after(Duration::from_millis(millis.parse().unwrap())),
        Err(_) => config,
    }
}

/// An endpoint with [`config`]'s settings.
pub fn open(providers: &str) -> Endpoint {
    config(providers).open().unwrap()
}

/// An endpoint that moves only when it is called, so that a test decides what happens when.
pub fn manual(providers: &str) -> Endpoint {
    config(providers).progress(Progress::Manual).open().unwrap()
}

/// Repeats `step` until it gives a value.
#[track_caller]
pub fn eventually<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    let mut steps = 0u32;
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(began.elapsed() < TIMEOUT, "it never happened");
        steps += 1;
        if steps.is_multiple_of(256) {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Carries a message between two endpoints of this thread, and gives the handles that they have
/// for each other: first the sender's.
#[track_caller]
pub fn carry(from: &mut Endpoint, to: &mut Endpoint, len: usize) -> (Peer, Peer) {
    const TAG: u64 = 0xca22;
    let peer = from.peer(&to.address()).unwrap();
    let send = from.post_send(peer, TAG, pattern(TAG, len));
    let receive = to.post_recv(TAG, vec![0; len]);
    let (mut sent, mut received) = (None, None);
    eventually(|| {
        from.progress();
        to.progress();
        sent = sent.take().or_else(|| from.test(send));
        received = received.take().or_else(|| to.test(receive));
        sent.as_ref()?.result.as_ref().unwrap();
        received.as_ref().map(drop)
    });
    let received = received.unwrap();
    assert!(received.buffer.into_vec() == pattern(TAG, len));
    (peer, received.result.unwrap().peer)
}

/// Bytes that differ by seed and by place. Making them is quick even without optimization.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// How the peer was lost. Any other result fails the test.
#[track_caller]
pub fn loss<T: std::fmt::Debug>(result: Result<T>) -> LossKind {
    match result {
        Err(Error::PeerGone(gone)) => gone.loss.kind,
        other => panic!("the peer should be gone, but: {other:?}"),
    }
}
