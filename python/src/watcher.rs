//! Waiting for an endpoint in an event loop.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::exceptions::invalid;
use crate::request::Request;
use crate::sharing::Shared;
use crate::sleepers::{Bell, Role};

/// After traffic, the loop goes on polling for about as long as a sleep and its wake-up would take.
pub const SPIN: Duration = Duration::from_micros(100);

/// An event loop's place among those who wait for an endpoint.
#[pyclass(module = "tautline", name = "_Watcher", frozen)]
pub struct Watcher {
    shared: Arc<Shared>,
    bell: Arc<Bell>,
    spin: Duration,
}

impl Watcher {
    pub fn new(py: Python<'_>, shared: &Arc<Shared>, spin: Duration) -> PyResult<Self> {
        let bell = shared.visit(py, |state| Bell::new(&mut state.endpoint));
        let (bell, shared) = (shared.raise(bell)?, Arc::clone(shared));
        Ok(Self { shared, bell, spin })
    }
}

#[pymethods]
impl Watcher {
    /// When either is readable, it is time for a turn.
    #[getter]
    fn descriptors(&self) -> (RawFd, RawFd) {
        (self.bell.own.as_raw_fd(), self.bell.traffic.as_raw_fd())
    }

    /// Makes progress, and gives the numbers of the watched operations that have ended.
    fn turn(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.shared.raise(self.shared.visit(py, |state| {
            state.sleepers.remove(&self.bell);
            let has_moved = state.endpoint.progress();
            state.collect();
            state.tell_sleepers();
            if has_moved || !state.due.is_empty() {
                state.busy_until = Instant::now() + self.spin;
                self.bell.ring();
            } else if Instant::now() >= state.busy_until {
                self.bell.clear();
                state.sleepers.add(&self.bell, Role::EventLoop);
            }
            Ok(std::mem::take(&mut state.due))
        }))
    }

    /// Has `turn` give the number that this returns, or gives `None` if the request has ended.
    fn watch(&self, py: Python<'_>, request: &Request) -> PyResult<Option<u64>> {
        if !Arc::ptr_eq(&self.shared, &request.shared) {
            return Err(invalid(
                "this request belongs to another endpoint; wait for it there",
            ));
        }
        let operation = &*request.operation;
        if operation.result.get().is_none() {
            self.shared.raise(self.shared.visit(py, |state| {
                state.endpoint.progress();
                state.collect();
                operation.is_watched.store(true, Ordering::Relaxed);
                Ok(())
            }))?;
        }
        Ok(operation.result.get().is_none().then_some(operation.number))
    }
}
