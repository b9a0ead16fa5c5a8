//! Publishing and subscribing.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use tautline::topic::{self, Slow, Topic};
use tautline::{Error, Result, Stall};

use crate::errors::plain;
use crate::exceptions::exception;
use crate::guarded::Guarded;
use crate::helper::on_helper;
use crate::memory::{Location, Memory};
use crate::options::{self, word};

#[pyclass(module = "tautline", frozen)]
pub struct Publisher(Guarded<topic::Publisher>);

#[pymethods]
impl Publisher {
    #[new]
    #[pyo3(signature = (
        name, *, depth = None, history = None, max_len = None, max_subscribers = None, slow = None,
        timeout = None, **options
    ))]
    #[expect(
        clippy::too_many_arguments,
        reason = "they are Python's keyword arguments"
    )]
    fn new(
        name: &str,
        depth: Option<usize>,
        history: Option<usize>,
        max_len: Option<usize>,
        max_subscribers: Option<usize>,
        slow: Option<&str>,
        timeout: Option<f64>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        const POLICIES: [(&str, Slow); 3] = [
            ("drop_oldest", Slow::DropOldest),
            ("wait", Slow::Wait),
            ("evict", Slow::Evict),
        ];
        let (config, timeout) = options::config(timeout, options)?;
        let slow = slow.map_or(Ok(Slow::default()), |text| word("slow", text, &POLICIES))?;
        let mut topic = Topic::new(name).config(config).slow(slow);
        topic = depth.into_iter().fold(topic, Topic::depth);
        topic = history.into_iter().fold(topic, Topic::history);
        topic = max_len.into_iter().fold(topic, Topic::max_len);
        topic = max_subscribers
            .into_iter()
            .fold(topic, Topic::max_subscribers);
        Ok(Self(Guarded::new(
            topic.publisher().map_err(plain)?,
            timeout,
        )))
    }

    #[pyo3(signature = (buffer, *, timeout = None))]
    fn publish(&self, buffer: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let memory = &mut Memory::none();
        memory.hold(Some(buffer), false)?;
        let bytes = memory.read(usize::MAX).map_err(plain)?;
        self.0.wait(buffer.py(), timeout, |publisher, slice| {
            publisher.set_timeout(Some(slice));
            publisher.publish(&*bytes)
        })
    }

    #[pyo3(signature = (host_port, *, token = None))]
    fn listen(&self, py: Python<'_>, host_port: &str, token: Option<&str>) -> PyResult<String> {
        let bound = self.0.wait(py, None, |publisher, _| {
            publisher.listen(host_port.trim(), token)
        })?;
        Ok(bound.to_string())
    }

    #[getter]
    fn subscribers(&self, py: Python<'_>) -> PyResult<usize> {
        self.0
            .wait(py, None, |publisher, _| Ok(publisher.subscribers()))
    }

    #[pyo3(signature = (count, *, timeout = None))]
    fn wait_for_subscribers(
        &self,
        py: Python<'_>,
        count: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        self.0.wait(py, timeout, |publisher, slice| {
            publisher.set_timeout(Some(slice));
            publisher.wait_for_subscribers(count)
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(_exception.py())
    }
}

#[pyclass(module = "tautline", frozen, get_all)]
pub struct Sample {
    sequence: u64,
    missed: u64,
    len: usize,
    data: Py<PyBytes>,
}

#[pymethods]
impl Sample {
    fn __repr__(&self) -> String {
        format!("<tautline.Sample {} of {} bytes>", self.sequence, self.len)
    }
}

struct Taken {
    sequence: u64,
    missed: u64,
    len: usize,
    /// `None` if they have gone straight to the program's buffer.
    bytes: Option<Vec<u8>>,
}

struct Subscription {
    subscriber: topic::Subscriber,
    /// What a thread has waited for on an event loop's behalf.
    early: Option<Taken>,
}

impl Subscription {
    /// # Safety
    ///
    /// The memory must have been taken for writing.
    unsafe fn take(&mut self, into: Option<&Memory>, limit: Duration) -> Result<Taken> {
        if let Some(early) = self.early.take() {
            return Ok(early);
        }
        let sample = if limit.is_zero() {
            self.subscriber
                .try_recv()?
                .ok_or(Error::TimedOut(Stall::Waiting))?
        } else {
            self.subscriber.set_timeout(Some(limit));
            self.subscriber.recv()?
        };
        let mut bytes = None;
        match into.map(Memory::locate) {
            Some(Location::Host(raw)) => {
                // SAFETY: the memory is held and writable.
                _ = sample.read(0, unsafe {
                    std::slice::from_raw_parts_mut(raw.start, raw.len)
                })
            }
            _ => bytes = Some(sample.to_vec()),
        }
        let (sequence, missed, len) = (sample.sequence(), sample.missed(), sample.len());
        Ok(Taken {
            sequence,
            missed,
            len,
            bytes,
        })
    }
}

#[pyclass(module = "tautline", frozen)]
pub struct Subscriber(Guarded<Subscription>);

#[pymethods]
impl Subscriber {
    #[new]
    #[pyo3(signature = (name, *, dial = None, token = None, timeout = None, **options))]
    fn new(
        py: Python<'_>,
        name: &str,
        dial: Option<String>,
        token: Option<String>,
        timeout: Option<f64>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (config, timeout) = options::config(timeout, options)?;
        let topic = Topic::new(name).config(config);
        let joined = on_helper(py, move || match dial {
            Some(host_port) => topic.dial(host_port.trim(), token.as_deref()),
            None => topic.subscriber(),
        })?;
        let (subscriber, early) = (joined.map_err(plain)?, None);
        Ok(Self(Guarded::new(
            Subscription { subscriber, early },
            timeout,
        )))
    }

    #[pyo3(signature = (buffer = None, *, timeout = None))]
    fn recv(
        &self,
        py: Python<'_>,
        buffer: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Sample> {
        let memory = &mut Memory::none();
        memory.hold(buffer, true)?;
        let into = buffer.map(|_| &*memory);
        // SAFETY: the memory is taken for writing.
        let taken = self
            .0
            .wait(py, timeout, |it, slice| unsafe { it.take(into, slice) })?;
        let Taken {
            sequence,
            missed,
            len,
            mut bytes,
        } = taken;
        if let Some(into) = into {
            if let Some(bytes) = bytes.take() {
                // SAFETY: as above.
                unsafe { into.write(&bytes) }.map_err(plain)?;
            }
            if into.len() < len {
                let capacity = into.len();
                let text = format!(
                    "message {sequence} of {len} bytes was cut to fit a buffer of {capacity}; use a larger buffer, or none"
                );
                return Err(exception("Truncated", text));
            }
        }
        let data = PyBytes::new(py, &bytes.unwrap_or_default()).unbind();
        Ok(Sample {
            sequence,
            missed,
            len,
            data,
        })
    }

    /// Waits until `recv` would not have to.
    fn _wait(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        self.0.wait(py, Some(timeout), |it, slice| {
            // SAFETY: no memory is given.
            it.early = Some(unsafe { it.take(None, slice) }?);
            Ok(())
        })
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Sample>> {
        let is_closed =
            |error: &PyErr| error.is_instance(py, &exception("TopicClosed", "").get_type(py));
        self.recv(py, None, None).map(Some).or_else(|error| {
            if is_closed(&error) {
                Ok(None)
            } else {
                Err(error)
            }
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.close(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(_exception.py())
    }
}
