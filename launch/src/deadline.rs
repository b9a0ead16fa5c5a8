//! Time limits for blocking steps.

use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use tautline_transport::os::spawn_with_signals_blocked;

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self {
            start: Instant::now(),
            limit,
        }
    }

    pub fn left(self) -> Duration {
        self.limit.saturating_sub(self.start.elapsed())
    }

    pub fn passed(self) -> bool {
        self.left().is_zero()
    }

    pub fn missed(self, awaited: impl fmt::Display) -> Error {
        Error::TimedOut(format!(
            "timed out after {} s waiting for {awaited}; \
             if the job is only slow, raise its timeout (TAUTLINE_LAUNCH_TIMEOUT)",
            self.limit.as_secs_f32()
        ))
    }

    /// Bounds a call that has no timeout of its own, by leaving its thread behind if it is late.
    /// Threads that it starts, such as libpmix's, inherit its blocked signals and raise no `SIGPIPE`.
    pub fn run<T: Send + 'static>(
        self,
        awaited: &str,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        let failed = |cause| Error::Failed(format!("cannot wait for {awaited}: {cause}"));
        let worker =
            spawn_with_signals_blocked("tautline-launch", move || drop(sender.send(call())))
                .map_err(|error| failed(error.to_string()))?;
        match receiver.recv_timeout(self.left()) {
            Err(RecvTimeoutError::Timeout) => Err(self.missed(awaited)),
            outcome => {
                drop(worker.join());
                outcome.map_err(|_| failed("its thread panicked".into()))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_never_returns_is_left_behind() {
        let (_keep_blocked, blocker) = mpsc::channel::<()>();
        let late = Deadline::after(Duration::from_millis(10)).run("it", move || blocker.recv());
        assert!(matches!(late, Err(Error::TimedOut(_))));
        assert_eq!(Deadline::after(Duration::MAX).run("it", || 7), Ok(7));
    }
}
