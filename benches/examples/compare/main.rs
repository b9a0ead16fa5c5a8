//! Measures Tautline and other libraries in turns. See `docs/performance.md`.

mod chart;
mod contender;
mod entrant;
mod library;
mod mpi;
mod page;
mod placement;
mod report;
mod test;
mod workloads;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use contender::{Contenders, Pace};
use library::Library;
use test::Tests;

/// Measure Tautline, UCX, libfabric, MPICH and iceoryx2 in turns, and print each one's median.
#[derive(Parser)]
struct Options {
    /// What to measure, as PROVIDER[:KIND[:SIZE][:batch|:alloc]]
    ///
    /// A kind is one of `tautline bench`. A provider alone stands for its tests that have a goal. A test without a size is swept over
    /// the powers of two from 8 B to 4 MiB. Examples: shm, tcp:lat, shm:bw:64K:alloc, udp:rate:8
    #[arg(default_values = ["shm", "tcp"], value_name = "TEST")]
    tests: Vec<Tests>,
    /// Rewrite these parts of docs/performance.md, or all of them
    #[arg(long, value_name = "PART", num_args = 0.., ignore_case = true)]
    #[arg(conflicts_with_all = ["tests", "peers_only", "libfabric", "json"])]
    page: Option<Vec<page::Part>>,
    /// The binary to measure, instead of a fresh release build
    #[arg(long, value_name = "PATH")]
    tautline: Option<PathBuf>,
    /// The folder with the libfabric plug-in to measure, instead of a fresh release build
    #[arg(long, value_name = "FOLDER", requires = "page")]
    plug_in: Option<PathBuf>,
    /// Measure only the other libraries
    #[arg(long, conflicts_with = "tautline")]
    peers_only: bool,
    /// The libfabric provider to measure, instead of the counterpart of ours
    #[arg(long, value_name = "PROVIDER")]
    libfabric: Option<String>,
    /// The two CPUs to run on, which must be idle
    #[arg(long, default_value = "0,1", value_name = "A,B", value_parser = two_cpus)]
    cpus: [usize; 2],
    /// Run only while a cache line crosses between the CPUs within this time
    #[arg(long, value_name = "NS")]
    within: Option<f64>,
    /// How many runs of each library make a median [default: 5, or 3 in a chart by size]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    runs: Option<u16>,
    /// How long a run measures [default: 0.25, or 0.06 in a chart by size]
    #[arg(long, value_parser = run_length)]
    seconds: Option<f64>,
    /// Print a line of JSON for each test, instead of a Markdown table
    #[arg(long)]
    json: bool,
}

fn two_cpus(text: &str) -> Result<[usize; 2]> {
    let (a, b) = text.split_once(',').context("expected two CPUs, as A,B")?;
    let cpus = [a.trim().parse()?, b.trim().parse()?];
    ensure!(cpus[0] != cpus[1], "polling peers need a CPU each");
    let allowed = rustix::thread::sched_getaffinity(None)?;
    for cpu in cpus {
        let usable = cpu < rustix::thread::CpuSet::MAX_CPU && allowed.is_set(cpu);
        ensure!(usable, "this process may not run on CPU {cpu}");
    }
    Ok(cpus)
}

fn run_length(text: &str) -> Result<f64> {
    match text.parse()? {
        seconds @ 0.01..=60.0 => Ok(seconds),
        _ => bail!("expected 0.01 to 60 seconds"),
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let contenders = Contenders::prepare(&options)?;
    if let Some(parts) = &options.page {
        return page::rewrite(parts, &contenders);
    }
    let mut out = io::stdout();
    if !options.json {
        writeln!(out, "{}", report::heading())?;
    }
    for test in options.tests.iter().flat_map(|tests| &tests.0) {
        for row in contenders
            .measure(&[*test], &Library::COLUMNS, Pace::THOROUGH)
            .with_context(|| format!("cannot measure {test}"))?
        {
            match options.json {
                true => writeln!(out, "{}", row.json())?,
                false => writeln!(out, "{}", row.markdown())?,
            }
        }
    }
    Ok(())
}
