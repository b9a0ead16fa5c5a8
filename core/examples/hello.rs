//! Two endpoints and one message. An address also prints and parses, for another process.

use tautline::Endpoint;

fn main() -> tautline::Result<()> {
    let mut here = Endpoint::open()?;
    let mut there = Endpoint::open()?;

    let peer = here.peer(&there.address())?;
    here.send(peer, 7, b"hello")?;

    let mut buffer = [0; 64];
    let message = there.recv(7, &mut buffer)?;
    let text = String::from_utf8_lossy(&buffer[..message.len]);
    println!("{text}, over {}", there.route(message.peer)?.provider);
    Ok(())
}
