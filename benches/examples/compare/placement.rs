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
const PATIENCE: usize = 8;
const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// The runs made in one placement.
pub struct Steady {
    pub cache_line_ns: f64,
    /// For each entrant.
    pub figures: Vec<Vec<f64>>,
}

impl Steady {
    fn neediest(&self) -> usize {
        let entrants = 0..self.figures.len();
        entrants
            .min_by_key(|entrant| self.figures[*entrant].len())
            .unwrap_or(0)
    }
}

/// Runs the entrants in turns until each has `runs` figures from one placement.
pub fn sample_in_turns(
    entrants: usize,
    runs: usize,
    within_ns: f64,
    mut probe: impl FnMut() -> f64,
    mut run: impl FnMut(usize) -> Result<f64>,
) -> Result<Steady> {
    let alike = |a: f64, b: f64| a.max(b) <= a.min(b) * TOLERANCE;
    let mut placements: Vec<Steady> = Vec::new();
    let mut now = probe();
    for _ in 0..PATIENCE * entrants * runs {
        let waiting = Instant::now();
        while now > within_ns {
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
                figures: vec![Vec::new(); entrants],
            });
            placements.len() - 1
        });
        let placement = &mut placements[index];
        let entrant = placement.neediest();
        let figure = run(entrant)?;
        now = probe();
        if alike(placement.cache_line_ns, now) {
            placement.figures[entrant].push(figure);
            if placement.figures[placement.neediest()].len() == runs {
                return Ok(placements.swap_remove(index));
            }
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

    /// Each run's figure is its number.
    fn sample(within_ns: f64, probes: impl IntoIterator<Item = f64>) -> Result<Steady> {
        let (mut probes, mut numbers) = (probes.into_iter(), 1..);
        let run = |_| Ok(numbers.next().unwrap().into());
        sample_in_turns(2, 2, within_ns, || probes.next().unwrap(), run)
    }

    #[test]
    fn runs_in_another_placement_or_across_a_move_do_not_count() {
        let steady = sample(
            f64::INFINITY,
            [40.0, 45.0, 200.0, 210.0, 42.0, 38.0, 50.0, 41.0],
        )
        .unwrap();
        assert_eq!(steady.cache_line_ns, 40.0);
        assert_eq!(steady.figures, [[1.0, 6.0], [5.0, 7.0]]);
    }

    #[test]
    fn no_run_starts_while_the_cpus_are_too_far_apart() {
        let steady = sample(100.0, [200.0, 200.0, 40.0, 40.0, 40.0, 40.0, 40.0]).unwrap();
        assert_eq!(steady.figures, [[1.0, 3.0], [2.0, 4.0]]);
    }

    #[test]
    fn cpus_that_never_settle_are_an_error() {
        assert!(sample(f64::INFINITY, [40.0, 200.0].into_iter().cycle()).is_err());
    }
}
