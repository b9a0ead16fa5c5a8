//! Taking turns at an endpoint, and waiting for it without the GIL.
//!
//! While only one thread uses an endpoint, it waits inside the endpoint's own calls. Once two have
//! met, waiters sleep outside the lock. Nobody waits for the lock while holding the GIL.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use tautline::{Endpoint, Error, Result, Stall};

use crate::errors::convert;
use crate::helper::{SLICE, on_helper};
use crate::sleepers::Bell;
use crate::state::State;
use crate::values::Owner;

/// How long a waiter may keep others out before it sleeps.
const TURN: Duration = Duration::from_micros(50);

const CLOSED: Error = Error::Invalid("this endpoint is closed; open another");
const FORKED: Error = Error::Invalid(
    "this endpoint belongs to the process that opened it; a forked child must open its own",
);

pub struct Shared {
    /// `None` once it has closed.
    state: Mutex<Option<State>>,
    /// Held while waiting for the state, so that its holder cannot take it again first.
    queue: Mutex<()>,
    is_contended: AtomicBool,
    process: u32,
    pub owner: Owner,
    timeout: Duration,
}

impl Shared {
    pub fn new(endpoint: Endpoint, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(Some(State::new(endpoint))),
            queue: Mutex::new(()),
            is_contended: AtomicBool::new(false),
            process: std::process::id(),
            owner: Owner::new(),
            timeout,
        })
    }

    #[inline]
    pub fn raise<R>(&self, result: Result<R>) -> PyResult<R> {
        result.map_err(|error| convert(error, self.owner))
    }

    #[inline]
    pub fn limit(&self, timeout: Option<f64>) -> PyResult<Duration> {
        timeout.map_or(Ok(self.timeout), crate::options::duration)
    }

    /// With `py`, the GIL is released meanwhile.
    #[inline(never)]
    fn lock(&self, py: Option<Python<'_>>) -> Result<MutexGuard<'_, Option<State>>> {
        fn take<'a, T>(mutex: &'a Mutex<T>, py: Option<Python<'_>>) -> MutexGuard<'a, T> {
            let taken = py.map_or_else(|| mutex.lock(), |py| mutex.lock_py_attached(py));
            taken.unwrap_or_else(PoisonError::into_inner)
        }

        // In a forked child, the holder of a lock may not exist.
        if std::process::id() != self.process {
            return Err(FORKED);
        }
        let _first = take(&self.queue, py);
        Ok(self.state.try_lock().unwrap_or_else(|_| {
            self.is_contended.store(true, Ordering::Relaxed);
            take(&self.state, py)
        }))
    }

    #[inline(always)]
    fn run<R>(
        mut guard: MutexGuard<'_, Option<State>>,
        work: impl FnOnce(&mut State) -> Result<R>,
    ) -> Result<R> {
        let Some(state) = guard.as_mut() else {
            drop(guard);
            return Err(CLOSED);
        };
        let result = work(state);
        if state.needs_settling() {
            Self::settle(guard);
        }
        result
    }

    #[inline(never)]
    fn settle(mut guard: MutexGuard<'_, Option<State>>) {
        let ended = guard.as_mut().map(|state| {
            state.settle();
            std::mem::take(&mut state.ended)
        });
        drop(guard);
        drop(ended);
    }

    /// For `work` that is brief. It must not drop an export.
    #[inline(always)]
    pub fn visit<R>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<R>,
    ) -> Result<R> {
        let guard = match self.state.try_lock() {
            Ok(guard) => guard,
            Err(_) => self.lock(Some(py))?,
        };
        Self::run(guard, work)
    }

    #[inline(never)]
    pub fn visit_detached<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut State) -> Result<R> + Send,
    ) -> Result<R> {
        py.detach(|| Self::run(self.lock(None)?, work))
    }

    /// Repeats `attempt`, which waits for at most the time that it is given, for as long as it times
    /// out and `limit` allows. The outer error is that of a signal handler.
    pub fn wait<R: Send>(
        &self,
        py: Python<'_>,
        limit: Duration,
        mut attempt: impl FnMut(&mut State, Duration) -> Result<R> + Send,
    ) -> PyResult<Result<R>> {
        let began = Instant::now();
        loop {
            let waited = began.elapsed();
            let slice = limit.saturating_sub(waited).min(SLICE);
            match py.detach(|| self.wait_for_slice(waited, slice, &mut attempt)) {
                Err(Error::TimedOut(Stall::Waiting)) if began.elapsed() < limit => {
                    py.check_signals()?
                }
                result => return Ok(result),
            }
        }
    }

    fn wait_for_slice<R>(
        &self,
        waited: Duration,
        slice: Duration,
        attempt: &mut impl FnMut(&mut State, Duration) -> Result<R>,
    ) -> Result<R> {
        let (end, mut bell) = (Instant::now() + slice, None::<Arc<Bell>>);
        loop {
            let mut sleeps_as = None;
            let result = Self::run(self.lock(None)?, |state| {
                let is_alone = !self.is_contended.load(Ordering::Relaxed);
                bell.iter().for_each(|bell| state.sleepers.remove(bell));
                let turn = match bell {
                    _ if is_alone && state.sleepers.is_empty() => slice,
                    None => TURN.min(slice),
                    Some(_) => Duration::ZERO,
                };
                state.waited = if turn == slice {
                    waited
                } else {
                    Duration::ZERO
                };
                let result = attempt(state, turn);
                if matches!(result, Err(Error::TimedOut(Stall::Waiting))) && Instant::now() < end {
                    // An endpoint that spins has no descriptor, and its waiters just take turns.
                    bell = bell.take().or_else(|| Bell::new(&mut state.endpoint).ok());
                    let role = state.sleepers.role_for_thread();
                    bell.iter().for_each(|bell| state.sleepers.add(bell, role));
                    sleeps_as = Some(role);
                }
                result
            });
            let Some(role) = sleeps_as else {
                return result;
            };
            if let Some(bell) = &bell {
                bell.sleep(role, end.saturating_duration_since(Instant::now()));
            }
        }
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        // In a forked child there is nothing to close, as it is the parent's.
        let Some(state) = py.detach(|| self.lock(None).ok()?.take()) else {
            return Ok(());
        };
        self.raise(on_helper(py, || state.close())?)
    }
}

impl Drop for Shared {
    /// Closing may wait for a peer that another thread of this process serves.
    fn drop(&mut self) {
        let state = self
            .state
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        Python::try_attach(|py| py.detach(|| drop(state)));
    }
}
