//! A set of descriptors that is waited on as one.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, poll};

/// `epoll_wait` rounds up to whole milliseconds, which is too coarse for a wait below this.
const FINE: Duration = Duration::from_millis(4);

/// What makes a descriptor worth reporting. Errors and hang-ups always do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// It is readable.
    Read,
    /// It is readable or writable.
    ReadWrite,
    /// It is writable.
    Write,
    /// It has just become readable. A listener that cannot accept yet then spoils no sleep.
    Arrival,
}

impl From<Interest> for EventFlags {
    fn from(interest: Interest) -> Self {
        match interest {
            Interest::Read => EventFlags::IN,
            Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
            Interest::Write => EventFlags::OUT,
            Interest::Arrival => EventFlags::IN | EventFlags::ET,
        }
    }
}

/// An epoll instance. Its own descriptor is readable when a member is ready.
#[derive(Debug)]
pub struct Poller(OwnedFd);

impl Poller {
    /// The most descriptors that one [`Poller::wait`] reports.
    pub const BATCH: usize = 64;

    /// An empty set.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Adds a descriptor, to be reported as `token`.
    ///
    /// # Errors
    ///
    /// If it is a member already, or the kernel has no room.
    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(
            self,
            fd,
            EventData::new_u64(token),
            interest.into(),
        )?)
    }

    /// Changes a member's token and interest.
    pub fn change(&self, fd: impl AsFd, token: u64, interest: Interest) {
        // It can fail only for a descriptor that is no member.
        let _ = epoll::modify(self, fd, EventData::new_u64(token), interest.into());
    }

    /// Removes a member. Closing it is not enough, as a forked child may hold a copy.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(self, fd);
    }

    /// The tokens of ready members, after waiting up to `timeout` for one. A signal ends the wait.
    #[inline]
    pub fn wait(&self, mut timeout: Duration) -> impl ExactSizeIterator<Item = u64> + use<> {
        if !timeout.is_zero() && timeout < FINE {
            let time = std::mem::take(&mut timeout).try_into().ok();
            let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], time.as_ref());
        }
        let mut events = [MaybeUninit::uninit(); Self::BATCH];
        // Longer waits need a system call that old kernels lack.
        let timeout = timeout.min(Duration::from_secs(3600)).try_into().ok();
        let ready = epoll::wait(self, &mut events, timeout.as_ref());
        let ready = ready.map_or(&[][..], |(ready, _)| ready);
        let mut tokens = [0; Self::BATCH];
        for (token, event) in tokens.iter_mut().zip(ready) {
            *token = { event.data }.u64();
        }
        tokens.into_iter().take(ready.len())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;
    use std::time::Instant;

    use super::*;

    const SHORT: Duration = Duration::from_micros(50);

    #[test]
    fn a_short_wait_is_not_stretched_to_a_millisecond() {
        let poller = Poller::new().unwrap();
        // One try that no other process delays is enough.
        let mut times = (0..5000).map(|_| {
            let began = Instant::now();
            assert_eq!(poller.wait(SHORT).len(), 0);
            began.elapsed()
        });
        assert!(times.any(|time| (SHORT..Duration::from_millis(1)).contains(&time)));
    }

    #[test]
    fn a_short_wait_reports_what_is_ready() {
        let (poller, (near, far)) = (Poller::new().unwrap(), UnixDatagram::pair().unwrap());
        poller.add(&far, 7, Interest::Arrival).unwrap();
        near.send(b"x").unwrap();
        assert!(poller.wait(SHORT).eq([7]));
    }
}
