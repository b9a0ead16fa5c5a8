//! What background progress costs a program that polls, and how soon it serves one that does not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tautline::{Access, Endpoint, Progress, Region, Target, Wait};

use crate::median;
use crate::rally::{pair, rally, together};

const TURNS: usize = 15;
const IDLE: Duration = Duration::from_secs(3);

fn latency(provider: &str, progress: Progress, has_window: bool) -> Result<f64> {
    let [(mut a, to_b), (mut b, to_a)] = pair(provider, [progress; 2], Wait::Spin)?;
    for end in [&mut a, &mut b].into_iter().filter(|_| has_window) {
        end.register(&Region::new(vec![0u8; 8]), Access::Read);
    }
    // The first batch lets the progress thread settle.
    let rounds = if provider == "shm" { 200_000 } else { 8000 };
    let batches = |end: &mut Endpoint, peer, serves| {
        rally(end, peer, serves, rounds).and_then(|_| rally(end, peer, serves, rounds))
    };
    let nanos = together(
        || batches(&mut a, to_b, true),
        || batches(&mut b, to_a, false).map(drop),
    );
    // With manual progress, each would wait for the other's last acknowledgement.
    a.abort(to_b);
    b.abort(to_a);
    nanos
}

/// The owner polls for a while and then computes on its only CPU. Each put comes just as it leaves.
fn put_while_computing(provider: &str) -> Result<Vec<f64>> {
    let [(mut client, peer), (mut owner, _)] =
        pair(provider, [Progress::Manual, Progress::Auto], Wait::Spin)?;
    let window = Target::new(
        peer,
        owner.register(&Region::new(vec![0u8; 4096]), Access::Write),
    );
    let (is_computing, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
    let puts = || {
        let mut put = || -> Result<f64> {
            while !is_computing.load(Relaxed) {
                std::hint::spin_loop();
            }
            let start = Instant::now();
            client.put(window, &[7; 4096])?;
            let micros = start.elapsed().as_secs_f64() * 1e6;
            is_computing.store(false, Relaxed);
            std::thread::sleep(Duration::from_micros(100));
            Ok(micros)
        };
        let times = (0..200).map(|_| put()).collect();
        is_over.store(true, Relaxed);
        times
    };
    together(puts, || {
        while !is_over.load(Relaxed) {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(5) {
                owner.progress();
            }
            is_computing.store(true, Relaxed);
            while is_computing.load(Relaxed) && !is_over.load(Relaxed) {
                std::hint::spin_loop();
            }
        }
        Ok(())
    })
}

/// Round trips of 10,000 bytes, while 1 GiB goes the same way.
fn behind_a_long_one(provider: &str) -> Result<Vec<f64>> {
    let [(mut a, to_b), (mut b, to_a)] = pair(provider, [Progress::Auto; 2], Wait::Spin)?;
    let _long = b.post_recv(2, vec![1u8; 1 << 30]);
    let long = a.post_send(to_b, 2, vec![2u8; 1 << 30]);
    let trips = || {
        let mut times = Vec::new();
        while a.test(long).is_none() {
            let start = Instant::now();
            a.send(to_b, 1, &[0; 10_000])?;
            a.recv(1, &mut [])?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        a.send(to_b, 1, &[])?;
        Ok(times)
    };
    together(trips, || {
        while b.recv(1, &mut [0; 10_000])?.len > 0 {
            b.send(to_a, 1, &[])?;
        }
        Ok(())
    })
}

fn idle_share(provider: &str) -> Result<f64> {
    let [(mut a, to_b), (mut b, _)] = pair(provider, [Progress::Auto; 2], Wait::Spin)?;
    a.send(to_b, 1, &[])?;
    b.recv(1, &mut [])?;
    std::thread::sleep(IDLE / 3);
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let before = processor_time()?;
    std::thread::sleep(IDLE);
    Ok((processor_time()? - before).div_duration_f64(IDLE) * 100.0 / 2.0)
}

fn spread(mut micros: Vec<f64>) -> String {
    micros.sort_by(f64::total_cmp);
    format!(
        "{:.0} µs, p99 {:.0} µs",
        micros[micros.len() / 2],
        micros[micros.len() * 99 / 100]
    )
}

pub fn measure() -> Result<()> {
    for provider in ["shm", "tcp", "udp"] {
        let ratio = |has_window| -> Result<f64> {
            let turn = |_| {
                Ok(latency(provider, Progress::Auto, has_window)?
                    / latency(provider, Progress::Manual, has_window)?)
            };
            Ok(median((0..TURNS).map(turn).collect::<Result<_>>()?))
        };
        println!(
            "{provider}: latency over manual progress {:.3}, with a window open {:.3}",
            ratio(false)?,
            ratio(true)?
        );
        println!(
            "{provider}: a put to an owner that computes {}",
            spread(put_while_computing(provider)?)
        );
        println!(
            "{provider}: a round trip behind 1 GiB {}",
            spread(behind_a_long_one(provider)?)
        );
        println!(
            "{provider}: an idle endpoint uses {:.3}% of a core",
            idle_share(provider)?
        );
    }
    Ok(())
}
