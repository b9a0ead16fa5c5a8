//! How long blocking calls may take.

use std::time::{Duration, Instant};

use tautline_transport::Transport;

use super::Endpoint;
use super::borrowed::finally;
use crate::engine::Engine;

impl<T: Transport> Endpoint<T> {
    /// Sets how long each blocking call may take. `None` is for ever.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.waiter.timeout = timeout;
    }

    /// Gives the blocking calls in `calls` one deadline between them, in place of the timeout.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tautline::{Config, Error};
    ///
    /// let mut endpoint = Config::new().providers("shm").open()?;
    /// let late = endpoint.within(Duration::from_millis(1), |endpoint| endpoint.recv(7, &mut []));
    /// assert!(matches!(late, Err(Error::TimedOut(_))));
    /// # Ok::<(), tautline::Error>(())
    /// ```
    pub fn within<R>(&mut self, limit: Duration, calls: impl FnOnce(&mut Self) -> R) -> R {
        let outer = (self.waiter.deadline, self.waiter.timeout.take());
        self.waiter.deadline = Instant::now()
            .checked_add(limit)
            .into_iter()
            .chain(outer.0)
            .min();
        let restore =
            |endpoint: &mut Self| (endpoint.waiter.deadline, endpoint.waiter.timeout) = outer;
        finally(self, calls, restore)
    }

    /// How long a blocking call that began now could take.
    pub(super) fn time_left(&self) -> Option<Duration> {
        let until_deadline = self
            .waiter
            .deadline
            .map(|at| at.saturating_duration_since(Instant::now()));
        until_deadline.into_iter().chain(self.waiter.timeout).min()
    }

    /// Waits a little longer, whatever the deadline.
    pub(super) fn overtime(&mut self, limit: Duration, done: impl FnMut(&mut Engine<T>) -> bool) {
        let deadline = self.waiter.deadline.take();
        let _ = self.within(limit, |endpoint| endpoint.block_politely(None, done));
        self.waiter.deadline = deadline;
    }
}
