//! Starting operations, and waiting for them on a thread.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use tautline::{Error, Result, Stall};

use crate::action::Action;
use crate::memory::Memory;
use crate::operation::{Operation, Outcome};
use crate::sharing::Shared;
use crate::state::Begun;

/// An operation on no more than this may well end at once, and is first waited for with the GIL held.
const SHORT: usize = 64 << 10;

#[pyclass(module = "tautline", frozen, generic)]
pub struct Request {
    pub shared: Arc<Shared>,
    pub operation: Arc<Operation>,
}

/// Starts an operation.
///
/// # Safety
///
/// `memory` must suit `action`, as [`Action::start`] says.
pub unsafe fn post(
    py: Python<'_>,
    shared: &Arc<Shared>,
    action: Action,
    mut memory: Memory,
) -> PyResult<Request> {
    let gives = action.gives();
    let operation = shared.visit(py, |state| {
        // SAFETY: the operation keeps the memory until it has ended.
        let begun = unsafe { state.begin(action, &memory) };
        Ok(state.adopt(begun, gives, memory.take()))
    });
    let (operation, shared) = (shared.raise(operation)?, Arc::clone(shared));
    Ok(Request { shared, operation })
}

/// Starts an operation and sees it to its end, whatever happens.
///
/// # Safety
///
/// As [`post`].
#[inline(always)]
pub unsafe fn perform(
    py: Python<'_>,
    shared: &Shared,
    action: Action,
    memory: &mut Memory,
    timeout: Option<f64>,
) -> PyResult<Py<PyAny>> {
    let (gives, limit) = (action.gives(), shared.limit(timeout)?);
    let (mut running, mut outcome) = (None, Outcome::Nothing);
    let result = shared.visit(
        py,
        #[inline(always)]
        |state| {
            // SAFETY: the operation has ended when this returns, or else it keeps the memory.
            let ticket = match unsafe { state.begin(action, memory) } {
                Begun::Ended(result) => return result.map(|it| outcome = it),
                Begun::Running(ticket) => ticket,
            };
            let mut waited = Err(Error::TimedOut(Stall::Waiting));
            if memory.len() <= SHORT {
                waited = state.endpoint.within(Duration::ZERO, |it| {
                    Ok(Outcome::of(it.wait(ticket)?, gives).map(|it| outcome = it))
                });
            }
            waited.unwrap_or_else(|why| {
                running = Some(state.adopt(Begun::Running(ticket), gives, memory.take()));
                Err(why)
            })
        },
    );
    match running {
        Some(operation) => {
            outcome = shared.raise(see_through(py, shared, &operation, result, limit)?)?
        }
        None => shared.raise(result)?,
    }
    outcome.into_python(py, shared.owner)
}

#[inline(never)]
fn see_through(
    py: Python<'_>,
    shared: &Shared,
    operation: &Operation,
    so_far: Result<()>,
    limit: Duration,
) -> PyResult<Result<Outcome>> {
    let waited = match so_far {
        Err(Error::TimedOut(_)) => shared
            .wait(py, limit, |state, turn| state.wait(operation, turn))
            .inspect_err(|_| disown(py, shared, operation))?,
        other => other,
    };
    if waited.is_err() {
        let _ = shared.visit_detached(py, |state| {
            state.give_up(operation);
            Ok(())
        });
    }
    Ok(match (operation.redeem(), waited) {
        (Some(Err(Error::TimedOut(stall))), Err(Error::TimedOut(_))) => Err(Error::TimedOut(stall)),
        // What ended the wait says more than the way in which the operation was then stopped.
        (None | Some(Err(Error::TimedOut(_) | Error::Cancelled)), Err(why)) => Err(why),
        (result, _) => result.unwrap_or(Err(Error::Cancelled)),
    })
}

fn disown(py: Python<'_>, shared: &Shared, operation: &Operation) {
    // A closed endpoint has ended the operation already.
    let _ = shared.visit_detached(py, |state| {
        state.disown(operation);
        Ok(())
    });
    operation.redeem();
}

#[pymethods]
impl Request {
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let (shared, operation) = (&self.shared, &*self.operation);
        let (limit, mut waited) = (shared.limit(timeout)?, Ok(()));
        if operation.result.get().is_none() {
            waited = shared.wait(py, limit, |state, turn| state.wait(operation, turn))?;
        }
        let result = operation.redeem();
        let result = result.unwrap_or_else(|| waited.and(Err(Error::Cancelled)));
        shared.raise(result)?.into_python(py, shared.owner)
    }

    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        if self.operation.result.get().is_none() {
            let moved = self.shared.visit(py, |state| Ok(state.endpoint.progress()));
            self.shared.raise(moved)?;
        }
        Ok(self.operation.redeem().is_some())
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let (Some(ticket), None) = (self.operation.ticket, self.operation.result.get()) else {
            return Ok(false);
        };
        let is_cancelled = self
            .shared
            .visit(py, |state| Ok(state.endpoint.cancel(ticket)));
        self.shared.raise(is_cancelled)
    }

    /// Ends the operation for a task that was cancelled. No message is lost.
    fn _disown(&self, py: Python<'_>) {
        disown(py, &self.shared, &self.operation);
    }
}
