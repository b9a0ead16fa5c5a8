//! The thread that answers importers, and closes what is no longer used.

#![forbid(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};
use slab::Slab;
use tautline_transport::os::{self, Interest, Listener, Poller, Socket, Verdict};

use super::exports::Exports;
use super::{imports, wire};
use crate::driver::{Error, Result, lock};

/// Memory that a peer has freed is held for between one and two of these.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const LISTENER: u64 = u64::MAX;

/// The process's exports. The first call that succeeds starts the thread.
pub(super) fn exports() -> Result<&'static Exports> {
    static EXPORTS: OnceLock<Exports> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    if let Some(exports) = EXPORTS.get() {
        return Ok(exports);
    }
    let _alone = lock(&STARTING);
    if let Some(exports) = EXPORTS.get() {
        return Ok(exports);
    }
    let exports = Exports::new(tautline_transport::random())?;
    let start = || {
        let socket = Socket::new(AddressFamily::UNIX, SocketType::SEQPACKET)?.withheld();
        net::bind(&socket, &wire::address(exports.name())?)?;
        let (listener, poller) = (Listener::new(vec![socket])?, Poller::new()?);
        poller.add(&listener, LISTENER, Interest::Read)?;
        os::spawn_with_signals_blocked("tautline-gpu", move || {
            run(EXPORTS.wait(), listener, &poller)
        })
    };
    start().map_err(|error| Error::os("preparing to share GPU memory", error))?;
    Ok(EXPORTS.get_or_init(|| exports))
}

fn run(exports: &Exports, mut listener: Listener, poller: &Poller) {
    let (mut importers, mut swept) = (Slab::<(Socket, usize)>::new(), Instant::now());
    loop {
        for token in poller.wait(listener.retry_after().unwrap_or(SWEEP_INTERVAL)) {
            if importers
                .get(token as usize)
                .is_some_and(|(socket, _)| serve(exports, socket).is_err())
            {
                let (socket, number) = importers.remove(token as usize);
                poller.remove(&socket);
                exports.dismiss(number);
            }
        }
        let greet = |socket: &Socket, _: &mut _| {
            exports
                .admit(socket)
                .map_or(Verdict::Reject, Verdict::Accept)
        };
        for (socket, number) in listener.answer(os::coarse_now(), greet).0 {
            match poller.add(&socket, importers.vacant_key() as u64, Interest::Read) {
                Ok(()) => _ = importers.insert((socket.withheld(), number)),
                Err(_) => exports.dismiss(number),
            }
        }
        if swept.elapsed() >= SWEEP_INTERVAL {
            swept = Instant::now();
            exports.drain();
            imports::sweep();
        }
    }
}

/// Answers one question, if one has come.
fn serve(exports: &Exports, socket: &Socket) -> std::result::Result<(), Errno> {
    let (answer, file) = match wire::hear(socket) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
        heard => exports.answer(heard?.0),
    };
    wire::say(socket, &answer, file.as_ref().map(AsFd::as_fd).as_slice())
}
