//! Operations that are given up half-way: by a deadline, a cancellation, a panic or a leak.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use tautline::{Access, Endpoint, Error, Filter, Peer, Stall, Target};
use tautline_tests::endpoints::{carry, eventually, manual, open, pattern};

/// One that is streamed unasked on each provider, and one that is announced.
pub const LENS: [usize; 3] = [30_000, 250_000, 6 << 20];

/// Runs `case` on a connected pair, with the handles that each has for the other, the length of a
/// message, and how many polls each side should get before the operation is given up.
pub fn at_every_stage(case: impl Fn([&mut Endpoint; 2], [Peer; 2], usize, usize) + Sync) {
    std::thread::scope(|threads| {
        for (provider, len) in ["shm", "tcp"]
            .into_iter()
            .flat_map(|p| LENS.map(|len| (p, len)))
        {
            let case = &case;
            threads.spawn(move || {
                // A progress thread would move the operation past its stage.
                let (mut a, mut b) = (manual(provider), manual(provider));
                for polls in [0, 1, 2, 3, 5, 9] {
                    let peers = carry(&mut a, &mut b, 8).into();
                    case([&mut a, &mut b], peers, len, polls);
                    carry(&mut a, &mut b, len);
                }
            });
        }
    });
}

pub fn take_turns(a: &mut Endpoint, b: &mut Endpoint, polls: usize) {
    for _ in 0..polls {
        a.progress();
        b.progress();
    }
}

fn briefly<R>(endpoint: &mut Endpoint, call: impl FnOnce(&mut Endpoint) -> R) -> R {
    endpoint.within(Duration::ZERO, call)
}

/// Takes the message with tag 1 while its sender polls.
pub fn receive(a: &mut Endpoint, b: &mut Endpoint, len: usize) -> Vec<u8> {
    let ticket = b.post_recv(1, vec![0; len]);
    let done = finish(b, a, ticket);
    done.result.unwrap();
    done.buffer.into_vec()
}

pub fn finish(
    own: &mut Endpoint,
    other: &mut Endpoint,
    ticket: tautline::Ticket,
) -> tautline::Completion {
    eventually(|| {
        other.progress();
        own.test(ticket)
    })
}

#[test]
fn a_receive_that_times_out_loses_no_message() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let send = a.post_send(to_b, 1, pattern(1, len));
        take_turns(a, b, polls);
        let mut bytes = vec![0; len];
        match briefly(b, |b| b.recv(1, &mut bytes)) {
            Err(Error::TimedOut(Stall::Waiting)) => bytes = receive(a, b, len),
            result => drop(result.unwrap()),
        }
        assert!(bytes == pattern(1, len));
        finish(a, b, send).result.unwrap();
    });
}

#[test]
fn a_panic_in_a_scope_frees_the_buffer_and_keeps_the_message() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let send = a.post_send(to_b, 1, pattern(1, len));
        let mut bytes = vec![0; len];
        let mut whole = false;
        let scope = AssertUnwindSafe(|| {
            briefly(b, |b| {
                b.scope::<()>(|scope| {
                    let receive = scope.recv(1, &mut bytes);
                    whole = (0..=polls).any(|_| {
                        let whole = scope.wait(receive).is_ok();
                        a.progress();
                        whole
                    });
                    resume_unwind(Box::new(()))
                })
            })
        });
        assert!(catch_unwind(scope).is_err());
        bytes.fill(0);
        assert!(whole || receive(a, b, len) == pattern(1, len));
        finish(a, b, send).result.unwrap();
        assert!(bytes == vec![0; len]);
    });
}

#[test]
fn a_scope_that_fails_leaves_its_messages_in_their_order() {
    for (provider, is_late) in [("shm", false), ("shm", true), ("tcp", false), ("tcp", true)] {
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, _) = carry(&mut a, &mut b, 8);
        let mut send_all = || {
            for (tag, len) in [(1, 8), (2, 8), (1, 100_000), (1, 9)] {
                let ticket = a.post_send(to_b, tag, pattern(tag, len));
                a.detach(ticket);
            }
        };
        let mut buffers = [(); 4].map(|()| vec![0; 100_000]);
        let [first, second, last, never] = &mut buffers;
        if is_late {
            send_all();
            b.probe(2).unwrap();
        }
        let failed = b.scope(|scope| {
            scope.recv(1, first);
            scope.recv(1, second);
            let last = scope.recv(1, last);
            scope.recv(3, never);
            if !is_late {
                send_all();
            }
            scope.wait(last).and(Err::<(), _>(Error::Cancelled))
        });
        assert!(matches!(failed, Err(Error::Cancelled)));
        for (tag, len) in [(1, 8), (2, 8), (1, 100_000)] {
            let message = b.recv(Filter::ANY_TAG, first).unwrap();
            assert!(message.tag == tag && first[..message.len] == pattern(tag, len));
        }
        assert_eq!(b.try_recv(Filter::ANY_TAG, first).unwrap(), None);
    }
}

