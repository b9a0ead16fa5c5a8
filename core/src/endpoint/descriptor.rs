//! Waiting in someone else's event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use tautline_transport::os::{Interest, Timer};
use tautline_transport::{Arm, Transport};

use super::Endpoint;
use super::worker::Worker;
use crate::{Error, Result, Wait};

impl<T: Transport> Endpoint<T> {
    /// A descriptor for `poll`, `epoll` or an async runtime. Call [`Endpoint::arm`] before each
    /// wait on it, and [`Endpoint::progress`] after. Never read from it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an endpoint opened with [`Wait::Spin`].
    pub fn wait_fd(&mut self) -> Result<BorrowedFd<'_>> {
        self.enter()?.make_timer()?;
        Ok(self.poller.as_fd())
    }

    /// Shows each descriptor that [`Endpoint::wait_fd`] stands for, to be watched for reading in its
    /// place. That saves one of the few levels to which Linux nests `epoll` sets. Call it after
    /// [`listen`](Endpoint::listen), which adds one.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::wait_fd`].
    pub fn each_wait_fd(&mut self, mut watch: impl FnMut(BorrowedFd<'_>)) -> Result<()> {
        let mut worker = self.enter()?;
        worker.make_timer()?;
        worker
            .engine
            .link
            .wait_fds()
            .into_iter()
            .for_each(&mut watch);
        worker
            .waiter
            .timer
            .iter()
            .for_each(|timer| watch(timer.as_fd()));
        worker
            .server
            .iter()
            .for_each(|server| watch(server.listener.as_fd()));
        Ok(())
    }

    /// Prepares to wait on [`Endpoint::wait_fd`]. If it returns false, something has happened or
    /// is about to: look at your tickets and events again instead of waiting.
    #[must_use]
    pub fn arm(&mut self) -> bool {
        self.try_enter().is_some_and(|mut worker| worker.arm())
    }

    /// Has the progress thread call `hook` when it leaves an [`Event::Done`](crate::Event::Done)
    /// waiting, and again soon for as long as that returns false. It is for bindings with queues of their own to fill. The hook must not
    /// block, and may run once more after the endpoint has gone.
    pub fn on_background_progress(&mut self, hook: impl Fn() -> bool + Send + Sync + 'static) {
        if !self.shared.gate.is_closed() {
            self.shared.watch().hook = Some(Arc::new(hook));
        }
    }
}

impl<T: Transport> Worker<T> {
    fn make_timer(&mut self) -> Result<()> {
        let waiter = &mut self.waiter;
        if waiter.policy == Wait::Spin {
            return Err(Error::Invalid(
                "a spinning endpoint has no descriptor; open it with Wait::Adaptive or Wait::Block",
            ));
        }
        if waiter.timer.is_none() {
            let add = |timer| waiter.poller.add(&timer, 0, Interest::Read).map(|()| timer);
            let timer = Timer::new().and_then(add);
            waiter.timer = Some(timer.map_err(|error| Error::os("creating a timer", error))?);
        }
        Ok(())
    }

    fn arm(&mut self) -> bool {
        self.engine.link.flush();
        self.presence.polled();
        if self.engine.turn() | std::mem::take(&mut self.waiter.has_news) {
            return false;
        }
        let arm = self.prepare_sleep(true);
        // The next progress ticks, whatever the clock says.
        self.waiter.last_tick = Duration::MAX;
        let (Arm::Sleep(time), Some(timer)) = (arm, &self.waiter.timer) else {
            return false;
        };
        timer.set(time);
        true
    }
}
