//! The client against a stand-in launcher. The `launchers` lab suite runs real ones.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use super::*;
use crate::Job;
use crate::tests::{BRIEF, PATIENT, exercise};

const GREETING: &str = "cmd=response_to_init rc=0\ncmd=maxes vallen_max=64\n\
                        cmd=my_kvsname kvsname=store\n";

fn join(socket: UnixStream, rank: usize, size: usize) -> Result<Job> {
    let place = Place { rank, size };
    let pmi = Pmi::join(socket.into(), place, Deadline::after(PATIENT))?;
    Ok(Job::new(Box::new(pmi), place, PATIENT))
}

/// A job whose launcher has its replies ready, and the launcher's end of the socket.
fn scripted(replies: &str) -> (Job, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    write!(theirs, "{GREETING}{replies}").unwrap();
    (join(ours, 0, 2).unwrap(), theirs)
}

fn last_request(launcher: UnixStream) -> String {
    let requests = BufReader::new(launcher).lines();
    requests.map_while(io::Result::ok).last().unwrap()
}

/// Returns how many requests came after the greeting.
fn serve(
    mut socket: &UnixStream,
    store: &Mutex<HashMap<String, String>>,
    barrier: &Barrier,
) -> usize {
    let mut requests = 0;
    socket.write_all(GREETING.as_bytes()).unwrap();
    for request in BufReader::new(socket).lines().skip(3) {
        let request = request.unwrap();
        let get = |name| field(&request, name).unwrap().to_owned();
        let reply = match &*get("cmd") {
            "put" => {
                assert!(get("value").len() < 64);
                let old = store.lock().unwrap().insert(get("key"), get("value"));
                format!("put_result rc={}", u8::from(old.is_some()))
            }
            "get" => format!("get_result value={}", store.lock().unwrap()[&get("key")]),
            "barrier_in" => {
                barrier.wait();
                "barrier_out".into()
            }
            _ => "finalize_ack".into(),
        };
        writeln!(socket, "cmd={reply}").unwrap();
        requests += 1;
    }
    requests
}

#[test]
fn mangled_replies_give_an_error_or_a_value_for_each_rank() {
    let script = format!(
        "{GREETING}cmd=put_result rc=0\ncmd=barrier_out\ncmd=get_result value=z01\n\
         cmd=get_result value=m0203\ncmd=get_result value=z\n"
    );
    let wrong = [
        "",
        "\n",
        "=",
        " ",
        "-1",
        "0",
        "99999999999999999999",
        "\u{e9}",
        "m",
        "z",
    ];
    let mut outcomes = [0; 2];
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut replies = script.clone().into_bytes();
        for _ in 0..rng.u8(1..3) {
            let at = rng.usize(..replies.len() - 3);
            replies.splice(at..at + rng.usize(..3), rng.choice(wrong).unwrap().bytes());
        }
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&replies).unwrap();
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        let gathered = join(ours, 0, 2).and_then(|mut job| job.all_gather(&[1]));
        outcomes[usize::from(gathered.is_ok())] += 1;
        assert_eq!(gathered.map_or(2, |all| all.len()), 2, "seed {seed}");
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
}

#[test]
fn ranks_exchange_values_longer_than_the_launchers_limit() {
    let (store, barrier) = (&Mutex::default(), &Barrier::new(3));
    thread::scope(|scope| {
        for rank in 0..3 {
            let (ours, theirs) = UnixStream::pair().unwrap();
            scope.spawn(move || serve(&theirs, store, barrier));
            scope.spawn(move || exercise(join(ours, rank, 3).unwrap()));
        }
    });
}

/// One host's 128 ranks of 100,000, whose other ranks the launcher has heard from already.
#[test]
fn ranks_of_a_huge_job_fetch_only_their_neighbours() {
    const SIZE: usize = 100_000;
    const HERE: usize = 128;
    let stored = |rank: usize| {
        (
            key(1, rank, 0),
            format!("z{}", HEXLOWER.encode(&rank.to_le_bytes())),
        )
    };
    let (store, barrier) = (
        &Mutex::new((HERE..SIZE).map(stored).collect()),
        &Barrier::new(HERE),
    );
    thread::scope(|scope| {
        for rank in 0..HERE {
            let (ours, theirs) = UnixStream::pair().unwrap();
            // A put, a barrier, three gets and the leave-taking.
            scope.spawn(move || assert_eq!(serve(&theirs, store, barrier), 6));
            scope.spawn(move || {
                let mut job = join(ours, rank, SIZE).unwrap();
                job.publish(&rank.to_le_bytes()).unwrap();
                for other in [1, SIZE / 2, SIZE - 1].map(|step| (rank + step) % SIZE) {
                    assert_eq!(job.fetch(other).unwrap(), other.to_le_bytes());
                }
            });
        }
    });
}

