//! What an endpoint costs among many peers, with long queues, and while it waits.
//!
//! `cargo bench --bench scale` needs CPUs 0 and 1 to be idle. A part's name runs only that part.

mod background;
mod calling;
mod crowd;
mod matching;
mod pending;
mod rally;
mod waiting;

use std::time::Duration;

use anyhow::Result;
use rustix::thread::{CpuSet, sched_setaffinity};
use tautline::select::Request;
use tautline::{Config, Wait};

fn config(providers: &str, wait: Wait) -> Config {
    let request = Request::new().providers(providers).loopback_only(true);
    Config::new()
        .request(request)
        .wait(wait)
        .timeout(Duration::from_secs(60))
}

fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    Ok(sched_setaffinity(None, &only)?)
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn main() -> Result<()> {
    if let Ok(place) = std::env::var(crowd::RANK_VARIABLE) {
        return crowd::join(&place);
    }
    let parts = [
        ("crowd", crowd::lead as fn() -> Result<()>),
        ("matching", matching::measure),
        ("calling", calling::measure),
        ("waiting", waiting::measure),
        ("pending", pending::measure),
        ("background", background::measure),
    ];
    let only = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let mut chosen = parts
        .iter()
        .filter(|(name, _)| only.as_ref().is_none_or(|only| only == name))
        .peekable();
    anyhow::ensure!(
        chosen.peek().is_some(),
        "the parts are {:?}",
        parts.map(|(name, _)| name)
    );
    chosen.try_for_each(|(_, part)| part())
}
