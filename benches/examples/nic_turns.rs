//! Tautline's side of `benches/instructions`: `nic_turns STEPS_LIBRARY`.
//!
//! The environment chooses the provider.

use std::ffi::{c_int, c_void};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use tautline::{Address, App, Config, Endpoint, Peer, Transport, Wait};

const TAG: u64 = 7;

type Turn = unsafe extern "C" fn(*mut c_void);
type StepsRun = unsafe extern "C" fn(c_int, c_int, Turn, *mut c_void);

struct Rank {
    number: c_int,
    socket: UnixStream,
    steps_run: StepsRun,
}

struct Player<T: Transport> {
    endpoint: Endpoint<T>,
    peer: Peer,
}

/// # Safety
///
/// `player` must point to a `Player<T>` that nothing else uses.
unsafe extern "C" fn turn<T: Transport>(player: *mut c_void) {
    // SAFETY: the caller vouches for it.
    let player = unsafe { &mut *player.cast::<Player<T>>() };
    let mut number = [0; 8];
    player.endpoint.recv(TAG, &mut number).expect("a message");
    let reply = (u64::from_ne_bytes(number) + 1).to_ne_bytes();
    (player.endpoint.send(player.peer, TAG, &reply)).expect("a send");
}

impl App for Rank {
    type Output = Result<()>;

    fn run<T: Transport>(mut self, mut endpoint: Endpoint<T>) -> Result<()> {
        let mut other = [0; Address::SIZE];
        self.socket.write_all(&endpoint.address().to_bytes())?;
        self.socket.read_exact(&mut other)?;
        let peer = endpoint.peer(&Address::from_bytes(&other)?)?;
        endpoint.send(peer, 0, &[])?;
        endpoint.recv(0, &mut [])?;
        if self.number == 1 {
            endpoint.send(peer, TAG, &[0; 8])?;
        }
        let mut player = Player { endpoint, peer };
        let (socket, context) = (self.socket.as_raw_fd(), (&raw mut player).cast());
        // SAFETY: the function only passes `context` to `turn`, and only until it returns.
        unsafe { (self.steps_run)(self.number, socket, turn::<T>, context) };
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let path = arguments.get(1).context("usage: nic_turns STEPS_LIBRARY")?;
    // SAFETY: the library is benches/nic/steps.c, and the type is that of its function.
    let (steps_run, _library) = unsafe {
        let library = Library::new(path)?;
        (*library.get::<StepsRun>("steps_run")?, library)
    };
    let (socket, child) = if arguments.len() > 2 {
        (std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
    } else {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(path).arg("second").stdin(OwnedFd::from(theirs));
        (ours, Some(command.spawn()?))
    };
    let rank = Rank {
        number: child.is_none().into(),
        socket,
        steps_run,
    };
    Config::new().wait(Wait::Spin).run(rank)??;
    if let Some(mut child) = child {
        ensure!(child.wait()?.success(), "the second process failed");
    }
    Ok(())
}
