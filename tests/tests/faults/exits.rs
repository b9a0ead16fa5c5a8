//! A process that ends right after sending loses nothing.

use rustix::process::{Signal, getpid, kill_process};
use tautline::{Filter, Label, Level, LossKind, Progress, Wait};
use tautline_tests::endpoints::{carry, config, eventually, loss, open, pattern, providers};
use tautline_tests::process::{Child, Line};

use crate::echo::SIZES;

const MESSAGES: u64 = 20;

pub fn last_words(line: &mut Line) {
    let mut endpoint = open(&line.hear::<String>());
    let (ending, len): (String, usize) = (line.hear(), line.hear());
    let peer = endpoint.peer(&line.hear()).unwrap();
    line.say(endpoint.address());
    for number in 0..MESSAGES {
        let bytes = pattern(number, len);
        if ending == "delivered" {
            let label = Label::tag(number).until(Level::Delivered);
            endpoint.send(peer, label, &bytes).unwrap();
        } else {
            let ticket = endpoint.post_send(peer, number, bytes);
            endpoint.detach(ticket);
        }
    }
    match &*ending {
        "flush" => endpoint.flush(peer).unwrap(),
        "disconnect" => endpoint.disconnect(peer).unwrap(),
        "close" => endpoint.close().unwrap(),
        "drop" => drop(endpoint),
        _ => {}
    }
    kill_process(getpid(), Signal::KILL).unwrap();
}

#[test]
fn everything_arrives_after_each_kind_of_farewell() {
    for provider in providers() {
        for ending in ["delivered", "flush", "disconnect", "close", "drop"] {
            for len in SIZES {
                let mut endpoint = open(&provider);
                let address = endpoint.address();
                let mut child = Child::spawn(last_words, &[&provider, &ending, &len, &address]);
                let from = Filter::ANY_TAG.from_peer(endpoint.peer(&child.line.hear()).unwrap());
                let mut bytes = vec![0; len];
                for number in 0..MESSAGES {
                    let message = endpoint.recv(from, &mut bytes);
                    let message = message.unwrap_or_else(|why| panic!("{ending}, {len}: {why}"));
                    assert!(message.tag == number && bytes == pattern(number, len));
                }
                loss(endpoint.recv(from, &mut bytes));
            }
        }
    }
}

#[test]
fn messages_outlast_a_sender_that_was_never_answered() {
    for provider in ["shm", "tcp"] {
        for dials_too in [false, true] {
            let (mut sender, mut receiver) = (open(provider), open(provider));
            let peer = sender.peer(&receiver.address()).unwrap();
            let gone = receiver.peer(&sender.address()).unwrap();
            sender.send(peer, 1, &pattern(1, 3000)).unwrap();
            sender.close().unwrap();
            let any = Filter::tag(1);
            let filter = if dials_too { any.from_peer(gone) } else { any };
            let mut bytes = vec![0; 3000];
            assert_eq!(receiver.recv(filter, &mut bytes).unwrap().peer, gone);
            assert_eq!(bytes, pattern(1, 3000));
            assert_eq!(loss(receiver.recv(filter, &mut bytes)), LossKind::Exited);
            receiver
                .close()
                .expect("it sent nothing, so it lost nothing");
        }
    }
}

#[test]
fn credit_that_finds_its_peer_gone_is_no_loss() {
    for provider in ["shm", "tcp"] {
        let mut server = config(provider).unexpected_limit(0).open().unwrap();
        let mut client = open(provider);
        carry(&mut server, &mut client, 8);
        let (peer, _) = carry(&mut client, &mut server, 8);
        for _ in 0..600 {
            client.send(peer, 1, &[]).unwrap();
            server.progress();
        }
        client.close().unwrap();
        for _ in 0..600 {
            server.recv(1, &mut []).unwrap();
        }
        server.close().unwrap();
    }
}

#[test]
fn a_message_that_a_dead_peer_never_got_is_reported_by_its_own_flush() {
    for provider in ["shm", "tcp"] {
        let [mut endpoint, mut dying, mut bystander] = [(); 3].map(|()| open(provider));
        let (dead, _) = carry(&mut endpoint, &mut dying, 8);
        let (alive, _) = carry(&mut endpoint, &mut bystander, 8);
        drop(dying);
        let ticket = endpoint.post_send(dead, 1, vec![0; 4 << 20]);
        endpoint.detach(ticket);
        loss(endpoint.recv(Filter::tag(1).from_peer(dead), &mut []));
        endpoint.flush(alive).unwrap();
        assert_eq!(loss(endpoint.flush(dead)), LossKind::Exited);
    }
}

#[test]
fn a_matched_send_ends_although_its_receiver_never_calls_again() {
    for provider in providers() {
        for _ in 0..8 {
            let config = config(&provider).progress(Progress::Manual);
            let mut receiver = config.wait(Wait::Block).open().unwrap();
            let mut sender = open(&provider);
            let peer = sender.peer(&receiver.address()).unwrap();
            std::thread::scope(|threads| {
                threads.spawn(|| receiver.recv(1, &mut [0; 8]).unwrap());
                let label = Label::tag(1).until(Level::Matched);
                let send = sender.post_send(peer, label, vec![7; 8]);
                // The pauses let the receiver fall asleep before each frame.
                let sent = eventually(|| {
                    std::thread::sleep(std::time::Duration::from_millis(2));
                    sender.test(send)
                });
                sent.result.unwrap();
            });
        }
    }
}

#[test]
fn delivery_is_confirmed_even_if_the_receiver_closes_at_once() {
    for provider in providers() {
        let (mut sender, mut receiver) = (open(&provider), open(&provider));
        let (peer, _) = carry(&mut sender, &mut receiver, 8);
        let label = Label::tag(1).until(Level::Delivered);
        let ticket = sender.post_send(peer, label, vec![1; 8]);
        let receiving = std::thread::spawn(move || receiver.recv(1, &mut [0; 8]));
        assert_eq!(sender.finish(ticket).unwrap().len, 8, "{provider}");
        receiving.join().unwrap().unwrap();
    }
}
