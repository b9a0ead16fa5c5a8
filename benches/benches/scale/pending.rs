//! Costs that must not depend on how many other operations are pending.

use std::time::Instant;

use anyhow::Result;
use tautline::{AsyncEndpoint, Buffer, Endpoint, Filter, Label, Level, Progress, Wait};

use crate::{config, median, pin};

const OTHERS: u64 = 100_000;
const TURNS: usize = 501;

fn open() -> Result<Endpoint> {
    Ok(config("tcp", Wait::Adaptive)
        .progress(Progress::Manual)
        .open()?)
}

fn micros(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e6
}

/// The times to cancel a queued send and to drop a peer, beside so many receives and sends.
fn cancel_and_drop(others: u64) -> Result<[f64; 2]> {
    let (mut endpoint, absent, visitor) = (open()?, open()?, open()?);
    let peer = endpoint.peer(&absent.address())?;
    // These use up the first credit, so that later ones queue.
    for tag in 0..others + 4096 {
        let _ = endpoint.post_send(peer, Label::tag(tag).until(Level::Matched), Buffer::Empty);
    }
    (0..others)
        .for_each(|tag| _ = endpoint.post_recv(Filter::tag(tag).from_peer(peer), Buffer::Empty));
    let (mut cancels, mut drops) = (Vec::new(), Vec::new());
    for _ in 0..TURNS {
        let send = endpoint.post_send(peer, 0, Buffer::Empty);
        cancels.push(micros(|| assert!(endpoint.cancel(send))));
        let guest = endpoint.peer(&visitor.address())?;
        let _ = endpoint.post_recv(Filter::ANY_TAG.from_peer(guest), Buffer::Empty);
        drops.push(micros(|| endpoint.abort(guest)));
    }
    endpoint.abort(peer);
    Ok([median(cancels), median(drops)])
}

/// A round trip between two async endpoints, one of which has so many tasks waiting.
async fn wake(others: u64) -> Result<f64> {
    let (mut client, server) = (open()?, open()?);
    let peer = client.peer(&server.address())?;
    let (client, server) = (AsyncEndpoint::new(client)?, AsyncEndpoint::new(server)?);
    for tag in 0..=others {
        let server = server.clone();
        tokio::spawn(async move {
            while let Ok(message) = server.recv(tag, &mut Vec::new(), 0).await {
                let _ = server.send(message.peer, 0, &[]).await;
            }
        });
    }
    let mut times = Vec::new();
    for _ in 0..10 * TURNS {
        let start = Instant::now();
        client.send(peer, 0, &[]).await?;
        client.recv(0, &mut Vec::new(), 0).await?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times.split_off(9 * TURNS)))
}

pub fn measure() -> Result<()> {
    pin(0)?;
    for others in [0, OTHERS] {
        let [cancel, drop] = cancel_and_drop(others)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let wake = runtime.block_on(wake(others))?;
        println!(
            "beside {others} operations: a cancel {cancel:.2} µs, a peer's end {drop:.1} µs, an async round trip {wake:.1} µs"
        );
    }
    Ok(())
}
