//! An operation that outlives the call that started it.

use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tautline::{Completion, Message, Result, Ticket};

use crate::action::Gives;
use crate::memory::Memory;
use crate::values::{self, Owner};

/// What an operation has given.
#[derive(Clone, Copy)]
pub enum Outcome {
    Nothing,
    Message(Message),
    Value(u64),
}

impl Outcome {
    #[inline]
    pub fn of(completion: Completion, gives: Gives) -> Result<Self> {
        completion.result.map(|message| match gives {
            Gives::Nothing(_) => Self::Nothing,
            Gives::Message(_) => Self::Message(message),
            Gives::Value => Self::Value(completion.fetched),
        })
    }

    #[inline]
    pub fn into_python(self, py: Python<'_>, owner: Owner) -> PyResult<Py<PyAny>> {
        match self {
            Self::Nothing => Ok(py.None()),
            Self::Message(message) => values::Message(message, owner).into_py_any(py),
            Self::Value(value) => value.into_py_any(py),
        }
    }
}

/// Shared by the endpoint, until it ends, and by whoever waits for it. So its memory is held for as
/// long as the endpoint uses it, whatever the program drops.
pub struct Operation {
    /// It rises with each operation of an endpoint.
    pub number: u64,
    /// `None` for one that ended as it began.
    pub ticket: Option<Ticket>,
    pub gives: Gives,
    pub result: OnceLock<Result<Outcome>>,
    /// Whether an event loop waits for it.
    pub is_watched: AtomicBool,
    memory: Mutex<Memory>,
}

impl Operation {
    pub fn new(number: u64, ticket: Option<Ticket>, gives: Gives, memory: Memory) -> Self {
        Self {
            number,
            ticket,
            gives,
            result: OnceLock::new(),
            is_watched: AtomicBool::new(false),
            memory: Mutex::new(memory),
        }
    }

    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Its result if it has ended, and then the program has its buffer back.
    pub fn redeem(&self) -> Option<Result<Outcome>> {
        let result = self.result.get()?;
        let memory = self.memory().take();
        drop(memory);
        Some(result.clone())
    }
}
