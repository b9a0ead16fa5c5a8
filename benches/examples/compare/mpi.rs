//! The table that sets MPICH over our plug-in beside MPICH's own shared memory.

use anyhow::{Context, Result};

use crate::contender::{Contenders, Pace};
use crate::library::Library;
use crate::placement;
use crate::report::{Row, rounded};
use crate::test::Tests;

const TESTS: [&str; 6] = [
    "shm:lat:8",
    "shm:lat:4K",
    "shm:rate:8",
    "shm:halo:8",
    "shm:bw:4K",
    "shm:bw:1M",
];
const PAIR: [Library; 2] = [Library::MpichOverPlugIn, Library::Mpich];
const HEADING: &str = "\
| Test | Unit | Over the plug-in | Its own shared memory | Speed-up | Placement |
|---|---|--:|--:|--:|---|";

pub fn table(contenders: &Contenders) -> Result<String> {
    let mut lines = vec![HEADING.to_owned()];
    for test in TESTS {
        for row in contenders.measure(&test.parse::<Tests>()?.0, &PAIR, Pace::BRIEF)? {
            lines.push(line(&row).with_context(|| format!("{test} lacks a figure"))?);
        }
    }
    Ok(lines.join("\n"))
}

fn line(row: &Row) -> Option<String> {
    let (kind, ours, theirs) = (row.test.kind, row.figure(PAIR[0])?, row.figure(PAIR[1])?);
    let cells = [
        format!("`{}`", row.test),
        kind.unit().to_owned(),
        rounded(ours),
        rounded(theirs),
        format!("{:.2}×", kind.speedup(ours, theirs)),
        placement::label(row.cache_line_ns),
    ];
    Some(format!("| {} |", cells.join(" | ")))
}
