//! Tests that need root, much memory or minutes. `tests/lab/suites/faults` runs them in a network
//! namespace that has loopback and the two devices `near0` and `other0`.

pub mod firewalls;

use std::net::{IpAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use tautline::{Filter, LossKind};
use tautline_tests::endpoints::{carry, config, loss, open, pattern, providers};
use tautline_tests::process::{Child, Line};

use crate::connections::tcp_port;
use crate::echo::{self, SIZES};
use crate::{floods, fuzz, kills, silence};

/// `full`, or `quick` in the suite's short cut.
fn scaled<T>(quick: T, full: T) -> T {
    match std::env::var("LAB_CUT").expect("run tests/lab/run faults") == "quick" {
        true => quick,
        false => full,
    }
}

#[test]
#[ignore = "lab"]
fn many_kills() {
    kills::kill_peers(scaled(450, 4500));
}

#[test]
#[ignore = "lab"]
fn ten_million_unexpected_messages() {
    floods::flood(scaled(1_000_000, 10_000_000));
    floods::flood_each_other(scaled(20_000, 200_000));
}

#[test]
#[ignore = "lab"]
fn long_fuzzing() {
    for mangling in [None, Some(5), Some(40), Some(400)] {
        fuzz::play_all(scaled(1000, 10_000), mangling);
    }
}

#[test]
#[ignore = "lab"]
fn a_stop_of_more_than_a_minute() {
    let pause = Duration::from_secs(scaled(3, 70));
    std::thread::scope(|threads| {
        for provider in providers() {
            threads.spawn(move || silence::survive_a_stop(&provider, pause));
        }
    });
}

const GIANT: usize = (4 << 30) + 4099;
const MARK: usize = 1000;

/// Where the giant message is not zero. The sender's other pages then take no memory.
fn marks() -> impl Iterator<Item = usize> {
    (0..GIANT - 2 * MARK)
        .step_by((1 << 24) - 7)
        .chain([(4 << 30) - MARK / 2, GIANT - MARK])
}

pub fn giant(line: &mut Line) {
    let mut endpoint = config(&line.hear::<String>())
        .timeout(Duration::MAX)
        .open()
        .unwrap();
    let (peer, mut bytes) = (endpoint.peer(&line.hear()).unwrap(), vec![0; GIANT]);
    marks().for_each(|at| bytes[at..at + MARK].copy_from_slice(&pattern(at as u64, MARK)));
    endpoint.send(peer, 1, &bytes).unwrap();
}

#[test]
#[ignore = "lab"]
fn a_message_of_more_than_4_gib() {
    let mut bytes = vec![0; GIANT];
    for provider in providers() {
        let mut endpoint = open(&provider);
        let child = Child::spawn(giant, &[&provider, &endpoint.address()]);
        assert_eq!(endpoint.recv(1, &mut bytes).unwrap().len, GIANT);
        for at in marks() {
            assert_eq!(bytes[at..at + MARK], pattern(at as u64, MARK));
            bytes[at..at + MARK].fill(0);
        }
        assert!(
            bytes
                .chunks(4096)
                .all(|page| *page == [0; 4096][..page.len()])
        );
        child.finish();
    }
}

#[test]
#[ignore = "lab"]
fn another_pid_namespace_with_a_tiny_dev_shm() {
    let script = r#"mount -t tmpfs -o size=4k tiny /dev/shm && exec "$@""#;
    let wrapper = [
        "unshare",
        "--pid",
        "--ipc",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        script,
        "sh",
    ];
    let mut endpoint = open("shm");
    let mut child = Child::spawn_under(&wrapper, echo::echo, &[&"shm"]);
    let peer = endpoint.peer(&child.line.hear()).unwrap();
    echo::bounce(&mut endpoint, peer, &SIZES.repeat(4));
    drop(child);
    let end = endpoint.recv(Filter::tag(1).from_peer(peer), &mut []);
    assert_eq!(loss(end), LossKind::Exited);
}

#[test]
#[ignore = "lab"]
fn another_user_is_reached_over_tcp() {
    let wrapper = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--pdeathsig=KILL",
    ];
    let mut endpoint = open("shm,tcp");
    let mut child = Child::spawn_under(&wrapper, echo::echo, &[&"shm,tcp"]);
    let address = child.line.hear();
    let peer = endpoint.peer(&address).unwrap();
    echo::bounce(&mut endpoint, peer, &SIZES);
    assert_eq!(endpoint.route(peer).unwrap().provider, "tcp");
    let error = open("shm").peer(&address).unwrap_err();
    assert!(error.to_string().contains("another user"), "{error}");
}

#[test]
#[ignore = "lab"]
fn tcp_listens_only_on_its_device_and_loopback() {
    for (device, loopback, other) in [
        ("10.77.0.1", "127.0.0.1", "10.78.0.1"),
        ("fd77::1", "::1", "fd78::1"),
    ] {
        let mut endpoint = config("tcp").device(device).open().unwrap();
        let port = tcp_port(&endpoint).port();
        let answers = |ip: &str| TcpStream::connect((ip.parse::<IpAddr>().unwrap(), port)).is_ok();
        assert_eq!([device, loopback, other].map(answers), [true, true, false]);
        let mut neighbour = config("tcp").device(device).open().unwrap();
        let (peer, _) = carry(&mut neighbour, &mut endpoint, 1 << 20);
        assert_eq!(neighbour.route(peer).unwrap().device, "lo");
    }
}

#[test]
#[ignore = "lab"]
fn near_and_far_peers_and_a_cable_that_is_pulled() {
    let far = std::env::var("LAB_FAR").unwrap();
    let set_cable = |state| {
        let mut command = Command::new("ip");
        let status = command
            .args(["-n", &far, "link", "set", "far0", state])
            .status();
        assert!(status.unwrap().success());
    };
    for (ours, theirs) in [("fd77::1", "fd77::2"), ("10.77.0.1", "10.77.0.2")] {
        let config = config("shm,tcp")
            .device(ours)
            .unreachable_after(Duration::from_secs(4));
        let mut endpoint = config.open().unwrap();
        let device = format!("TAUTLINE_DEVICE={theirs}");
        let wrapper = ["ip", "netns", "exec", &far, "env", &device];
        let mut child = Child::spawn_under(&wrapper, echo::echo, &[&"shm,tcp"]);
        let remote = endpoint.peer(&child.line.hear()).unwrap();
        let (_neighbour, local) = echo::start(&mut endpoint, "shm,tcp");
        for (peer, provider) in [(remote, "tcp"), (local, "shm")] {
            echo::bounce(&mut endpoint, peer, &SIZES);
            assert_eq!(endpoint.route(peer).unwrap().provider, provider);
        }
        assert_eq!(endpoint.route(remote).unwrap().device, "near0");
        // Taking a device down drops its IPv6 addresses, so this comes last.
        if ours.contains('.') {
            set_cable("down");
            let end = endpoint.send(remote, 1, &vec![0; 4 << 20]);
            set_cable("up");
            assert_eq!(loss(end), LossKind::Unreachable);
            echo::bounce(&mut endpoint, local, &SIZES);
        }
    }
}
