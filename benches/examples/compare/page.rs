//! Rewrites the parts of `docs/performance.md` that lie between markers, and their charts.

use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::contender::{Contenders, Pace};
use crate::library::Library;
use crate::report::{self, Row};
use crate::test::{Test, Tests, name, short_size};
use crate::{chart, mpi, placement, workloads};

/// How far behind a rival a size may be without being named.
const MARGIN: f64 = 0.05;

const SWEEP: Pace = Pace {
    runs: 3,
    seconds: 0.06,
    limit: Duration::from_secs(70),
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    Workloads,
    Goals,
    ShmLatency,
    ShmBandwidth,
    TcpLatency,
    TcpBandwidth,
    Tail,
    Mpi,
}

/// Measures the parts, or all if none is given. Each is saved as soon as it is done.
pub fn rewrite(parts: &[Part], contenders: &Contenders) -> Result<()> {
    let all = Part::value_variants();
    let parts = if parts.is_empty() { all } else { parts };
    let (page, machine) = (read_page()?, machine(contenders)?);
    let stated = page[block(&page, "machine")?].trim();
    for part in all {
        let part_name = name(*part);
        let empty = page[block(&page, &part_name)?].trim().is_empty();
        ensure!(
            empty || stated == machine || parts.contains(part),
            "{part_name} was measured on another machine or with other versions: \
             redo it too, or give --page alone"
        );
    }
    if stated != machine {
        // A run that stops half way must leave no old figure under the new machine.
        all.iter().try_for_each(|part| save(&name(*part), ""))?;
        save("machine", &machine)?;
    }
    for &part in parts {
        let (part_name, start) = (name(part), Instant::now());
        let text =
            measure(part, contenders).with_context(|| format!("cannot measure {part_name}"))?;
        save(&part_name, &text)?;
        let seconds = start.elapsed().as_secs();
        writeln!(io::stdout(), "{part_name} took {seconds} s:\n{text}\n")?;
    }
    Ok(())
}

fn measure(part: Part, contenders: &Contenders) -> Result<String> {
    let tests = |text: &str| text.parse::<Tests>().map(|tests| tests.0);
    let (text, title, extra) = match part {
        Part::Goals => return goals(&[tests("shm")?, tests("tcp")?].concat(), contenders),
        Part::Workloads => return workloads::tables(contenders),
        Part::Mpi => return mpi::table(contenders),
        Part::ShmLatency => (
            "shm:lat",
            "Shared memory: latency",
            Some(Library::Iceoryx2InPlace),
        ),
        Part::ShmBandwidth => ("shm:bw", "Shared memory: bandwidth", None),
        Part::TcpLatency => ("tcp:lat", "TCP on loopback: latency", None),
        Part::TcpBandwidth => ("tcp:bw", "TCP on loopback: bandwidth", None),
        Part::Tail => (
            "shm:feed:64",
            "Shared memory: latency of 64 B at 40,000 a second",
            None,
        ),
    };
    let libraries = Vec::from_iter(Library::COLUMNS.into_iter().chain(extra));
    let pace = if part == Part::Tail {
        Pace::THOROUGH
    } else {
        SWEEP
    };
    let rows = contenders.measure(&tests(text)?, &libraries, pace)?;
    let counts = rows
        .iter()
        .flat_map(|row| &row.runs)
        .map(|(_, runs)| runs.len());
    let conditions = format!(
        "Placement: {}. Runs a figure: {}.",
        placement::label(rows[0].cache_line_ns),
        counts.min().unwrap_or(0)
    );
    let (svg, remark) = if part == Part::Tail {
        (chart::tail(title, &conditions, &rows[0])?, String::new())
    } else {
        for row in &rows {
            writeln!(io::stdout(), "{}", row.markdown())?;
        }
        (chart::by_size(title, &conditions, &rows)?, behind(&rows))
    };
    let file = format!("performance/{}.svg", name(part));
    fs::create_dir_all(docs("performance"))?;
    fs::write(docs(&file), svg).with_context(|| format!("cannot write docs/{file}"))?;
    Ok(format!("![{title}. {conditions}]({file})\n\n{remark}"))
}

