//! Safe code that leaks, drops and mixes up what it should not. The lab's `sanitizer` suite sees
//! any touch of what these tests free.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};
use std::time::Duration;

use tautline::{Access, AsyncEndpoint, Atomic, Buffer, Endpoint, Error, Filter, LossKind, Target};
use tautline_tests::endpoints::{TIMEOUT, carry, eventually, loss, manual, open, pattern};
use tautline_tests::process::{Child, Line};

use crate::deadlines::{LENS, at_every_stage, finish, receive, take_turns};

const PROVIDERS: [&str; 2] = ["shm", "tcp"];

#[test]
fn an_endpoint_dropped_in_flight_ends_its_peer_s_operations() {
    for (provider, len) in PROVIDERS.into_iter().flat_map(|p| LENS.map(|len| (p, len))) {
        for polls in [0, 1, 2, 5] {
            let (mut a, mut b) = (open(provider), open(provider));
            let (to_b, to_a) = carry(&mut a, &mut b, 8);
            let start = |endpoint: &mut Endpoint, at: Target| {
                let shared = endpoint.alloc(len).unwrap();
                shared.write(0, &pattern(2, len));
                [
                    endpoint.post_recv(Filter::tag(1).from_peer(at.peer), vec![0; len]),
                    endpoint.post_send(at.peer, 1, pattern(1, len)),
                    endpoint.post_put(at, shared),
                    endpoint.post_get(at, vec![vec![0; len / 2]; 2]),
                ]
            };
            let [key_a, key_b] = [&mut a, &mut b].map(|endpoint| {
                let window = endpoint.alloc(len).unwrap();
                endpoint.register(&window, Access::ReadWrite)
            });
            let _ = start(&mut a, Target::new(to_b, key_b));
            let tickets = start(&mut b, Target::new(to_a, key_a));
            take_turns(&mut a, &mut b, polls);
            a.set_timeout(Some(Duration::ZERO));
            drop(a);
            let [received, ..] = tickets.map(|ticket| b.wait(ticket).unwrap());
            match received.result {
                Ok(_) => assert!(received.buffer.into_vec() == pattern(1, len)),
                failed => assert_eq!(loss(failed), LossKind::Exited),
            }
        }
    }
}

#[test]
fn a_window_revoked_and_dropped_in_use_spares_the_next_allocation() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        let window = b.alloc(len).unwrap();
        let key = b.register(&window, Access::ReadWrite);
        drop(window);
        let at = Target::new(to_b, key);
        let first = a.post_atomic(at, Atomic::Add(1u64));
        finish(a, b, first).result.unwrap();
        let tickets = [
            a.post_put(at, pattern(1, len)),
            a.post_get(at, vec![0; len]),
        ];
        take_turns(a, b, polls);
        assert!(b.revoke(key));
        let next = b.alloc(len).unwrap();
        for ticket in tickets {
            let result = finish(a, b, ticket).result;
            assert!(
                matches!(result, Ok(_) | Err(Error::Denied(_))),
                "{result:?}"
            );
        }
        assert!(next.to_vec() == vec![0; len]);
    });
}

#[test]
fn an_abandoned_receive_drops_its_buffer_and_loses_no_message() {
    at_every_stage(|[a, b], [to_b, _], len, polls| {
        for buffer in [Buffer::Vec(vec![0; len]), b.alloc(len).unwrap().into()] {
            let before = b.counters().messages_received;
            let ticket = b.post_recv(1, buffer);
            let send = a.post_send(to_b, 1, pattern(1, len));
            take_turns(a, b, polls);
            b.abandon(ticket);
            let next = b.alloc(len).unwrap();
            let was_over = b.counters().messages_received > before;
            assert!(was_over || receive(a, b, len) == pattern(1, len));
            finish(a, b, send).result.unwrap();
            assert!(next.to_vec() == vec![0; len]);
        }
    });
}

#[test]
fn a_shared_buffer_outlives_its_endpoint_and_serves_another() {
    for (provider, len) in PROVIDERS.into_iter().flat_map(|p| LENS.map(|len| (p, len))) {
        let [from, into] = [(); 2].map(|()| open(provider).alloc(len).unwrap());
        from.write(0, &pattern(1, len));
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, _) = carry(&mut a, &mut b, 8);
        let (send, receive) = (a.post_send(to_b, 1, from), b.post_recv(1, into.clone()));
        finish(&mut b, &mut a, receive).result.unwrap();
        finish(&mut a, &mut b, send).result.unwrap();
        drop((a, b));
        assert!(into.to_vec() == pattern(1, len));
    }
}

