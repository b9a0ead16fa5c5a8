//! An 8-byte ping-pong, timed in short batches so that several endpoints can take turns.

use std::time::Instant;

use anyhow::Result;
use tautline::{Endpoint, Peer, Transport};

const BALL: u64 = 0xba11;

/// Half a round trip in nanoseconds, over `rounds` of them. One side `serves`.
pub fn rally<T: Transport>(
    endpoint: &mut Endpoint<T>,
    peer: Peer,
    serves: bool,
    rounds: u32,
) -> Result<f64> {
    let mut ball = [0; 8];
    let start = Instant::now();
    for _ in 0..rounds {
        if serves {
            endpoint.send(peer, BALL, &ball)?;
        }
        endpoint.recv(BALL, &mut ball)?;
        if !serves {
            endpoint.send(peer, BALL, &ball)?;
        }
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(2 * rounds))
}
