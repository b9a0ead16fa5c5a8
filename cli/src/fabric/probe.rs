//! Measures one pair: each rank in turn sends, and the other answers.

use std::fs;
use std::time::{Duration, Instant};

use tautline::{Endpoint, Error, Filter, Label, Peer, Transport};

use super::reading::{Failure, Reading};

/// A burst starts so short that a crawling link still carries it in time.
const FIRST_BURST: usize = 32 << 10;
/// Long enough to hide its round trip at 400 Gbit/s.
const LONGEST_BURST: usize = 8 << 20;
const MOST_SAMPLES: usize = 1000;
/// The share of its time that a rank may wait for a processor and still have one to itself.
const STARVED: f64 = 0.05;

const PING: u64 = 0;
const BURST: u64 = 1;
const END: u64 = 2;

#[derive(Clone, Copy)]
pub struct Limits {
    /// For both directions of a pair.
    pub time: Duration,
    pub timeout: Duration,
}

/// Memory for bursts. It is written, or every page would be the kernel's one page of zeros.
pub fn buffer() -> Vec<u8> {
    vec![0x5a; LONGEST_BURST]
}

pub struct Probe<'a, T: Transport> {
    pub endpoint: &'a mut Endpoint<T>,
    pub peer: Peer,
    pub buffer: &'a mut [u8],
    pub limits: Limits,
}

impl<T: Transport> Probe<'_, T> {
    /// What this rank sees as the sender. One rank of the two goes first.
    pub fn measure(&mut self, goes_first: bool) -> Reading {
        let (start, waited) = (Instant::now(), time_waited_for_a_processor());
        let outcome = match goes_first {
            true => self.lead().and_then(|mine| self.follow().map(|()| mine)),
            false => self.follow().and_then(|()| self.lead()),
        };
        let (latency, rate) = match outcome {
            Ok(figures) => figures,
            Err(failure) => return Reading::failed(failure),
        };
        let waited = time_waited_for_a_processor().saturating_sub(waited);
        Reading {
            latency,
            rate,
            was_crowded: waited > start.elapsed().mul_f64(STARVED),
            ..Reading::failed(Failure::None)
        }
    }

    fn lead(&mut self) -> Result<(f32, f32), Failure> {
        let time = self.limits.time / 2;
        // The first connects.
        self.round_trip(PING, 8)?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while wants_more(&times, start, time / 4) {
            times.push(self.round_trip(PING, 8)?);
        }
        let latency = quick_quartile(&mut times) / 2;

        times.clear();
        let (start, mut len) = (Instant::now(), FIRST_BURST);
        while wants_more(&times, start, time * 3 / 4) {
            let took = self
                .round_trip(BURST, len)
                .map_err(|failure| match failure {
                    Failure::Silent => Failure::LongMessages,
                    other => other,
                })?;
            times.push(took);
            if len < LONGEST_BURST && took < time / 4 {
                times.clear();
                len *= 2;
            }
        }
        // Without this, a long way would also count as a narrow one.
        let took = quick_quartile(&mut times);
        let on_the_wire = took.saturating_sub(2 * latency).max(took / 2);
        self.send(END, 0)?;
        Ok((
            latency.as_secs_f32(),
            len as f32 / on_the_wire.as_secs_f32(),
        ))
    }

    fn follow(&mut self) -> Result<(), Failure> {
        loop {
            match self.receive()? {
                END => return Ok(()),
                kind => self.send(kind, 0)?,
            }
        }
    }

    fn round_trip(&mut self, kind: u64, len: usize) -> Result<Duration, Failure> {
        let start = Instant::now();
        self.send(kind, len)?;
        self.receive()?;
        Ok(start.elapsed())
    }

    fn send(&mut self, kind: u64, len: usize) -> Result<(), Failure> {
        let sent = (self.endpoint).send(self.peer, Label::tag(kind), &self.buffer[..len]);
        sent.map_err(|error| failure(&error))
    }

    fn receive(&mut self) -> Result<u64, Failure> {
        let received = (self.endpoint).recv(Filter::ANY_TAG.from_peer(self.peer), self.buffer);
        (received.map(|message| message.tag)).map_err(|error| failure(&error))
    }
}

pub fn failure(error: &Error) -> Failure {
    tracing::info!("{error}");
    match error {
        Error::TimedOut(_) => Failure::Silent,
        Error::NoRoute { .. } => Failure::NoRoute,
        _ => Failure::Lost,
    }
}

/// Three samples are worth some overtime, as one alone may have been disturbed.
fn wants_more(times: &[Duration], start: Instant, time: Duration) -> bool {
    match times.len() {
        0 => true,
        1..3 => start.elapsed() < 8 * time,
        count => count < MOST_SAMPLES && start.elapsed() < time,
    }
}

/// It passes over both what the scheduler delayed, and a burst that a shaper let through at once.
fn quick_quartile(times: &mut [Duration]) -> Duration {
    *times.select_nth_unstable((times.len() + 1) / 4).1
}

/// Zero if the kernel keeps no such figure.
fn time_waited_for_a_processor() -> Duration {
    let figures = fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let waited = figures
        .split(' ')
        .nth(1)
        .and_then(|nanos| nanos.parse().ok());
    Duration::from_nanos(waited.unwrap_or(0))
}
