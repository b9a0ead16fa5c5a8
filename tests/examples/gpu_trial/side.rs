//! One of two processes that run the same code, with a line between them beside their endpoints.

use std::fmt::{Debug, Display};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::str::FromStr;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tautline::{Endpoint, Message, Peer, Result, Ticket};
use tautline_tests::endpoints::{TIMEOUT, open};

const SECOND: &str = "GPU_TRIAL_SECOND";

pub struct Side {
    pub is_first: bool,
    pub endpoint: Endpoint,
    pub peer: Peer,
    /// The way that GPU memory is expected to take.
    pub path: String,
    /// `None` once the second has been killed.
    line: Option<BufReader<UnixStream>>,
    second: Option<Child>,
}

impl Side {
    pub fn start(provider: &str, path: &str) -> Self {
        if path != "ipc" {
            // SAFETY: no other thread exists yet.
            unsafe { std::env::set_var("TAUTLINE_CUDA_IPC", "0") };
        }
        let (line, second) = if std::env::var_os(SECOND).is_some() {
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let line = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
            (line.into(), None)
        } else {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args(std::env::args().skip(1)).env(SECOND, "1");
            (
                ours,
                Some(command.stdin(OwnedFd::from(theirs)).spawn().unwrap()),
            )
        };
        line.set_read_timeout(Some(2 * TIMEOUT)).unwrap();
        let mut endpoint = open(provider);
        let address = endpoint.address();
        let mut side = Self {
            is_first: second.is_some(),
            peer: endpoint.peer(&address).unwrap(),
            endpoint,
            path: path.into(),
            line: Some(BufReader::new(line)),
            second,
        };
        let theirs = side.swap(address);
        side.peer = side.endpoint.peer(&theirs).unwrap();
        side
    }

    /// Gives the other side a value, and waits for its own.
    #[track_caller]
    pub fn swap<T: Display + FromStr<Err: Debug>>(&mut self, ours: T) -> T {
        let (Some(line), mut theirs) = (&mut self.line, String::new()) else {
            return ours;
        };
        line.get_mut()
            .write_all(format!("{ours}\n").as_bytes())
            .unwrap();
        assert!(
            line.read_line(&mut theirs).unwrap() > 0,
            "the other side has ended"
        );
        theirs.trim_end().parse().unwrap()
    }

    /// Waits until the other side has come this far.
    #[track_caller]
    pub fn meet(&mut self) {
        self.swap(0);
    }

    #[track_caller]
    pub fn outcome(&mut self, ticket: Ticket) -> Result<Message> {
        self.endpoint.wait(ticket).unwrap().result
    }

    /// Waits for an operation that must succeed.
    #[track_caller]
    pub fn done(&mut self, ticket: Ticket) -> Message {
        self.outcome(ticket).unwrap()
    }

    /// Starts such an operation, and waits for it.
    #[track_caller]
    pub fn run(&mut self, post: impl FnOnce(&mut Endpoint, Peer) -> Ticket) -> Message {
        self.attempt(post).unwrap()
    }

    #[track_caller]
    pub fn attempt(&mut self, post: impl FnOnce(&mut Endpoint, Peer) -> Ticket) -> Result<Message> {
        let ticket = post(&mut self.endpoint, self.peer);
        self.outcome(ticket)
    }

    /// Signals the second process, and waits until that has had its effect.
    pub fn signal(&mut self, signal: Signal) {
        let second = Pid::from_child(self.second.as_ref().unwrap());
        kill_process(second, signal).unwrap();
        let effect = WaitIdOptions::STOPPED | WaitIdOptions::CONTINUED | WaitIdOptions::EXITED;
        waitid(WaitId::Pid(second), effect).unwrap();
        if signal == Signal::KILL {
            (self.line, self.second) = (None, None);
        }
    }

    pub fn finish(mut self) {
        self.meet();
        if let Some(mut second) = self.second {
            assert!(second.wait().unwrap().success());
        }
    }
}
