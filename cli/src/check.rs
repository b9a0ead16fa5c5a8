//! `tautline check`: the conformance suite between two processes.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use tautline::conformance::{self, Options, Outcome, Ranks, Session, Summary, Verdict};
use tautline::{Config, Registry};

use crate::exit;
use crate::output::Output;
use crate::pair::{Carrier, Pair, PairArgs};
use crate::selection::SelectionArgs;

/// A case that takes this many timeouts is stuck in a call that has no deadline.
const TIMEOUTS_A_CASE: u32 = 4;

#[derive(Args)]
pub struct CheckArgs {
    /// Run each case in one direction only, with fewer and shorter messages
    #[arg(long)]
    quick: bool,

    #[command(flatten)]
    pair: PairArgs,

    #[command(flatten)]
    selection: SelectionArgs,
}

impl Ranks for Pair {
    fn rank(&self) -> usize {
        Pair::rank(self)
    }

    fn gather(&mut self, mine: String) -> Result<Vec<String>, conformance::Error> {
        Ok(Pair::gather(self, mine)?)
    }
}

pub fn run<R: Registry>(args: &CheckArgs, out: Output) -> Result<()> {
    let request = args.selection.request()?;
    let mut verdict = Ok(());
    Pair::run(&args.pair, "check", |pair| {
        let quick = pair.agree(args.quick)?;
        let config = pair.configure::<R>(request)?;
        // The command that started this process speaks for it.
        let is_judge = pair.prints() || !(pair.is_own() || pair.is_launched());
        let summary = run_suite::<R>(pair, &config, quick, pair.prints().then_some(out))?;
        if is_judge {
            verdict = judge(&summary);
        }
        Ok(())
    })?;
    verdict
}

fn run_suite<R: Registry>(
    pair: &mut Pair,
    config: &Config,
    quick: bool,
    out: Option<Output>,
) -> Result<Summary> {
    let options = Options::default().timeout(pair.timeout).quick(quick);
    let watchdog = start_watchdog(pair.timeout * TIMEOUTS_A_CASE)?;
    let text = out.filter(|out| !out.json);
    let say = |line: &dyn std::fmt::Display| text.map_or(Ok(()), |out| out.line(line));

    let mut session = Session::open(config, &Config::open_in::<R>, pair, options).map_err(unbox)?;
    let carrier = Carrier::new(&session.summary().route, session.report());
    say(&format_args!("{carrier}\n"))?;
    while let Some(name) = session.next_name() {
        watchdog.send(name)?;
        let outcome = session.run_next().map_err(unbox);
        let outcome = outcome.map_err(|error| error.context(format!("{name} over {carrier}")))?;
        outcome.map_or(Ok(()), |outcome| say(outcome))?;
    }
    let summary = session.finish();
    if let Some(out) = out {
        out.result(&Results::new(&carrier, &summary), totals(&summary))?;
    }
    Ok(summary)
}

/// Keeps the library's error recognisable, since it decides the exit status.
fn unbox(error: conformance::Error) -> anyhow::Error {
    match error.downcast::<tautline::Error>() {
        Ok(error) => (*error).into(),
        Err(error) => anyhow::Error::from_boxed(error),
    }
}

/// Ends the process if the name of the next case does not come in time.
fn start_watchdog(limit: Duration) -> Result<Sender<&'static str>> {
    let (names, started) = channel();
    thread::Builder::new().spawn(move || {
        let mut name = "opening the endpoint";
        loop {
            match started.recv_timeout(limit) {
                Ok(next) => name = next,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        let why = anyhow!("{name} has not ended in {limit:?}; on a slow host, raise --timeout");
        exit::status(Err(why));
        process::exit(1);
    })?;
    Ok(names)
}

fn judge(summary: &Summary) -> Result<()> {
    let failed = (summary.outcomes.iter())
        .filter(|outcome| matches!(outcome.verdict, Verdict::Failed(_)))
        .map(|outcome| outcome.name);
    ensure!(
        summary.conforms(),
        "{} failed {}",
        summary.route.provider,
        Vec::from_iter(failed).join(", ")
    );
    Ok(())
}

fn totals(summary: &Summary) -> String {
    let mut text = format!(
        "\n{} passed, {} failed, {} skipped; {} sizes up to {} bytes, {}",
        summary.passed(),
        summary.failed(),
        summary.skipped(),
        summary.sizes.len(),
        summary.sizes.last().unwrap_or(&0),
        match summary.both_ways {
            true => "in both directions",
            false => "shortened, and not all in both directions",
        }
    );
    if !summary.unexercised.is_empty() {
        text += &format!(
            "\noffered, but not shown by this run: {}",
            summary.unexercised
        );
    }
    text
}

#[derive(Serialize)]
struct Results<'a> {
    #[serde(flatten)]
    carrier: &'a Carrier,
    passed: usize,
    failed: usize,
    skipped: usize,
    both_ways: bool,
    unexercised: Vec<&'static str>,
    cases: Vec<Value>,
}

impl<'a> Results<'a> {
    fn new(carrier: &'a Carrier, summary: &Summary) -> Self {
        let case = |outcome: &Outcome| {
            let (verdict, reason) = match &outcome.verdict {
                Verdict::Passed => ("passed", None),
                Verdict::Failed(why) => ("failed", Some(why)),
                Verdict::Skipped(why) => ("skipped", Some(why)),
            };
            let seconds = outcome.took.as_secs_f64();
            json!({"name": outcome.name, "verdict": verdict, "reason": reason, "seconds": seconds})
        };
        Self {
            carrier,
            passed: summary.passed(),
            failed: summary.failed(),
            skipped: summary.skipped(),
            both_ways: summary.both_ways,
            unexercised: summary.unexercised.names().collect(),
            cases: summary.outcomes.iter().map(case).collect(),
        }
    }
}
