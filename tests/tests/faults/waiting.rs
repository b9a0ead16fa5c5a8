//! Sleeping, and being woken.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tautline::{Endpoint, Error, Filter, Ticket, Wait};
use tautline_tests::endpoints::{carry, config, loss, manual, providers};

use crate::echo::{self, SIZES};

/// A sleeper looks round once a second, so a wake-up that is lost even once in fifty trips makes
/// this miss its deadline.
#[test]
fn every_pair_of_policies_keeps_waking_each_other() {
    const TRIPS: usize = 3000;
    let policies = [Wait::Block, Wait::Adaptive];
    for provider in providers() {
        for (near, far) in policies.into_iter().flat_map(|a| policies.map(|b| (a, b))) {
            let [mut near, mut far] =
                [near, far].map(|w| config(&provider).wait(w).open().unwrap());
            let peer = near.peer(&far.address()).unwrap();
            let echo = std::thread::spawn(move || echo::serve(&mut far));
            near.within(tautline_tests::endpoints::TIMEOUT, |near| {
                echo::bounce(near, peer, &[8].repeat(TRIPS));
                echo::bounce(near, peer, &SIZES);
            });
            near.send(peer, echo::QUIT, &[]).unwrap();
            echo.join().unwrap();
        }
    }
}

#[test]
fn an_idle_waiter_sleeps_instead_of_polling() {
    for provider in ["shm", "tcp", "shm,tcp"] {
        let mut endpoint = config(provider).open().unwrap();
        let (_child, peer) = echo::start(&mut endpoint, provider);
        echo::bounce(&mut endpoint, peer, &SIZES);
        let before = endpoint.counters().sleeps;
        let result = endpoint.within(Duration::from_millis(300), |it| it.probe(2));
        assert!(matches!(result, Err(Error::TimedOut(_))));
        let sleeps = endpoint.counters().sleeps - before;
        assert!((1..10).contains(&sleeps), "{provider}: {sleeps} sleeps");
    }
}

fn is_ready(endpoint: &mut Endpoint) -> bool {
    tautline_transport::os::is_readable(endpoint.wait_fd().unwrap())
}

/// Arms until the descriptor is quiet.
fn settle(endpoint: &mut Endpoint) {
    endpoint.wait_fd().unwrap();
    tautline_tests::endpoints::eventually(|| {
        endpoint.progress();
        (endpoint.arm() && !is_ready(endpoint)).then_some(())
    });
}

#[test]
fn the_descriptor_reports_a_caller_a_message_room_and_an_exit() {
    let [mut sleeper, mut other] = [(); 2].map(|()| manual("shm"));
    let peer = other.peer(&sleeper.address()).unwrap();
    for _ in 0..2 {
        settle(&mut sleeper);
        other.send(peer, 1, &[]).unwrap();
        assert!(is_ready(&mut sleeper));
        sleeper.recv(1, &mut []).unwrap();
    }
    let (back, _) = carry(&mut sleeper, &mut other, 8);
    let sends = Vec::from_iter((0..1000).map(|_| sleeper.post_send(back, 2, vec![0])));
    settle(&mut sleeper);
    while other.progress() {}
    assert!(is_ready(&mut sleeper));
    settle(&mut sleeper);
    drop(other);
    assert!(is_ready(&mut sleeper));
    loss(sleeper.wait(sends[999]).unwrap().result);
}

fn wait_by_descriptor(endpoint: &mut Endpoint, ticket: Ticket) -> tautline::Completion {
    endpoint.wait_fd().unwrap();
    tautline_tests::endpoints::eventually(|| {
        let completion = endpoint.test(ticket);
        if completion.is_none() && endpoint.arm() {
            let fd = endpoint.wait_fd().unwrap();
            poll(&mut [PollFd::new(&fd, PollFlags::IN)], None).unwrap();
        }
        completion
    })
}

#[test]
fn an_event_loop_needs_nothing_but_the_descriptor() {
    for provider in providers() {
        let mut endpoint = config(&provider).open().unwrap();
        let (child, peer) = echo::start(&mut endpoint, &provider);
        for len in SIZES.repeat(20) {
            let send = endpoint.post_send(peer, 1, vec![7; len]);
            let receive = endpoint.post_recv(1, vec![0; len]);
            wait_by_descriptor(&mut endpoint, send).result.unwrap();
            assert!(wait_by_descriptor(&mut endpoint, receive).buffer.into_vec() == vec![7; len]);
        }
        let receive = endpoint.post_recv(Filter::tag(1).from_peer(peer), vec![0]);
        drop(child);
        loss(wait_by_descriptor(&mut endpoint, receive).result);
    }
}
