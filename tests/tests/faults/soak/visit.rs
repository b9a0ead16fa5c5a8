//! What all of a node's clients share: their settings, their pace and their count of rounds.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tautline::{Config, Wait};
use tautline_tests::endpoints::TIMEOUT;

pub const LONGEST: usize = 1 << 20;

/// No fault lasts this long.
const NOTEWORTHY: Duration = Duration::from_secs(7);

pub static ROUNDS: AtomicU64 = AtomicU64::new(0);
pub static LONGEST_ROUND_MS: AtomicU64 = AtomicU64::new(0);
pub static FAILOVERS: AtomicU64 = AtomicU64::new(0);

/// Every wait that passes the timeout fails the test. A peer whose end was cut off is noticed sooner.
pub fn config() -> Config {
    let config = Config::new().providers("shm,tcp").wait(Wait::Block);
    config.timeout(TIMEOUT).unreachable_after(TIMEOUT / 2)
}

/// Short lengths are as likely as long ones.
pub fn any_len(rng: &mut Rng) -> usize {
    let bits = rng.u32(..=LONGEST.ilog2());
    rng.usize(..=1 << bits)
}

/// The time between rounds, which keeps the whole soak well under one core.
pub fn rest(rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..400))
}

#[derive(Clone, Copy)]
pub enum Service {
    Messages,
    Feeds,
    Calls,
}

impl Service {
    pub fn at(self, ip: impl Into<IpAddr>, node: usize) -> SocketAddr {
        SocketAddr::new(ip.into(), 7000 + 10 * node as u16 + self as u16)
    }
}

/// How a client is getting on.
#[derive(Default)]
pub struct Tally {
    pub rounds: AtomicU64,
    pub is_over: AtomicBool,
}

/// One client's dealings with one life of another node.
pub struct Visit {
    pub node: usize,
    pub ip: IpAddr,
    pub is_near: bool,
    pub rng: Rng,
    pub tally: Arc<Tally>,
}

impl Visit {
    /// Does rounds until one fails or the visit is over.
    pub fn repeat<E>(&mut self, mut round: impl FnMut(&mut Rng) -> Result<(), E>) -> Result<(), E> {
        while !self.tally.is_over.load(SeqCst) {
            let began = Instant::now();
            round(&mut self.rng)?;
            if began.elapsed() > NOTEWORTHY {
                let thread = std::thread::current();
                eprintln!(
                    "{}: a round took {:.1?}",
                    thread.name().unwrap(),
                    began.elapsed()
                );
            }
            LONGEST_ROUND_MS.fetch_max(began.elapsed().as_millis() as u64, SeqCst);
            ROUNDS.fetch_add(1, SeqCst);
            self.tally.rounds.fetch_add(1, SeqCst);
            std::thread::sleep(rest(&mut self.rng));
        }
        Ok(())
    }
}
