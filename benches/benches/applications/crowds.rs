//! What each topic, subscriber and region costs when there are ten times as many.

use std::time::Instant;

use anyhow::Result;
use tautline::topic::Topic;
use tautline::{Access, Region, Target};

use crate::calls::{LOOPBACK, config};
use crate::table::{Goal, compare};

const ROUNDS: usize = 40;

fn topic(number: usize) -> Topic {
    Topic::new(&format!("crowd {} {number}", std::process::id())).config(config("tcp"))
}

fn each(began: Instant, count: usize) -> f64 {
    began.elapsed().as_nanos() as f64 / count as f64
}

/// The time to open a topic, subscribe, pass a message and close.
fn topics(count: usize) -> Result<f64> {
    let (began, mut open) = (Instant::now(), Vec::new());
    for topic in (0..count).map(topic) {
        let (mut publisher, mut subscriber) = (topic.publisher()?, topic.subscriber()?);
        publisher.publish("tick")?;
        subscriber.recv()?;
        open.push((publisher, subscriber));
    }
    drop(open);
    Ok(each(began, count))
}

/// The time to publish, where all topics share a port and one in five has a subscriber there.
fn topics_on_a_port(count: usize) -> Result<f64> {
    let mut at: std::net::SocketAddr = LOOPBACK.parse()?;
    let (mut publishers, mut subscribers) = (Vec::new(), Vec::new());
    for number in 0..count {
        let mut publisher = topic(number).publisher()?;
        at = publisher.listen(at, None)?;
        if number % 5 == 0 {
            subscribers.push(topic(number).dial(at, None)?);
        }
        publisher.publish("first")?;
        publishers.push(publisher);
    }
    let began = Instant::now();
    for _ in 0..ROUNDS {
        publishers
            .iter_mut()
            .try_for_each(|it| it.publish("tick"))?;
    }
    Ok(each(began, ROUNDS * count))
}

/// The time to join a topic, take its messages and leave.
fn subscribers(count: usize) -> Result<f64> {
    let topic = topic(0).max_subscribers(count);
    let (mut publisher, began) = (topic.publisher()?, Instant::now());
    let all: Result<Vec<_>, _> = (0..count).map(|_| topic.subscriber()).collect();
    let mut all = all?;
    for _ in 0..ROUNDS {
        publisher.publish("tick")?;
        all.iter_mut().try_for_each(|it| it.recv().map(drop))?;
    }
    drop(all);
    while publisher.subscribers() > 0 {
        std::thread::yield_now();
    }
    Ok(each(began, count))
}

/// The time to make a region, open a window on it, have that written to and close it.
fn regions(count: usize) -> Result<f64> {
    let (mut owner, mut writer) = (config("shm").open()?, config("shm").open()?);
    let (peer, began) = (writer.peer(&owner.address())?, Instant::now());
    let all = Vec::from_iter((0..count).map(|_| Region::new(vec![0u8; 1000])));
    let keys = Vec::from_iter(all.iter().map(|it| owner.register(it, Access::Write)));
    for key in &keys {
        let put = writer.post_put(Target::new(peer, *key), vec![7; 1000]);
        while writer.test(put).is_none() {
            owner.progress();
        }
    }
    anyhow::ensure!(all.iter().all(|it| it.to_vec() == [7; 1000]));
    keys.into_iter().for_each(|key| _ = owner.revoke(key));
    drop(all);
    Ok(each(began, count))
}

pub fn measure() -> Result<()> {
    for (what, usual, time) in [
        ("topic", 50, topics as fn(usize) -> Result<f64>),
        ("message, topics on a port", 50, topics_on_a_port),
        ("subscriber", 32, subscribers),
        ("region", 1000, regions),
    ] {
        let what = format!("ns for each {what}, {} / {usual}", 10 * usual);
        compare(&what, Goal::AtMost(2.0), 3, |is_crowded| {
            time(if is_crowded { 10 * usual } else { usual })
        })?;
    }
    Ok(())
}
