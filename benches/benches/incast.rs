//! The reliability layer at scale, in simulated time: `cargo bench -p tautline-benches --bench incast`.

use std::process::ExitCode;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use tautline_tests::simulation::{Conditions, heap, traffic};

#[global_allocator]
static HEAP: heap::Counting = heap::Counting;

const ENDPOINTS: u32 = 1024;
const INCAST: u32 = 256;
const MIN_UTILISATION: f64 = 0.85;
const MIN_FAIRNESS: f64 = 0.9;
const MIN_SLOWEST: f64 = 0.25;
const IDLE_PEERS: u32 = 100_000;
const MAX_IDLE_BYTES: f64 = 256.0;

fn main() -> anyhow::Result<ExitCode> {
    // Each endpoint has a poll set.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;

    let ring: Vec<_> = (0..ENDPOINTS)
        .map(|host| (host, (host + 1) % ENDPOINTS))
        .collect();
    let incast: Vec<_> = (1..=INCAST).map(|host| (host, 0)).collect();
    let with_buffer = |buffer| Conditions {
        buffer,
        ..Conditions::default()
    };
    let runs = [
        ("1,024 endpoints in a ring", Conditions::default(), &ring, 4),
        (
            "256 to 1, 4 MiB of switch buffer",
            with_buffer(4 << 20),
            &incast,
            400,
        ),
        ("256 to 1, 1 MiB", with_buffer(1 << 20), &incast, 400),
        ("256 to 1, 128 KiB", with_buffer(128 << 10), &incast, 400),
    ];
    let mut is_met = true;
    println!(
        "{:34}utilisation  fairness  slowest  dropped",
        "simulated 10 Gb/s"
    );
    for (name, conditions, streams, milliseconds) in runs {
        let outcome = traffic::run(conditions, streams, Duration::from_millis(milliseconds));
        println!(
            "{name:34}{:11.2}{:10.3}{:9.2}{:8.1}%",
            outcome.utilisation,
            outcome.fairness,
            outcome.slowest,
            100.0 * outcome.overflow
        );
        is_met &= outcome.utilisation >= MIN_UTILISATION
            && outcome.fairness >= MIN_FAIRNESS
            && outcome.slowest >= MIN_SLOWEST;
    }
    let bytes = traffic::bytes_per_idle_peer(IDLE_PEERS);
    println!("{bytes:.0} bytes for each of {IDLE_PEERS} idle peers");
    if is_met && bytes <= MAX_IDLE_BYTES {
        return Ok(ExitCode::SUCCESS);
    }
    eprintln!(
        "missed: utilisation {MIN_UTILISATION}, fairness {MIN_FAIRNESS}, slowest {MIN_SLOWEST} or \
         {MAX_IDLE_BYTES} bytes"
    );
    Ok(ExitCode::FAILURE)
}
