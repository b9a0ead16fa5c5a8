//! An 8-byte `shm` ping-pong in each way of calling, against the raw calls.

use std::mem::take;
use std::time::Instant;

use anyhow::Result;
use tautline::{Endpoint, Event, Peer, Progress, RawBytes, Wait};

use crate::median;
use crate::rally::{Pair, pair, together};

const TAG: u64 = 1;
const TURNS: usize = 41;
const ROUNDS: u32 = 10_000;

/// One half of a turn: it receives, or else sends.
trait Half: Fn(&mut Endpoint, Peer, &mut Vec<u8>, bool) -> tautline::Result<()> + Sync {}

impl<F: Fn(&mut Endpoint, Peer, &mut Vec<u8>, bool) -> tautline::Result<()> + Sync> Half for F {}

/// Half a round trip in nanoseconds.
fn time([(a, to_b), (b, to_a)]: &mut Pair, half: impl Half) -> Result<f64> {
    let play = |endpoint: &mut Endpoint, peer, serves: bool| {
        let (mut ball, mut start) = (vec![0; 8], Instant::now());
        for turn in 0..2 * (ROUNDS + 1) {
            // The first round waits for the partner's thread to reach its CPU.
            if turn == 2 {
                start = Instant::now();
            }
            half(endpoint, peer, &mut ball, (turn % 2 == 1) == serves)?;
        }
        Ok(start.elapsed().as_nanos() as f64 / f64::from(2 * ROUNDS))
    };
    together(|| play(a, *to_b, true), || play(b, *to_a, false).map(drop))
}

fn raw(
    endpoint: &mut Endpoint,
    to: Peer,
    ball: &mut Vec<u8>,
    receives: bool,
) -> tautline::Result<()> {
    let bytes = [RawBytes::new(ball.as_mut_ptr(), 8)];
    // SAFETY: the operation is finished before the borrow ends.
    let ticket = unsafe {
        match receives {
            true => Some(endpoint.post_recv_raw(TAG, &bytes)),
            false => endpoint.post_send_raw(to, TAG, &bytes),
        }
    };
    ticket.map_or(Ok(()), |ticket| endpoint.finish(ticket).map(drop))
}

fn owned(
    endpoint: &mut Endpoint,
    to: Peer,
    ball: &mut Vec<u8>,
    receives: bool,
) -> tautline::Result<()> {
    let ticket = match receives {
        true => endpoint.post_recv(TAG, take(ball)),
        false => endpoint.post_send(to, TAG, take(ball)),
    };
    let done = endpoint.wait(ticket)?;
    *ball = done.buffer.into_vec();
    done.result.map(drop)
}

fn events(
    endpoint: &mut Endpoint,
    to: Peer,
    ball: &mut Vec<u8>,
    receives: bool,
) -> tautline::Result<()> {
    if !receives {
        return endpoint.send(to, TAG, ball);
    }
    let ticket = endpoint.post_recv(TAG, take(ball));
    endpoint.enqueue(ticket, 0);
    loop {
        if let Event::Done { completion, .. } = endpoint.next_event()? {
            *ball = completion.buffer.into_vec();
            return completion.result.map(drop);
        }
    }
}

/// The time of each way, in the order of their names.
fn each_way(spinning: &mut Pair, adaptive: &mut Pair) -> Result<[f64; 7]> {
    let blocking = |endpoint: &mut Endpoint, to, ball: &mut Vec<u8>, receives| match receives {
        true => endpoint.recv(TAG, ball).map(drop),
        false => endpoint.send(to, TAG, ball),
    };
    Ok([
        time(spinning, raw)?,
        time(spinning, blocking)?,
        time(
            spinning,
            |endpoint: &mut Endpoint, to, ball: &mut Vec<u8>, receives| {
                let started = endpoint.scope(|scope| {
                    Ok(if receives {
                        scope.recv(TAG, ball)
                    } else {
                        scope.send(to, TAG, ball)
                    })
                });
                started.map(drop)
            },
        )?,
        time(spinning, owned)?,
        time(spinning, events)?,
        time(
            spinning,
            |endpoint: &mut Endpoint, to, ball: &mut Vec<u8>, receives| {
                while receives && endpoint.try_recv(TAG, ball)?.is_none() {}
                if receives {
                    Ok(())
                } else {
                    endpoint.send(to, TAG, ball)
                }
            },
        )?,
        time(adaptive, blocking)?,
    ])
}

pub fn measure() -> Result<()> {
    let names = [
        "send and recv",
        "scope",
        "owned buffers",
        "events",
        "try_recv",
        "Wait::Adaptive",
    ];
    let mut spinning = pair("shm", [Progress::Auto; 2], Wait::Spin)?;
    let mut adaptive = pair("shm", [Progress::Auto; 2], Wait::Adaptive)?;
    let turns = (0..TURNS).map(|_| each_way(&mut spinning, &mut adaptive));
    let turns = turns.collect::<Result<Vec<_>>>()?;
    println!(
        "the raw calls: {:.0} ns",
        median(turns.iter().map(|turn| turn[0]).collect())
    );
    for (way, name) in (1..).zip(names) {
        let ratio = median(turns.iter().map(|turn| turn[way] / turn[0]).collect());
        println!("{name}: {ratio:.2}x");
    }
    Ok(())
}
