//! Taking figures in turns, and printing them.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_setaffinity};

pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

pub fn pin(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).expect("CPUs 0 and 1 are there");
}

pub fn quantile(figures: &mut [f64], share: f64) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() as f64 * share) as usize]
}

/// Measures ours and then the other, several times, and prints the pair whose ratio is the median. A
/// guest's cores move between caches, so only figures taken together can be compared.
pub fn compare(
    what: &str,
    goal: Goal,
    turns: usize,
    mut measure: impl FnMut(bool) -> Result<f64>,
) -> Result<()> {
    if !what.contains(&std::env::var("ONLY").unwrap_or_default()) {
        return Ok(());
    }
    let pairs = (0..turns).map(|_| Ok((measure(true)?, measure(false)?)));
    let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
    pairs.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let [least, ratio, most] = [0, turns / 2, turns - 1].map(|at| pairs[at].0 / pairs[at].1);
    let (sign, bound, is_met) = match goal {
        Goal::AtMost(bound) => ("<=", bound, ratio <= bound),
        Goal::AtLeast(bound) => (">=", bound, ratio >= bound),
    };
    let ((ours, other), verdict) = (pairs[turns / 2], if is_met { "met" } else { "MISSED" });
    println!(
        "{what:58} {ours:9.0} / {other:9.0} = {ratio:5.2} ({least:.2} to {most:.2}), goal {sign} {bound}, {verdict}"
    );
    Ok(())
}
