//! Senders that outrun their receivers.

use std::time::Duration;

use tautline::{Error, Filter, Wait};
use tautline_tests::endpoints::{carry, config, eventually, open, pattern, providers};
use tautline_tests::process::{Child, Holdings, Line};

use crate::echo::SIZES;

const FLOOD: Filter = Filter::notice(0).ignoring(u64::MAX);

pub fn flooder(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    let (count, len): (u64, usize) = (line.hear(), line.hear());
    let (peer, bytes) = (endpoint.peer(&line.hear()).unwrap(), vec![7; len]);
    endpoint.batch(|endpoint| {
        for label in (0..count).map(tautline::Label::notice) {
            endpoint.send(peer, label, &bytes).unwrap();
        }
    });
}

pub fn flooded(line: &mut Line) {
    let (provider, count, len): (String, u64, usize) = (line.hear(), line.hear(), line.hear());
    let (mut endpoint, mut bystander) = (open(&provider), open(&provider));
    let baseline = Holdings::now();
    let child = Child::spawn(flooder, &[&provider, &count, &len, &endpoint.address()]);
    let limit = (8 << 20) / (len as u64 + 256);
    eventually(|| {
        endpoint.progress();
        (endpoint.counters().unexpected >= limit * 9 / 10).then_some(())
    });
    let more = endpoint.within(Duration::from_millis(200), |endpoint| endpoint.probe(1));
    assert!(matches!(more, Err(Error::TimedOut(_))));
    assert!(endpoint.counters().unexpected <= limit + 1);
    let held = Holdings::now().heap - baseline.heap;
    assert!(held < 16 << 20, "{provider} holds {held} bytes");
    for len in SIZES {
        carry(&mut bystander, &mut endpoint, len);
    }
    let mut bytes = vec![0; len];
    for number in 0..count {
        assert_eq!(endpoint.recv(FLOOD, &mut bytes).unwrap().tag, number);
    }
    child.finish();
    eprintln!("{provider}: {count} messages of {len} bytes, {held} bytes held");
}

pub fn flood(small_messages: u64) {
    for provider in providers() {
        for (count, len) in [(small_messages, 8), (small_messages / 20, 4097)] {
            Child::spawn(flooded, &[&provider, &count, &len]).finish();
        }
    }
}

#[test]
fn unexpected_messages_meet_back_pressure_and_arrive_in_order() {
    flood(100_000);
}

#[test]
fn a_short_send_needs_no_receive_while_its_peer_has_room() {
    for provider in providers() {
        let (mut sender, mut receiver) = (open(&provider), open(&provider));
        let peer = sender.peer(&receiver.address()).unwrap();
        // Far more than the first credit, and all before the receiver has granted the rest.
        let sends = Vec::from_iter((0..300).map(|_| sender.post_send(peer, 1, vec![0; 8000])));
        for send in sends {
            let sent = eventually(|| (receiver.progress(), sender.test(send)).1);
            sent.result.unwrap();
        }
    }
}

/// Each side posts all of its sends, far past its credit, before it receives anything.
pub fn flood_each_other(count: u64) {
    let len = |number: u64| match number % 200 {
        0..5 => SIZES[number as usize % 5].min(300_000),
        other => other as usize,
    };
    for provider in providers() {
        for wait in [Wait::Block, Wait::Adaptive] {
            let config = config(&provider).unexpected_limit(0).wait(wait);
            let pair = [(); 2].map(|()| config.open().unwrap());
            let others = [pair[1].address(), pair[0].address()];
            std::thread::scope(|threads| {
                for (mut endpoint, other) in pair.into_iter().zip(others) {
                    threads.spawn(move || {
                        let peer = endpoint.peer(&other).unwrap();
                        for number in 0..count {
                            let send =
                                endpoint.post_send(peer, number, pattern(number, len(number)));
                            endpoint.detach(send);
                        }
                        let mut bytes = vec![0; 300_000];
                        for number in 0..count {
                            let message = endpoint.recv(Filter::ANY_TAG, &mut bytes).unwrap();
                            assert!(bytes[..message.len] == pattern(number, len(number)));
                        }
                        endpoint.close().unwrap();
                    });
                }
            });
        }
    }
}

#[test]
fn two_peers_that_flood_each_other_both_finish() {
    flood_each_other(6000);
}

#[test]
fn more_busy_shm_peers_than_wide_or_hot_lanes_all_get_through() {
    const BURST: u64 = 100;
    let mut hub = open("shm");
    let mut spokes = Vec::from_iter((0..70).map(|_| open("shm")));
    for _ in 0..2 {
        for spoke in &mut spokes {
            let (out, back) = carry(&mut hub, spoke, 8);
            for number in 0..BURST {
                let bytes = pattern(number, number as usize);
                let send = hub.post_send(out, number, bytes.clone());
                hub.detach(send);
                let send = spoke.post_send(back, number, bytes);
                spoke.detach(send);
            }
        }
        // The last spokes have no wide FIFO until the first have given theirs up.
        for spoke in spokes.iter_mut().rev() {
            let from = Filter::ANY_TAG.from_peer(hub.peer(&spoke.address()).unwrap());
            let mut bytes = [0; BURST as usize];
            for number in 0..BURST {
                let message = eventually(|| {
                    hub.progress();
                    spoke.try_recv(Filter::ANY_TAG, &mut bytes).unwrap()
                });
                assert_eq!(bytes[..message.len], pattern(number, number as usize));
                let message = eventually(|| {
                    spoke.progress();
                    hub.try_recv(from, &mut bytes).unwrap()
                });
                assert_eq!(bytes[..message.len], pattern(number, number as usize));
            }
        }
    }
}

#[test]
fn clients_that_leave_their_messages_behind_cannot_fill_a_server() {
    let mut server = config("shm")
        .total_unexpected_limit(16 << 20)
        .open()
        .unwrap();
    let (bytes, mut visits) = (vec![7; 4096], 0);
    let visit = |server: &mut tautline::Endpoint| {
        let mut client = open("shm");
        let peer = client.peer(&server.address())?;
        for _ in 0..80 {
            let ticket = client.post_send(
                peer,
                tautline::Label::tag(1).until(tautline::Level::Delivered),
                bytes.clone(),
            );
            eventually(|| {
                server.progress();
                client.test(ticket)
            })
            .result?;
        }
        Ok::<_, Error>(())
    };
    while visit(&mut server).is_ok() {
        visits += 1;
        assert!(visits < 60, "the server holds {visits} clients' messages");
    }
    assert!(visits >= 32);
    for _ in 0..visits * 80 {
        server.recv(1, &mut [0; 4096]).unwrap();
    }
    visit(&mut server).unwrap();
}
