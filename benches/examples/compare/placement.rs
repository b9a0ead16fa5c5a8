//! Keeps figures comparable while a hypervisor moves the two CPUs between cache domains.
//!
//! The time that a cache line takes between them changes severalfold with such a move, and every
//! shared-memory figure changes with it. So that time is taken between runs, and a run counts only
//! beside others that saw the same.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, bail, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Cache-line times within this factor are one placement.
const TOLERANCE: f64 = 1.5;
/// How many times the wanted runs to try before giving up.
const TIMEOUT: usize = 8;
const WAIT_LIMIT: Duration = Duration::from_secs(60);
/// Below this, the CPUs share a cache.
const NEAR_NS: f64 = 100.0;

/// How much to measure.
#[derive(Clone, Copy)]
pub struct Effort {
    pub runs: usize,
    /// After this long, one run of each entrant is enough.
    pub time: Duration,
    /// No run starts while a cache line takes longer.
    pub within_ns: f64,
}

/// The runs made in one placement.
pub struct Steady<R> {
    pub cache_line_ns: f64,
    /// For each entrant.
    pub runs: Vec<Vec<R>>,
}

impl<R> Steady<R> {
    /// The first entrant with the fewest runs, and how many it has.
    fn neediest(&self) -> (usize, usize) {
        let counts = self.runs.iter().map(Vec::len).enumerate();
        counts.min_by_key(|(_, count)| *count).unwrap_or_default()
    }
}

pub fn label(cache_line_ns: f64) -> String {
    let word = if cache_line_ns < NEAR_NS {
        "near"
    } else {
        "far"
    };
    format!("{word}, {cache_line_ns:.0} ns")
}

/// Runs the entrants in turns until each has enough runs from one and the same placement.
pub fn sample_in_turns<R>(
    entrants: usize,
    effort: Effort,
    mut probe: impl FnMut() -> f64,
    mut run: impl FnMut(usize) -> Result<R>,
) -> Result<Steady<R>> {
    let alike = |a: f64, b: f64| a.max(b) <= a.min(b) * TOLERANCE;
    let mut placements: Vec<Steady<R>> = Vec::new();
    let (start, mut now) = (Instant::now(), probe());
    for _ in 0..TIMEOUT * entrants * effort.runs {
        let waiting = Instant::now();
        while now > effort.within_ns {
            ensure!(
                waiting.elapsed() < WAIT_LIMIT,
                "the CPUs stayed {now:.0} ns apart: raise --within"
            );
            // A hypervisor tends to move a CPU that has been idle.
            thread::sleep(Duration::from_millis(20));
            now = probe();
        }
        let known = placements
            .iter()
            .position(|seen| alike(seen.cache_line_ns, now));
        let index = known.unwrap_or_else(|| {
            placements.push(Steady {
                cache_line_ns: now,
                runs: (0..entrants).map(|_| Vec::new()).collect(),
            });
            placements.len() - 1
        });
        let placement = &mut placements[index];
        let (entrant, _) = placement.neediest();
        let result = run(entrant)?;
        now = probe();
        if alike(placement.cache_line_ns, now) {
            placement.runs[entrant].push(result);
        }
        let enough = if start.elapsed() < effort.time {
            effort.runs
        } else {
            1
        };
        let depths = placements.iter().map(|seen| seen.neediest().1).enumerate();
        if let Some((best, depth)) = depths.max_by_key(|(_, depth)| *depth)
            && depth >= enough
        {
            return Ok(placements.swap_remove(best));
        }
    }
    bail!("the two CPUs never stayed the same distance apart: stop other work, or try other --cpus")
}

/// How long a store on one CPU takes to be seen on the other.
pub fn cache_line_ns(cpus: [usize; 2]) -> f64 {
    const SAMPLES: u64 = 21;
    const TRIPS: u64 = 1000;
    #[repr(align(128))]
    struct Line(AtomicU64);

    let ball = &Line(AtomicU64::new(0)).0;
    let play = |side: usize| {
        let mut only = CpuSet::new();
        only.set(cpus[side]);
        sched_setaffinity(None, &only).expect("the CPUs were checked as options");
        let mut turn = side as u64;
        let sample = |_| {
            let start = Instant::now();
            for _ in 0..TRIPS {
                while ball.load(Ordering::Relaxed) != turn {
                    hint::spin_loop();
                }
                ball.store(turn + 1, Ordering::Relaxed);
                turn += 2;
            }
            start.elapsed().as_secs_f64() * 1e9 / (2 * TRIPS) as f64
        };
        median(&(0..SAMPLES).map(sample).collect::<Vec<_>>())
    };
    thread::scope(|scope| {
        scope.spawn(|| play(1));
        scope.spawn(|| play(0)).join().expect("the probe ran")
    })
}

pub fn median(figures: &[f64]) -> f64 {
    let mut sorted = figures.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_RUNS: Effort = Effort {
        runs: 2,
        time: Duration::MAX,
        within_ns: f64::INFINITY,
    };

    /// Each run's result is its number.
    fn sample(effort: Effort, probes: impl IntoIterator<Item = f64>) -> Result<Steady<u32>> {
        let (mut probes, mut numbers) = (probes.into_iter(), 1..);
        let run = |_| Ok(numbers.next().unwrap());
        sample_in_turns(2, effort, || probes.next().unwrap(), run)
    }

    #[test]
    fn runs_in_another_placement_or_across_a_move_do_not_count() {
        let steady = sample(TWO_RUNS, [40.0, 45.0, 200.0, 210.0, 42.0, 38.0, 50.0, 41.0]).unwrap();
        assert_eq!(steady.cache_line_ns, 40.0);
        assert_eq!(steady.runs, [[1, 6], [5, 7]]);
    }

    #[test]
    fn past_the_time_one_run_each_is_enough_but_from_one_placement() {
        let effort = Effort {
            time: Duration::ZERO,
            ..TWO_RUNS
        };
        let steady = sample(effort, [40.0, 45.0, 200.0, 210.0, 190.0]).unwrap();
        assert_eq!(label(steady.cache_line_ns), "far, 200 ns");
        assert_eq!(steady.runs, [[3], [4]]);
    }

    #[test]
    fn no_run_starts_while_the_cpus_are_too_far_apart() {
        let effort = Effort {
            within_ns: 100.0,
            ..TWO_RUNS
        };
        let steady = sample(effort, [200.0, 200.0, 40.0, 40.0, 40.0, 40.0, 40.0]).unwrap();
        assert_eq!(steady.runs, [[1, 3], [2, 4]]);
    }

    #[test]
    fn cpus_that_never_settle_are_an_error() {
        assert!(sample(TWO_RUNS, [40.0, 200.0].into_iter().cycle()).is_err());
    }
}
