//! Making the exceptions of `tautline/_errors.py`.

use std::fmt::Display;

use pyo3::prelude::*;

/// An exception of the package, by the name of its class.
#[cold]
pub fn exception(class: &str, text: impl Display) -> PyErr {
    Python::attach(|py| {
        let module = py.import("tautline._errors");
        let made = module.and_then(|module| module.call_method1(class, (text.to_string(),)));
        made.map_or_else(|error| error, PyErr::from_value)
    })
}

pub fn invalid(text: impl Display) -> PyErr {
    exception("Invalid", text)
}

pub fn bad_buffer(text: impl Display) -> PyErr {
    exception("BadBuffer", text)
}
