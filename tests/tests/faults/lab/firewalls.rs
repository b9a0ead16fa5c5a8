//! Failing over between the two cables, as a firewall cuts them.

use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use tautline::{Endpoint, Filter, Peer};
use tautline_tests::endpoints::{config, eventually, open, pattern};
use tautline_tests::process::{Child, Line};

use crate::echo;

fn nft(rules: &str) {
    assert!(Command::new("nft").arg(rules).status().unwrap().success());
}

/// A child at the far end of both cables, and a firewall here that has no rules yet.
fn over_both_cables(role: impl Fn(&mut Line)) -> (Endpoint, Child, Peer) {
    nft("add table inet wall");
    for hook in ["input", "output"] {
        nft(&format!(
            "add chain inet wall {hook} {{ type filter hook {hook} priority 0; }}"
        ));
    }
    let far = std::env::var("LAB_FAR").unwrap();
    let wrapper = [
        "ip",
        "netns",
        "exec",
        &far,
        "env",
        "TAUTLINE_DEVICE=far0,other1",
    ];
    let mut child = Child::spawn_under(&wrapper, role, &[&"tcp"]);
    let mut endpoint = config("tcp").device("near0,other0").open().unwrap();
    let peer = endpoint.peer(&child.line.hear()).unwrap();
    (endpoint, child, peer)
}

/// An echo over both cables, with calls stopped at this host's `hook` once it has answered.
fn echo_behind_a_wall(hook: &str) -> (Endpoint, Child, Peer) {
    let (mut endpoint, child, peer) = over_both_cables(echo::echo);
    echo::bounce(&mut endpoint, peer, &[8, 8]);
    nft(&format!("add rule inet wall {hook} tcp flags == syn drop"));
    (endpoint, child, peer)
}

#[test]
#[ignore = "lab"]
fn a_peer_that_wakes_to_a_reset_and_a_refusal_tries_its_other_path() {
    let (mut endpoint, child, peer) = echo_behind_a_wall("output");
    child.stop();
    let device = endpoint.route(peer).unwrap().device;
    nft(&format!(
        "add rule inet wall input iifname {device} reject with tcp reset"
    ));
    endpoint.send(peer, 1, &[7; 8]).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    child.signal(Signal::CONT);
    assert_eq!(endpoint.recv(1, &mut [0; 8]).unwrap().len, 8);
    nft("delete table inet wall");
}

/// Sends more than the host of a stopped echo will take.
fn fill_window(endpoint: &mut Endpoint, peer: Peer) {
    for _ in 0..100 {
        let send = endpoint.post_send(peer, 1, pattern(1, 8000));
        endpoint.detach(send);
    }
}

/// Receives what [`fill_window`] sent.
#[track_caller]
fn assert_all_echoed(endpoint: &mut Endpoint, peer: Peer) {
    // Naming the peer has it pinged, in case its host took everything and the window stayed open.
    let echoes = Filter::tag(1).from_peer(peer);
    for _ in 0..100 {
        assert_eq!(endpoint.recv(echoes, &mut [0; 8000]).unwrap().len, 8000);
    }
}

#[test]
#[ignore = "lab"]
fn a_path_that_dies_behind_a_closed_window_is_left_though_the_peer_cannot_call() {
    let (mut endpoint, child, peer) = echo_behind_a_wall("input");
    child.stop();
    fill_window(&mut endpoint, peer);
    std::thread::sleep(Duration::from_secs(1));
    let device = endpoint.route(peer).unwrap().device;
    nft(&format!("add rule inet wall input iifname {device} drop"));
    child.signal(Signal::CONT);
    assert_all_echoed(&mut endpoint, peer);
    nft("delete table inet wall");
}

#[test]
#[ignore = "lab"]
fn refusals_are_not_believed_while_a_stopped_peer_s_host_holds_a_call() {
    let (mut endpoint, child, peer) = over_both_cables(echo::echo);
    echo::bounce(&mut endpoint, peer, &[8, 8]);
    child.stop();
    let device = endpoint.route(peer).unwrap().device;
    nft("add rule inet wall output meta l4proto tcp oifname != lo reject with tcp reset");
    fill_window(&mut endpoint, peer);
    // The other call gets through late, so that its window has just closed when the grace ends.
    std::thread::sleep(Duration::from_millis(500));
    nft(&format!(
        "insert rule inet wall output oifname != {device} accept"
    ));
    std::thread::sleep(Duration::from_secs(3));
    child.signal(Signal::CONT);
    assert_all_echoed(&mut endpoint, peer);
    nft("delete table inet wall");
}

const LONG: usize = 32 << 20;

/// Confirms long messages with short ones, until it gets an empty one.
pub fn sink(line: &mut Line) {
    let (mut endpoint, mut buffer) = (open(&line.hear::<String>()), vec![0; LONG]);
    line.say(endpoint.address());
    let peer = endpoint.recv(1, &mut buffer).unwrap().peer;
    loop {
        endpoint.send(peer, 1, &[]).unwrap();
        let message = endpoint.recv(Filter::tag(1).from_peer(peer), &mut buffer);
        if message.unwrap().len == 0 {
            return;
        }
    }
}

/// Whether a socket here has been closed, and its end has yet to be acknowledged.
fn has_closing_socket() -> bool {
    let mut ss = Command::new("ss");
    let output = ss.args(["-Htn", "state", "fin-wait-1"]).output().unwrap();
    assert!(output.status.success());
    !output.stdout.is_empty()
}

#[test]
#[ignore = "lab"]
fn the_late_close_of_a_path_that_was_given_up_is_no_exit() {
    let (mut endpoint, child, peer) = over_both_cables(sink);
    let long = vec![7; LONG];
    let deliver = |endpoint: &mut Endpoint| {
        endpoint.send(peer, 1, &long).unwrap();
        endpoint.recv(1, &mut []).unwrap();
    };
    let cut = |device: &str| {
        nft("flush table inet wall");
        nft("add rule inet wall input tcp flags == syn drop");
        nft("add rule inet wall output tcp flags == syn drop");
        nft(&format!("add rule inet wall output oifname {device} drop"));
    };
    (0..10).for_each(|_| deliver(&mut endpoint));
    let (main, spare) = match &*endpoint.route(peer).unwrap().device {
        "near0" => ("near0", "other0"),
        _ => ("other0", "near0"),
    };
    std::thread::sleep(Duration::from_millis(300));

    // The spare connection is closed while it is full, so the peer cannot be told why.
    cut(spare);
    deliver(&mut endpoint);
    assert!(has_closing_socket());
    child.stop();
    cut(main);
    eventually(|| (!has_closing_socket()).then_some(()));
    child.signal(Signal::CONT);
    std::thread::sleep(Duration::from_millis(1500));

    nft("delete table inet wall");
    deliver(&mut endpoint);
    endpoint.send(peer, 1, &[]).unwrap();
    child.finish();
}
