//! Every operation moves the right bytes, and no others, between each mix of memory.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::Signal;
use tautline::cuda::DevicePath;
use tautline::{Access, Error, Event, Label, Piece, Target};
use tautline_tests::endpoints::pattern;

use crate::memory::{Kind, Memory, assert_same, holding};
use crate::side::Side;

/// Around each length at which the way changes.
const SIZES: [usize; 9] = [
    0,
    1,
    100,
    4096,
    4097,
    40_000,
    256 << 10,
    (256 << 10) + 1,
    LONGEST,
];
const LONGEST: usize = (2 << 20) + 12_345;
const GUARD: usize = 64;
const BEHIND: u64 = 1000;

/// This side's memory for each pair of kinds.
fn each_pair(side: &mut Side, len: usize, mut case: impl FnMut(&mut Side, &Memory, (Kind, Kind))) {
    for kinds in Kind::pairs() {
        let memory = Memory::new(if side.is_first { kinds.0 } else { kinds.1 }, len);
        case(side, &memory, kinds);
    }
}

fn guarded(bytes: &[u8]) -> Vec<u8> {
    [&[0xee; GUARD], bytes, &[0xee; GUARD]].concat()
}

pub fn route(side: &mut Side) {
    let mut path_of = |kind| {
        let Memory::Device(buffer) = Memory::new(kind, 8) else {
            unreachable!()
        };
        let route = side.endpoint.device_route(side.peer, &buffer).unwrap();
        route.device_path.unwrap()
    };
    let (plain, segments, managed) = (
        path_of(Kind::Plain),
        path_of(Kind::Virtual),
        path_of(Kind::Managed),
    );
    match (side.path.as_str(), &plain) {
        ("ipc", DevicePath::Ipc) => {
            assert!(managed.to_string().contains("managed memory"), "{managed}")
        }
        ("dma-buf", DevicePath::DmaBuf) => assert!(matches!(managed, DevicePath::Staged(_))),
        ("staged", DevicePath::Staged(why)) => assert!(why.contains("TAUTLINE_CUDA_IPC"), "{why}"),
        _ => panic!("the path is: {plain}"),
    }
    assert_eq!(plain, segments);
}

pub fn messages(side: &mut Side) {
    each_pair(side, LONGEST + 2 * GUARD, |side, memory, kinds| {
        for (number, len) in (0..).zip(SIZES.into_iter().chain(SIZES)) {
            let (bytes, is_unexpected) = (pattern(number, len), number as usize >= SIZES.len());
            if side.is_first {
                memory.write(&guarded(&bytes));
                side.meet();
                side.run(|it, to| it.post_send(to, number, memory.part(GUARD, len)));
                if is_unexpected && len <= 100 {
                    side.endpoint.send(side.peer, BEHIND, &[]).unwrap();
                }
                continue;
            }
            memory.write(&guarded(&vec![0xee; len]));
            if is_unexpected {
                side.meet();
                // A short message waits in another place until something looks at it.
                if len <= 100 {
                    side.endpoint.recv(BEHIND, &mut []).unwrap();
                } else {
                    side.endpoint.probe(number).unwrap();
                }
            }
            let receive = side
                .endpoint
                .post_recv(number, memory.part(GUARD, len + GUARD));
            if !is_unexpected {
                side.meet();
            }
            assert_eq!(side.done(receive).len, len);
            memory.assert_holds(&guarded(&bytes), (kinds, len, is_unexpected));
        }
    });
}

pub fn truncation(side: &mut Side) {
    for len in [100, 40_000, LONGEST] {
        let bytes = pattern(1, len);
        if side.is_first {
            side.run(|it, to| it.post_send(to, 1, holding(&bytes)));
            continue;
        }
        let into = holding(&vec![0; len]);
        let outcome = side.attempt(|it, _| it.post_recv(1, into.slice(0..len / 2)));
        assert!(matches!(outcome, Err(Error::Truncated { message, .. }) if message.len == len));
        assert_same(
            &into.to_vec().unwrap(),
            &[&bytes[..len / 2], &vec![0; len / 2 + len % 2]].concat(),
            len,
        );
    }
}

/// Both sides send many at once, which keep their order and end as events.
pub fn floods(side: &mut Side) {
    let lens = Vec::from_iter((0..60).map(|number| [8, 700_000, 3000, 50_000][number % 4]));
    let seed = u64::from(side.is_first);
    let (from, into) = (
        holding(&pattern(seed, lens.iter().sum())),
        holding(&vec![0; lens.iter().sum()]),
    );
    let mut start = 0;
    for len in &lens {
        let send = side
            .endpoint
            .post_send(side.peer, 2, from.slice(start..start + len));
        let receive = side.endpoint.post_recv(2, into.slice(start..start + len));
        side.endpoint.enqueue(send, *len as u64);
        side.endpoint.enqueue(receive, *len as u64);
        start += len;
    }
    let mut ended = 0;
    while ended < 2 * lens.len() {
        if let Event::Done {
            context,
            completion,
        } = side.endpoint.next_event().unwrap()
        {
            assert_eq!(completion.result.unwrap().len as u64, context);
            ended += 1;
        }
    }
    assert_same(
        &into.to_vec().unwrap(),
        &pattern(1 - seed, start),
        "a flood",
    );
}

/// Opens a window on each side, and gives the other's.
pub fn swap_windows(side: &mut Side, memory: &Memory, access: Access) -> (tautline::Key, Target) {
    let key = memory.register(&mut side.endpoint, access);
    (key, Target::new(side.peer, side.swap(u64::from(key))))
}