#[test]
fn an_abandoned_send_never_shows_what_its_buffer_holds_later() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let receive = b.post_recv(1, vec![0; len]);
        let mut bytes = pattern(1, len);
        let sent = briefly(a, |a| {
            a.scope(|scope| {
                let send = scope.send(to_b, 1, &bytes);
                let done = (0..polls).any(|_| (b.progress(), scope.wait(send)).1.is_ok());
                done.then_some(()).ok_or(Error::Cancelled)
            })
        });
        bytes.fill(0);
        carry(a, b, 8);
        b.cancel(receive);
        let done = finish(b, a, receive);
        match done.result {
            Err(Error::Withdrawn | Error::Cancelled) => assert!(sent.is_err()),
            result => assert!(result.is_ok() && done.buffer.into_vec() == pattern(1, len)),
        }
    });
}

#[test]
fn a_cancelled_send_either_arrives_whole_or_not_at_all() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let send = a.post_send(to_b, 1, pattern(1, len));
        take_turns(a, b, polls / 2);
        let receive = (polls % 2 == 1).then(|| b.post_recv(1, vec![0; len]));
        a.cancel(send);
        let sent = finish(a, b, send).result;
        carry(a, b, 8);
        let receive = receive.unwrap_or_else(|| b.post_recv(1, vec![0; len]));
        b.cancel(receive);
        let done = finish(b, a, receive);
        match sent {
            Ok(_) => assert!(done.buffer.into_vec() == pattern(1, len)),
            Err(error) => assert!(matches!(
                (error, done.result),
                (Error::Cancelled, Err(Error::Cancelled))
            )),
        }
    });
}

#[test]
fn a_get_that_timed_out_leaves_its_buffer_alone() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let window = b.alloc(len).unwrap();
        window.write(0, &pattern(1, len));
        let key = b.register(&window, Access::ReadWrite);
        let mut bytes = vec![0; len];
        let _ = briefly(a, |a| {
            a.scope::<()>(|scope| {
                let get = scope.get(Target::new(to_b, key), &mut bytes);
                (0..polls).for_each(|_| drop((b.progress(), scope.wait(get))));
                Err(Error::Cancelled)
            })
        });
        bytes.fill(0);
        let again = a.post_get(Target::new(to_b, key), vec![0; len]);
        assert!(finish(a, b, again).buffer.into_vec() == pattern(1, len));
        assert!(bytes == vec![0; len] && b.revoke(key));
    });
}

#[test]
fn a_forgotten_endpoint_keeps_its_buffers_valid() {
    let (mut a, mut b) = (open("shm"), open("shm"));
    let (to_b, to_a) = carry(&mut a, &mut b, 8);
    let shared = a.alloc(LENS[2]).unwrap();
    shared.write(0, &pattern(1, LENS[2]));
    let _ = a.post_send(to_b, 1, shared);
    std::mem::forget(a);
    let mut bytes = vec![0; LENS[2]];
    b.recv(Filter::tag(1).from_peer(to_a), &mut bytes).unwrap();
    assert!(bytes == pattern(1, LENS[2]));
}

#[test]
fn endpoints_that_close_with_long_sends_to_each_other_do_not_wait_for_ever() {
    for provider in ["shm", "tcp"] {
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, to_a) = carry(&mut a, &mut b, 8);
        std::thread::scope(|threads| {
            for (mut endpoint, peer) in [(a, to_b), (b, to_a)] {
                let send = endpoint.post_send(peer, 1, vec![0; LENS[2]]);
                endpoint.detach(send);
                threads.spawn(|| tautline_tests::endpoints::loss(endpoint.close()));
            }
        });
    }
}
