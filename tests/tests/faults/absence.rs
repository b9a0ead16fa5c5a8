//! What goes on while a program does not call its endpoint, and what it costs.

use std::sync::mpsc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tautline::{
    Access, Atomic, Caps, Error, Filter, Label, Level, LossKind, Progress, Region, Target, Wait,
};
use tautline_tests::endpoints::{
    TIMEOUT, carry, config, eventually, loss, manual, open, pattern, providers,
};
use tautline_tests::process::{Child, Line};

use crate::echo::{self, SIZES};

#[test]
fn transfers_and_one_sided_operations_need_no_call_of_the_other_side() {
    for (provider, wait) in providers()
        .iter()
        .flat_map(|name| [Wait::Adaptive, Wait::Spin].map(|wait| (name, wait)))
    {
        let (mut here, mut away) = (open(provider), config(provider).wait(wait).open().unwrap());
        let (to_away, to_here) = (
            here.peer(&away.address()).unwrap(),
            away.peer(&here.address()).unwrap(),
        );
        let region = Region::new(vec![0u64; 1 << 18]);
        let window = Target::new(to_away, away.register(&region, Access::ReadWrite));
        for len in SIZES {
            let (receive, send) = (
                away.post_recv(1, vec![0; len]),
                away.post_send(to_here, 2, pattern(2, len)),
            );
            let mut bytes = pattern(1, len);
            here.send(to_away, Label::tag(1).until(Level::Matched), &bytes)
                .unwrap();
            here.put(window.at(8), &bytes).unwrap();
            here.recv(2, &mut bytes).unwrap();
            assert!(bytes == pattern(2, len));
            here.get(window.at(8), &mut bytes).unwrap();
            assert!(bytes == pattern(1, len));
            here.atomic(window, Atomic::Add(1u64)).unwrap();
            assert!(away.wait(receive).unwrap().buffer.into_vec() == bytes);
            away.finish(send).unwrap();
        }
        assert_eq!(
            region.atomic(0, Atomic::<u64>::Load).unwrap(),
            SIZES.len() as u64
        );
    }
}

#[test]
fn whichever_call_after_a_pause_leaves_work_the_progress_thread_does_it() {
    for provider in providers() {
        let (mut sender, mut receiver) = (open(&provider), open(&provider));
        let (peer, _) = carry(&mut sender, &mut receiver, 8);
        for short in [0, 1, 5, 200] {
            std::thread::sleep(Duration::from_millis(30));
            let lengths = [vec![8; short], vec![8000; 100]].concat();
            for len in &lengths {
                let send = sender.post_send(peer, 1, pattern(1, *len));
                sender.detach(send);
            }
            for len in lengths {
                assert_eq!(receiver.recv(1, &mut [0; 8000]).unwrap().len, len);
            }
        }
    }
}

#[test]
fn an_eager_shm_message_needs_no_second_call_of_its_sender() {
    let (mut sender, mut receiver) = (manual("shm"), manual("shm"));
    let (peer, _) = carry(&mut sender, &mut receiver, 8);
    for len in [20_000, 100_000] {
        let (send, mut into) = (sender.post_send(peer, 1, pattern(1, len)), vec![0; len]);
        receiver.recv(1, &mut into).unwrap();
        assert!(into == pattern(1, len));
        sender.finish(send).unwrap();
    }
}

#[test]
fn eager_sends_that_find_the_link_full_are_offered_and_still_need_no_receive() {
    let (mut sender, mut receiver) = (manual("shm"), manual("shm"));
    let (peer, _) = carry(&mut sender, &mut receiver, 8);
    // The answer comes behind the credit.
    carry(&mut receiver, &mut sender, 8);
    let len = sender.route(peer).unwrap().max_eager;
    let sends = Vec::from_iter((0..12).map(|seed| sender.post_send(peer, 1, pattern(seed, len))));
    assert!((8..12).contains(&sender.counters().rendezvous));
    for send in sends {
        let done = eventually(|| (receiver.progress(), sender.test(send)).1);
        done.result.unwrap();
    }
    drop(sender);
    for seed in 0..12 {
        let mut into = vec![0; len];
        receiver.recv(1, &mut into).unwrap();
        assert!(into == pattern(seed, len));
    }
}

#[test]
fn a_receiver_learns_to_read_the_long_messages_of_a_sender_that_stays_away() {
    let (mut sender, mut receiver) = (manual("shm"), manual("shm"));
    let (peer, _) = carry(&mut sender, &mut receiver, 8);
    let unaided = (0..40).filter(|_| {
        let send = sender.post_send(peer, 1, vec![7; 200_000]);
        let receive = receiver.post_recv(1, vec![1; 200_000]);
        let done = receiver.within(Duration::from_millis(20), |it| it.wait(receive));
        if done.is_err() {
            eventually(|| (sender.progress(), receiver.test(receive)).1)
                .result
                .unwrap();
        }
        sender.finish(send).unwrap();
        done.is_ok()
    });
    assert!(unaided.count() >= 30);
}

#[test]
fn with_manual_progress_nothing_moves_between_calls() {
    let (mut here, mut away) = (open("shm"), manual("shm"));
    let (peer, _) = carry(&mut here, &mut away, 8);
    let label = Label::tag(1).until(Level::Delivered);
    let sent = here.within(Duration::from_millis(100), |here| {
        here.send(peer, label, b"")
    });
    assert!(matches!(sent, Err(Error::TimedOut(_))), "{sent:?}");
}

