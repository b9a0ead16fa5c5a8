//! A descriptor that becomes readable after a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// The kernel refuses a time that overflows its own.
const LONGEST: Duration = Duration::from_secs(3600);

/// A timer that fires once, and stays readable until it is set again.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    /// One that is not running.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, flags)?))
    }

    /// Has it fire after `time` or an hour, whichever is less, or stops it.
    pub fn set(&self, time: Option<Duration>) {
        let time = time.map_or(Duration::ZERO, |time| {
            time.clamp(Duration::from_nanos(1), LONGEST)
        });
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: time.try_into().unwrap_or_default(),
        };
        // It fails only for a time that is out of range.
        let _ = timerfd_settime(self, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
