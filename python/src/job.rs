//! The ranks of a parallel job.

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tautline::launch;

use crate::errors::of_job;
use crate::exceptions::invalid;
use crate::helper::on_helper;
use crate::options::duration;

#[pyclass(module = "tautline", frozen)]
pub struct Job {
    /// `None` once it has ended.
    job: Arc<Mutex<Option<launch::Job>>>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
}

impl From<launch::Job> for Job {
    fn from(job: launch::Job) -> Self {
        let (rank, size) = (job.rank(), job.size());
        let job = Arc::new(Mutex::new(Some(job)));
        Self { job, rank, size }
    }
}

/// Bytes, or an address. `bytes()` would turn a number into so many zeros.
fn bytes_of(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    match value.cast::<crate::values::Address>() {
        Ok(address) => Ok(address.get().0.to_bytes().to_vec()),
        Err(_) => {
            let view = pyo3::types::PyMemoryView::from(value)?;
            Ok(view
                .call_method0("tobytes")?
                .cast::<PyBytes>()?
                .as_bytes()
                .to_vec())
        }
    }
}

impl Job {
    fn step<R: Send + 'static>(
        &self,
        py: Python<'_>,
        step: impl FnOnce(&mut launch::Job) -> launch::Result<R> + Send + 'static,
    ) -> PyResult<R> {
        let job = Arc::clone(&self.job);
        let result = on_helper(py, move || {
            let mut job = job.lock().unwrap_or_else(PoisonError::into_inner);
            job.as_mut().map(step)
        })?;
        result
            .ok_or_else(|| invalid("this job has been closed"))?
            .map_err(of_job)
    }

    /// After Ctrl-C a step may still be running, and the job then ends with the process.
    fn end(&self, py: Python<'_>, end: fn(launch::Job)) -> PyResult<()> {
        let job = self.job.try_lock().ok().and_then(|mut job| job.take());
        job.map_or(Ok(()), |job| on_helper(py, move || end(job)))
    }
}

#[pymethods]
impl Job {
    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Option<Self>> {
        let job = on_helper(py, launch::Job::from_env)?.map_err(of_job)?;
        Ok(job.map(Self::from))
    }

    #[staticmethod]
    #[pyo3(signature = (host_port, rank, size, *, token = None, timeout = None))]
    fn rendezvous(
        py: Python<'_>,
        host_port: String,
        rank: usize,
        size: usize,
        token: Option<String>,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let timeout = timeout.map_or(Ok(launch::DEFAULT_TIMEOUT), duration)?;
        let join =
            move || launch::Job::rendezvous(&host_port, rank, size, token.as_deref(), timeout);
        on_helper(py, join)?.map(Self::from).map_err(of_job)
    }

    fn all_gather(&self, py: Python<'_>, mine: &Bound<'_, PyAny>) -> PyResult<Vec<Vec<u8>>> {
        let mine = bytes_of(mine)?;
        self.step(py, move |job| job.all_gather(&mine))
    }

    fn publish(&self, py: Python<'_>, mine: &Bound<'_, PyAny>) -> PyResult<()> {
        let mine = bytes_of(mine)?;
        self.step(py, move |job| job.publish(&mine))
    }

    fn fetch(&self, py: Python<'_>, rank: usize) -> PyResult<Vec<u8>> {
        self.step(py, move |job| job.fetch(rank))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.step(py, launch::Job::barrier)
    }

    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, launch::Job::abort)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, drop)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Aborting would kill this process before Python has printed the exception. A launcher that is
    /// told nothing ends the job when this rank exits.
    #[pyo3(signature = (kind, *_rest))]
    fn __exit__(&self, kind: &Bound<'_, PyAny>, _rest: &Bound<'_, PyAny>) -> PyResult<()> {
        self.end(
            kind.py(),
            if kind.is_none() {
                drop
            } else {
                std::mem::forget
            },
        )
    }
}
