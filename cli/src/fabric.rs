//! `tautline fabric`: tests the pairs of a job's ranks, and says which hosts and pairs are at fault.

mod heat_map;
mod job;
mod judge;
mod probe;
mod progress;
mod reading;
mod report;
mod schedule;
#[cfg(test)]
mod simulation;
mod survey;

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use serde::{Deserialize, Serialize};
use tautline::Registry;
use tautline::launch::Job;

use self::heat_map::HeatMap;
use self::job::Ranks;
use self::probe::Limits;
use self::report::Report;
use crate::exit::Usage;
use crate::output::Output;
use crate::pair::parse_seconds;
use crate::selection::SelectionArgs;

#[derive(Args)]
pub struct FabricArgs {
    #[command(flatten)]
    plan: Plan,

    /// Also draw the heat map in this file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    svg: Option<PathBuf>,

    #[command(flatten)]
    selection: SelectionArgs,
}

/// The options that all ranks take from rank 0.
#[derive(Args, Clone, Serialize, Deserialize)]
struct Plan {
    /// How many partners each rank meets, or `all` [default: all up to 256 ranks, and then 32]
    #[arg(long, value_name = "N", value_parser = parse_rounds)]
    rounds: Option<usize>,

    /// How long to measure each pair
    #[arg(long, value_name = "S", default_value = "0.2", value_parser = parse_seconds)]
    seconds: Duration,

    /// How long a pair may stay silent before it counts as unreachable
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse_seconds)]
    timeout: Duration,

    /// Also call a pair slow below this many GB/s, whatever the others reach
    #[arg(long, value_name = "GB/S", value_parser = parse_rate)]
    min_rate: Option<f64>,
}

fn parse_rounds(text: &str) -> Result<usize, &'static str> {
    match text.trim() {
        text if text.eq_ignore_ascii_case("all") => Ok(usize::MAX),
        text => (text.parse().ok().filter(|rounds| *rounds > 0))
            .ok_or("expected a positive whole number, or `all`"),
    }
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse::<f64>().ok();
    rate.filter(|rate| rate.is_finite() && *rate > 0.0)
        .ok_or("expected a positive number of GB/s, such as 11.5")
}

pub fn run<R: Registry>(args: &FabricArgs, out: Output) -> Result<()> {
    let request = args.selection.request()?;
    let job = Job::from_env()?.filter(|job| job.size() > 1).ok_or_else(|| {
        let why = "fabric tests the pairs of a job, so it needs two ranks or more: start it with \
                   mpiexec, mpirun or srun, or set TAUTLINE_RENDEZVOUS, TAUTLINE_RANK and \
                   TAUTLINE_SIZE";
        Usage(why.into())
    })?;
    let prints = job.rank() == 0;
    let svg = args.svg.as_deref().filter(|_| prints);
    let mut ranks = Ranks::<R>::join(job, request)?;

    // Before the run, so that a wrong name does not cost its result.
    let created = svg.map(|path| File::create(path).with_context(|| cannot_write(path)));
    let created = created.transpose();
    let plan = ranks.agree(created.is_ok().then(|| args.plan.clone()))?;
    created?;
    let Some(plan) = plan else {
        return Ok(());
    };
    let rounds = match schedule::first_pass(ranks.places.len(), plan.rounds) {
        Ok(rounds) => rounds,
        Err(why) if prints => return Err(Usage(why).into()),
        Err(_) => return Ok(()),
    };
    let limits = Limits {
        time: plan.seconds,
        timeout: plan.timeout,
    };
    let places = ranks.places.clone();
    let floor = plan.min_rate.map(|rate| rate * 1e9);
    let survey = survey::run(&places, rounds, floor, |rounds| ranks.pass(rounds, limits))?;
    let routes = ranks.leave()?;
    if !prints {
        return Ok(());
    }

    let report = Report::new(&survey, &places, &routes);
    if let Some(path) = svg {
        fs::write(path, HeatMap::svg(&survey, &places)).with_context(|| cannot_write(path))?;
    }
    let in_colour = io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let map = HeatMap::text(&survey, &places, in_colour);
    let printed = match out.json {
        true => out.result(&report, ""),
        false => out.styled(format_args!("{map}\n{report}")),
    };
    // A fault sets the status even if the reader has left.
    let (faults, pairs) = (survey.faults().count(), survey.pairs.len());
    ensure!(faults == 0, "{faults} of {pairs} pairs are at fault");
    printed
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {path:?}")
}
