//! The cost of a message as the queues grow, with the tags in the worst order.

use std::time::Instant;

use anyhow::Result;
use tautline::{Buffer, Wait};

use crate::{config, median};

/// Nanoseconds a message, sender and receiver together, with `depth` distinct tags waiting.
fn cost(depth: u64, posted: bool) -> Result<f64> {
    let config = config("shm", Wait::Spin);
    let (mut sender, mut receiver) = (config.open()?, config.open()?);
    let peer = sender.peer(&receiver.address())?;
    let (mut tickets, mut figures) = (Vec::new(), Vec::new());
    for _ in 0..(300_000 / depth).clamp(15, 2000) {
        let start = Instant::now();
        if posted {
            tickets.extend(
                (0..depth)
                    .rev()
                    .map(|tag| receiver.post_recv(tag, Buffer::Empty)),
            );
        }
        for tag in 0..depth {
            while sender.try_send(peer, tag, &[]).is_err() {
                receiver.progress();
            }
        }
        if !posted {
            receiver.probe(depth - 1)?;
            tickets.extend(
                (0..depth)
                    .rev()
                    .map(|tag| receiver.post_recv(tag, Buffer::Empty)),
            );
        }
        for ticket in tickets.drain(..) {
            receiver.wait(ticket)?.result?;
        }
        figures.push(start.elapsed().as_nanos() as f64 / depth as f64);
    }
    Ok(median(figures))
}

pub fn measure() -> Result<()> {
    for (name, posted) in [("posted", true), ("unexpected", false)] {
        let [few, some, many] = [
            cost(100, posted)?,
            cost(1000, posted)?,
            cost(10_000, posted)?,
        ];
        println!(
            "a message among 100, 1,000 and 10,000 {name} tags: {few:.0}, {some:.0} and {many:.0} ns"
        );
    }
    Ok(())
}
