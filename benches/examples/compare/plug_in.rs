//! The table that sets our libfabric plug-in beside libfabric's own providers.

use anyhow::{Context, Result};

use crate::contender::{Contenders, Pace};
use crate::library::Library;
use crate::placement;
use crate::report::{self, Row, rounded};
use crate::test::Tests;

/// One client, over the plug-in and over libfabric's own provider.
type Pair = [Library; 2];

const DIRECT: Pair = [Library::PlugIn, Library::Libfabric];
const MPI: Pair = [Library::MpichOverPlugIn, Library::MpichOverLibfabric];

/// A goal is the plug-in's figure over that of libfabric's own provider.
const ROWS: [(&str, Pair, Option<f64>); 7] = [
    ("shm:lat:8", DIRECT, Some(0.6)),
    ("shm:rate:8", DIRECT, Some(2.0)),
    ("shm:bw:64K", DIRECT, Some(1.0)),
    ("shm:bw:1M", DIRECT, Some(1.0)),
    ("tcp:lat:8", DIRECT, Some(0.9)),
    ("shm:lat:8", MPI, None),
    ("tcp:lat:8", MPI, None),
];

const HEADING: &str = "\
| Test | Client | Unit | Plug-in | Own provider | Ratio | Goal | Placement |
|---|---|---|--:|--:|--:|---|---|";

pub fn table(contenders: &Contenders) -> Result<String> {
    let mut lines = vec![HEADING.to_owned()];
    for (test, pair, goal) in ROWS {
        for row in contenders.measure(&test.parse::<Tests>()?.0, &pair, Pace::THOROUGH)? {
            lines.push(line(&row, pair, goal).with_context(|| format!("{test} lacks a figure"))?);
        }
    }
    Ok(lines.join("\n"))
}

fn line(row: &Row, [plug_in, own]: Pair, goal: Option<f64>) -> Option<String> {
    let (ours, theirs) = (row.figure(plug_in)?, row.figure(own)?);
    let (kind, ratio) = (row.test.kind, ours / theirs);
    let cells = [
        format!("`{}`", row.test),
        own.title().to_owned(),
        kind.unit().to_owned(),
        rounded(ours),
        rounded(theirs),
        format!("{ratio:.2}×"),
        goal.map(|goal| report::verdict(kind, Some(ratio), goal))
            .unwrap_or_default(),
        placement::label(row.cache_line_ns),
    ];
    Some(format!("| {} |", cells.join(" | ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::row_of;

    #[test]
    fn the_ratio_is_to_libfabrics_own_provider() {
        let rate = row_of(&DIRECT, "shm:rate:8", &[15.0, 10.0]);
        assert_eq!(
            line(&rate, DIRECT, Some(2.0)).unwrap(),
            "| `shm:rate:8` | libfabric | M/s | 15.0 | 10.0 | 1.50× | ≥ 2×, **missed** | near, 40 ns |"
        );
        let mpi = row_of(&MPI, "tcp:lat:8", &[400.0, 500.0]);
        assert_eq!(
            line(&mpi, MPI, None).unwrap(),
            "| `tcp:lat:8` | MPICH | ns | 400 | 500 | 0.80× |  | near, 40 ns |"
        );
    }
}
