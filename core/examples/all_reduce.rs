//! A ring all-reduce: every rank ends with the element-wise sum of all ranks' vectors.
//!
//! Run it as `mpiexec -n 4 all_reduce`, or under `srun` or `mpirun`.

use std::error::Error;

use tautline::launch::Job;
use tautline::{Address, Endpoint, Filter, Peer};
use zerocopy::IntoBytes;

/// Elements in each rank's share of the vector.
const SHARE: usize = 50_000;

fn all_reduce(
    endpoint: &mut Endpoint,
    ranks: &[Peer],
    rank: usize,
    values: &mut [f64],
) -> tautline::Result<()> {
    let size = ranks.len();
    let (left, right) = (ranks[(rank + size - 1) % size], ranks[(rank + 1) % size]);
    let mut incoming = vec![0.0; SHARE];
    // The first lap sums each share at one rank, and the second passes the sums round.
    for step in 0..2 * (size - 1) {
        let share = |back: usize| (rank + 2 * size - back) % size * SHARE;
        let outgoing = &values[share(step)..][..SHARE];
        endpoint.scope(|scope| {
            scope.recv(
                Filter::tag(step as u64).from_peer(left),
                incoming.as_mut_bytes(),
            );
            scope.send(right, step as u64, outgoing.as_bytes());
            Ok(())
        })?;
        for (value, new) in values[share(step + 1)..].iter_mut().zip(&incoming) {
            *value = if step < size - 1 { *value + new } else { *new };
        }
    }
    Ok(())
}

fn run(job: &mut Job) -> Result<(), Box<dyn Error>> {
    let mut endpoint = Endpoint::open()?;
    let mut ranks = Vec::new();
    for address in job.all_gather(&endpoint.address().to_bytes())? {
        ranks.push(endpoint.peer(&Address::from_bytes(&address)?)?);
    }
    let (rank, size) = (job.rank(), job.size());
    let mut values: Vec<f64> = (0..size * SHARE)
        .map(|at| (at * (rank + 1)) as f64)
        .collect();
    all_reduce(&mut endpoint, &ranks, rank, &mut values)?;

    let weights = size * (size + 1) / 2;
    assert!(
        values
            .iter()
            .enumerate()
            .all(|(at, sum)| *sum == (at * weights) as f64)
    );
    if rank == 0 {
        println!("{size} ranks summed {} elements", values.len());
    }
    Ok(endpoint.close()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job =
        Job::from_env()?.ok_or("start it with a launcher, as in: mpiexec -n 4 all_reduce")?;
    let result = run(&mut job);
    if let Err(error) = &result {
        eprintln!("rank {}: {error}", job.rank());
        job.abort();
    }
    result
}
