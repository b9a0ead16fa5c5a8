//! A process that returns every message.

use tautline::{Endpoint, Filter, Peer};
use tautline_tests::endpoints::{open, pattern};
use tautline_tests::process::{Child, Line};

/// One for each way that a message can take.
pub const SIZES: [usize; 5] = [8, 3000, 30_000, 200_000, 1 << 20];
pub const QUIT: u64 = u64::MAX;

pub fn echo(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    line.say(endpoint.address());
    serve(&mut endpoint);
}

pub fn serve(endpoint: &mut Endpoint) {
    let mut buffer = vec![0; 1 << 20];
    endpoint.set_timeout(None);
    while let message = endpoint.recv(Filter::ANY_TAG, &mut buffer).unwrap()
        && message.tag != QUIT
    {
        let bytes = &buffer[..message.len];
        endpoint.send(message.peer, message.tag, bytes).unwrap();
    }
}

pub fn start(endpoint: &mut Endpoint, providers: &str) -> (Child, Peer) {
    let mut child = Child::spawn(echo, &[&providers]);
    let peer = endpoint.peer(&child.line.hear()).unwrap();
    (child, peer)
}

#[track_caller]
pub fn bounce(endpoint: &mut Endpoint, peer: Peer, sizes: &[usize]) {
    for &len in sizes {
        let (sent, mut back) = (pattern(len as u64, len), vec![0; len]);
        endpoint.send(peer, 1, &sent).unwrap();
        let from_peer = Filter::tag(1).from_peer(peer);
        endpoint.recv(from_peer, &mut back).unwrap();
        assert!(back == sent, "{len} bytes came back changed");
    }
}

#[track_caller]
pub fn dismiss(endpoint: &mut Endpoint, peer: Peer, child: Child) {
    endpoint.send(peer, QUIT, &[]).unwrap();
    endpoint.flush(peer).unwrap();
    child.finish();
}
