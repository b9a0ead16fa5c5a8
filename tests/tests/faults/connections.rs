//! Making, ending and remaking connections, and choosing their routes.

use std::net::TcpListener;

use tautline::{Endpoint, Error, Event, Filter, LossKind, Transport};
use tautline_tests::endpoints::{
    carry, config, eventually, loss, manual, open, pattern, providers,
};
use tautline_tests::process::{Child, Holdings, Line};
use tautline_transport::ip::from_iface_address;

use crate::echo::{self, SIZES};

pub fn tcp_port(endpoint: &Endpoint<impl Transport>) -> std::net::SocketAddr {
    let wire_id = tautline::providers::tcp::spec::SPEC.wire_id;
    from_iface_address(endpoint.address().iface_address(wire_id).unwrap()).unwrap()
}

#[test]
fn simultaneous_connects_keep_order_however_the_polls_fall() {
    const COUNT: u64 = 30;
    for provider in providers() {
        for seed in 0..25 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut pair = [open(&provider), open(&provider)];
            let others = [pair[1].address(), pair[0].address()];
            let (mut sent, mut received) = ([0; 2], [0; 2]);
            let len = |number: u64| SIZES[number as usize % 3];
            let mut bytes = vec![0; SIZES[2]];
            eventually(|| {
                let side = sent.iter().position(|n| *n == 0).unwrap_or(rng.usize(..2));
                let (endpoint, number) = (&mut pair[side], sent[side]);
                let peer = endpoint.peer(&others[side]).unwrap();
                if number == 0 || (number < COUNT && rng.u8(..4) == 0) {
                    let send = endpoint.post_send(peer, number, pattern(number, len(number)));
                    endpoint.detach(send);
                    sent[side] += 1;
                    std::thread::sleep(std::time::Duration::from_micros(rng.u64(..200)));
                } else if let Some(message) = endpoint.try_probe(Filter::ANY_TAG).unwrap() {
                    let receive = endpoint.post_recv(message.tag, std::mem::take(&mut bytes));
                    let done = eventually(|| {
                        pair[1 - side].progress();
                        pair[side].test(receive)
                    });
                    bytes = done.buffer.into_vec();
                    let expected = pattern(received[side], len(received[side]));
                    assert!(bytes[..done.result.unwrap().len] == expected, "seed {seed}");
                    received[side] += 1;
                }
                (received == [COUNT; 2]).then_some(())
            });
        }
    }
}

#[test]
fn every_visit_counts_although_the_host_was_not_polling() {
    for provider in ["shm", "tcp"] {
        let (mut visitor, mut host) = (manual(provider), manual(provider));
        host.listen("127.0.0.1:0", None).unwrap();
        for visit in 0..5 {
            let peer = visitor.peer(&host.address()).unwrap();
            visitor.send(peer, visit, b"here").unwrap();
            visitor.disconnect(peer).unwrap();
            assert_eq!(loss(visitor.send(peer, 0, &[])), LossKind::Disconnected);
        }
        for visit in 0..5 {
            assert_eq!(host.recv(Filter::ANY_TAG, &mut [0; 4]).unwrap().tag, visit);
        }
    }
}

/// The host's call reaches the visitor's second connection, and the visitor's first call reaches
/// the host. Neither pair may take the other's progress, credit or socket for its own.
#[test]
fn a_call_that_crosses_a_redial_loses_and_reorders_nothing() {
    let len = |number| [8, 8000][number as usize % 2];
    for provider in ["shm", "tcp"].repeat(8) {
        let (mut visitor, mut host) = (manual(provider), manual(provider));
        host.listen("127.0.0.1:0", None).unwrap();
        let mut sent = 0;
        let mut send_some = |visitor: &mut Endpoint, peer| {
            for _ in 0..12 {
                let result = visitor.try_send(peer, sent, &pattern(sent, len(sent)));
                sent += u64::from(result.is_ok());
            }
        };
        let first = visitor.peer(&host.address()).unwrap();
        send_some(&mut visitor, first);
        visitor.disconnect(first).unwrap();
        let back = host.peer(&visitor.address()).unwrap();
        host.route(back).unwrap();
        let second = visitor.peer(&host.address()).unwrap();
        send_some(&mut visitor, second);
        for _ in 0..3 {
            std::thread::sleep(std::time::Duration::from_millis(10));
            visitor.progress();
            host.progress();
            send_some(&mut visitor, second);
        }
        let mut bytes = [0; 8000];
        for number in 0..sent {
            let message = eventually(|| {
                visitor.progress();
                host.try_recv(Filter::ANY_TAG, &mut bytes).unwrap()
            });
            assert_eq!(message.tag, number, "{provider}");
            assert!(bytes[..message.len] == pattern(number, len(number)));
        }
    }
}

