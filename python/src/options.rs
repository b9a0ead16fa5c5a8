//! Reading keyword arguments: an endpoint's settings, words from a fixed set, and times.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tautline::select::{self as policy, Inventory, PROVIDERS, Request, parse_profile};
use tautline::{Caps, Config, Progress, Wait};

use crate::errors::plain;
use crate::exceptions::invalid;
use crate::report::Report;

/// What `text` stands for among `choices`.
pub fn word<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let is_meant = |(word, _): &&(&str, T)| word.eq_ignore_ascii_case(text.trim());
    let found = choices.iter().find(is_meant).map(|(_, value)| *value);
    found.ok_or_else(|| {
        let words = Vec::from_iter(choices.iter().map(|(word, _)| *word)).join(", ");
        invalid(format!("{name} is {text:?}; use one of {words}"))
    })
}

/// Infinity is for ever. A time that has passed is zero, as `deadline - now` may give.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds.is_nan() {
        return Err(invalid("the time is not a number; give it in seconds"));
    }
    Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX))
}

/// Names in one string with commas, or in a list.
fn list(value: &Bound<'_, PyAny>) -> PyResult<String> {
    let joined = || PyResult::Ok(value.extract::<Vec<String>>()?.join(","));
    value.extract().or_else(|_| joined())
}

fn caps(value: &Bound<'_, PyAny>) -> PyResult<Caps> {
    list(value)?.parse().map_err(invalid)
}

/// Gives `apply` each option that is not `None`. It returns false for a name that it does not know.
fn each(
    options: Option<&Bound<'_, PyDict>>,
    mut apply: impl FnMut(&str, &Bound<'_, PyAny>) -> PyResult<bool>,
) -> PyResult<()> {
    for (name, value) in options.into_iter().flatten() {
        let name: String = name.extract()?;
        let noted = |error: &PyErr| _ = error.add_note(value.py(), format!("in the option {name}"));
        if !value.is_none() && !apply(&name, &value).inspect_err(noted)? {
            let text = format!("got an unexpected keyword argument '{name}'");
            return Err(PyTypeError::new_err(text));
        }
    }
    Ok(())
}

fn steer(request: &mut Request, name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let so_far = request.clone();
    *request = match name {
        "providers" => so_far.providers(&list(value)?),
        "device" => so_far.device(&list(value)?),
        "require" => so_far.require(caps(value)?),
        "prefer" => so_far.prefer(caps(value)?),
        "profile" => so_far.profile(parse_profile(value.extract()?).map_err(plain)?),
        "allow_beta" => so_far.allow_beta(value.extract()?),
        _ => return Ok(false),
    };
    Ok(true)
}

pub fn request(options: Option<&Bound<'_, PyDict>>) -> PyResult<Request> {
    let mut request = Request::new();
    each(options, |name, value| steer(&mut request, name, value))?;
    Ok(request)
}

/// Also gives the timeout, which is for ever by default.
pub fn config(
    timeout: Option<f64>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<(Config, Duration)> {
    const WAITS: [(&str, Wait); 3] = [
        ("spin", Wait::Spin),
        ("adaptive", Wait::Adaptive),
        ("block", Wait::Block),
    ];
    const PROGRESS: [(&str, Progress); 2] =
        [("auto", Progress::Auto), ("manual", Progress::Manual)];
    let (mut config, mut request) = (Config::new(), Request::new());
    each(options, |name, value| {
        let so_far = config.clone();
        config = match name {
            "wait" => so_far.wait(word(name, value.extract()?, &WAITS)?),
            "progress" => so_far.progress(word(name, value.extract()?, &PROGRESS)?),
            "unreachable_after" => so_far.unreachable_after(duration(value.extract()?)?),
            "ports" => value
                .extract()
                .map(|[low, high]: [u16; 2]| so_far.ports(low..=high))?,
            "unexpected_limit" => so_far.unexpected_limit(value.extract()?),
            "total_unexpected_limit" => so_far.total_unexpected_limit(value.extract()?),
            _ => return steer(&mut request, name, value),
        };
        Ok(true)
    })?;
    let timeout = timeout.map_or(Ok(Duration::MAX), duration)?;
    if timeout != Duration::MAX {
        config = config.timeout(timeout);
    }
    Ok((config.request(request), timeout))
}

#[pyfunction]
#[pyo3(signature = (**options))]
pub fn select(options: Option<&Bound<'_, PyDict>>) -> PyResult<Report> {
    let request = request(options)?.with_env().map_err(plain)?;
    let report = policy::select(
        PROVIDERS,
        &policy::is_compiled,
        &request,
        &Inventory::host(),
    );
    Ok(Report(report))
}
