//! What the library leaves alone in its host process, and leaves behind on the host.

use std::process::Command;

use rustix::process::{Pid, WaitOptions, waitpid};
use tautline::{Filter, LossKind, Wait};
use tautline_tests::endpoints::{carry, config, eventually, loss, open, providers};
use tautline_tests::process::{Child, Line};

use crate::containers::filter_system_calls;
use crate::echo::{self, SIZES};

/// Signal handling, the environment, and the descriptors that a new program inherits.
fn process_state() -> impl PartialEq + std::fmt::Debug {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let about_signals = |line: &&str| {
        ["SigBlk", "SigIgn", "SigCgt"]
            .iter()
            .any(|n| line.starts_with(n))
    };
    let signals = Vec::from_iter(status.lines().filter(about_signals).map(String::from));
    let inherited = Command::new("ls").arg("/proc/self/fd").output().unwrap();
    (
        signals,
        Vec::from_iter(std::env::vars_os()),
        inherited.stdout,
    )
}

pub fn guest(line: &mut Line) {
    // SAFETY: it restores the default action, which Rust's runtime had changed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let provider: String = line.hear();
    let before = process_state();
    let (mut endpoint, mut other) = (open(&provider), open(&provider));
    let at = endpoint.listen("127.0.0.1:0", None).unwrap();
    let _caller = std::net::TcpStream::connect(at).unwrap();
    endpoint.wait_fd().unwrap();
    let _shared = endpoint.alloc(4096).unwrap();
    carry(&mut other, &mut endpoint, 1 << 20);
    assert_eq!(process_state(), before);
    for len in [8, 8000] {
        let (child, peer) = echo::start(&mut endpoint, &provider);
        echo::bounce(&mut endpoint, peer, &[len]);
        drop(child);
        loss(eventually(|| {
            endpoint
                .send(peer, 1, &vec![0; len])
                .err()
                .map(Err::<(), _>)
        }));
    }
}

#[test]
fn no_handler_no_variable_no_sigpipe_and_no_descriptor_across_exec() {
    for provider in providers() {
        Child::spawn(guest, &[&provider]).finish();
    }
}

pub fn fork() -> Option<Pid> {
    // SAFETY: the process's only other thread is waiting for this one, and holds no lock.
    Pid::from_raw(unsafe { libc::fork() })
}

pub fn forker(line: &mut Line) {
    let provider: String = line.hear();
    let mut endpoint = open(&provider);
    endpoint.listen("127.0.0.1:0", None).unwrap();
    let shared = endpoint.alloc(4096).unwrap();
    shared.write(0, b"kept");
    line.say(endpoint.address());
    echo::serve(&mut endpoint);
    let Some(child) = fork() else {
        return drop((shared, endpoint));
    };
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0));
    assert_eq!(&shared.to_vec()[..4], b"kept");
    echo::serve(&mut endpoint);
    // This child lives until the test lets it go.
    if fork().is_none() {
        line.pause();
    }
    std::process::exit(0);
}

#[test]
fn a_forked_child_neither_ends_connections_nor_keeps_them_alive() {
    for provider in ["shm", "tcp", "udp"] {
        let mut endpoint = open(provider);
        let mut child = Child::spawn(forker, &[&provider]);
        let peer = endpoint.peer(&child.line.hear()).unwrap();
        for _ in 0..2 {
            echo::bounce(&mut endpoint, peer, &SIZES);
            endpoint.send(peer, echo::QUIT, &[]).unwrap();
        }
        let end = endpoint.recv(Filter::tag(1).from_peer(peer), &mut []);
        assert_eq!(loss(end), LossKind::Exited);
        child.line.say("go");
        child.finish();
    }
}

#[test]
fn a_killed_shm_process_leaves_no_name_behind() {
    let mut endpoint = open("shm");
    let (child, peer) = echo::start(&mut endpoint, "shm");
    echo::bounce(&mut endpoint, peer, &SIZES);
    let id = format!("{:016x}", endpoint.address_of(peer).unwrap().identity().id);
    let is_listed = || {
        std::fs::read_to_string("/proc/net/unix")
            .unwrap()
            .contains(&id)
    };
    assert!(is_listed());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut shared = maps.lines().filter(|line| line.contains("-s ")).peekable();
    assert!(shared.peek().is_some() && shared.all(|line| line.contains("/memfd:")));
    drop(child);
    eventually(|| (endpoint.progress(), (!is_listed()).then_some(())).1);
}

pub fn without_system_calls(_: &mut Line) {
    let config = config("shm")
        .wait(Wait::Spin)
        .progress(tautline::Progress::Manual);
    let mut pair = [(); 2].map(|()| config.open().unwrap());
    let [a, b] = &mut pair;
    let ((to_b, _), (to_a, _)) = (carry(a, b, 8), carry(b, a, 8));
    let mut trips = |count| {
        for len in [0, 8, 48, 256, 4096].into_iter().cycle().take(count) {
            a.send(to_b, 1, &[7; 4096][..len]).unwrap();
            b.recv(1, &mut [0; 4096]).unwrap();
            b.send(to_a, 1, &[7; 4096][..len / 2]).unwrap();
            a.recv(1, &mut [0; 4096]).unwrap();
        }
    };
    trips(10_000);
    // The look at the sockets every few milliseconds is one call, and clocks may need the kernel.
    let allowed = [
        libc::SYS_epoll_pwait,
        libc::SYS_clock_gettime,
        libc::SYS_exit_group,
    ];
    filter_system_calls(
        &allowed,
        libc::SECCOMP_RET_ALLOW,
        libc::SECCOMP_RET_KILL_PROCESS,
    );
    trips(50_000);
    // SAFETY: it ends the process.
    unsafe { libc::_exit(0) }
}

#[test]
fn a_small_shm_message_makes_no_system_call() {
    Child::spawn(without_system_calls, &[]).finish();
}
