//! Workloads whose cost a device model counts, and others that only a NIC provider can fail.
//!
//! Usage: `nic_trial PROVIDER TRIAL [NUMBER...]`. Each trial panics if it fails.

use std::io::Write;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use tautline::{Access, Atomic, Completion, Endpoint, Event, Progress, Target, Ticket};
use tautline_tests::endpoints::{TIMEOUT, carry, config, eventually, manual, open, pattern};
use tautline_transport::memory::Domain;

const LONG: usize = 160 << 10;

/// Drives both endpoints until the first one's operation is done.
fn complete(here: &mut Endpoint, ticket: Ticket, there: &mut Endpoint) -> Completion {
    let done = eventually(|| {
        there.progress();
        here.progress();
        // The model needs a core.
        std::thread::yield_now();
        here.test(ticket)
    });
    done.result.as_ref().unwrap();
    done
}

/// Sends between two borrowed buffers.
fn transfer(from: &mut Endpoint, bytes: &[u8], to: &mut Endpoint, into: &mut [u8]) {
    let peer = from.peer(&to.address()).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| from.send(peer, 1, bytes).unwrap());
        to.recv(1, into).unwrap();
    });
    assert!(bytes == into);
}

/// Long messages from the heap and from library memory, each buffer used again.
fn messages(provider: &str, count: usize) {
    let (mut sender, mut receiver) = (open(provider), open(provider));
    let (peer, _) = carry(&mut sender, &mut receiver, 8);
    let mut shared = || sender.alloc(LONG).unwrap().into();
    let mut pairs: [[tautline::Buffer; 2]; 2] = [
        [pattern(1, LONG).into(), vec![0; LONG].into()],
        [shared(), shared()],
    ];
    for number in 0..count {
        let [from, into] = std::mem::take(&mut pairs[number % 2]);
        let (send, receive) = (sender.post_send(peer, 1, from), receiver.post_recv(1, into));
        let into = complete(&mut receiver, receive, &mut sender).buffer;
        pairs[number % 2] = [complete(&mut sender, send, &mut receiver).buffer, into];
    }
    let [[_, into], _] = pairs;
    assert!(into.into_vec() == pattern(1, LONG));
    assert_eq!(sender.counters().rendezvous, count as u64);
    assert_eq!(receiver.counters().fallbacks, 0);
}

/// Every peer reads each of some windows.
fn windows(provider: &str, peers: usize, count: usize) {
    let mut owner = open(provider);
    let memory = owner.alloc(1 << 20).unwrap();
    memory.write(0, &pattern(2, 64));
    let keys = Vec::from_iter((0..count).map(|_| owner.register(&memory, Access::Read)));
    let mut all = Vec::from_iter((0..peers).map(|_| open(provider)));
    for peer in &mut all {
        let (to_owner, _) = carry(peer, &mut owner, 8);
        let mut into = tautline::Buffer::from(vec![0; 64]);
        // The first of each goes by frames.
        for key in keys.repeat(2) {
            let get = peer.post_get(Target::new(to_owner, key), into);
            into = complete(peer, get, &mut owner).buffer;
        }
        assert!(into.into_vec() == pattern(2, 64));
        assert_eq!(peer.counters().fallbacks, 0);
    }
}

/// Atomics that the NIC performs and atomics that go by frames keep their order, behind long gets.
fn order(provider: &str) {
    let (mut client, mut owner) = (open(provider), open(provider));
    let memory = owner.alloc(1 << 20).unwrap();
    let key = owner.register(&memory, Access::ReadWrite);
    let at = Target::new(carry(&mut client, &mut owner, 8).0, key);
    for _ in 0..5 {
        let first = client.post_atomic(at, Atomic::Swap(0u64));
        drop(complete(&mut client, first, &mut owner));
        let (mut expected, mut gets) = (Vec::new(), Vec::new());
        for value in 0..4u64 {
            for operation in [Atomic::Add(1), Atomic::Swap(2 * value + 2)] {
                gets.extend([(); 40].map(|()| client.post_get(at, vec![0; 4 << 10])));
                expected.push(client.post_atomic(at, operation));
            }
        }
        for (value, ticket) in (0..).zip(expected) {
            assert_eq!(complete(&mut client, ticket, &mut owner).fetched, value);
        }
        for get in gets {
            drop(complete(&mut client, get, &mut owner));
        }
    }
}

/// No registration outlives its pages. Only a real kernel can show that, since it pins them.
fn stale(provider: &str) {
    let (mut sender, mut receiver) = (open(provider), open(provider));
    let (rights, private) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
    // SAFETY: the mapping is this function's, and no slice of it lasts across a change.
    unsafe {
        let at = mm::mmap_anonymous(null_mut(), 2 * LONG, rights, private).unwrap();
        let map_again = || mm::mmap_anonymous(at, 2 * LONG, rights, private | MapFlags::FIXED);
        let changes: [&dyn Fn(); 5] = [
            &|| {},
            &|| _ = map_again().unwrap(),
            &|| mm::madvise(at, 2 * LONG, Advice::LinuxDontNeed).unwrap(),
            &|| {
                let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
                let to = mm::mmap_anonymous(null_mut(), 2 * LONG, rights, private).unwrap();
                mm::mremap_fixed(at, 2 * LONG, 2 * LONG, flags, to).unwrap();
            },
            // The child shares the pages until this process has ended.
            &|| {
                if libc::fork() == 0 {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::pause();
                }
            },
        ];
        for (seed, change) in (0..).step_by(2).zip(changes) {
            change();
            let mut counts = [0; 2];
            for (seed, count) in (seed..).zip(&mut counts) {
                let both = std::slice::from_raw_parts_mut(at.cast::<u8>(), 2 * LONG);
                let (from, into) = both.split_at_mut(LONG);
                from.copy_from_slice(&pattern(seed, LONG));
                transfer(&mut sender, from, &mut receiver, into);
                *count = Domain::get().registrations();
            }
            assert_eq!(counts[0], counts[1]);
        }
    }
    assert_eq!(receiver.counters().fallbacks, 0);
}

