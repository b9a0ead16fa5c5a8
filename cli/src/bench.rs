//! `tautline bench`: latency, message rate and bandwidth between two processes.

mod cpus;
mod figures;
mod size;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use tautline::bench::{Bench, Test, Traffic};
use tautline::{App, Endpoint, Registry, Transport, Wait};

use self::figures::{Figures, Row};
use crate::output::Output;
use crate::pair::{Carrier, Pair, PairArgs, parse_seconds};
use crate::selection::SelectionArgs;

const SIZES: [usize; 7] = [8, 64, 256, 4 << 10, 16 << 10, 64 << 10, 1 << 20];

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    plan: Plan,

    #[command(flatten)]
    pair: PairArgs,

    #[command(flatten)]
    selection: SelectionArgs,
}

/// The options that both sides follow.
#[derive(Args, Clone, Serialize, Deserialize)]
struct Plan {
    /// What to measure [default: lat, rate and bw]
    #[arg(ignore_case = true)]
    kind: Option<Kind>,

    /// Message sizes, such as 8, 64K or 1MiB [default: seven from 8 to 1M]
    #[arg(short, long, value_name = "BYTES", value_delimiter = ',', value_parser = size::parse)]
    size: Vec<usize>,

    /// How long to spend on each size
    #[arg(long, value_name = "S", default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,

    /// The CPUs for this side and the peer [default: the first two cores, or a launcher's choice]
    #[arg(long, value_name = "A,B", value_parser = cpus::parse)]
    cpus: Option<[usize; 2]>,

    /// How to wait for messages
    #[arg(long, value_name = "HOW", default_value = "spin", ignore_case = true)]
    wait: Waiting,

    /// Check every byte, which slows the run
    #[arg(long)]
    verify: bool,

    /// Send each window of messages as one explicit batch
    #[arg(long)]
    batch: bool,

    /// Take the buffers from the library instead of the heap
    #[arg(long)]
    alloc: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
enum Kind {
    /// Half a round trip
    #[value(alias = "latency")]
    Lat,
    /// Messages a second, one way
    Rate,
    /// Bytes a second, one way, with all of them written and read
    #[value(alias = "bandwidth")]
    Bw,
    /// A request and its answer, with up to 1 µs of work on each side
    Call,
    /// Round trips at 40,000 a second
    Feed,
    /// Both sides send at once
    Halo,
    /// An answer whose sender then computes
    Overlap,
    /// A stream of many lengths, up to the size
    Mixed,
    /// Receives that are posted after their messages came
    Late,
    /// Receives that are posted in another order
    Shuffled,
    /// Scattered puts, which their target then reads
    Put,
    /// One get at a time
    Get,
    /// One atomic addition at a time
    Add,
}

#[derive(Clone, Copy, ValueEnum, Serialize, Deserialize)]
enum Waiting {
    /// Poll without pause
    Spin,
    /// Poll briefly, then sleep
    Adaptive,
    /// Sleep at once
    Block,
}

impl Plan {
    fn kinds(&self) -> &[Kind] {
        self.kind
            .as_ref()
            .map_or(&[Kind::Lat, Kind::Rate, Kind::Bw], std::slice::from_ref)
    }

    fn test(&self, kind: Kind, size: usize) -> Test {
        let traffic = match kind {
            Kind::Lat => Traffic::PingPong,
            Kind::Rate | Kind::Bw => Traffic::Stream,
            Kind::Call => Traffic::Call,
            Kind::Feed => Traffic::Feed,
            Kind::Halo => Traffic::Halo,
            Kind::Overlap => Traffic::Overlap,
            Kind::Mixed => Traffic::Mixed,
            Kind::Late => Traffic::Late,
            Kind::Shuffled => Traffic::Shuffled,
            Kind::Put => Traffic::Put,
            Kind::Get => Traffic::Get,
            Kind::Add => Traffic::Add,
        };
        Test {
            traffic,
            size,
            time: self.seconds / self.kinds().len() as u32,
            verify: self.verify || kind == Kind::Bw,
            batch: self.batch,
            alloc: self.alloc,
        }
    }
}

/// Connects, and hides the provider's type so that only the timed loops are compiled for each.
struct Connect<'a>(&'a mut Pair);

impl App for Connect<'_> {
    type Output = Result<(Bench<'static>, Carrier)>;

    fn run<T: Transport + 'static>(self, mut endpoint: Endpoint<T>) -> Self::Output {
        let peer = endpoint.peer(&self.0.swap_addresses(endpoint.address())?)?;
        let carrier = Carrier::new(&endpoint.route(peer)?, endpoint.report());
        Ok((Bench::new(endpoint, peer), carrier))
    }
}

pub fn run<R: Registry>(args: &BenchArgs, out: Output) -> Result<()> {
    let request = args.selection.request()?;
    Pair::run(&args.pair, "bench", |pair| {
        let mut plan = pair.agree(args.plan.clone())?;
        if plan.size.is_empty() {
            plan.size = SIZES.into();
        }
        let processes = if pair.is_own() { 2 } else { 1 };
        let largest = plan.size.iter().copied().max().unwrap_or(0);
        size::must_fit(largest, 2 * processes)?;
        // First, as selection and memory follow the NUMA node.
        cpus::pin(plan.cpus, pair)?;
        let config = pair.configure::<R>(request)?.wait(match plan.wait {
            Waiting::Spin => Wait::Spin,
            Waiting::Adaptive => Wait::Adaptive,
            Waiting::Block => Wait::Block,
        });
        let (mut bench, carrier) = config.run_in::<R, _>(Connect(pair))??;
        for (index, &size) in plan.size.iter().enumerate() {
            let mut figures = Figures::default();
            for test in plan.kinds().iter().map(|kind| plan.test(*kind, size)) {
                let doing = || format!("measuring {size} bytes over {carrier}");
                match pair.leads {
                    true => figures.add(&test, bench.lead(&test).with_context(doing)?),
                    false => bench.follow(&test).with_context(doing)?,
                }
            }
            let mut all = pair.gather(figures)?;
            all.truncate(all.len() / 2);
            if pair.prints() {
                let row = Row::new(&carrier, size, &all);
                if index == 0 && !out.json {
                    out.line(row.heading())?;
                }
                out.result(&row, &row)?;
            }
        }
        Ok(())
    })
}
