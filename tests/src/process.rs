//! Real child processes for tests.
//!
//! A child is the test binary itself, running one *role*: a function that the binary lists in
//! [`roles!`](crate::roles). Parent and child exchange lines of text over a socket.

use std::any::type_name;
use std::fmt::{Debug, Display};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::str::FromStr;

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, set_parent_process_death_signal, waitid,
};

use crate::endpoints::TIMEOUT;

const ROLE: &str = "TAUTLINE_TEST_ROLE";

/// Lists the functions that [`Child::spawn`] can run. It belongs at the root of a test binary.
#[macro_export]
macro_rules! roles {
    ($($role:path),* $(,)?) => {
        #[test]
        #[ignore = "it is the entry point of child processes"]
        fn child_process() {
            $($crate::process::play_if_cast($role);)*
            $crate::process::refuse_unlisted_role();
        }
    };
}

#[doc(hidden)]
pub fn play_if_cast<R: Fn(&mut Line)>(role: R) {
    if std::env::var(ROLE).is_ok_and(|name| name == type_name::<R>()) {
        let socket = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
        role(&mut Line(BufReader::new(socket.into())));
        std::process::exit(0);
    }
}

#[doc(hidden)]
pub fn refuse_unlisted_role() {
    assert_eq!(std::env::var_os(ROLE), None, "add it to `roles!`");
}

/// Makes a panic in any thread or task end this process. It belongs in a child.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// One end of the socket between a parent and its child.
#[derive(Debug)]
pub struct Line(BufReader<UnixStream>);

impl Line {
    /// Sends a value.
    pub fn say(&mut self, value: impl Display) -> &mut Self {
        let line = format!("{value}\n");
        self.0.get_mut().write_all(line.as_bytes()).unwrap();
        self
    }

    /// Waits for a value.
    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&mut self) -> T {
        self.next()
            .expect("the other process ended")
            .parse()
            .unwrap()
    }

    /// Waits for any line.
    #[track_caller]
    pub fn pause(&mut self) {
        self.hear::<String>();
    }

    /// Whether [`Line::hear`] would return at once.
    pub fn has_news(&self) -> bool {
        !self.0.buffer().is_empty() || tautline_transport::os::is_readable(self.0.get_ref())
    }

    #[track_caller]
    fn next(&mut self) -> Option<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => None,
            read => (read.expect("the other process hangs") > 0).then(|| line.trim_end().into()),
        }
    }
}

/// A running role. It is killed when this is dropped, or when the thread that started it ends.
#[derive(Debug)]
pub struct Child {
    process: std::process::Child,
    /// The way to it.
    pub line: Line,
}

impl Child {
    /// Starts a role, and says each of `first` to it.
    pub fn spawn<R: Fn(&mut Line)>(role: R, first: &[&dyn Display]) -> Self {
        Self::spawn_under(&[], role, first)
    }

    /// As [`Child::spawn`], through a command such as `unshare`.
    pub fn spawn_under<R: Fn(&mut Line)>(wrapper: &[&str], _: R, first: &[&dyn Display]) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(10 * TIMEOUT)).unwrap();
        let program = std::env::current_exe().unwrap();
        let mut words = wrapper.iter().copied().chain(program.to_str());
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .args(["child_process", "--exact", "--ignored", "--nocapture"])
            .arg("--test-threads=1")
            .env(ROLE, type_name::<R>())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut child = Self {
            process: command.spawn().unwrap(),
            line: Line(BufReader::new(ours)),
        };
        for value in first {
            child.line.say(value);
        }
        child
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.process)
    }

    /// Sends a signal, without waiting for its effect.
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Returns once it has stopped. `Signal::CONT` resumes it.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED).unwrap();
    }

    /// Returns once it has been killed, and its sockets have closed.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Waits for it to end, and fails unless it succeeded.
    #[track_caller]
    pub fn finish(mut self) {
        while self.line.next().is_some() {}
        let status = self.process.wait().unwrap();
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// What this process holds.
#[derive(Clone, Copy, Debug)]
pub struct Holdings {
    /// Open descriptors.
    pub descriptors: usize,
    /// Shared mappings.
    pub mappings: usize,
    /// Bytes allocated.
    pub heap: usize,
}

impl Holdings {
    /// Counts them. Other tests would disturb that, so call it in a child.
    pub fn now() -> Self {
        // SAFETY: it only reads the allocator's counters.
        let heap = unsafe { libc::mallinfo2() };
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        Self {
            descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
            mappings: maps.matches("-s ").count(),
            heap: heap.uordblks + heap.hblkhd,
        }
    }
}
