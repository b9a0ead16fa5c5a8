//! One rank of a job, for the `launchers` lab suite. It checks the exchanges and that joining
//! leaves the process as it was. An argument makes rank 1 misbehave: `panic`, `abort`, `stall`,
//! or `barrier` (a barrier where the others gather).

use std::error::Error;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use tautline::launch::{Job, MAX_GATHER_LEN};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let before = Footprint::take()?;
    let Some(mut job) = Job::from_env()? else {
        println!("not launched");
        return Ok(());
    };
    job.barrier()?;
    match (env::args().nth(1).as_deref(), job.rank()) {
        (Some("panic"), 1) => panic!("as asked"),
        (Some("abort"), 1) => {
            eprintln!("aborting as asked");
            job.abort();
            return Ok(());
        }
        (Some("stall"), 1) => thread::sleep(Duration::from_secs(600)),
        (Some("stall"), _) => job.set_timeout(Duration::from_millis(300)),
        (Some("barrier"), 1) => job.barrier()?,
        _ => {}
    }
    publish_and_fetch(&mut job)?;
    for len in [64, 0, 1, 319, 320, 1000, MAX_GATHER_LEN, 64] {
        let given_by = |rank: usize| {
            let mut bytes = vec![0; len.saturating_sub(rank)];
            fastrand::Rng::with_seed((len + rank) as u64).fill(&mut bytes);
            bytes
        };
        let expected: Vec<_> = (0..job.size()).map(given_by).collect();
        assert_eq!(job.all_gather(&given_by(job.rank()))?, expected);
    }
    publish_and_fetch(&mut job)?;
    publish_and_fetch(&mut job)?;
    Footprint::take()?.assert_same(&before);
    println!("rank {} of {}", job.rank(), job.size());
    Ok(())
}

fn publish_and_fetch(job: &mut Job) -> Result<()> {
    job.publish(&job.rank().to_le_bytes())?;
    for rank in 0..job.size() {
        assert_eq!(job.fetch(rank)?, rank.to_le_bytes());
    }
    // A launcher may forget a rank that has ended.
    Ok(job.barrier()?)
}

struct Footprint {
    environment: Vec<String>,
    /// Which signals this thread blocks, and which the process ignores and catches.
    signals: Vec<String>,
    /// What a program that we run would find open.
    inherited: Vec<String>,
}

impl Footprint {
    fn take() -> Result<Self> {
        // The C library sets up signals of its own when the first thread starts.
        thread::spawn(|| ()).join().expect("the thread is empty");
        let status = fs::read_to_string("/proc/thread-self/status")?;
        let about_signals = |line: &&str| {
            ["SigBlk", "SigIgn", "SigCgt"]
                .iter()
                .any(|key| line.starts_with(key))
        };
        let listing = Command::new("ls").arg("/proc/self/fd").output()?.stdout;
        Ok(Self {
            // PMIx_Init sets that one, and cannot be told not to.
            environment: env::vars_os()
                .filter(|(name, _)| name != "PMIX_MCA_psec")
                .map(|pair| format!("{pair:?}"))
                .collect(),
            signals: status
                .lines()
                .filter(about_signals)
                .map(Into::into)
                .collect(),
            inherited: String::from_utf8(listing)?
                .lines()
                .map(Into::into)
                .collect(),
        })
    }

    fn assert_same(&self, before: &Self) {
        let only_in = |one: &Self, other: &Self| {
            let mut variables = one.environment.clone();
            variables.retain(|variable| !other.environment.contains(variable));
            variables
        };
        assert_eq!(only_in(self, before), only_in(before, self));
        assert_eq!(self.signals, before.signals);
        let given_up = usize::from(
            env::var_os("PMI_FD").is_some()
                && env::var_os("TAUTLINE_RENDEZVOUS").is_none()
                && env::var("PMI_SIZE").as_deref() != Ok("1"),
        );
        assert_eq!(
            self.inherited.len() + given_up,
            before.inherited.len(),
            "{:?} became {:?}",
            before.inherited,
            self.inherited
        );
    }
}
