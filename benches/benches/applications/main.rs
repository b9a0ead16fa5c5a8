//! Messages in place, feeds and calls, each beside what a program would use instead.
//!
//! `cargo bench --bench applications` needs CPUs 0 and 1 to be idle. Words after `--` choose parts,
//! and `ONLY=TEXT` keeps the rows that contain that text.

mod calls;
mod crowds;
mod feeds;
mod in_place;
mod sockets;
mod table;

use anyhow::Result;
use tautline_tests::process::play_if_cast;
use tautline_tests::simulation::heap::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn main() -> Result<()> {
    play_if_cast(calls::server);
    play_if_cast(calls::client);
    play_if_cast(feeds::subscriber);
    play_if_cast(in_place::echo);
    let parts = [
        ("in-place", in_place::measure as fn() -> Result<()>),
        ("fan-out", feeds::measure_fan_out),
        ("tail", feeds::measure_tail),
        ("calls-shm", || {
            calls::measure("shm", "UnixStream", calls::USUAL, 2.0)
        }),
        ("calls-tcp", || {
            calls::measure("tcp", "TcpStream", calls::USUAL, 1.1)
        }),
        ("other-calls-shm", || {
            calls::measure("shm", "UnixStream", calls::UNUSUAL, 1.0)
        }),
        ("other-calls-tcp", || {
            calls::measure("tcp", "TcpStream", calls::UNUSUAL, 1.0)
        }),
        ("crowds", crowds::measure),
    ];
    let (names, words) = (parts.map(|(name, _)| name), std::env::args().skip(1));
    let words = Vec::from_iter(words.filter(|word| !word.starts_with('-')));
    anyhow::ensure!(
        words.iter().all(|word| names.contains(&&**word)),
        "the parts are {names:?}"
    );
    for (name, part) in parts {
        if words.is_empty() || words.iter().any(|word| word == name) {
            // A part may pin its thread.
            std::thread::spawn(part)
                .join()
                .expect("a part has panicked")?;
        }
    }
    Ok(())
}
