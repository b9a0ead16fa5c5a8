//! The measurements of `tautline bench`, for any provider. It needs the Cargo feature `bench`.
//!
//! Two endpoints, each with a thread or a process, exchange tagged messages into posted receives.
//! One [leads](Bench::lead) each test and the other [follows](Bench::follow).

mod load;
mod rounds;
mod test;
mod wire;
mod workloads;

use std::time::{Duration, Instant};

use tautline_transport::memory::Domain;

use self::rounds::{Rounds, Runner};
pub use self::test::{Error, Test, Traffic};
use crate::{Endpoint, Peer, Transport};

const BATCHES: u32 = 15;
/// What a link that overruns its time still has to do.
const MIN_BATCHES: usize = 3;
const MAX_SAMPLES: u64 = 1 << 20;

/// Set in the order for a timed batch.
const TIMED: u64 = 1 << 63;

/// What a test measured. Times are in nanoseconds a message.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The median of the batches.
    pub median: f64,
    /// For a ping-pong or a feed, p50, p99 and p99.9 of single rounds. They come from a pass of their own,
    /// and include half the cost of reading the clock.
    pub percentiles: Option<[f64; 3]>,
    /// How often either side's process registered memory with a device during the batches.
    pub registrations: u64,
}

/// One side of a benchmark.
pub struct Bench<'a>(Box<dyn Rounds + 'a>);

impl std::fmt::Debug for Bench<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bench").finish_non_exhaustive()
    }
}

impl<'a> Bench<'a> {
    /// Takes over an endpoint, whose timeout bounds every wait for `peer`.
    pub fn new<T: Transport + 'a>(endpoint: Endpoint<T>, peer: Peer) -> Self {
        Self(Box::new(Runner::new(endpoint, peer)))
    }

    /// Runs a test, deciding how many rounds it has.
    ///
    /// # Errors
    ///
    /// If a call or a check fails. The endpoint is then closed.
    pub fn lead(&mut self, test: &Test) -> Result<Timing, Error> {
        self.0.prepare(test, true)?;
        let round = self.warm_up(test.time / 20)?;
        let rounds_in = |time: Duration| (time.div_duration_f64(round) as u64).max(1);
        let sampling = match test.traffic {
            Traffic::PingPong => test.time / 5,
            Traffic::Feed => test.time.mul_f64(0.7),
            _ => Duration::ZERO,
        };
        let batching = test.time.mul_f64(0.9) - sampling;
        let (rounds, start) = (rounds_in(batching / BATCHES), Instant::now());
        let (mut batches, before) = (Vec::new(), Domain::get().registrations());
        for _ in 0..BATCHES {
            batches.push(test.nanoseconds_a_message(self.time(rounds, TIMED)?.0, rounds));
            if batches.len() >= MIN_BATCHES && start.elapsed() > batching.mul_f64(1.25) {
                break;
            }
        }
        let registrations = Domain::get().registrations() - before;
        let percentiles = (test.traffic.has_percentiles())
            .then(|| self.sample(test, rounds_in(sampling).min(MAX_SAMPLES)))
            .transpose()?;
        self.0.order(0)?;
        let [median] = quantiles(batches, [0.5]);
        Ok(Timing {
            median,
            percentiles,
            registrations: registrations.saturating_add(self.0.await_order()?),
        })
    }

    /// Plays the other part in a test that the peer leads.
    ///
    /// # Errors
    ///
    /// As [`Bench::lead`].
    pub fn follow(&mut self, test: &Test) -> Result<(), Error> {
        self.0.prepare(test, false)?;
        let (memory, mut registrations) = (Domain::get(), 0);
        while let order @ 1.. = self.0.await_order()? {
            let before = memory.registrations();
            self.0.run(order & !TIMED)?;
            if order & TIMED != 0 {
                registrations += memory.registrations() - before;
            }
        }
        self.0.order(registrations)
    }

    /// Gives the time that counts, and all of it.
    fn time(&mut self, rounds: u64, flags: u64) -> Result<(Duration, Duration), Error> {
        self.0.order(rounds | flags)?;
        let start = Instant::now();
        let (counted, all) = (self.0.run(rounds)?, start.elapsed());
        Ok((counted.unwrap_or(all), all))
    }

    /// Gives the time of a round. The first, which may connect, does not count.
    fn warm_up(&mut self, time: Duration) -> Result<Duration, Error> {
        self.time(1, 0)?;
        let (mut rounds, mut fastest, start) = (2, Duration::MAX, Instant::now());
        loop {
            fastest = fastest.min(self.time(rounds, 0)?.1.div_f64(rounds as f64));
            if start.elapsed() >= time {
                return Ok(fastest.max(Duration::from_nanos(1)));
            }
            rounds *= 2;
        }
    }

    fn sample(&mut self, test: &Test, rounds: u64) -> Result<[f64; 3], Error> {
        // Not zeros, whose pages would fault in while the clock runs.
        let mut samples = vec![f64::NAN; rounds as usize];
        self.0.order(rounds)?;
        let mut last = Instant::now();
        for sample in &mut samples {
            let counted = self.0.run(1)?;
            let now = Instant::now();
            *sample = test.nanoseconds_a_message(counted.unwrap_or(now - last), 1);
            last = now;
        }
        Ok(quantiles(samples, [0.5, 0.99, 0.999]))
    }
}

fn quantiles<const N: usize>(mut samples: Vec<f64>, shares: [f64; N]) -> [f64; N] {
    samples.sort_unstable_by(f64::total_cmp);
    shares.map(|share| samples[(samples.len() as f64 * share) as usize])
}
