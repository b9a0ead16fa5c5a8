//! The program that the lab's `instructions` suite counts:
//! `fast_path shm|default one-way|answers MESSAGES`.
//!
//! Both endpoints are in one thread, so nothing waits and every run takes the same paths. It is no
//! example, because development dependencies would change features and force a second build.

use std::error::Error;
use std::hint::black_box;

use tautline::providers::shm::Shm;
use tautline::select::Request;
use tautline::{Config, Endpoint, Peer, Transport};

const TAG: u64 = 7;

#[inline(never)]
fn counted_send<T: Transport>(endpoint: &mut Endpoint<T>, to: Peer, bytes: &[u8; 8]) {
    endpoint.send(to, TAG, bytes).expect("a send");
}

#[inline(never)]
fn counted_recv<T: Transport>(endpoint: &mut Endpoint<T>, into: &mut [u8; 8]) {
    let message = endpoint.recv(TAG, into).expect("a message");
    assert_eq!(message.len, into.len());
}

fn exchange<T: Transport>(
    open: impl Fn() -> tautline::Result<Endpoint<T>>,
    is_answered: bool,
    messages: u64,
) -> tautline::Result<()> {
    let (mut sender, mut receiver) = (open()?, open()?);
    let (mut peer, mut back) = (
        sender.peer(&receiver.address())?,
        receiver.peer(&sender.address())?,
    );
    let mut received = [0; 8];
    for number in 0..messages {
        counted_send(&mut sender, peer, black_box(&number.to_ne_bytes()));
        counted_recv(&mut receiver, &mut received);
        assert_eq!(u64::from_ne_bytes(received), number);
        if is_answered {
            std::mem::swap(&mut sender, &mut receiver);
            std::mem::swap(&mut peer, &mut back);
        }
    }
    assert_eq!(sender.route(peer)?.provider, "shm");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let config = Config::new().request(Request::new().loopback_only(true));
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["shm", traffic, messages] => exchange(
            || config.open_on::<Shm>(),
            *traffic == "answers",
            messages.parse()?,
        )?,
        ["default", traffic, messages] => {
            exchange(|| config.open(), *traffic == "answers", messages.parse()?)?
        }
        _ => return Err("usage: fast_path shm|default one-way|answers MESSAGES".into()),
    }
    Ok(())
}
