//! Turning Tautline's errors into exceptions.

use pyo3::prelude::*;
use tautline::{End, Error, launch};

use crate::exceptions::exception;
use crate::report::Report;
use crate::values::{Message, Owner};

/// The exception for an error of the endpoint that `owner` names.
#[cold]
pub fn convert(error: Error, owner: Owner) -> PyErr {
    let class = match error {
        Error::NoProvider(_) => "NoProvider",
        Error::Input(_) | Error::Invalid(_) => "Invalid",
        Error::System(_) => "ResourceError",
        Error::NoRoute { .. } => "NoRoute",
        Error::Truncated { .. } => "Truncated",
        Error::TimedOut(_) => "TimedOut",
        Error::Deadlock(_) => "Deadlock",
        Error::Undelivered(_) => "Undelivered",
        Error::Cancelled => "Cancelled",
        Error::Withdrawn => "Withdrawn",
        Error::PeerGone(_) => "PeerGone",
        Error::Denied(_) => "Denied",
        Error::Ended(End::Closed) => "TopicClosed",
        Error::Ended(_) => "Ended",
        Error::Dial(_) => "DialFailed",
        _ => "Error",
    };
    let raised = exception(class, &error);
    let described = Python::attach(|py| {
        let value = raised.value(py);
        match error {
            Error::NoProvider(why) => value.setattr("report", Report(why.report().clone())),
            Error::PeerGone(gone) => value.setattr("peer", owner.wrap(gone.peer)),
            Error::Truncated { message, .. } => value.setattr("message", Message(message, owner)),
            _ => Ok(()),
        }
    });
    described.err().unwrap_or(raised)
}

/// For an error that names no peer.
pub fn plain(error: impl Into<Error>) -> PyErr {
    convert(error.into(), Owner::NONE)
}

pub fn of_job(error: launch::Error) -> PyErr {
    let class = match error {
        launch::Error::Invalid(_) => "Invalid",
        launch::Error::TimedOut(_) => "TimedOut",
        _ => "JobFailed",
    };
    exception(class, error)
}
