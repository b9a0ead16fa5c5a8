//! What a run found.

use std::fmt;
use std::time::Duration;

use crate::{Caps, Route};

/// What became of a case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Both sides saw what they should.
    Passed,
    /// What went wrong.
    Failed(String),
    /// Why it was not run.
    Skipped(String),
}

/// One case of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case's name.
    pub name: &'static str,
    /// What became of it.
    pub verdict: Verdict,
    /// How long it took.
    pub took: Duration,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name;
        match &self.verdict {
            Verdict::Passed => write!(f, "ok      {name:24}{:6} ms", self.took.as_millis()),
            Verdict::Failed(why) => write!(f, "FAILED  {name:24}{why}"),
            Verdict::Skipped(why) => write!(f, "skipped {name:24}{why}"),
        }
    }
}

/// A whole run. `Display` lists every case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// What carried the traffic.
    pub route: Route,
    /// The cases so far, in order.
    pub outcomes: Vec<Outcome>,
    /// The capabilities that the provider offers and no passing case has used. One run shows either
    /// `local_comm` or `remote_comm`, by where its peer is.
    pub unexercised: Caps,
    /// The message sizes that were tried.
    pub sizes: Vec<usize>,
    /// Whether each case was repeated with the parts exchanged. A quick run omits that, and so
    /// does a slow one from some point on, along with the longest sizes.
    pub both_ways: bool,
}

impl Summary {
    /// How many cases passed.
    pub fn passed(&self) -> usize {
        self.count(|verdict| *verdict == Verdict::Passed)
    }

    /// How many cases failed.
    pub fn failed(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Failed(_)))
    }

    /// How many cases were not run.
    pub fn skipped(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Skipped(_)))
    }

    /// Whether cases ran, and none failed.
    pub fn conforms(&self) -> bool {
        self.failed() == 0 && self.passed() > 0
    }

    fn count(&self, counts: impl Fn(&Verdict) -> bool) -> usize {
        let verdicts = self.outcomes.iter().map(|outcome| &outcome.verdict);
        verdicts.filter(|verdict| counts(verdict)).count()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} on {}", self.route.provider, self.route.device)?;
        (self.outcomes.iter()).try_for_each(|outcome| writeln!(f, "{outcome}"))
    }
}
