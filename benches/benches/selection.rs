//! Times selection on this host, from reading the environment and sysfs to the report.
//! The target is under 10 ms. Run `cargo bench -p tautline-benches --bench selection`.

use std::hint::black_box;
use std::time::Instant;

use tautline::select::{self, InputError, Inventory, PROVIDERS, Request};

const ROUNDS: usize = 200;

fn main() -> Result<(), InputError> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let (request, inventory) = (Request::from_env()?, Inventory::host());
        black_box(select::select(PROVIDERS, &|_| true, &request, &inventory));
        times.push(start.elapsed());
    }
    let (first, ports) = (times[0], Inventory::host().ports().len());
    times.sort();
    println!(
        "selection over {ports} ports: first {first:.2?}, median {:.2?}",
        times[ROUNDS / 2]
    );
    Ok(())
}
