//! An 8-byte ping-pong, timed in short batches so that several endpoints can take turns.

use std::time::Instant;

use anyhow::{Result, anyhow};
use tautline::{Endpoint, Peer, Progress, Transport, Wait};

use crate::{config, pin};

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

pub type Pair = [(Endpoint, Peer); 2];

/// Each end is opened on the CPU of its number.
pub fn pair(provider: &str, progress: [Progress; 2], wait: Wait) -> Result<Pair> {
    let open = |cpu: usize| -> Result<Endpoint> {
        pin(cpu)?;
        Ok(config(provider, wait).progress(progress[cpu]).open()?)
    };
    let (mut b, mut a) = (open(1)?, open(0)?);
    let (to_b, to_a) = (a.peer(&b.address())?, b.peer(&a.address())?);
    Ok([(a, to_b), (b, to_a)])
}

/// Runs `near` on CPU 0 and `far` on CPU 1.
pub fn together<R>(
    near: impl FnOnce() -> Result<R>,
    far: impl FnOnce() -> Result<()> + Send,
) -> Result<R> {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| pin(1).and_then(|()| far()));
        let result = near();
        other
            .join()
            .map_err(|_| anyhow!("the partner panicked"))?
            .and(result)
    })
}
