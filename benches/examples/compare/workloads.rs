//! The table of traffic as programs make it, with its mean and its worst case.

use anyhow::{Context, Result};

use crate::contender::{Contenders, Pace};
use crate::library::Library;
use crate::placement;
use crate::report::{Row, rounded};
use crate::test::Tests;

const SHM: &str = "lat:8 rate:8 feed:64 call:100 call:2000 halo:8 halo:6000 halo:200K bw:200 bw:4K bw:48K \
    bw:1M mixed:64K late:100 late:3000 shuffled:100 overlap:1M put:100 put:24K get:100 get:24K add:8 \
    put:100:alloc put:24K:alloc get:100:alloc add:8:alloc";
const TCP: &str = "lat:8 rate:8 call:2000 halo:6000 halo:600K bw:200 bw:48K bw:1M mixed:64K late:100 \
    shuffled:100 overlap:1M put:100 put:24K get:100";
const OURS: [Library; 2] = [Library::Tautline, Library::PlugIn];
/// So that one lopsided test cannot carry the mean.
const MOST_CREDIT: f64 = 4.0;

const SUMMARY: &str = "\
| Provider | Through | Mean | Worst |
|---|---|--:|---|";
const HEADING: &str = "\
| Test | Unit | Tautline | Plug-in | UCX | libfabric | Speed-up | Through the plug-in | Placement |
|---|---|--:|--:|--:|--:|--:|--:|---|";

pub fn tables(contenders: &Contenders) -> Result<String> {
    let (mut summary, mut lines) = (vec![SUMMARY.to_owned()], vec![HEADING.to_owned()]);
    for (provider, tests) in [("shm", SHM), ("tcp", TCP)] {
        let mut rows = Vec::new();
        for test in tests
            .split_whitespace()
            .map(|test| format!("{provider}:{test}"))
        {
            let measured = contenders.measure(
                &test.parse::<Tests>()?.0,
                &[OURS, Library::RIVALS].concat(),
                Pace::BRIEF,
            );
            rows.extend(measured.with_context(|| format!("cannot measure {test}"))?);
        }
        for (library, through) in OURS.into_iter().zip(["The Rust API", "The plug-in"]) {
            let cells = mean_and_worst(&rows, library).context("no test has a figure")?;
            summary.push(format!("| `{provider}` | {through} | {cells} |"));
        }
        lines.extend(rows.iter().map(line));
    }
    Ok(format!("{}\n\n{}", summary.join("\n"), lines.join("\n")))
}

fn speedup(row: &Row, library: Library) -> Option<f64> {
    Some(
        row.test
            .kind
            .speedup(row.figure(library)?, row.figure(row.rival()?.0)?),
    )
}

fn mean_and_worst(rows: &[Row], library: Library) -> Option<String> {
    let all = Vec::from_iter(
        rows.iter()
            .filter_map(|row| Some((speedup(row, library)?, row.test))),
    );
    let (worst, test) = all.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
    let logs = all.iter().map(|(speedup, _)| speedup.min(MOST_CREDIT).ln());
    let mean = (logs.sum::<f64>() / all.len() as f64).exp();
    Some(format!("{mean:.2}× | {worst:.2}×, `{test}`"))
}

fn line(row: &Row) -> String {
    let mut cells = vec![format!("`{}`", row.test), row.test.kind.unit().to_owned()];
    let figures = OURS
        .into_iter()
        .chain(Library::RIVALS)
        .map(|library| row.figure(library).map(rounded));
    let speedups =
        OURS.map(|library| speedup(row, library).map(|speedup| format!("{speedup:.2}×")));
    cells.extend(figures.chain(speedups).map(Option::unwrap_or_default));
    cells.push(placement::label(row.cache_line_ns));
    format!("| {} |", cells.join(" | "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::row_of;

    #[test]
    fn the_mean_is_geometric_and_capped_and_the_worst_is_named() {
        let libraries = [Library::Tautline, Library::Ucx, Library::Libfabric];
        let rows = [
            row_of(&libraries, "shm:late:8", &[10.0, 900.0, 100.0]),
            row_of(&libraries, "shm:bw:1M", &[9.0, 16.0, 2.0]),
        ];
        assert_eq!(
            mean_and_worst(&rows, Library::Tautline).unwrap(),
            "1.50× | 0.56×, `shm:bw:1M`"
        );
    }
}
