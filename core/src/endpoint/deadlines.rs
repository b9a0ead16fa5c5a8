//! How long blocking calls may take.

use std::time::{Duration, Instant};

use tautline_transport::Transport;

use super::Endpoint;
use super::borrowed::finally;
use super::waiter::Waiter;
use super::worker::Worker;
use crate::engine::Engine;

/// The deadline and the timeout that a nearer deadline has replaced.
type Outer = (Option<Instant>, Option<Duration>);

impl Waiter {
    fn narrow(&mut self, limit: Duration) -> Outer {
        let outer = (self.deadline, self.timeout.take());
        self.deadline = Instant::now()
            .checked_add(limit)
            .into_iter()
            .chain(outer.0)
            .min();
        outer
    }

    fn restore(&mut self, outer: Outer) {
        (self.deadline, self.timeout) = outer;
    }
}

impl<T: Transport> Endpoint<T> {
    /// Sets how long each blocking call may take. `None` is for ever.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        if let Ok(mut worker) = self.enter() {
            worker.waiter.timeout = timeout;
        }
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
        let outer = self.enter().map(|mut worker| worker.waiter.narrow(limit));
        finally(self, calls, |endpoint| {
            if let (Ok(mut worker), Ok(outer)) = (endpoint.enter(), &outer) {
                worker.waiter.restore(*outer);
            }
        })
    }

    /// Counts the blocking calls in `calls` as the rest of a wait that has lasted `waited`, with
    /// nothing received meanwhile. A binding that waits in slices, to run signal handlers between them,
    /// then still learns of a [deadlock](crate::Error::Deadlock).
    pub fn resuming<R>(&mut self, waited: Duration, calls: impl FnOnce(&mut Self) -> R) -> R {
        let set = |endpoint: &mut Self, waited| {
            if let Ok(mut worker) = endpoint.enter() {
                worker.waiter.waited = waited;
            }
        };
        set(self, waited);
        finally(self, calls, |endpoint| set(endpoint, Duration::ZERO))
    }
}

impl<T: Transport> Worker<T> {
    pub(super) fn within<R>(&mut self, limit: Duration, calls: impl FnOnce(&mut Self) -> R) -> R {
        let outer = self.waiter.narrow(limit);
        finally(self, calls, |worker| worker.waiter.restore(outer))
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
        let _ = self.within(limit, |worker| worker.block_politely(done));
        self.waiter.deadline = deadline;
    }
}
