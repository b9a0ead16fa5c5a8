//! One test's medians, as Markdown or JSON.

use serde_json::{Value, json};

use crate::contender::{Entrant, Library};
use crate::placement::{Steady, median};
use crate::test::{Kind, Test, name};

pub const HEADING: &str = "\
| Test | Unit | Tautline | UCX | libfabric | Ratio | Goal | Cache line, ns |
|---|---|--:|--:|--:|--:|---|--:|";

pub struct Row {
    test: Test,
    tautline: Option<f64>,
    ucx: Option<f64>,
    libfabric: Option<f64>,
    cache_line_ns: f64,
    /// Every figure behind the medians.
    runs: Value,
}

impl Row {
    pub fn new(test: &Test, entrants: &[Entrant], steady: &Steady) -> Self {
        let runs_of = |library| {
            let index = entrants.iter().position(|e| e.library == library)?;
            Some(&steady.figures[index][..])
        };
        let median_of = |library| runs_of(library).map(median);
        Self {
            test: *test,
            tautline: median_of(Library::Tautline),
            ucx: median_of(Library::Ucx),
            libfabric: median_of(Library::Libfabric),
            cache_line_ns: steady.cache_line_ns,
            runs: json!({
                "tautline": runs_of(Library::Tautline),
                "ucx": runs_of(Library::Ucx),
                "libfabric": runs_of(Library::Libfabric),
            }),
        }
    }

    /// Our figure over the better peer's.
    fn ratio(&self) -> Option<f64> {
        let peers = self.ucx.into_iter().chain(self.libfabric);
        let better = peers.reduce(|a, b| if self.test.kind.no_worse(a, b) { a } else { b })?;
        Some(self.tautline? / better)
    }

    fn goal_met(&self) -> Option<bool> {
        Some(self.test.kind.no_worse(self.ratio()?, self.test.goal()?))
    }

    pub fn markdown(&self) -> String {
        let bound = if self.test.kind == Kind::Lat {
            '≤'
        } else {
            '≥'
        };
        let verdict = match self.goal_met() {
            Some(true) => ", met",
            Some(false) => ", **missed**",
            None => "",
        };
        let cells = [
            Some(format!("`{}`", self.test)),
            Some(self.test.kind.unit().to_owned()),
            self.tautline.map(rounded),
            self.ucx.map(rounded),
            self.libfabric.map(rounded),
            self.ratio().map(|ratio| format!("{ratio:.2}×")),
            self.test
                .goal()
                .map(|goal| format!("{bound} {goal}×{verdict}")),
            Some(format!("{:.0}", self.cache_line_ns)),
        ];
        format!("| {} |", cells.map(Option::unwrap_or_default).join(" | "))
    }

    pub fn json(&self) -> Value {
        json!({
            "test": self.test.to_string(),
            "provider": name(self.test.provider),
            "size": self.test.size,
            "figure": self.test.kind.key(),
            "tautline": self.tautline,
            "ucx": self.ucx,
            "libfabric": self.libfabric,
            "ratio": self.ratio(),
            "goal": self.test.goal(),
            "met": self.goal_met(),
            "cache_line_ns": self.cache_line_ns,
            "runs": self.runs,
        })
    }
}

/// Keeps at least three significant digits.
fn rounded(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).max(0.0) as usize;
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test::Tests;

    #[test]
    fn the_ratio_is_to_the_better_peer() {
        let row = |test: &str| Row {
            test: test.parse::<Tests>().unwrap().0[0],
            tautline: Some(70.0),
            ucx: Some(100.0),
            libfabric: Some(175.0),
            cache_line_ns: 40.0,
            runs: Value::Null,
        };
        assert_eq!(
            row("shm:lat:8").markdown(),
            "| `shm:lat:8` | ns | 70.0 | 100 | 175 | 0.70× | ≤ 0.75×, met | 40 |"
        );
        let rate = row("shm:rate:8").json();
        assert_eq!([&rate["ratio"], &rate["met"]], [&json!(0.4), &json!(false)]);
    }
}
