//! The extension module of the Python package. `tautline/_tautline.pyi` documents what it offers.

mod action;
mod arrays;
mod endpoint;
mod errors;
mod exceptions;
mod export;
mod guarded;
mod helper;
mod job;
mod memory;
mod operation;
mod options;
mod pages;
mod region;
mod report;
mod request;
mod sharing;
mod sleepers;
mod state;
mod topic;
mod values;
mod watcher;

use pyo3::prelude::*;

#[pymodule(name = "_tautline")]
mod module {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        endpoint::Endpoint,
        job::Job,
        options::select,
        region::Region,
        report::{Candidate, Choice, Report, Route},
        request::Request,
        topic::{Publisher, Sample, Subscriber},
        values::{Address, Event, Message, Peer},
        watcher::Watcher,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::log_to_stderr();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// The progress thread logs too, and must never wait for the GIL, so `logging` is not used.
fn log_to_stderr() {
    let level = tautline::select::log_level();
    // It fails only if this has run before.
    let _ = tracing_subscriber::fmt()
        .with_max_level(
            *level
                .as_ref()
                .unwrap_or(&tracing::level_filters::LevelFilter::WARN),
        )
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .without_time()
        .try_init();
    if let Err(mistake) = level {
        tracing::warn!("{mistake}");
    }
}
