//! Round trips between two processes.
//!
//! With no argument it starts its own partner. `ping_pong ADDRESS` is that partner: it answers the
//! endpoint at the address.

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use tautline::{Endpoint, Filter};

const READY: u64 = 1;
const BALL: u64 = 2;
const ROUNDS: u32 = 100_000;

fn main() -> Result<(), Box<dyn Error>> {
    let mut endpoint = Endpoint::open()?;
    let mut ball = [0; 8];

    if let Some(address) = std::env::args().nth(1) {
        let peer = endpoint.peer(&address.parse()?)?;
        endpoint.send(peer, READY, &[])?;
        for _ in 0..ROUNDS {
            endpoint.recv(Filter::tag(BALL).from_peer(peer), &mut ball)?;
            endpoint.send(peer, BALL, &ball)?;
        }
        return Ok(());
    }

    let mut partner = Command::new(std::env::current_exe()?)
        .arg(endpoint.address().to_string())
        .spawn()?;
    let peer = endpoint.recv(READY, &mut [])?.peer;
    let provider = endpoint.route(peer)?.provider;
    let start = Instant::now();
    for round in 0..u64::from(ROUNDS) {
        endpoint.send(peer, BALL, &round.to_le_bytes())?;
        endpoint.recv(Filter::tag(BALL).from_peer(peer), &mut ball)?;
        assert_eq!(u64::from_le_bytes(ball), round);
    }
    println!(
        "{:?} one way, over {provider}",
        start.elapsed() / (2 * ROUNDS)
    );
    partner.wait()?;
    Ok(())
}
