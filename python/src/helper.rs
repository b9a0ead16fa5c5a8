//! Calls that cannot be cut into slices, made to answer Ctrl-C all the same.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use pyo3::prelude::*;

use crate::exceptions::exception;

/// How long a wait may go without running signal handlers.
pub const SLICE: Duration = Duration::from_millis(20);

/// Runs `work` on a thread of its own, which carries on if a signal handler raises.
pub fn on_helper<R: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> R + Send + 'static,
) -> PyResult<R> {
    let (sender, mut receiver) = channel();
    std::thread::Builder::new()
        .name("tautline-call".into())
        .spawn(move || _ = sender.send(work()))
        .map_err(|error| exception("ResourceError", format!("starting a thread: {error}")))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(_) => {
                return Err(exception(
                    "Error",
                    "the call panicked; see the message above",
                ));
            }
        }
    }
}
