//! Pinning the two sides.

use std::fs;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::exit::Usage;
use crate::pair::Pair;

pub fn parse(text: &str) -> Result<[usize; 2], &'static str> {
    let number = |text: &str| text.trim().parse().ok();
    let both = text.split_once(',');
    both.and_then(|(a, b)| Some([number(a)?, number(b)?]))
        .ok_or("expected two CPU numbers, such as 0,1")
}

/// Pins this process to its one of `cpus`.
pub fn pin(cpus: Option<[usize; 2]>, pair: &Pair) -> Result<()> {
    if cpus.is_none() && pair.is_launched() {
        return Ok(());
    }
    let allowed = sched_getaffinity(None)?;
    let allowed = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
    let [leader, follower] = cpus.unwrap_or_else(|| first_two_cores(&allowed));
    // Trying the peer's too makes a mistake in it bad usage, not a failure of the peer.
    let tried = [
        (follower, !pair.leads || pair.is_own()),
        (leader, pair.leads),
    ];
    for (cpu, _) in tried.into_iter().filter(|(_, tried)| *tried) {
        let mut only = CpuSet::new();
        if cpu < CpuSet::MAX_CPU {
            only.set(cpu);
        }
        sched_setaffinity(None, &only).map_err(|_| {
            Usage(format!(
                "CPU {cpu} is not available; give --cpus two of {allowed:?}"
            ))
        })?;
    }
    Ok(())
}

/// Two threads of one core share its caches and its units, so they come last.
fn first_two_cores(allowed: &[usize]) -> [usize; 2] {
    let core = |cpu: usize| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        fs::read_to_string(path).ok()
    };
    let first = allowed.first().copied().unwrap_or(0);
    let apart = allowed.iter().find(|&&cpu| core(cpu) != core(first));
    [first, apart.or(allowed.get(1)).copied().unwrap_or(first)]
}
