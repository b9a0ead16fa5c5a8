//! Waiting in someone else's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tautline_transport::os::Interest;
use tautline_transport::{Arm, Transport};

use super::Endpoint;
use super::waiter::MAX_AUDIT_GAP;
use crate::{Error, Result, Wait};

impl<T: Transport> Endpoint<T> {
    /// A descriptor for `poll`, `epoll` or an async runtime. Call [`Endpoint::arm`] before each
    /// wait on it, and [`Endpoint::progress`] after. Never read from it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an endpoint opened with [`Wait::Spin`], whose peers do not wake it.
    pub fn wait_fd(&mut self) -> Result<BorrowedFd<'_>> {
        let waiter = &mut self.waiter;
        if waiter.policy == Wait::Spin {
            return Err(Error::Invalid(
                "a spinning endpoint has no descriptor; open it with Wait::Adaptive or Wait::Block",
            ));
        }
        if waiter.timer.is_none() {
            let create = || {
                let timer = timerfd_create(
                    TimerfdClockId::Monotonic,
                    TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
                )?;
                waiter.poller.add(&timer, 0, Interest::Read).map(|()| timer)
            };
            waiter.timer = Some(create().map_err(|error| Error::os("creating a timer", error))?);
        }
        Ok(waiter.poller.as_fd())
    }

    /// Prepares to wait on [`Endpoint::wait_fd`]. If it returns false, something has happened or
    /// is about to: look at your tickets and events again instead of waiting.
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.engine.link.flush();
        if self.engine.turn() {
            return false;
        }
        let arm = self.prepare_sleep();
        // The next progress ticks, whatever the clock says.
        self.waiter.last_tick = Duration::MAX;
        let (Arm::Sleep(time), Some(timer)) = (arm, &self.waiter.timer) else {
            return false;
        };
        // A time of zero would stop the timer.
        let time = time.unwrap_or(MAX_AUDIT_GAP).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: time.try_into().unwrap_or_default(),
        };
        timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).is_ok()
    }
}