#[test]
fn forgotten_tickets_claims_windows_and_buffers_hold_up_nothing_else() {
    for provider in PROVIDERS {
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, _) = carry(&mut a, &mut b, 8);
        let window = b.alloc(LENS[2]).unwrap();
        let key = b.register(&window, Access::ReadWrite);
        forget(window);
        let _ = a.post_put(Target::new(to_b, key), pattern(1, LENS[2]));
        let _ = b.post_recv(1, vec![0; LENS[2]]);
        let [_, claimed] = [1, 2].map(|tag| a.post_send(to_b, tag, pattern(1, LENS[2])));
        let _ = eventually(|| (a.progress(), b.try_claim(2).unwrap()).1);
        carry(&mut a, &mut b, LENS[2]);
        drop(b);
        assert_eq!(loss(a.wait(claimed).unwrap().result), LossKind::Exited);
    }
}

#[tokio::test]
async fn forgotten_futures_keep_nothing_that_they_borrowed() {
    fn start_and_forget(future: impl Future) {
        let mut future = Box::pin(future);
        let polled = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.is_pending());
        forget(future);
    }
    for provider in PROVIDERS {
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, _) = carry(&mut a, &mut b, 8);
        let [a, b] = [a, b].map(|endpoint| AsyncEndpoint::new(endpoint).unwrap());
        let (len, mut bytes) = (LENS[2], Vec::new());
        let steps = async {
            for tag in [1, 2] {
                start_and_forget(a.send(to_b, tag, &pattern(tag, len)));
            }
            while b.with(|b| b.try_probe(1)).unwrap().is_none() {
                tokio::task::yield_now().await;
            }
            start_and_forget(b.recv(1, &mut vec![0; len], len));
            b.recv(2, &mut bytes, len).await.unwrap();
            a.flush(to_b).await.unwrap();
        };
        tokio::time::timeout(TIMEOUT, steps).await.unwrap();
        assert!(bytes == pattern(2, len));
    }
}

#[test]
fn another_endpoint_s_ticket_is_refused() {
    let (mut a, mut b) = (open("shm"), open("shm"));
    b.set_timeout(Some(Duration::ZERO));
    let [foreign, own] = [&mut a, &mut b].map(|endpoint| endpoint.post_recv(1, vec![0; 8]));
    assert!(!b.cancel(foreign));
    assert!(matches!(b.wait(foreign), Err(Error::Invalid(_))));
    assert!(b.cancel(own));
}

#[test]
fn an_impossible_allocation_is_an_error() {
    for provider in PROVIDERS {
        let mut endpoint = open(provider);
        for len in [usize::MAX, usize::MAX - 4095, isize::MAX as usize] {
            assert!(matches!(endpoint.alloc(len), Err(Error::System(_))));
        }
        assert!(endpoint.alloc(0).unwrap().is_empty());
    }
}

/// Its log subscriber panics at the loss of a peer, as one that prints to a closed pipe does.
pub fn logging_badly(_: &mut Line) {
    static IS_ARMED: AtomicBool = AtomicBool::new(false);
    let writer = || match IS_ARMED.swap(false, Relaxed) {
        true => resume_unwind(Box::new(())),
        false => std::io::sink(),
    };
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
    subscriber.with_writer(writer).init();
    for (provider, call) in PROVIDERS
        .into_iter()
        .flat_map(|p| [0, 1, 2].map(|c| (p, c)))
    {
        for was_connected in [false, true] {
            let [mut a, mut b, mut c] = [(); 3].map(|()| manual(provider));
            let to_b = a.peer(&b.address()).unwrap();
            if was_connected {
                carry(&mut a, &mut b, 8);
            }
            drop(b);
            let mut bytes = vec![0; LENS[2]];
            let from_b = Filter::ANY_TAG.from_peer(to_b);
            IS_ARMED.store(true, Relaxed);
            let panicked = catch_unwind(AssertUnwindSafe(|| match call {
                0 => a.send(to_b, 1, &bytes),
                1 => a.recv(from_b, &mut bytes).map(drop),
                _ => a.get(Target::new(to_b, 1), &mut bytes),
            }));
            assert!(panicked.is_err());
            drop(bytes);
            carry(&mut c, &mut a, LENS[2]);
            assert_eq!(loss(a.recv(from_b, &mut [])), LossKind::Exited);
        }
    }

    // After a panic at a peer's loss, abandoning any operation makes the next send meet it again.
    let (mut a, mut b) = (manual("shm"), manual("shm"));
    carry(&mut a, &mut b, 8);
    let (own, unrelated) = (a.peer(&a.address()).unwrap(), a.post_recv(2, Buffer::Empty));
    drop(b);
    IS_ARMED.store(true, Relaxed);
    eventually(|| catch_unwind(AssertUnwindSafe(|| a.progress())).err());
    a.abandon(unrelated);
    IS_ARMED.store(true, Relaxed);
    let bytes = vec![0; 1 << 20];
    assert!(catch_unwind(AssertUnwindSafe(|| a.send(own, 1, &bytes))).is_err());
    drop(bytes);
    for _ in 0..4 {
        a.progress();
    }
    assert_eq!(
        a.try_probe(1).unwrap(),
        None,
        "the message outlived its bytes"
    );
}

#[test]
fn an_endpoint_outlives_a_panic_of_the_log_subscriber() {
    Child::spawn(logging_badly, &[]).finish();
}
