//! Accepting connections and hearing their first words, at no risk from those who never speak.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;

use super::{Interest, Poller, Socket, explain, is_limit};

/// Callers that may be silent at once. One more pushes out the oldest.
const MAX_CALLERS: usize = 128;
/// How long a caller may take over its greeting.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The same, when descriptors have run out.
const TIMEOUT_WHEN_SHORT: Duration = Duration::from_millis(250);
/// A flood of connections must not keep the endpoint from its other work.
const ACCEPTS_PER_ROUND: usize = 1024;

/// What to make of a caller so far.
#[derive(Debug)]
pub enum Verdict<T> {
    /// It has not said enough.
    Wait,
    /// It has, but this process lacks a descriptor to go on. Nothing was consumed.
    Short(Errno),
    /// It is no peer of ours.
    Reject,
    /// It is welcome, and this is what it said.
    Accept(T),
}

#[derive(Debug)]
struct Caller {
    socket: Socket,
    heard: Vec<u8>,
    since: Duration,
}

/// Listening sockets, with the connections that have yet to introduce themselves.
///
/// Its descriptor is readable when [`Listener::answer`] has something new.
#[derive(Debug)]
pub struct Listener {
    listeners: Vec<Socket>,
    callers: VecDeque<Caller>,
    poller: Poller,
    unfinished: bool,
    rejected: u64,
}

impl Listener {
    /// Starts listening on bound sockets.
    ///
    /// # Errors
    ///
    /// If descriptors have run out or another socket took the address first.
    pub fn new(listeners: Vec<Socket>) -> io::Result<Self> {
        let poller = Poller::new()?;
        for listener in &listeners {
            // The kernel cuts the backlog down to its own limit.
            rustix::net::listen(listener, i32::MAX)?;
            poller.add(listener, 0, Interest::Arrival)?;
        }
        Ok(Self {
            listeners,
            callers: VecDeque::new(),
            poller,
            unfinished: false,
            rejected: 0,
        })
    }

    /// How soon to call [`Listener::answer`] even if the descriptor stays quiet.
    pub fn retry_after(&self) -> Option<Duration> {
        (self.unfinished || !self.callers.is_empty()).then_some(TIMEOUT_WHEN_SHORT / 4)
    }

    /// How many callers were turned away.
    pub fn rejected(&self) -> u64 {
        self.rejected
    }

    /// Lets `hear` judge each caller, given the bytes that it kept from earlier rounds.
    ///
    /// Returns those accepted, and the limit that keeps others waiting in the kernel's queue.
    pub fn answer<T>(
        &mut self,
        now: Duration,
        mut hear: impl FnMut(&Socket, &mut Vec<u8>) -> Verdict<T>,
    ) -> (Vec<(Socket, T)>, Option<String>) {
        while self.poller.wait(Duration::ZERO).len() == Poller::BATCH {}
        let (mut accepted, mut short) = (Vec::new(), None);
        let mut earlier = std::mem::take(&mut self.callers);
        self.unfinished = true;
        for _ in 0..ACCEPTS_PER_ROUND {
            let mut caller = match earlier.pop_front() {
                Some(caller) => caller,
                None if short.is_some() => break,
                None => match self.accept(now) {
                    Ok(Some(caller)) => caller,
                    Ok(None) => {
                        self.unfinished = false;
                        break;
                    }
                    Err(error) if is_limit(&error) => {
                        short = Some(error);
                        break;
                    }
                    Err(_) => continue,
                },
            };
            match hear(&caller.socket, &mut caller.heard) {
                Verdict::Accept(said) => {
                    self.poller.remove(&caller.socket);
                    accepted.push((caller.socket, said));
                }
                Verdict::Short(errno) => {
                    short = Some(errno.into());
                    caller.since = now;
                    self.callers.push_back(caller);
                }
                Verdict::Wait if now.saturating_sub(caller.since) < TIMEOUT => {
                    self.callers.push_back(caller);
                }
                Verdict::Wait | Verdict::Reject => self.reject(&caller),
            }
            if self.callers.len() > MAX_CALLERS {
                self.evict(|_| true);
            }
        }
        if short.is_some() && !self.callers.is_empty() {
            let stalled = |caller: &Caller| now.saturating_sub(caller.since) >= TIMEOUT_WHEN_SHORT;
            while self.evict(stalled) {}
        }
        let short = short.map(|error| explain("accepting a new peer", &error));
        (accepted, short)
    }

    fn accept(&self, now: Duration) -> io::Result<Option<Caller>> {
        for listener in &self.listeners {
            let socket = match listener.accept() {
                Err(Errno::AGAIN) => continue,
                // The kernel looks for a free descriptor before it looks for a caller.
                Err(_) if !super::is_readable(listener) => continue,
                result => result?,
            };
            self.poller.add(&socket, 0, Interest::Arrival)?;
            return Ok(Some(Caller {
                socket,
                heard: Vec::new(),
                since: now,
            }));
        }
        Ok(None)
    }

    fn evict(&mut self, unwanted: impl Fn(&Caller) -> bool) -> bool {
        let at = self.callers.iter().position(unwanted);
        let caller = at.and_then(|at| self.callers.remove(at));
        caller.map(|caller| self.reject(&caller)).is_some()
    }

    fn reject(&mut self, caller: &Caller) {
        self.poller.remove(&caller.socket);
        self.rejected += 1;
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