/// Slurm has a chain for each eight ranks. Without their endings, these keys share 131.
#[test]
fn keys_spread_over_slurms_chains() {
    let hash = |key: String| {
        key.bytes()
            .fold(0u32, |hash, byte| hash.rotate_left(8) ^ u32::from(byte))
    };
    let chains = (0..16_384).map(|rank| hash(key(1, rank, 0)) % 2048);
    assert!(std::collections::HashSet::<_>::from_iter(chains).len() > 700);
}

#[test]
fn only_a_rank_that_ended_well_finalizes() {
    let (job, launcher) = scripted("cmd=finalize_ack\n");
    drop(job);
    assert_eq!(last_request(launcher), "cmd=finalize");

    let (job, launcher) = scripted("");
    catch_unwind(AssertUnwindSafe(move || panic!("{job:?}"))).unwrap_err();
    assert_eq!(last_request(launcher), "cmd=abort exitcode=1");

    let (mut job, launcher) = scripted("");
    job.set_timeout(BRIEF);
    let error = job.barrier().unwrap_err();
    assert!(matches!(error, Error::TimedOut(_)), "{error}");
    assert_eq!(job.all_gather(b"x"), Err(error));
    drop(job);
    assert_eq!(last_request(launcher), "cmd=barrier_in");

    let (mut forked, launcher) = scripted("");
    forked.owner += 1;
    drop(forked);
    assert_eq!(last_request(launcher), "cmd=get_my_kvsname");
}

#[test]
fn bad_replies_are_errors() {
    let gathered = "cmd=put_result rc=0\ncmd=barrier_out\ncmd=get_result";
    let endless = format!("cmd=get_result value=m{}\n", "00".repeat(1000)).repeat(17);
    for (replies, expected) in [
        ("cmd=put_result rc=-1 msg=full\n", "msg=full"),
        ("cmd=barrier_out\n", "answered PMI's put"),
        (&"x".repeat(9000), "does not end"),
        (&format!("{gathered} rc=1\n"), "nothing from rank 0"),
        (&format!("{gathered} value=zé\n"), "answered PMI's get"),
        (&format!("{gathered} value=m\n"), "answered PMI's get"),
        (&format!("{gathered} value=m00\n{endless}"), "PMI's get"),
    ] {
        let (mut job, _launcher) = scripted(replies);
        job.set_timeout(Duration::from_secs(5));
        match job.all_gather(b"x") {
            Err(Error::Failed(error)) => assert!(error.contains(expected), "{error}"),
            other => panic!("{expected}: {other:?}"),
        }
    }
}

#[test]
fn a_launcher_that_has_gone_is_reported() {
    let (mut job, launcher) = scripted("");
    drop(launcher);
    let error = job.barrier().unwrap_err().to_string();
    assert!(error.contains("lost the launcher"), "{error}");
}

#[test]
fn only_an_inherited_socket_is_taken_and_it_closes_on_exec() {
    let (socket, _peer) = UnixStream::pair().unwrap();
    let file = tempfile::tempfile().unwrap();
    fcntl_setfd(&file, FdFlags::empty()).unwrap();
    for stale in [-1, RawFd::MAX, socket.as_raw_fd(), file.as_raw_fd()] {
        assert!(matches!(inherit(stale), Err(Error::NoInterface(_))));
    }
    fcntl_setfd(&socket, FdFlags::empty()).unwrap();
    let taken = inherit(socket.as_raw_fd()).unwrap();
    assert_eq!(fcntl_getfd(&socket), Ok(FdFlags::CLOEXEC));
    assert_eq!(fcntl_getfd(&taken), Ok(FdFlags::CLOEXEC));
}