#[test]
fn a_peer_that_computes_is_not_unreachable() {
    for provider in providers() {
        let silence = Duration::from_secs(2);
        let mut master = config(&provider).unreachable_after(silence).open().unwrap();
        let mut worker = open(&provider);
        let (peer, _) = carry(&mut master, &mut worker, 8);
        let waited = master.within(silence * 3 / 2, |it| {
            it.recv(Filter::tag(1).from_peer(peer), &mut [])
        });
        assert!(matches!(waited, Err(Error::TimedOut(_))), "{waited:?}");
    }
}

#[test]
fn calls_that_only_poll_notice_a_stopped_peer() {
    for provider in providers() {
        let mut endpoint = config(&provider)
            .unreachable_after(Duration::from_millis(300))
            .open()
            .unwrap();
        for is_sending in [false, true] {
            let (child, peer) = echo::start(&mut endpoint, &provider);
            endpoint.route(peer).unwrap();
            child.stop();
            let error = eventually(|| match is_sending {
                true => endpoint
                    .try_send(peer, 1, &[0; 100])
                    .err()
                    .filter(|why| !matches!(why, Error::Busy)),
                false => endpoint
                    .try_recv(Filter::tag(2).from_peer(peer), &mut [])
                    .err(),
            });
            assert_eq!(loss::<()>(Err(error)), LossKind::Unreachable);
        }
    }
}

#[test]
fn an_event_loop_is_woken_for_what_the_progress_thread_has_done() {
    let (mut sleeper, mut other) = (open("shm"), open("shm"));
    let (peer, _) = carry(&mut other, &mut sleeper, 8);
    let (tell, told) = mpsc::channel();
    sleeper.on_background_progress(move || tell.send(()).is_ok());
    sleeper.wait_fd().unwrap();
    for is_armed_first in [true, false] {
        let receive = sleeper.post_recv(1, vec![0]);
        sleeper.enqueue(receive, 0);
        eventually(|| (!is_armed_first || (!sleeper.progress() && sleeper.arm())).then_some(()));
        told.try_iter().for_each(drop);
        other
            .send(peer, Label::tag(1).until(Level::Matched), &[7])
            .unwrap();
        told.recv_timeout(TIMEOUT).unwrap();
        if is_armed_first {
            let (fd, at_once) = (
                sleeper.wait_fd().unwrap(),
                Duration::from_millis(500).try_into().unwrap(),
            );
            assert_eq!(
                poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&at_once)),
                Ok(1)
            );
        } else {
            assert!(!sleeper.arm());
        }
        while !matches!(sleeper.take_event().unwrap(), tautline::Event::Done { .. }) {}
    }
}

#[test]
fn an_event_loop_is_woken_for_a_ticket_that_the_progress_thread_has_ended() {
    let (mut sleeper, mut other) = (open("tcp"), manual("tcp"));
    let (peer, _) = carry(&mut sleeper, &mut other, 8);
    sleeper.wait_fd().unwrap();
    let memory = Region::new(vec![0u8]);
    let window = Target::new(peer, other.register(&memory, Access::Write));
    let put = sleeper.post_put(window, vec![1]);
    eventually(|| (!sleeper.progress() && sleeper.arm()).then_some(()));
    // Long enough for the thread to take over, and then to read the answer.
    std::thread::sleep(Duration::from_millis(50));
    eventually(|| {
        other.progress();
        (memory.to_vec() == [1]).then_some(())
    });
    std::thread::sleep(Duration::from_millis(50));
    assert!(tautline_transport::os::is_readable(
        sleeper.wait_fd().unwrap()
    ));
    sleeper.finish(put).unwrap();
}

#[test]
fn a_route_says_how_each_window_is_reached() {
    let (mut client, mut owner) = (open("shm"), open("shm"));
    let peer = client.peer(&owner.address()).unwrap();
    let (shared, private) = (owner.alloc(64).unwrap(), Region::new(vec![0u8; 64]));
    let direct = Target::new(peer, owner.register(&shared, Access::Write));
    let served = Target::new(peer, owner.register(&private, Access::ReadWrite));
    assert!(
        client
            .window_route(direct)
            .unwrap()
            .native
            .contains(Caps::RMA)
    );
    assert_eq!(client.counters().fallbacks, 0);
    let route = client.window_route(served).unwrap();
    assert!(!route.native.contains(Caps::RMA) && route.mode.contains("owner"));
    assert!(client.route(peer).unwrap().mode.contains("owner"));
    assert_eq!(
        (
            client.window_route(direct).unwrap().mode,
            client.counters().fallbacks
        ),
        ("", 1)
    );
    owner.revoke(direct.key);
    assert!(matches!(client.window_route(direct), Err(Error::Denied(_))));
}

pub fn thread_counter(_: &mut Line) {
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    let mut all = vec![manual("udp")];
    assert_eq!(threads(), before);
    all.extend(["shm", "tcp", "udp"].repeat(4).into_iter().map(open));
    assert_eq!(threads(), before + 1);
    all.truncate(1);
    eventually(|| (threads() == before).then_some(()));

    // SAFETY: no other thread of this process reads the environment.
    let set = |name, value| unsafe { std::env::set_var(name, value) };
    set("TAUTLINE_PROGRESS", " Manual\r");
    all.push(open("shm"));
    assert_eq!(threads(), before);
    all.push(config("shm").progress(Progress::Auto).open().unwrap());
    assert_eq!(threads(), before + 1);
    for (name, value) in [
        ("TAUTLINE_PROGRESS", "always"),
        ("TAUTLINE_UNREACHABLE_AFTER", "-1"),
    ] {
        set(name, value);
        let error = config("shm").open().unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(value), "{error}");
    }
}

#[test]
fn one_thread_serves_all_endpoints_and_ends_with_the_last() {
    Child::spawn(thread_counter, &[]).finish();
}
