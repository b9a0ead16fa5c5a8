//! One peer, or one message, never holds up another.

use std::time::Duration;

use rustix::process::Signal;
use tautline::{
    Access, AsyncEndpoint, Endpoint, Error, Filter, Label, Level, Peer, Region, Target,
};
use tautline_tests::endpoints::{
    TIMEOUT, carry, config, eventually, manual, open, pattern, providers,
};
use tautline_tests::process::{Child, Line};

const LONG: usize = 8 << 20;

/// Announces a long message, and then makes no progress until it is told to.
pub fn staller(line: &mut Line) {
    let mut endpoint = manual(&line.hear::<String>());
    let peer = endpoint.peer(&line.hear()).unwrap();
    endpoint
        .send(peer, Label::tag(9).until(Level::Delivered), b"")
        .unwrap();
    // In pieces, so that no link can fetch it without its sender.
    let pieces = Vec::from_iter(pattern(1, LONG).chunks(LONG / 2).map(Vec::from));
    let send = endpoint.post_send(peer, 1, pieces);
    line.say("posted").pause();
    endpoint.finish(send).unwrap();
}

fn stalled(server: &mut Endpoint, provider: &str) -> Child {
    let mut child = Child::spawn(staller, &[&provider, &server.address()]);
    server.recv(9, &mut []).unwrap();
    child.line.pause();
    server.probe(1).unwrap();
    child
}

fn receive(server: &mut Endpoint, way: u8, into: &mut Vec<u8>) -> usize {
    let message = match way {
        0 => server.recv(1, into).unwrap(),
        1 => eventually(|| {
            server
                .within(Duration::from_millis(5), |it| it.recv(1, into))
                .ok()
        }),
        2 => eventually(|| server.try_recv(1, into).unwrap()),
        _ => {
            let ticket = server.post_recv(1, std::mem::take(into));
            let done = eventually(|| server.test(ticket));
            *into = done.buffer.into_vec();
            done.result.unwrap()
        }
    };
    message.len
}

#[test]
fn a_receive_from_anyone_passes_over_a_stalled_sender_and_later_gets_its_message() {
    for (provider, way) in providers()
        .iter()
        .flat_map(|name| (0..4).map(move |way| (name, way)))
    {
        let (mut server, mut client, mut bytes) = (open(provider), open(provider), vec![0; LONG]);
        let mut child = stalled(&mut server, provider);
        let peer = client.peer(&server.address()).unwrap();
        for len in [8, 1 << 20, 8] {
            let send = client.post_send(peer, 1, pattern(2, len));
            assert_eq!(receive(&mut server, way, &mut bytes), len);
            assert!(bytes[..len] == pattern(2, len));
            client.finish(send).unwrap();
        }
        child.line.say("go");
        assert_eq!(receive(&mut server, way, &mut bytes), LONG);
        assert!(bytes == pattern(1, LONG));
        child.finish();
    }
}

#[test]
fn a_killed_sender_does_not_fail_a_receive_from_anyone() {
    for provider in providers() {
        let (mut server, mut client) = (open(&provider), open(&provider));
        let (peer, _) = carry(&mut client, &mut server, 8);
        let child = stalled(&mut server, &provider);
        let receive = server.post_recv(1, vec![0; LONG]);
        child.signal(Signal::KILL);
        while !matches!(server.next_event().unwrap(), tautline::Event::Gone(_)) {}
        client.send(peer, 1, b"alive").unwrap();
        assert_eq!(server.finish(receive).unwrap().len, 5);
    }
}

#[test]
fn a_receive_does_not_take_what_follows_a_later_receive_s_message() {
    let (mut server, mut client) = (open("tcp"), open("tcp"));
    let (peer, _) = carry(&mut client, &mut server, 8);
    let mut child = stalled(&mut server, "tcp");
    let [older, newer] = [(); 2].map(|()| server.post_recv(1, vec![0; LONG]));
    (1..=2).for_each(|len| client.send(peer, 1, &[0; 2][..len]).unwrap());
    assert_eq!(server.finish(newer).unwrap().len, 1);
    assert!(
        server
            .within(Duration::from_millis(700), |it| it.wait(older))
            .is_err()
    );
    child.line.say("go");
    assert_eq!(server.finish(older).unwrap().len, LONG);
    child.finish();
}

#[test]
fn a_killed_sender_fails_a_receive_from_anyone_only_to_keep_tickets_in_order() {
    for is_event in [true, false] {
        let (mut server, mut client) = (open("tcp"), open("tcp"));
        let (peer, _) = carry(&mut client, &mut server, 8);
        let child = stalled(&mut server, "tcp");
        let [older, newer] = [(); 2].map(|()| server.post_recv(1, vec![0; LONG]));
        (1..=2).for_each(|len| client.send(peer, 1, &[0; 2][..len]).unwrap());
        server.finish(newer).unwrap();
        is_event.then(|| server.enqueue(older, 0));
        drop(child);
        let result = match is_event {
            true => eventually(|| match server.try_next_event()? {
                tautline::Event::Done { completion, .. } => Some(completion.result),
                _ => None,
            }),
            false => server.finish(older),
        };
        assert_eq!(
            result.ok().map(|message| message.len),
            is_event.then_some(2)
        );
    }
}

