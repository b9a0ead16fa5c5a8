//! What containers forbid or limit.

use std::fs::File;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use rustix::process::{Resource, Rlimit, setrlimit};
use tautline::{Access, Error, LossKind, Target};
use tautline_tests::endpoints::{carry, config, eventually, loss, manual, open};
use tautline_tests::process::{Child, Line};

use crate::echo::{self, SIZES};

/// Gives this thread's `calls` one seccomp verdict, and all others another.
pub fn filter_system_calls(calls: &[c_long], listed: u32, others: u32) {
    let step = |code: u32, k, jf| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
        steps.push(step(BPF_RET | BPF_K, listed, 0));
    }
    steps.push(step(BPF_RET | BPF_K, others, 0));
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.leak().as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program.
    let failed = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(failed, 0);
}

fn limit(resource: Resource, value: u64) {
    let (current, maximum) = (Some(value), Some(value));
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

pub fn without_cma(line: &mut Line) {
    let mut endpoint = open("shm");
    let (_child, peer) = echo::start(&mut endpoint, "shm");
    if line.hear::<String>() == "after" {
        echo::bounce(&mut endpoint, peer, &SIZES);
    }
    let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
    let refuse = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    filter_system_calls(&calls, refuse, libc::SECCOMP_RET_ALLOW);
    echo::bounce(&mut endpoint, peer, &SIZES.repeat(4));
    assert_eq!(endpoint.counters().fallbacks, 1);
    let mode = endpoint.route(peer).unwrap().mode;
    assert_eq!(mode, "without cross-memory attach");
}

#[test]
fn shm_falls_back_visibly_when_cma_is_forbidden() {
    for when in ["before", "after"] {
        Child::spawn(without_cma, &[&when]).finish();
    }
}

pub fn without_locked_memory(line: &mut Line) {
    limit(Resource::Memlock, 0);
    let provider: String = line.hear();
    let mut endpoint = open(&provider);
    let (_child, peer) = echo::start(&mut endpoint, &provider);
    echo::bounce(&mut endpoint, peer, &SIZES);
    endpoint.alloc(1 << 20).unwrap();
    limit(Resource::As, 8 << 30);
    let error = endpoint.alloc(16 << 30).unwrap_err();
    assert!(error.to_string().contains("ulimit -v"), "{error}");
    limit(Resource::Fsize, 4096);
    let error = config("shm").open().unwrap_err();
    assert!(error.to_string().contains("ulimit -f"), "{error}");
}

#[test]
fn no_locked_memory_is_needed_and_other_limits_are_named() {
    for provider in ["shm", "tcp"] {
        Child::spawn(without_locked_memory, &[&provider]).finish();
    }
}

/// Takes all descriptors but `spare`.
fn hoard(spare: usize) -> Vec<File> {
    let mut files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
    files.truncate(files.len() - spare);
    files
}

#[track_caller]
fn names_the_limit(error: &Error) {
    assert!(error.to_string().contains("ulimit -n"), "{error}");
}

pub fn short_of_descriptors(line: &mut Line) {
    let provider: String = line.hear();
    limit(Resource::Nofile, 100);
    for spare in 0.. {
        let _hoard = hoard(spare);
        match config(&provider).open() {
            Ok(_) => break,
            Err(error) => names_the_limit(&error),
        }
    }
    let (mut endpoint, mut other) = (manual(&provider), manual(&provider));
    let (files, peer) = (hoard(0), endpoint.peer(&other.address()).unwrap());
    let refused = endpoint.send(peer, 1, &[]);
    names_the_limit(refused.as_ref().unwrap_err());
    assert_eq!(loss(refused), LossKind::Limit);
    drop(files);

    // A caller waits, with its message, until there are descriptors again.
    let peer = other.peer(&endpoint.address()).unwrap();
    other.send(peer, 1, b"kept").unwrap();
    let files = hoard(usize::from(provider == "shm"));
    names_the_limit(&endpoint.recv(1, &mut [0; 4]).unwrap_err());
    drop(files);
    assert_eq!(endpoint.recv(1, &mut [0; 4]).unwrap().len, 4);
    carry(&mut endpoint, &mut other, 1 << 20);
}

#[test]
fn a_low_descriptor_limit_is_named_and_loses_nothing() {
    for provider in ["shm", "tcp"] {
        Child::spawn(short_of_descriptors, &[&provider]).finish();
    }
}

pub fn crowded(_: &mut Line) {
    const PEERS: usize = 12;
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (mut hub, mut others) = (
        manual("shm"),
        Vec::from_iter((0..PEERS).map(|_| manual("shm"))),
    );
    let window = hub.alloc(1 << 20).unwrap();
    let (key, before) = (hub.register(&window, Access::ReadWrite), descriptors());
    for (number, other) in others.iter_mut().enumerate() {
        // Every other pair's calls cross.
        if number % 2 == 0 {
            let peer = hub.peer(&other.address()).unwrap();
            let back = other.peer(&hub.address()).unwrap();
            hub.send(peer, 9, b"").unwrap();
            other.send(back, 9, b"").unwrap();
        }
        let (peer, _) = carry(other, &mut hub, 100_000);
        for _ in 0..2 {
            let put = other.post_put(Target::new(peer, key), vec![1; 8]);
            let done = eventually(|| {
                hub.progress();
                other.test(put)
            });
            done.result.unwrap();
        }
    }
    eventually(|| {
        others
            .iter_mut()
            .chain([&mut hub])
            .for_each(|endpoint| _ = endpoint.progress());
        (descriptors() == before + 2 * PEERS).then_some(())
    });
}

#[test]
fn an_shm_peer_costs_one_descriptor() {
    Child::spawn(crowded, &[]).finish();
}
