//! A call that reports success is right, whoever dies, exits or forks.

use std::time::Duration;

use rustix::process::{WaitOptions, waitpid};
use tautline::{Endpoint, Error, Filter, LossKind, Progress, Target};
use tautline_tests::endpoints::{
    carry, config, eventually, loss, manual, open, pattern, providers,
};
use tautline_tests::process::{Child, Line};

use crate::echo;
use crate::manners::fork;

#[test]
fn flushing_fails_for_a_message_to_a_peer_that_was_dead_already() {
    for (provider, call) in providers()
        .iter()
        .flat_map(|name| (0..4).map(move |call| (name, call)))
    {
        let mut endpoint = manual(provider);
        let (child, peer) = echo::start(&mut endpoint, provider);
        echo::bounce(&mut endpoint, peer, &[8]);
        drop(child);
        let sent = endpoint.send(peer, 1, b"too late");
        loss(sent.and_then(|()| match call {
            0 => endpoint.flush(peer),
            1 => endpoint.flush_all(),
            2 => endpoint.disconnect(peer),
            _ => endpoint.close(),
        }));
    }
}

#[test]
fn flushing_fails_for_a_posted_send_that_nobody_has_looked_at() {
    for provider in providers() {
        let (mut endpoint, mut other) = (open(&provider), open(&provider));
        let (peer, _) = carry(&mut endpoint, &mut other, 8);
        let _ticket = endpoint.post_send(peer, 1, vec![0; 4 << 20]);
        other.probe(1).unwrap();
        drop(other);
        loss(endpoint.flush(peer));
        loss(endpoint.close());
    }
}

const COUNT: u64 = 1500;

/// Sends more than a link holds, and exits with no flush. Another thread may be inside the endpoint.
pub fn hasty_sender(line: &mut Line) {
    let (provider, way): (String, u8) = (line.hear(), line.hear());
    let progress = if way == 0 {
        Progress::Manual
    } else {
        Progress::Auto
    };
    let mut endpoint = config(&provider).progress(progress).open().unwrap();
    let peer = endpoint.peer(&line.hear()).unwrap();
    (0..COUNT).for_each(|number| endpoint.send(peer, number, &pattern(number, 4000)).unwrap());
    if way == 2 {
        std::thread::spawn(move || endpoint.recv(0, &mut []));
        std::thread::sleep(Duration::from_millis(2));
    }
    std::process::exit(0);
}

#[test]
fn what_was_sent_arrives_after_a_bare_exit() {
    for (provider, way) in providers()
        .iter()
        .flat_map(|name| (0..3).map(move |way| (name, way)))
    {
        let (mut endpoint, mut bytes) = (manual(provider), [0; 4000]);
        let child = Child::spawn(hasty_sender, &[provider, &way, &endpoint.address()]);
        for number in 0..COUNT {
            let message = endpoint.recv(Filter::ANY_TAG, &mut bytes).unwrap();
            assert!(message.tag == number && bytes[..] == pattern(number, 4000));
            if number % 16 == 0 {
                // Something unread makes the sender's kernel reset the connection when it exits.
                let _ = endpoint.try_send(message.peer, 1, &[]);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        loss(endpoint.recv(Filter::ANY_TAG, &mut bytes));
        child.finish();
    }
}

fn every_call_fails(mut endpoint: Endpoint, peer: tautline::Peer) {
    let is_refused = |error: Error| assert!(error.to_string().contains("forked"), "{error}");
    is_refused(endpoint.send(peer, 1, b"child").unwrap_err());
    is_refused(endpoint.try_send(peer, 1, b"child").unwrap_err());
    is_refused(endpoint.recv(1, &mut []).unwrap_err());
    is_refused(endpoint.try_recv(1, &mut []).unwrap_err());
    is_refused(endpoint.put(Target::new(peer, 1), b"child").unwrap_err());
    is_refused(endpoint.next_event().unwrap_err());
    is_refused(endpoint.alloc(8).unwrap_err());
    let ticket = endpoint.post_send(peer, 1, b"child".to_vec());
    is_refused(endpoint.test(ticket).unwrap().result.unwrap_err());
    is_refused(endpoint.wait(ticket).unwrap_err());
    assert!(!endpoint.progress());
    is_refused(endpoint.disconnect(peer).unwrap_err());
    is_refused(endpoint.close().unwrap_err());
}

pub fn forking_sender(line: &mut Line) {
    let provider: String = line.hear();
    let mut endpoint = open(&provider);
    let peer = endpoint.peer(&line.hear()).unwrap();
    endpoint.send(peer, 1, b"before").unwrap();
    let Some(child) = fork() else {
        every_call_fails(endpoint, peer);
        // Its own endpoints work, in the background too.
        let (mut here, there) = (open("shm"), open("shm"));
        let peer = here.peer(&there.address()).unwrap();
        here.send(
            peer,
            tautline::Label::tag(1).until(tautline::Level::Delivered),
            b"",
        )
        .unwrap();
        std::process::exit(7);
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(7));
    endpoint.send(peer, 1, b"after!").unwrap();
    endpoint.close().unwrap();
}

#[test]
fn a_forked_child_s_calls_fail_and_its_parent_loses_nothing() {
    for provider in providers() {
        let (mut endpoint, mut bytes) = (open(&provider), [0; 6]);
        let child = Child::spawn(forking_sender, &[&provider, &endpoint.address()]);
        for expected in [b"before", b"after!"] {
            endpoint.recv(1, &mut bytes).unwrap();
            assert_eq!(&bytes, expected);
        }
        child.finish();
        assert_eq!(loss(endpoint.recv(1, &mut bytes)), LossKind::Exited);
    }
}

#[test]
fn closing_gives_up_on_a_message_that_is_not_wanted_and_names_it() {
    let (mut endpoint, mut other) = (open("shm"), open("shm"));
    let (peer, _) = carry(&mut endpoint, &mut other, 8);
    endpoint.set_timeout(None);
    let _ticket = endpoint.post_send(peer, 0xbad, vec![0; 1 << 20]);
    let Err(error @ Error::Undelivered(_)) = endpoint.close() else {
        panic!("it should have given up");
    };
    let id = format!("{:016x}", other.address().identity().id);
    assert!(
        [&id, "1048576", "0xbad"]
            .iter()
            .all(|part| error.to_string().contains(*part)),
        "{error}"
    );
    eventually(|| other.try_probe(0xbad).unwrap().is_none().then_some(()));
}