fn idle(hub: &mut Endpoint, millis: usize) {
    let began = Instant::now();
    while began.elapsed() < Duration::from_millis(millis as u64) {
        (0..16).for_each(|_| _ = hub.progress());
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Peers connect to one endpoint, which alone is then polled for some milliseconds.
fn crowd(provider: &str, peers: usize, millis: usize) {
    let open = || manual(provider);
    let (mut hub, mut all) = (open(), Vec::from_iter((0..peers).map(|_| open())));
    all.iter_mut().for_each(|peer| _ = carry(peer, &mut hub, 8));
    idle(&mut hub, millis);
    // Closing would be traffic too.
    std::mem::forget((hub, all));
}

/// More than a packet, and less than a frame.
const CALL: usize = 8000;

/// Peers in other processes call one endpoint, which then polls with nothing to do. It prints how many
/// of them share its datagram queue pair.
fn throng(provider: &str, peers: usize, polls: usize, millis: usize) {
    let config = config(provider).progress(Progress::Manual);
    let mut hub = config.unreachable_after(24 * 60 * TIMEOUT).open().unwrap();
    let (mut parties, mut bytes, mut sharing) = (Vec::new(), [0; CALL], 0);
    for first in (0..peers).step_by(100) {
        let count = (peers - first).min(100);
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([provider, "party", &count.to_string()])
            .stdin(Stdio::piped());
        let party = parties.push_mut(command.spawn().unwrap());
        writeln!(party.stdin.as_ref().unwrap(), "{}", hub.address()).unwrap();
        for _ in 0..count {
            let peer = hub.recv(1, &mut bytes).unwrap().peer;
            hub.send(peer, 1, &bytes).unwrap();
            hub.recv(2, &mut []).unwrap();
            sharing += usize::from(hub.route(peer).unwrap().mode == "datagrams");
        }
    }
    idle(&mut hub, millis);
    measured_polls(&mut hub, polls);
    while let Some(event) = hub.try_next_event() {
        assert!(!matches!(event, Event::Gone(_)), "{event:?}");
    }
    println!("{sharing}");
    for mut party in parties {
        party.stdin = None;
        let ended = eventually(|| {
            hub.progress();
            party.try_wait().unwrap()
        });
        assert!(ended.success());
    }
    // Closing would wait for peers that no longer answer.
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(0) }
}

#[inline(never)]
fn measured_polls(hub: &mut Endpoint, polls: usize) {
    (0..polls).for_each(|_| _ = hub.progress());
}

/// Peers of `throng`, which fall silent after one call, as if they had been stopped. Only those with a
/// connection need their process, and keep it until its input ends.
fn party(provider: &str, count: usize) {
    let mut lines = std::io::stdin().lines();
    let hub = lines.next().unwrap().unwrap().parse().unwrap();
    let mut is_needed = false;
    for seed in 0..count as u64 {
        let (mut here, mut bytes) = (manual(provider), [0; CALL]);
        let peer = here.peer(&hub).unwrap();
        here.send(peer, 1, &pattern(seed, CALL)).unwrap();
        here.recv(1, &mut bytes).unwrap();
        assert!(bytes[..] == pattern(seed, CALL));
        here.send(peer, 2, &[]).unwrap();
        here.flush(peer).unwrap();
        is_needed |= here.route(peer).unwrap().mode.is_empty();
        std::mem::forget(here);
    }
    if is_needed {
        lines.next();
    }
    // SAFETY: it only ends the process.
    unsafe { libc::_exit(0) }
}

/// Prints its address, and answers messages.
fn echo(provider: &str, count: usize) {
    let mut here = open(provider);
    println!("{}", here.address());
    for _ in 0..count {
        match here.recv(1, &mut []) {
            Ok(message) => here.send(message.peer, 1, &[]).unwrap(),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Talks to the endpoint whose address it reads.
fn call(provider: &str, count: usize) {
    let (mut here, line) = (open(provider), std::io::stdin().lines().next());
    let peer = here.peer(&line.unwrap().unwrap().parse().unwrap()).unwrap();
    for _ in 0..count {
        let answer = here.send(peer, 1, &[]).and_then(|()| here.recv(1, &mut []));
        answer.unwrap_or_else(|error| panic!("{error}"));
    }
}

fn main() {
    let words = Vec::from_iter(std::env::args().skip(1));
    let numbers = Vec::from_iter(words.iter().skip(2).map(|word| word.parse().unwrap()));
    match (words[0].as_str(), words[1].as_str(), &numbers[..]) {
        (provider, "messages", &[count]) => messages(provider, count),
        (provider, "windows", &[peers, count]) => windows(provider, peers, count),
        (provider, "crowd", &[peers, millis]) => crowd(provider, peers, millis),
        (provider, "throng", &[peers, polls, millis]) => throng(provider, peers, polls, millis),
        (provider, "party", &[count]) => party(provider, count),
        (provider, "order", []) => order(provider),
        (provider, "stale", []) => stale(provider),
        (provider, "echo", &[count]) => echo(provider, count),
        (provider, "call", &[count]) => call(provider, count),
        _ => panic!("there is no such trial"),
    }
}
