//! What selection chose and why, and what carries a peer's traffic.

use pyo3::prelude::*;
use tautline::Caps;
use tautline::select as policy;

fn names(caps: Caps) -> Vec<String> {
    caps.iter().map(|cap| cap.to_string()).collect()
}

#[pyclass(module = "tautline", frozen, get_all)]
pub struct Choice {
    provider: &'static str,
    device: String,
}

impl From<&policy::Choice> for Choice {
    fn from(choice: &policy::Choice) -> Self {
        let (provider, device) = (choice.spec.name, choice.device.to_string());
        Self { provider, device }
    }
}

#[pymethods]
impl Choice {
    fn __repr__(&self) -> String {
        format!("<tautline.Choice: {} on {}>", self.provider, self.device)
    }
}

#[pyclass(module = "tautline", frozen, get_all)]
pub struct Candidate {
    provider: &'static str,
    device: Option<String>,
    caps: Vec<String>,
    verdict: String,
    reason: String,
}

#[pymethods]
impl Candidate {
    fn __repr__(&self) -> String {
        let (provider, verdict, reason) = (self.provider, &self.verdict, &self.reason);
        format!("<tautline.Candidate {provider}: {verdict}, {reason}>")
    }
}

#[pyclass(module = "tautline", frozen)]
pub struct Report(pub policy::Report);

#[pymethods]
impl Report {
    #[getter]
    fn local(&self) -> Option<Choice> {
        self.0.local().map(Choice::from)
    }

    #[getter]
    fn remote(&self) -> Option<Choice> {
        self.0.remote().map(Choice::from)
    }

    #[getter]
    fn fallback(&self) -> Option<Choice> {
        self.0.fallback().map(Choice::from)
    }

    #[getter]
    fn candidates(&self) -> Vec<Candidate> {
        let describe = |candidate: &policy::Candidate| Candidate {
            provider: candidate.spec.name,
            device: candidate.device.as_ref().map(ToString::to_string),
            caps: names(candidate.caps),
            verdict: candidate.verdict.to_string(),
            reason: candidate.reason.clone(),
        };
        self.0.candidates().iter().map(describe).collect()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    #[getter]
    fn failure(&self) -> Option<&str> {
        self.0.failure()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(module = "tautline", frozen, get_all)]
pub struct Route {
    provider: &'static str,
    device: String,
    mode: &'static str,
    native: Vec<String>,
    max_eager: usize,
    device_path: Option<String>,
}

impl From<tautline::Route> for Route {
    fn from(route: tautline::Route) -> Self {
        Self {
            provider: route.provider,
            device: route.device,
            mode: route.mode,
            native: names(route.native),
            max_eager: route.max_eager,
            device_path: route.device_path.map(|path| path.to_string()),
        }
    }
}

#[pymethods]
impl Route {
    fn __repr__(&self) -> String {
        let notes = [Some(self.mode), self.device_path.as_deref()]
            .into_iter()
            .flatten();
        let notes = String::from_iter(notes.filter(|it| !it.is_empty()).flat_map(|it| [", ", it]));
        format!(
            "<tautline.Route: {} on {}{notes}>",
            self.provider, self.device
        )
    }
}