#[test]
fn beside_a_stalled_sender_the_others_are_served_in_turn() {
    let mut server = open("tcp");
    let _child = stalled(&mut server, "tcp");
    let mut bytes = vec![0; LONG];
    server
        .within(Duration::ZERO, |it| it.recv(1, &mut bytes))
        .unwrap_err();
    let lens = [1 << 20, 2 << 20, 8];
    let _clients = lens.map(|len| {
        let mut client = open("tcp");
        let (peer, back) = carry(&mut client, &mut server, 8);
        let _ = client.post_send(peer, 1, vec![0; len]);
        server.probe(Filter::tag(1).from_peer(back)).unwrap();
        client
    });
    assert_eq!(lens.map(|_| server.recv(1, &mut bytes).unwrap().len), lens);
}

#[tokio::test]
async fn an_async_receive_passes_over_a_stalled_sender() {
    let (mut server, mut client, mut bytes) = (open("tcp"), open("tcp"), Vec::new());
    let mut child = stalled(&mut server, "tcp");
    let peer = client.peer(&server.address()).unwrap();
    let from_staller = Filter::tag(1).from_peer(server.probe(1).unwrap().peer);
    let server = AsyncEndpoint::new(server).unwrap();
    let dropped = tokio::time::timeout(
        Duration::from_millis(1),
        server.recv(from_staller, &mut bytes, LONG),
    );
    dropped.await.unwrap_err();
    for len in [5, 6, LONG] {
        match len {
            LONG => drop(child.line.say("go")),
            _ => client.send(peer, 1, &pattern(1, len)).unwrap(),
        }
        tokio::time::timeout(TIMEOUT, server.recv(1, &mut bytes, LONG))
            .await
            .unwrap()
            .unwrap();
        assert!(bytes == pattern(1, len));
    }
    child.finish();
}

/// Has a transfer begin, and leaves most of it to go.
fn begin(sender: &mut Endpoint, receiver: &mut Endpoint) {
    for _ in 0..4 {
        receiver.progress();
        sender.progress();
    }
}

#[test]
fn a_short_operation_overtakes_a_long_one_to_the_same_peer() {
    const HUGE: usize = 64 << 20;
    for (provider, way) in providers()
        .iter()
        .flat_map(|name| (0..3).map(move |way| (name, way)))
    {
        let (mut a, mut b) = (manual(provider), manual(provider));
        let (to_b, to_a) = carry(&mut a, &mut b, 8);
        let region = Region::new(pattern(3, HUGE));
        let (long, receive) = match way {
            0 => (
                Some(a.post_send(to_b, 1, pattern(3, HUGE))),
                Some(b.post_recv(1, vec![0; HUGE])),
            ),
            1 => (
                Some(a.post_put(
                    Target::new(to_b, b.register(&region, Access::Write)),
                    pattern(4, HUGE),
                )),
                None,
            ),
            _ => (
                None,
                Some(b.post_get(
                    Target::new(to_a, a.register(&region, Access::ReadWrite)),
                    vec![0; HUGE],
                )),
            ),
        };
        begin(&mut a, &mut b);
        for len in [8, 10_000, 300_000] {
            carry(&mut a, &mut b, len);
        }
        let is_over = long.is_some_and(|it| a.test(it).is_some())
            || receive.is_some_and(|it| b.test(it).is_some());
        assert!(
            !is_over,
            "{provider}, way {way}: the short ones waited for all of it"
        );
        let (mut long, mut receive) = (long, receive);
        eventually(|| {
            begin(&mut a, &mut b);
            long.take_if(|it| a.test(*it).map(|done| done.result.unwrap()).is_some());
            receive.take_if(|it| {
                b.test(*it)
                    .map(|done| assert!(done.buffer.into_vec() == pattern(3, HUGE)))
                    .is_some()
            });
            (long.is_none() && receive.is_none()).then_some(())
        });
        assert!(way != 1 || region.to_vec() == pattern(4, HUGE));
    }
}

/// Runs a ring of endpoints, each on its own thread with the handle of the next.
fn ring<R: Send>(all: Vec<Endpoint>, work: impl Fn(&mut Endpoint, Peer) -> R + Sync) -> Vec<R> {
    let addresses = Vec::from_iter(all.iter().map(Endpoint::address));
    std::thread::scope(|scope| {
        let threads =
            all.into_iter()
                .zip(addresses.iter().cycle().skip(1))
                .map(|(mut endpoint, next)| {
                    scope.spawn(|| {
                        let next = endpoint.peer(next).unwrap();
                        (work(&mut endpoint, next), endpoint)
                    })
                });
        let ended = Vec::from_iter(
            Vec::from_iter(threads)
                .into_iter()
                .map(|it| it.join().unwrap()),
        );
        ended.into_iter().map(|(result, _)| result).collect()
    })
}