pub fn windows(side: &mut Side) {
    each_pair(side, LONGEST + 2 * GUARD, |side, memory, kinds| {
        let (key, theirs) = swap_windows(side, memory, Access::ReadWrite);
        let at = theirs.at(GUARD as u64);
        for (number, len) in (0..).zip(SIZES.into_iter().chain(SIZES).rev()) {
            let (bytes, is_put) = (
                guarded(&pattern(number, len)),
                number as usize >= SIZES.len(),
            );
            let is_source = side.is_first == is_put;
            memory.write(&if is_source {
                bytes.clone()
            } else {
                guarded(&vec![0; len])
            });
            side.meet();
            match (side.is_first, is_put) {
                (true, true) => _ = side.run(|it, _| it.post_put(at, memory.part(GUARD, len))),
                (true, false) => _ = side.run(|it, _| it.post_get(at, memory.part(GUARD, len))),
                _ => {}
            }
            side.meet();
            memory.assert_holds(&bytes, (kinds, len, is_put));
        }
        side.endpoint.revoke(key);
    });
}

/// Shuffled pages with gaps, and a notification that follows the last.
pub fn pages(side: &mut Side) {
    const LEN: usize = 3 << 20;
    each_pair(side, LEN, |side, memory, kinds| {
        let (key, theirs) = swap_windows(side, memory, Access::ReadWrite);
        let count_for = |page: usize| {
            if kinds == (Kind::Plain, Kind::Plain) {
                LEN / page
            } else {
                (LEN / page).min(300)
            }
        };
        for (page, is_put) in [(600, true), (600, false), (40_000, true), (40_000, false)] {
            let mut places = Vec::from_iter(0..LEN / page);
            fastrand::Rng::with_seed(page as u64).shuffle(&mut places);
            let pieces = Vec::from_iter(places.iter().take(count_for(page)).enumerate().map(
                |(number, place)| Piece {
                    local: number * page,
                    remote: (place * page) as u64,
                    len: page - number % 3,
                },
            ));
            let (source, mut expected) = (pattern(page as u64, LEN), vec![0; LEN]);
            let is_source = side.is_first == is_put;
            memory.write(if is_source { &source } else { &expected });
            for &Piece { local, remote, len } in &pieces {
                let (from, to) = if is_put {
                    (local, remote as usize)
                } else {
                    (remote as usize, local)
                };
                expected[to..to + len].copy_from_slice(&source[from..from + len]);
            }
            side.meet();
            let (all, notify) = (memory.part(0, LEN), Some(Label::from(3)));
            side.run(|it, _| match (is_source == is_put, is_put) {
                (true, true) => it.post_put_pieces(theirs, all, pieces, notify),
                (true, false) => it.post_get_pieces(theirs, all, pieces, notify),
                _ => it.post_recv(3, Vec::<u8>::new()),
            });
            memory.assert_holds(
                if is_source { &source } else { &expected },
                (kinds, page, is_put),
            );
        }
        side.endpoint.revoke(key);
    });
}

/// Only staging warns, once for each reason.
pub fn warnings(side: &mut Side) {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let count = || {
        COUNT.fetch_add(1, Ordering::Relaxed);
        std::io::sink()
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(count);
    log.init();
    for kind in [Kind::Plain, Kind::Closed, Kind::Closed] {
        let memory = Memory::new(kind, LONGEST).part(0, LONGEST);
        match side.is_first {
            true => side.run(|it, to| it.post_send(to, 1, memory)),
            false => side.run(|it, _| it.post_recv(1, memory)),
        };
        let is_staged = side.path == "staged" || (side.path == "ipc" && kind == Kind::Closed);
        assert_eq!(
            COUNT.load(Ordering::Relaxed),
            usize::from(is_staged && side.is_first)
        );
    }
}

/// An endpoint is its own peer.
pub fn own(side: &mut Side) {
    let own = side.endpoint.peer(&side.endpoint.address()).unwrap();
    for len in [100, 40_000, LONGEST] {
        let (bytes, middle, last) = (
            pattern(4, len),
            holding(&vec![0; len]),
            holding(&vec![0; len]),
        );
        let send = side.endpoint.post_send(own, 4, holding(&bytes));
        side.run(|it, _| it.post_recv(4, middle.clone()));
        side.done(send);
        let key = side.endpoint.register_device(&last, Access::Write);
        side.run(|it, _| it.post_put(Target::new(own, key), middle));
        side.endpoint.revoke(key);
        assert_same(&last.to_vec().unwrap(), &bytes, len);
    }
}

/// A direct path needs nothing of the window's owner, which proves that it is taken.
pub fn stopped(side: &mut Side) {
    let kinds = if side.path == "ipc" {
        &[Kind::Plain, Kind::Virtual][..]
    } else {
        &[Kind::Plain]
    };
    for &kind in kinds {
        let memory = Memory::new(kind, LONGEST);
        let (key, theirs) = swap_windows(side, &memory, Access::ReadWrite);
        if side.is_first {
            let (bytes, back) = (pattern(5, LONGEST), holding(&vec![0; LONGEST]));
            for _ in 0..2 {
                side.run(|it, _| it.post_get(theirs, back.clone()));
            }
            side.signal(Signal::STOP);
            let put = side.endpoint.post_put(theirs, holding(&bytes));
            if side.path == "staged" {
                assert!(side.endpoint.test(put).is_none());
                side.signal(Signal::CONT);
            }
            side.done(put);
            side.run(|it, _| it.post_get(theirs.at(8), back.slice(8..100)));
            side.run(|it, _| it.post_get(theirs.at(100), back.slice(100..LONGEST)));
            if side.path != "staged" {
                side.signal(Signal::CONT);
            }
            // A NIC's library would copy so few with the processor.
            side.run(|it, _| it.post_get(theirs, back.slice(0..8)));
            assert_same(&back.to_vec().unwrap(), &bytes, kind);
        }
        side.meet();
        side.endpoint.revoke(key);
    }
}
