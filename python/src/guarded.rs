//! A publisher or a subscriber that threads take turns at.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use tautline::{Error, Result};

use crate::errors::plain;
use crate::helper::{SLICE, on_helper};
use crate::options::duration;

const CLOSED: Error = Error::Invalid("this publisher or subscriber is closed; open another");

pub struct Guarded<T> {
    value: Mutex<Option<T>>,
    /// It is set first, so that waiters make way for the thread that closes.
    is_closed: AtomicBool,
    timeout: Duration,
}

impl<T: Send + 'static> Guarded<T> {
    pub fn new(value: T, timeout: Duration) -> Self {
        let (value, is_closed) = (Mutex::new(Some(value)), AtomicBool::new(false));
        Self {
            value,
            is_closed,
            timeout,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<T>> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `attempt` with the GIL and no time, and then without it for a slice at a time.
    #[inline]
    pub fn wait<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        mut attempt: impl FnMut(&mut T, Duration) -> Result<R> + Send,
    ) -> PyResult<R> {
        let limit = timeout.map_or(Ok(self.timeout), duration)?;
        let mut run = |mut guard: MutexGuard<'_, Option<T>>, slice| {
            attempt(guard.as_mut().ok_or(CLOSED)?, slice)
        };
        match self
            .value
            .try_lock()
            .ok()
            .map(|guard| run(guard, Duration::ZERO))
        {
            None | Some(Err(Error::TimedOut(_))) => {}
            Some(result) => return result.map_err(plain),
        }
        let began = Instant::now();
        while !self.is_closed.load(Ordering::Relaxed) {
            let slice = limit.saturating_sub(began.elapsed()).min(SLICE);
            match py.detach(|| run(self.lock(), slice)) {
                Err(Error::TimedOut(_)) if began.elapsed() < limit => py.check_signals()?,
                result => return result.map_err(plain),
            }
        }
        Err(plain(CLOSED))
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closed.store(true, Ordering::Relaxed);
        let value = py.detach(|| self.lock().take());
        on_helper(py, || drop(value))
    }
}