#[test]
fn peers_that_all_send_before_they_receive_finish() {
    // Past the eager limit, past one peer's share, and more short messages than there is credit for.
    let cases = [
        (2, 1, 300_000),
        (3, 2, 300_000),
        (2, 1, 20 << 20),
        (2, 3000, 4000),
    ];
    for (provider, (peers, count, len)) in providers()
        .iter()
        .flat_map(|name| cases.map(|case| (name, case)))
    {
        ring(
            (0..peers).map(|_| open(provider)).collect(),
            |endpoint, next| {
                let mut bytes = pattern(5, len);
                (0..count).for_each(|tag| endpoint.send(next, tag, &bytes).unwrap());
                for tag in 0..count {
                    bytes.fill(0);
                    assert_eq!(endpoint.recv(Filter::ANY_TAG, &mut bytes).unwrap().tag, tag);
                    assert!(bytes == pattern(5, len));
                }
            },
        );
    }
}

#[test]
fn peers_that_poll_their_sends_before_they_receive_finish() {
    ring(vec![open("shm"), open("shm")], |endpoint, next| {
        let send = endpoint.post_send(next, 1, pattern(6, 1 << 20));
        eventually(|| endpoint.test(send)).result.unwrap();
        assert_eq!(
            endpoint.recv(1, &mut vec![0; 1 << 20]).unwrap().len,
            1 << 20
        );
    });
}

#[test]
fn the_longest_eager_message_is_not_cut_short_by_the_next() {
    let (mut a, mut b) = (manual("tcp"), manual("tcp"));
    // The second brings the answer that carries the credit.
    let (peer, _) = carry(&mut a, &mut b, 8);
    carry(&mut b, &mut a, 8);
    let lens = [a.route(peer).unwrap().max_eager, 100_000];
    let _sends = lens.map(|len| a.post_send(peer, 1, pattern(1, len)));
    for len in lens {
        let receive = b.post_recv(1, vec![0; len]);
        let done = eventually(|| {
            a.progress();
            b.test(receive)
        });
        done.result.unwrap();
        assert!(done.buffer.into_vec() == pattern(1, len));
    }
    assert_eq!(a.counters().rendezvous, 0);
}

#[test]
fn beyond_the_limit_both_are_told_of_the_deadlock() {
    for (provider, len) in providers()
        .iter()
        .flat_map(|name| [4000, 20 << 20].map(|len| (name, len)))
    {
        let small = || config(provider).total_unexpected_limit(0).open().unwrap();
        let errors = ring(vec![small(), small()], |endpoint, next| {
            let bytes = vec![0; len];
            eventually(|| endpoint.send(next, 0xd1e, &bytes).err())
        });
        for error in errors {
            assert!(
                matches!(error, Error::Deadlock(_)) && error.to_string().contains("0xd1e"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_peer_can_be_dropped_at_once_and_added_again_with_messages_unreceived() {
    for provider in providers() {
        let (mut a, mut b) = (open(&provider), open(&provider));
        let (to_b, to_a) = carry(&mut a, &mut b, 8);
        b.send(to_a, Label::tag(7).until(Level::Delivered), b"left")
            .unwrap();
        let unwanted = a.post_send(to_b, Label::tag(1).until(Level::Matched), vec![0; 1 << 20]);
        a.abort(to_b);
        assert!(matches!(
            a.test(unwanted).unwrap().result,
            Err(Error::PeerGone(_))
        ));
        let again = a.peer(&b.address()).unwrap();
        a.send(again, Label::tag(2).until(Level::Delivered), b"")
            .unwrap();
        assert_eq!(
            a.recv(Filter::tag(7).from_peer(again), &mut [0; 4])
                .unwrap()
                .len,
            4
        );
    }
}

#[test]
fn two_peers_that_both_hang_up_meet_again_within_two_tries() {
    for provider in providers().iter().cycle().take(20) {
        let failures = ring(vec![open(provider), open(provider)], |endpoint, first| {
            let address = endpoint.address_of(first).unwrap();
            let _ = endpoint.send(first, 1, b"x");
            let _ = endpoint.disconnect(first);
            let label = Label::tag(1).until(Level::Delivered);
            let mut send = || {
                endpoint
                    .peer(&address)
                    .and_then(|peer| endpoint.send(peer, label, b"x"))
            };
            (0..50).filter(|_| send().is_err()).count()
        });
        // One more may be the other side's own hanging up.
        assert!(
            failures.iter().all(|count| *count <= 2),
            "{provider}: {failures:?}"
        );
    }
}
