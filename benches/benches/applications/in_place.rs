//! One-way latency in place. As in iceoryx2's client, each side touches the two ends of a message.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tautline::Wait;
use tautline::topic::{Publisher, Slow, Subscriber, Topic};
use tautline_tests::endpoints::config;
use tautline_tests::process::{Child, Line};
use tautline_tests::simulation::heap::allocations;

use crate::table::{Goal, compare, pin, quantile};

fn topic(name: &str, len: usize) -> Topic {
    let topic = Topic::new(name).max_len(len).depth(64).slow(Slow::Wait);
    topic.config(config("shm").wait(Wait::Spin))
}

fn open(ours: &str, theirs: &str, len: usize) -> Result<(Publisher, Subscriber)> {
    let mut publisher = topic(ours, len).publisher()?;
    let subscriber = topic(theirs, len).subscriber()?;
    publisher.wait_for_subscribers(1)?;
    Ok((publisher, subscriber))
}

#[inline(always)]
fn send(publisher: &mut Publisher, len: usize, round: u64) {
    let mut loan = publisher.loan(len).unwrap();
    loan[..8].copy_from_slice(&round.to_ne_bytes());
    loan[len - 8..].copy_from_slice(&round.to_ne_bytes());
    loan.commit();
}

#[inline(always)]
fn receive(subscriber: &mut Subscriber, len: usize) -> Option<u64> {
    let sample = subscriber.recv().ok()?;
    let round = sample.get(0);
    assert_eq!(sample.get(len - 8), round);
    round
}

pub fn echo(line: &mut Line) {
    pin(1);
    let (name, len): (String, usize) = (line.hear(), line.hear());
    let (mut publisher, mut subscriber) = open(&format!("{name} back"), &name, len).unwrap();
    while let Some(round) = receive(&mut subscriber, len) {
        send(&mut publisher, len, round);
    }
}

/// The latency, and the allocations meanwhile.
fn ours(len: usize) -> Result<(f64, u64)> {
    const ROUNDS: u64 = 10_000;
    pin(0);
    let name = format!("in place {}", std::process::id());
    let _echo = Child::spawn(echo, &[&name, &len]);
    let (mut publisher, mut subscriber) = open(&name, &format!("{name} back"), len)?;
    let before = allocations();
    let mut samples = [(); 15].map(|()| {
        let began = Instant::now();
        for round in 0..ROUNDS {
            send(&mut publisher, len, round);
            assert_eq!(receive(&mut subscriber, len), Some(round));
        }
        began.elapsed().as_nanos() as f64 / (2 * ROUNDS) as f64
    });
    let allocated = allocations() - before;
    Ok((quantile(&mut samples, 0.5), allocated))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

pub fn measure() -> Result<()> {
    let clients =
        output(Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/build")).arg("iceoryx2"))?;
    let (iceoryx2, mut allocated) = (format!("{}/iceoryx2", clients.trim()), 0);
    for len in [64, 4 << 10, 64 << 10, 4 << 20] {
        compare(
            &format!("ns one way, {len} B in place / iceoryx2"),
            Goal::AtMost(0.5),
            5,
            |is_ours| {
                if is_ours {
                    return ours(len).inspect(|it| allocated += it.1).map(|it| it.0);
                }
                let words = ["in-place", "lat", &len.to_string(), "0,1", "0.1"];
                let report: serde_json::Value =
                    serde_json::from_str(&output(Command::new(&iceoryx2).args(words))?)?;
                report["latency_ns"]
                    .as_f64()
                    .context("the client gave no latency")
            },
        )?;
    }
    println!("allocations in place: {allocated}");
    Ok(())
}
