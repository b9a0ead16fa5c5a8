//! A connection-oriented socket that never blocks, raises no signal and does not cross `exec`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};

use rustix::process::{Pid, geteuid};

use super::heirs;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A socket whose peer sees it close on drop, even if a forked child holds a copy.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// A new socket.
    ///
    /// # Errors
    ///
    /// If descriptors have run out or the family is not supported.
    pub fn new(family: AddressFamily, kind: SocketType) -> Result<Self> {
        net::socket_with(family, kind, FLAGS, None).map(Self)
    }

    /// Keeps it from forked children, so that its peer also sees it close if this process is killed.
    #[must_use]
    pub fn withheld(self) -> Self {
        heirs::withhold(self.as_fd());
        self
    }

    /// The next caller of a socket that listens.
    ///
    /// # Errors
    ///
    /// `AGAIN` if there is none, or if descriptors have run out.
    pub fn accept(&self) -> Result<Self> {
        net::accept_with(self, FLAGS).map(Self)
    }

    /// Sends what fits, which may be nothing.
    ///
    /// # Errors
    ///
    /// If the connection is broken.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        match net::send(self, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            result => result,
        }
    }

    /// Receives what has arrived, which may be nothing. `into` must not be empty.
    ///
    /// # Errors
    ///
    /// If the connection is broken. An orderly end is [`Errno::PIPE`].
    #[inline]
    pub fn receive(&self, into: &mut [u8]) -> Result<usize> {
        Self::received(net::recv(self, into, RecvFlags::empty()).map(|(len, _)| len))
    }

    /// Whether the other end has closed, whatever it left to be read.
    pub fn has_hung_up(&self) -> bool {
        let mut watched = [PollFd::new(self, PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())) == Ok(1)
    }

    /// The process at the other end of a Unix socket, or `None` if that is in another PID namespace.
    ///
    /// # Errors
    ///
    /// [`Errno::ACCESS`] if it belongs to another user.
    pub fn process_of_same_user(&self) -> Result<Option<Pid>> {
        // rustix cannot express the process id 0.
        let mut peer = libc::ucred {
            pid: 0,
            uid: !0,
            gid: !0,
        };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, value) = (self.0.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: the kernel writes at most `len` bytes to `peer`.
        let failed =
            unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) };
        if failed != 0 || peer.uid != geteuid().as_raw() {
            return Err(Errno::ACCESS);
        }
        Ok(Pid::from_raw(peer.pid))
    }

    /// Reads the result of any receiving call as [`Socket::receive`] does.
    ///
    /// # Errors
    ///
    /// As [`Socket::receive`].
    #[inline]
    pub fn received(result: Result<usize>) -> Result<usize> {
        match result {
            Ok(0) => Err(Errno::PIPE),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            result => result,
        }
    }

    /// Adds what has arrived to `heard`, up to `len` bytes in all, and says whether it is full.
    ///
    /// # Errors
    ///
    /// As [`Socket::receive`].
    pub fn gather(&self, heard: &mut Vec<u8>, len: usize) -> Result<bool> {
        let had = heard.len();
        if had < len {
            heard.resize(len, 0);
            let result = self.receive(&mut heard[had..]);
            heard.truncate(had + result.unwrap_or(0));
            result?;
        }
        Ok(heard.len() >= len)
    }
}

impl From<OwnedFd> for Socket {
    /// The descriptor must be non-blocking already.
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Socket> for OwnedFd {
    /// Dropping the descriptor closes only this process's copy.
    fn from(socket: Socket) -> Self {
        heirs::release(socket.as_fd());
        let socket = std::mem::ManuallyDrop::new(socket);
        // SAFETY: the socket is never dropped or used again, so the descriptor has one owner.
        unsafe { std::ptr::read(&socket.0) }
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        heirs::release(self.as_fd());
        let _ = net::shutdown(&*self, Shutdown::Both);
    }
}
