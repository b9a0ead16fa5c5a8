//! A job of 64 processes on this host.

use std::net::TcpListener;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tautline::launch::Job;
use tautline::providers::shm::Shm;
use tautline::{Address, Endpoint, Filter, Peer, Transport, Wait};

use crate::rally::rally;
use crate::{config, median, pin};

pub const RANK_VARIABLE: &str = "SCALE_BENCH_RANK";
const RANKS: usize = 64;
const TAG: u64 = 1;
const TURNS: usize = 41;
const ROUNDS_PER_TURN: u32 = 20_000;

pub fn lead() -> Result<()> {
    let at = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let start = |rank| {
        Command::new(std::env::current_exe()?)
            .env(RANK_VARIABLE, format!("{rank} {at}"))
            .spawn()
    };
    for mut rank in (0..RANKS).map(start).collect::<Result<Vec<_>, _>>()? {
        ensure!(rank.wait()?.success(), "a rank failed");
    }
    Ok(())
}

fn meet<T: Transport>(job: &mut Job, endpoint: &mut Endpoint<T>) -> Result<Vec<Peer>> {
    let addresses = job.all_gather(&endpoint.address().to_bytes())?;
    addresses
        .iter()
        .map(|bytes| Ok(endpoint.peer(&Address::from_bytes(bytes)?)?))
        .collect()
}

fn all_to_all(
    endpoint: &mut Endpoint,
    ranks: &[Peer],
    rank: usize,
    size: usize,
    rounds: usize,
) -> Result<()> {
    let (out, mut into) = (vec![rank as u8; size], vec![0; size * RANKS]);
    for _ in 0..rounds {
        endpoint.scope(|scope| {
            for (from, into) in ranks.iter().zip(into.chunks_mut(size)) {
                scope.recv(Filter::tag(TAG).from_peer(*from), into);
            }
            for step in 0..RANKS {
                scope.send(ranks[(rank + step) % RANKS], TAG, &out);
            }
            Ok(())
        })?;
        ensure!((0..RANKS).all(|from| into[from * size + size - 1] == from as u8));
    }
    Ok(())
}

fn many_to_one(endpoint: &mut Endpoint, root: Peer, rank: usize, each: usize) -> Result<()> {
    for _ in 0..if rank == 0 { each * (RANKS - 1) } else { each } {
        match rank {
            0 => drop(endpoint.recv(TAG, &mut [0; 8])?),
            _ => endpoint.send(root, TAG, &[1; 8])?,
        }
    }
    Ok(())
}

/// The largest of the ranks' figures for one line of `smaps_rollup`, in MiB.
fn most_memory(job: &mut Job, field: &str) -> Result<f64> {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .context("no such field")?;
    let kib: u32 = line.trim().trim_end_matches(" kB").parse()?;
    let all = job
        .all_gather(&kib.to_be_bytes())?
        .into_iter()
        .max()
        .context("no ranks")?;
    Ok(f64::from(u32::from_be_bytes(all[..].try_into()?)) / 1024.0)
}

pub fn join(place: &str) -> Result<()> {
    let (rank, at) = place.split_once(' ').context("a rank and an address")?;
    let rank: usize = rank.parse()?;
    let job = &mut Job::rendezvous(at, rank, RANKS, None, Duration::from_secs(60))?;
    let say = |line: String| (rank == 0).then(|| println!("{line}"));
    let default = config("shm,tcp", Wait::Adaptive);
    let mut crowded = default.open()?;
    let ranks = meet(job, &mut crowded)?;
    all_to_all(&mut crowded, &ranks, rank, 8, 1)?;

    let start = Instant::now();
    many_to_one(&mut crowded, ranks[0], rank, 50_000)?;
    let rate = (50_000 * (RANKS - 1)) as f64 / start.elapsed().as_secs_f64() / 1e6;
    say(format!("{RANKS} ranks, many to one, 8 B: {rate:.1} M/s"));
    for (size, rounds) in [(8, 300), (1024, 100), (16 << 10, 30)] {
        job.barrier()?;
        let start = Instant::now();
        all_to_all(&mut crowded, &ranks, rank, size, rounds)?;
        let rate = (rounds * RANKS * RANKS) as f64 / start.elapsed().as_secs_f64() / 1e6;
        let (shared_out, resident) = (most_memory(job, "Pss:")?, most_memory(job, "Rss:")?);
        say(format!(
            "{RANKS} ranks, all to all, {size} B: {rate:.2} M/s; a process has at most {shared_out:.1} MiB (PSS), {resident:.1} MiB (RSS)"
        ));
    }

    let (mut alone, mut networked) = (default.open()?, default.open()?);
    let mut remote = config("tcp", Wait::Adaptive).open()?;
    let mut tuned = config("shm", Wait::Spin).open_on::<Shm>()?;
    let partner = rank ^ 1;
    let alone_peer = meet(job, &mut alone)?[partner];
    let networked_peer = meet(job, &mut networked)?[partner];
    let tuned_peer = meet(job, &mut tuned)?[partner];
    if rank < 2 {
        pin(rank)?;
        let over_tcp = remote.peer(&networked.address())?;
        remote.send(over_tcp, TAG, &[])?;
        networked.recv(TAG, &mut [])?;
        let (serves, rounds) = (rank == 0, ROUNDS_PER_TURN);
        let mut turns = Vec::new();
        for _ in 0..TURNS {
            turns.push([
                rally(&mut alone, alone_peer, serves, rounds)?,
                rally(&mut crowded, ranks[partner], serves, rounds)?,
                rally(&mut networked, networked_peer, serves, rounds)?,
                rally(&mut tuned, tuned_peer, serves, rounds)?,
            ]);
        }
        let ratio =
            |of: usize, to: usize| median(turns.iter().map(|turn| turn[of] / turn[to]).collect());
        say(format!(
            "default endpoint, 8 B latency: {:.0} ns",
            median(turns.iter().map(|turn| turn[0]).collect())
        ));
        say(format!(
            "  with {} idle peers: {:.2} times that",
            RANKS - 2,
            ratio(1, 0)
        ));
        say(format!(
            "  with an idle tcp peer: {:.2} times that",
            ratio(2, 0)
        ));
        say(format!(
            "  against a spinning endpoint compiled for shm: {:.2} times",
            ratio(0, 3)
        ));
    }
    Ok(job.barrier()?)
}