fn goals(tests: &[Test], contenders: &Contenders) -> Result<String> {
    let mut lines = vec![report::heading()];
    for test in tests {
        let rows = contenders.measure(&[*test], &Library::COLUMNS, Pace::THOROUGH)?;
        lines.extend(rows.iter().map(Row::markdown));
    }
    Ok(lines.join("\n"))
}

/// Names the sizes at which UCX or libfabric is ahead by more than the margin.
fn behind(rows: &[Row]) -> String {
    let lag = |row: &Row| {
        let (rival, ratio) = row.rival()?;
        let lag = if row.test.kind.is_time() {
            ratio - 1.0
        } else {
            1.0 - ratio
        };
        let (size, rival) = (short_size(row.test.size), rival.title());
        (lag > MARGIN).then(|| format!("{size} ({:.0}%, {rival})", 100.0 * lag))
    };
    let sizes = Vec::from_iter(rows.iter().filter_map(lag));
    let claim = format!("more than {:.0}% behind UCX or libfabric", 100.0 * MARGIN);
    match sizes.is_empty() {
        true => format!("At no size is Tautline {claim}."),
        false => format!("Tautline is {claim} at {}.", sizes.join(", ")),
    }
}

fn machine(contenders: &Contenders) -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let field = |key: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        Some(fields.find(|field| field.0.trim() == key)?.1.trim())
    };
    let mut cpu = field("model name")
        .unwrap_or(std::env::consts::ARCH)
        .to_owned();
    if let (Some(family), Some(model)) = (field("cpu family"), field("model")) {
        cpu += &format!(" (family {family}, model {model})");
    }
    if field("flags").is_some_and(|flags| flags.contains("hypervisor")) {
        cpu += " in a virtual machine";
    }
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let version = |peer: Library| Ok(format!("{} {}", peer.title(), contenders.version(peer)?));
    let peers = Library::peers().map(version).collect::<Result<Vec<_>>>()?;
    let (kernel, peers) = (kernel.trim(), peers.join(", "));
    Ok(format!(
        "Measured on {cpu}, under Linux {kernel},\nbeside {peers}."
    ))
}

fn docs(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../docs")
        .join(file)
}

fn read_page() -> Result<String> {
    fs::read_to_string(docs("performance.md")).context("cannot read docs/performance.md")
}

/// Reads the page again, as its prose may have been edited meanwhile.
fn save(name: &str, text: &str) -> Result<()> {
    let page = replaced(read_page()?, name, text)?;
    fs::write(docs("performance.md"), page).context("cannot write docs/performance.md")
}

fn replaced(mut page: String, name: &str, text: &str) -> Result<String> {
    page.replace_range(block(&page, name)?, &format!("\n\n{}\n\n", text.trim()));
    Ok(page)
}

fn block(page: &str, name: &str) -> Result<Range<usize>> {
    let (begin, end) = (
        format!("<!-- begin {name} -->"),
        format!("<!-- end {name} -->"),
    );
    let find = || {
        let start = page.find(&begin)? + begin.len();
        Some(start..start + page[start..].find(&end)?)
    };
    find().with_context(|| format!("docs/performance.md needs a line {begin} and then {end}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::row;

    #[test]
    fn only_the_text_between_the_markers_changes() {
        let page = "above\n<!-- begin tail -->\nold\n<!-- end tail -->\nbelow";
        assert_eq!(
            replaced(page.into(), "tail", "new").unwrap(),
            "above\n<!-- begin tail -->\n\nnew\n\n<!-- end tail -->\nbelow"
        );
        assert!(replaced(page.into(), "goals", "new").is_err());
    }

    #[test]
    fn the_page_has_every_marker() {
        let page = read_page().unwrap();
        let parts = Part::value_variants().iter().copied().map(name);
        for part in parts.chain(["machine".into()]) {
            block(&page, &part).unwrap();
        }
    }

    #[test]
    fn sizes_past_the_margin_are_named() {
        let close = || row("shm:lat:8", &[104.0, 100.0, 300.0, 10.0]);
        assert!(behind(&[close()]).starts_with("At no size"));
        let rows = [
            close(),
            row("shm:lat:4K", &[110.0, 300.0, 100.0]),
            row("shm:bw:64K", &[20.0, 10.0, 5.0]),
            row("shm:bw:1M", &[8.0, 10.0, 5.0]),
        ];
        assert!(behind(&rows).ends_with(" at 4K (10%, libfabric), 1M (20%, UCX)."));
    }
}
