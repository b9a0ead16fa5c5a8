//! One test's medians, as Markdown or JSON.

use serde_json::{Value, json};

use crate::library::Library;
use crate::placement::{self, median};
use crate::test::{Kind, Test, name};

pub fn heading() -> String {
    let titles = Library::COLUMNS.map(Library::title).join(" | ");
    let numbers = "--:|".repeat(Library::COLUMNS.len());
    format!("| Test | Unit | {titles} | Ratio | Goal | Placement |\n|---|---|{numbers}--:|---|---|")
}

pub struct Row {
    pub test: Test,
    pub cache_line_ns: f64,
    /// What each run printed.
    pub runs: Vec<(Library, Vec<Value>)>,
}

impl Row {
    fn figures(&self, library: Library, key: &str) -> Option<Vec<f64>> {
        let (_, runs) = self.runs.iter().find(|(each, _)| *each == library)?;
        runs.iter().map(|run| run[key].as_f64()).collect()
    }

    pub fn median(&self, library: Library, key: &str) -> Option<f64> {
        Some(median(&self.figures(library, key)?))
    }

    pub fn figure(&self, library: Library) -> Option<f64> {
        self.median(library, self.test.kind.key())
    }

    /// The better of UCX and libfabric, and our figure over its.
    pub fn rival(&self) -> Option<(Library, f64)> {
        let figure = |rival| Some((rival, self.figure(rival)?));
        let (rival, better) = (Library::RIVALS.into_iter().filter_map(figure)).reduce(|a, b| {
            if self.test.kind.no_worse(a.1, b.1) {
                a
            } else {
                b
            }
        })?;
        Some((rival, self.figure(Library::Tautline)? / better))
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.rival()?.1)
    }

    fn goal_met(&self) -> Option<bool> {
        Some(self.test.kind.no_worse(self.ratio()?, self.test.goal()?))
    }

    pub fn markdown(&self) -> String {
        let mut cells = vec![
            Some(format!("`{}`", self.test)),
            Some(self.test.kind.unit().to_owned()),
        ];
        cells.extend(Library::COLUMNS.map(|library| self.figure(library).map(rounded)));
        cells.extend([
            self.ratio().map(|ratio| format!("{ratio:.2}×")),
            (self.test.goal()).map(|goal| verdict(self.test.kind, self.ratio(), goal)),
            Some(placement::label(self.cache_line_ns)),
        ]);
        let cells = Vec::from_iter(cells.into_iter().map(Option::unwrap_or_default));
        format!("| {} |", cells.join(" | "))
    }

    pub fn json(&self) -> Value {
        let key = self.test.kind.key();
        let mut row = json!({
            "test": self.test.to_string(),
            "provider": name(self.test.provider),
            "size": self.test.size,
            "figure": key,
            "ratio": self.ratio(),
            "goal": self.test.goal(),
            "met": self.goal_met(),
            "cache_line_ns": self.cache_line_ns,
        });
        for library in Library::COLUMNS {
            row[library.program()] = json!(self.figure(library));
            row["runs"][library.program()] = json!(self.figures(library, key));
        }
        row
    }
}

/// A goal for a ratio, and whether it is met.
pub fn verdict(kind: Kind, ratio: Option<f64>, goal: f64) -> String {
    let bound = if kind.is_time() { '≤' } else { '≥' };
    let verdict = match ratio.map(|ratio| kind.no_worse(ratio, goal)) {
        Some(true) => ", met",
        Some(false) => ", **missed**",
        None => "",
    };
    format!("{bound} {goal}×{verdict}")
}

/// Keeps at least three significant digits.
pub fn rounded(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).max(0.0) as usize;
    format!("{figure:.decimals$}")
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::test::Tests;

    /// One run of each library, in the order of the columns.
    pub fn row(test: &str, figures: &[f64]) -> Row {
        row_of(&Library::COLUMNS, test, figures)
    }

    pub fn row_of(libraries: &[Library], test: &str, figures: &[f64]) -> Row {
        let test = test.parse::<Tests>().unwrap().0[0];
        let runs = figures
            .iter()
            .map(|figure| vec![json!({ test.kind.key(): figure })]);
        Row {
            test,
            cache_line_ns: 40.0,
            runs: libraries.iter().copied().zip(runs).collect(),
        }
    }

    #[test]
    fn the_ratio_is_to_the_better_of_ucx_and_libfabric() {
        assert_eq!(
            row("shm:lat:8", &[50.0, 100.0, 175.0, 20.0]).markdown(),
            "| `shm:lat:8` | ns | 50.0 | 100 | 175 | 20.0 |  | 0.50× | ≤ 0.6×, met | near, 40 ns |"
        );
        let rate = row("shm:rate:8", &[70.0, 100.0, 175.0, 900.0]).json();
        assert_eq!([&rate["ratio"], &rate["met"]], [&json!(0.4), &json!(false)]);
    }
}
