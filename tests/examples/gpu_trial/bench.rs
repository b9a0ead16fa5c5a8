//! Timing GPU memory between two processes, beside UCX. `tests/lab/cuda/ucx.c` does the same work.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::Instant;

use tautline::cuda::Device;
use tautline::{Access, Piece};

use crate::memory::Memory;
use crate::side::Side;
use crate::transfers::swap_windows;

const POOL: usize = 256 << 20;
const SIZES: [usize; 7] = [8, 4 << 10, 16 << 10, 128 << 10, 1 << 20, 8 << 20, 64 << 20];
const PAGES: [(usize, usize); 2] = [(4096, 32 << 10), (20_000, 2 << 10)];
/// The messages that a stream has in flight.
const DEPTH: usize = 16;
const ROUNDS: usize = 5;

/// Each way, as we name it and as UCX's transports do.
const WAYS: [(&str, &str, &str); 3] = [
    ("shm", "ipc", "sm,cuda_copy,cuda_ipc"),
    ("shm", "staged", "sm,cuda_copy"),
    ("tcp", "staged", "tcp,cuda_copy"),
];

pub fn compare(client: Option<&str>) {
    let run = |command: &mut Command| {
        let output = command.stderr(Stdio::inherit()).output().unwrap();
        let lines = String::from_utf8(output.stdout).unwrap();
        let figure = |line: &str| {
            let (case, micros) = line.rsplit_once(' ')?;
            Some((case.to_owned(), micros.parse::<f64>().ok()?))
        };
        (
            output.status.success(),
            Vec::from_iter(lines.lines().filter_map(figure)),
        )
    };
    println!(
        "{:12}{:20}{:>12}{:>12}{:>8}",
        "way", "case", "ours, µs", "UCX, µs", "ratio"
    );
    for (provider, path, transports) in WAYS {
        let (has_ended, ours) =
            run(Command::new(std::env::current_exe().unwrap()).args(["time", provider, path]));
        assert!(has_ended);
        let theirs = client.map(|client| run(Command::new(client).args(["time", transports])).1);
        let theirs: HashMap<_, _> = theirs.into_iter().flatten().collect();
        for (case, ours) in ours {
            let (way, theirs) = (
                format!("{provider} {path}"),
                theirs.get(&case).copied().unwrap_or(f64::NAN),
            );
            println!(
                "{way:12}{case:20}{ours:12.1}{theirs:12.1}{:8.2}",
                theirs / ours
            );
        }
    }
}

/// Prints the median over the rounds of the time that one of `count` things takes.
fn measure(
    side: &mut Side,
    case: String,
    (repeats, count): (usize, usize),
    mut work: impl FnMut(&mut Side),
) {
    let mut times = Vec::from_iter((0..=ROUNDS).map(|_| {
        let began = Instant::now();
        (0..repeats).for_each(|_| work(side));
        began.elapsed().as_secs_f64() * 1e6 / (repeats * count) as f64
    }));
    times[1..].sort_by(f64::total_cmp);
    if side.is_first {
        println!("{case} {}", times[1 + ROUNDS / 2]);
    }
}

pub fn time(mut side: Side) {
    let pool = Device::open(0).unwrap().alloc(POOL).unwrap();
    let (is_first, peer) = (side.is_first, side.peer);
    for len in SIZES {
        let (buffer, repeats) = (pool.slice(0..len), ((64 << 20) / len).clamp(2, 200));
        let post = |side: &mut Side, sends: bool| match sends {
            true => side.endpoint.post_send(peer, 1, buffer.clone()),
            false => side.endpoint.post_recv(1, buffer.clone()),
        };
        measure(
            &mut side,
            format!("ping-pong {len}"),
            (repeats, 2),
            |side| {
                for sends in [is_first, !is_first] {
                    let ticket = post(side, sends);
                    side.done(ticket);
                }
            },
        );
        measure(
            &mut side,
            format!("stream {len}"),
            (repeats.div_ceil(DEPTH), DEPTH),
            |side| {
                for ticket in [(); DEPTH].map(|()| post(side, is_first)) {
                    side.done(ticket);
                }
                match is_first {
                    true => side.endpoint.recv(2, &mut []).map(drop).unwrap(),
                    false => side.endpoint.send(peer, 2, &[]).unwrap(),
                }
            },
        );
    }
    let (_, theirs) = swap_windows(&mut side, &Memory::Device(pool.clone()), Access::Write);
    if is_first {
        for (count, len) in PAGES {
            let page = |number: usize| Piece {
                local: number * len,
                remote: (number * 7919 % count * len) as u64,
                len,
            };
            measure(&mut side, format!("pages {count}x{len}"), (1, 1), |side| {
                side.run(|it, _| {
                    it.post_put_pieces(theirs, pool.clone(), (0..count).map(page), None)
                });
            });
        }
        side.endpoint.send(peer, 2, &[]).unwrap();
    } else {
        side.endpoint.recv(2, &mut []).unwrap();
    }
    side.finish();
}
