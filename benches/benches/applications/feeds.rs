//! What subscribers cost their publisher and each other. It has one core, and they share the other.

use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tautline::topic::{Publisher, Topic};
use tautline_tests::process::{Child, Line};
use tautline_tests::simulation::heap::allocations;

use crate::table::{Goal, compare, pin, quantile};

/// A tenth of a second of a feed at 100,000 a second.
const TENTH: usize = 10_000;
const GAP_NS: u64 = 10_000;
const WARM_UP: usize = 3000;

fn now() -> u64 {
    nanoseconds(ClockId::Monotonic)
}

fn nanoseconds(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32).as_nanos() as u64
}

/// Follows a feed to its end, and says its p99.9 and how often it allocated.
pub fn subscriber(line: &mut Line) {
    pin(1);
    let mut delays = vec![f64::NAN; 6 * TENTH];
    delays.clear();
    let mut subscriber = Topic::new(&line.hear::<String>()).subscriber().unwrap();
    line.say("joined");
    let before = allocations();
    while let Ok(sample) = subscriber.recv() {
        let sent: u64 = sample.get(0).unwrap();
        if sample.sequence() >= WARM_UP as u64 && delays.len() < delays.capacity() {
            delays.push((now() - sent) as f64);
        }
    }
    line.say(allocations() - before);
    delays.push(0.0);
    line.say(quantile(&mut delays, 0.999));
}

fn open(subscribers: usize) -> Result<(Publisher, Vec<Child>)> {
    pin(0);
    let name = format!("feed {}", std::process::id());
    let publisher = Topic::new(&name).max_len(256).publisher()?;
    let mut children = Vec::from_iter((0..subscribers).map(|_| Child::spawn(subscriber, &[&name])));
    children.iter_mut().for_each(|child| child.line.pause());
    Ok((publisher, children))
}

/// Publishes ticks of 64 to 200 bytes, and gives the mean time of one, with one reading of the clock.
/// With no gap, it leaves out the time in which others had the core.
fn feed(publisher: &mut Publisher, ticks: usize, gap: u64) -> Result<f64> {
    let (start, ran_before) = (now(), nanoseconds(ClockId::ThreadCPUTime));
    let (mut due, mut spent) = (start + gap, 0);
    for number in 0..ticks {
        let began = std::iter::repeat_with(now)
            .find(|now| *now >= due)
            .unwrap_or(due);
        let mut tick = publisher.loan(64 + number * 37 % 137)?;
        tick.fill(7);
        tick[..8].copy_from_slice(&began.to_ne_bytes());
        tick.commit();
        spent += now() - began;
        due += gap;
    }
    // A scheduler that shares by group gives others most of this core once the subscribers fill theirs.
    let ran = (nanoseconds(ClockId::ThreadCPUTime) - ran_before) as f64 / (now() - start) as f64;
    Ok(spent as f64 * if gap == 0 { ran } else { 1.0 } / ticks as f64)
}

pub fn measure_fan_out() -> Result<()> {
    for (pace, ticks, gap) in [
        ("flat out", 100 * TENTH, 0),
        ("100,000 a second", 2 * TENTH, GAP_NS),
        ("1,000 a second", 200, 100 * GAP_NS),
    ] {
        compare(
            &format!("ns to publish, {pace}, to 32 / to 1"),
            Goal::AtMost(1.2),
            5,
            |is_crowded| {
                let (mut publisher, _children) = open(if is_crowded { 32 } else { 1 })?;
                feed(&mut publisher, WARM_UP, GAP_NS)?;
                let means = (0..20).map(|_| feed(&mut publisher, ticks / 20, gap));
                Ok(quantile(&mut means.collect::<Result<Vec<_>>>()?, 0.5))
            },
        )?;
    }
    Ok(())
}

pub fn measure_tail() -> Result<()> {
    let mut allocated = 0;
    compare(
        "ns at p99.9 of a feed, beside a stopped one / alone",
        Goal::AtMost(1.2),
        11,
        |is_disturbed| {
            let (mut publisher, mut children) = open(1 + usize::from(is_disturbed))?;
            children[1..].iter().for_each(Child::stop);
            let before = allocations();
            feed(&mut publisher, WARM_UP + 4 * TENTH, GAP_NS)?;
            allocated += allocations() - before;
            drop(publisher);
            allocated += children[0].line.hear::<u64>();
            Ok(children[0].line.hear())
        },
    )?;
    println!("allocations in a feed: {allocated}");
    Ok(())
}