pub fn churn(line: &mut Line) {
    let provider: String = line.hear();
    let config = config(&provider).wait(tautline::Wait::Block);
    let mut pair = [(); 2].map(|()| {
        config
            .clone()
            .progress(tautline::Progress::Manual)
            .open()
            .unwrap()
    });
    let mut visit = |count| {
        for _ in 0..count {
            pair.reverse();
            let [caller, called] = &mut pair;
            let peer = caller.peer(&called.address()).unwrap();
            caller.route(peer).unwrap();
            caller.disconnect(peer).unwrap();
            for endpoint in [caller, called] {
                while !matches!(endpoint.next_event().unwrap(), Event::Gone(_)) {}
            }
        }
        Holdings::now()
    };
    // The last 1024 peers are remembered.
    let (before, after) = (visit(1100), visit(500));
    assert_eq!(after.descriptors, before.descriptors);
    assert!(
        after.heap < before.heap + (32 << 10),
        "{before:?} {after:?}"
    );
}

#[test]
fn connections_that_come_and_go_leave_nothing() {
    for provider in ["shm", "tcp"] {
        Child::spawn(churn, &[&provider]).finish();
    }
}

#[test]
fn one_matcher_serves_peers_with_different_providers() {
    let mut endpoint = open("shm,tcp");
    let peers = [("shm", "shm"), ("tcp", "tcp"), ("shm,tcp", "shm")].map(|(has, route)| {
        let (child, peer) = echo::start(&mut endpoint, has);
        echo::bounce(&mut endpoint, peer, &SIZES);
        assert_eq!(endpoint.route(peer).unwrap().provider, route);
        endpoint.send(peer, 2, &[]).unwrap();
        (child, peer)
    });
    let mut sources = [(); 3].map(|()| endpoint.recv(2, &mut []).unwrap().peer);
    sources.sort();
    assert_eq!(sources, peers.each_ref().map(|(_, peer)| *peer));
    let counters = endpoint.counters();
    assert_eq!(
        (counters.messages_sent, counters.messages_received),
        (18, 18)
    );
    assert_eq!(counters.bytes_sent, 3 * SIZES.iter().sum::<usize>() as u64);
}

#[test]
fn with_no_provider_in_common_the_error_shows_both_sets() {
    let error = open("shm").peer(&open("tcp").address()).unwrap_err();
    assert!(matches!(error, Error::NoRoute { .. }));
    let text = error.to_string();
    assert!(text.contains("[shm]") && text.contains("[tcp]"), "{text}");
}

#[test]
fn data_ports_stay_in_their_range() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let error = config("tcp").ports(port..=port).open().unwrap_err();
    assert!(error.to_string().contains("widen the range"), "{error}");
    let range = port..=port.saturating_add(100);
    let mut inside = config("tcp").ports(range.clone()).open().unwrap();
    assert!(range.contains(&tcp_port(&inside).port()));
    carry(&mut open("tcp"), &mut inside, 8);
}

#[test]
fn a_stale_address_does_not_reach_the_port_s_next_owner() {
    let first = config("tcp").ports(20000..=30000).open().unwrap();
    let (stale, port) = (first.address(), tcp_port(&first).port());
    drop(first);
    let mut second = config("tcp").ports(port..=port).open().unwrap();
    let mut caller = open("tcp");
    let peer = caller.peer(&stale).unwrap();
    caller.send(peer, 1, b"for the first").unwrap();
    let answer = caller.post_recv(Filter::tag(1).from_peer(peer), Vec::<u8>::new());
    let answer = eventually(|| {
        assert_eq!(second.try_probe(1).unwrap(), None);
        caller.test(answer)
    });
    assert_eq!(loss(answer.result), LossKind::Refused);
}
