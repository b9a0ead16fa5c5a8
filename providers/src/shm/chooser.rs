//! Choosing how a long message crosses shared memory, by how each way has been doing.
//!
//! Which is fastest depends on the size and on whether the two processors share a cache, and a
//! scheduler or a hypervisor can change that at any time.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use tautline_transport::Frame;

/// One message in so many goes a slower way, to notice when it no longer is.
const EXPLORE_EVERY: u32 = 64;
/// The ways are tried in turn for so many messages at first.
const TRIALS: u32 = 6;
const SMALLEST_LOG: u32 = 14;
/// Waking a sender may take this long. It would have to be woken after the kernel's copy too.
const MIN_ABSENCE: Duration = Duration::from_micros(50);
const RUN: usize = 1 << 20;
/// One run in so many stays in the caches, since leaving them costs much once the cores share one.
const CACHED_EVERY: u8 = 16;
/// The clock is read once in so many bytes of a run.
const LAP: usize = 16 << 10;
/// A longer lap has a pause of the program's in it, and starts the run afresh.
const MAX_GAP: Duration = Duration::from_micros(200);
/// In a slower run the copies hardly count. It says nothing of them, and they stay in the caches.
const MAX_RUN_TIME: Duration = Duration::from_nanos(RUN as u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Frames,
    /// Frames that the sender writes past its caches.
    ColdFrames,
    Kernel,
}

const WAYS: [Method; 3] = [Method::Frames, Method::ColdFrames, Method::Kernel];

impl Method {
    /// The hint that asks a sender for this way. 0 leaves the choice to it.
    pub fn hint(self) -> u8 {
        self as u8 + 1
    }
}

/// Times the streams that were asked for, as they are read.
#[derive(Debug, Default)]
pub(super) struct Timing {
    pub chooser: Chooser,
    /// When the present stream began, its length and the bytes that it has left.
    stream: Option<(Instant, usize, usize)>,
    absence: Absence,
}

impl Timing {
    /// Chooses for a message whose sender has yet to be asked.
    pub fn choose(&mut self, len: usize) -> Method {
        let method = self.chooser.choose(len);
        if method != Method::Kernel && self.stream.is_none() {
            self.absence.asked(Instant::now());
        }
        method
    }

    pub fn record_kernel_copy(&mut self, len: usize, took: Duration) {
        self.absence.spoil();
        self.chooser.record(Method::Kernel, len, took);
    }

    /// Runs `read` on a stream frame of `len` bytes.
    #[inline(never)]
    pub fn around(&mut self, word: u64, len: usize, read: impl FnOnce()) {
        let (hint, left) = Frame::hint(word);
        let method = WAYS
            .into_iter()
            .find(|method| method.hint() == hint && left > 0);
        let going = self
            .stream
            .take()
            .filter(|(_, _, expected)| *expected == left);
        let Some(method) = method else {
            return read();
        };
        let (began, whole, _) = going.unwrap_or_else(|| (Instant::now(), left, left));
        self.absence.answered(began);
        read();
        if len < left {
            self.stream = Some((began, whole, left - len));
        } else {
            // The clock started after the first frame had been written, which took about as long as
            // reading the last.
            let took = began
                .elapsed()
                .mul_f32(1.0 + len as f32 / 2.0 / whole as f32);
            self.chooser
                .record(method, whole, took + self.absence.charge);
        }
    }
}

/// The wait for a sender that computes, which frames need and the kernel does not.
#[derive(Debug, Default)]
struct Absence {
    /// When the sender was asked for a stream, and for how many since.
    asked: Option<(Instant, u32)>,
    /// Each stream's part of the last wait.
    charge: Duration,
}

impl Absence {
    fn asked(&mut self, now: Instant) {
        let (_, count) = self.asked.get_or_insert((now, 0));
        *count = count.saturating_add(1);
    }

    fn answered(&mut self, now: Instant) {
        if let Some((at, count)) = self.asked.take() {
            // Half, since the sender may have been writing those very messages.
            self.charge = (now - at).saturating_sub(MIN_ABSENCE) / count / 2;
        }
    }

    /// A wait that was spent copying says nothing, and the last that did is forgotten by degrees.
    fn spoil(&mut self) {
        if self.asked.take().is_some() {
            self.charge /= 4;
        }
    }
}

/// Chooses for the frames that nobody times one by one. A run of them is so much longer than the pool
/// that writing it takes as long as reading it.
#[derive(Debug)]
pub(super) struct Runs {
    chooser: Chooser,
    pub method: Method,
    runs: u8,
    /// The bytes since the last lap.
    unclocked: usize,
    /// When the run's first and last laps ended, and its bytes after the first.
    run: Option<(Instant, Instant, usize)>,
}

impl Default for Runs {
    fn default() -> Self {
        let mut chooser = Chooser::of_frames();
        let (method, run) = (chooser.choose(RUN), None);
        Self {
            chooser,
            method,
            runs: 0,
            unclocked: 0,
            run,
        }
    }
}

impl Runs {
    #[inline]
    pub fn wrote(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        self.unclocked += len;
        if self.unclocked >= LAP {
            self.end_lap(now());
        }
    }

