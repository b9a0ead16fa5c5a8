//! A buffered socket that blocks only until a deadline and never raises SIGPIPE.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::deadline::Deadline;

/// Finds the message at the start of some bytes, and its length. `None` asks for more bytes,
/// so a parser bounds memory by refusing a message that is too long.
pub(super) type Parser<T> = fn(&[u8]) -> io::Result<Option<(T, usize)>>;

pub(super) struct Stream {
    socket: OwnedFd,
    unread: Vec<u8>,
}

impl Stream {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self::resume(socket, Vec::new())
    }

    /// Goes on where another reader stopped, with the bytes that it did not use.
    pub fn resume(socket: impl Into<OwnedFd>, unread: Vec<u8>) -> Self {
        let socket = socket.into();
        Self { socket, unread }
    }

    pub fn send(&self, mut bytes: &[u8], deadline: Deadline) -> io::Result<()> {
        while !bytes.is_empty() {
            match net::send(self, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(sent) => bytes = &bytes[sent..],
                Err(Errno::AGAIN) => wait(&mut [PollFd::new(self, PollFlags::OUT)], deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub fn try_receive<T>(&mut self, parse: Parser<T>) -> io::Result<Option<T>> {
        loop {
            if let Some((message, len)) = parse(&self.unread)? {
                self.unread.drain(..len);
                return Ok(Some(message));
            }
            let mut chunk = [0; 4096];
            match net::recv(&*self, &mut chunk, RecvFlags::DONTWAIT) {
                Ok((0, _)) => {
                    let closed = "the connection was closed";
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, closed));
                }
                Ok((len, _)) => self.unread.extend_from_slice(&chunk[..len]),
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    pub fn receive<T>(&mut self, parse: Parser<T>, deadline: Deadline) -> io::Result<T> {
        loop {
            if let Some(message) = self.try_receive(parse)? {
                return Ok(message);
            }
            wait(&mut [PollFd::new(self, PollFlags::IN)], deadline)?;
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sleeps until a descriptor may be ready. Fails with `TimedOut` if the deadline has passed.
pub(super) fn wait(descriptors: &mut [PollFd<'_>], deadline: Deadline) -> io::Result<()> {
    if deadline.passed() {
        return Err(ErrorKind::TimedOut.into());
    }
    let nap = deadline.left().min(Duration::from_secs(3600));
    let nap = Timespec::try_from(nap).map_err(io::Error::other)?;
    match rustix::event::poll(descriptors, Some(&nap)) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub(super) fn malformed(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}
