//! An endpoint's figures, for its program and for `tautline top`.

#![forbid(unsafe_code)]

use std::time::Duration;

use tautline_transport::Transport;

use super::Endpoint;
use super::worker::Worker;
use crate::Result;
use crate::status::Status;

impl<T: Transport> Endpoint<T> {
    /// Each connected peer's traffic, queues and oldest pending operation, as `tautline top` shows
    /// them. It takes time in proportion to the peers and the operations.
    ///
    /// # Errors
    ///
    /// In a forked child.
    pub fn status(&mut self) -> Result<Status> {
        self.enter()?.engine.state.unpack();
        let worker = &mut **self.enter()?;
        worker.engine.take_figures(&mut worker.publisher);
        Ok(worker.publisher.status.clone())
    }
}

impl<T: Transport> Worker<T> {
    pub(super) fn publish_if_due(&mut self, now: Duration) {
        let counters = self.engine.state.counters;
        if (self.publisher.next(&counters)).is_some_and(|(due, _)| now >= due) {
            self.engine.take_figures(&mut self.publisher);
            self.publisher.publish(now, counters);
        }
    }

    /// How long the progress thread may leave the endpoint before its news are to be published.
    pub(super) fn time_to_publication(&self) -> Option<Duration> {
        let (due, has_news) = self.publisher.next(&self.engine.state.counters)?;
        has_news.then(|| due.saturating_sub(self.waiter.clock.coarse()))
    }
}