    fn end_lap(&mut self, now: Instant) {
        let len = std::mem::take(&mut self.unclocked);
        let (began, bytes) = match self.run {
            Some((began, last, bytes)) if now - last < MAX_GAP => (began, bytes + len),
            Some((.., 0)) => {
                self.method = Method::Frames;
                (now, 0)
            }
            _ => (now, 0),
        };
        self.run = Some((began, now, bytes));
        if bytes < RUN {
            return;
        }
        self.run = None;
        self.method = if now - began > MAX_RUN_TIME {
            Method::Frames
        } else {
            // Latency is better in the caches, so the other way has to win clearly.
            let handicap = if self.method == Method::Frames {
                1.0
            } else {
                1.1
            };
            self.chooser
                .record(self.method, RUN, (now - began).mul_f32(handicap));
            self.runs = self.runs.wrapping_add(1);
            match self.chooser.choose(RUN) {
                _ if self.runs.is_multiple_of(CACHED_EVERY) => Method::Frames,
                chosen => chosen,
            }
        };
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// Nanoseconds a byte, for each way. It is 0 until measured.
    cost: [f32; WAYS.len()],
    choices: u32,
}

#[derive(Debug, Default)]
pub(super) struct Chooser {
    by_size: [Record; 8],
    kernel_ruled_out: bool,
}

impl Chooser {
    /// One that chooses only between the two kinds of frame.
    pub fn of_frames() -> Self {
        Self {
            kernel_ruled_out: true,
            ..Self::default()
        }
    }

    fn record_for(&mut self, len: usize) -> &mut Record {
        let class = len.max(1).ilog2().saturating_sub(SMALLEST_LOG) as usize;
        &mut self.by_size[class.min(self.by_size.len() - 1)]
    }

    pub fn rule_out_kernel(&mut self) {
        self.kernel_ruled_out = true;
    }

    pub fn choose(&mut self, len: usize) -> Method {
        let count = WAYS.len() - usize::from(self.kernel_ruled_out);
        let record = self.record_for(len);
        let turn = record.choices;
        record.choices = turn.wrapping_add(1);
        let by_cost = |a: &usize, b: &usize| record.cost[*a].total_cmp(&record.cost[*b]);
        // Many messages can be matched before the first is timed, and this way is never far behind.
        let measured = record.cost[..count].iter().all(|cost| *cost > 0.0);
        let best = (0..count)
            .min_by(by_cost)
            .filter(|_| measured)
            .unwrap_or(Method::ColdFrames as usize);
        let method = match turn {
            0..TRIALS => turn as usize,
            _ if turn.is_multiple_of(EXPLORE_EVERY) => {
                best + 1 + (turn / EXPLORE_EVERY) as usize % (count - 1)
            }
            _ => best,
        };
        WAYS[method % count]
    }

    /// A sample can be slow for reasons that have nothing to do with the way, but never fast, so
    /// the estimate drops at once and rises gradually.
    pub fn record(&mut self, method: Method, len: usize, took: Duration) {
        let sample = took.as_nanos() as f32 / len.max(1) as f32;
        let cost = &mut self.record_for(len).cost[method as usize];
        *cost = if *cost == 0.0 {
            sample
        } else {
            sample.min(*cost * 1.05)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 messages go each way, given what each takes.
    fn shares(chooser: &mut Chooser, micros: [u64; 3]) -> [usize; 3] {
        let mut shares = [0; 3];
        for _ in 0..1000 {
            let method = chooser.choose(1 << 20);
            chooser.record(
                method,
                1 << 20,
                Duration::from_micros(micros[method as usize]),
            );
            shares[method as usize] += 1;
        }
        shares
    }

    #[test]
    fn runs_follow_the_faster_frames_whatever_the_pauses() {
        let (mut runs, mut now) = (Runs::default(), Instant::now());
        for (nanos, faster) in [
            ([4000, 2500], Method::ColdFrames),
            ([2000, 2500], Method::Frames),
        ] {
            let mut right = 0;
            for frame in 0..100_000 {
                let pause = if frame % 300 == 0 { 5_000_000 } else { 0 };
                now += Duration::from_nanos(nanos[runs.method as usize] + pause);
                right += usize::from(runs.method == faster);
                runs.wrote(16 << 10, || now);
            }
            assert!(right > 85_000, "{right} frames went as {faster:?}");
        }
    }

    #[test]
    fn streams_are_charged_for_an_absent_sender_but_not_for_the_readers_own_copies() {
        let (mut absence, now) = (Absence::default(), Instant::now());
        let mut charge = |streams, wait, is_copying| {
            (0..streams).for_each(|_| absence.asked(now));
            if is_copying {
                absence.spoil();
            }
            absence.answered(now + Duration::from_micros(wait));
            absence.charge.as_micros()
        };
        assert_eq!(charge(1, 20, false), 0);
        assert_eq!(charge(1, 900, true), 0);
        assert_eq!(charge(8, 1650, false), 100);
        assert_eq!(charge(1, 900, true), 25);
        assert_eq!(charge(8, 2, false), 0);
    }

    #[test]
    fn sparse_traffic_stays_in_the_caches() {
        for gap in [20, 1000].map(Duration::from_micros) {
            let (mut runs, mut now) = (Runs::default(), Instant::now());
            runs.method = Method::ColdFrames;
            let cold = (0..10_000).filter(|_| {
                now += gap;
                runs.wrote(4096, || now);
                runs.method == Method::ColdFrames
            });
            assert!(cold.count() < 600, "with {gap:?} between frames");
        }
    }

    #[test]
    fn follows_the_fastest_way_as_it_changes() {
        let mut chooser = Chooser::default();
        assert!(shares(&mut chooser, [50, 70, 90])[0] > 950);
        assert!(shares(&mut chooser, [200, 70, 90])[1] > 900);
        assert!(shares(&mut chooser, [200, 120, 90])[2] > 900);
        assert!(shares(&mut chooser, [50, 120, 90])[0] > 850);
        chooser.rule_out_kernel();
        assert!(matches!(
            shares(&mut chooser, [200, 120, 10]),
            [_, 900..1001, 0]
        ));
    }
}
