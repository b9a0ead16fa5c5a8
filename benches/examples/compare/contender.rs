//! Builds the programs that are compared, and enters them for tests.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Options;
use crate::entrant::Entrant;
use crate::library::Library;
use crate::page::Part;
use crate::placement::{self, Effort};
use crate::report::Row;
use crate::test::{Provider, Test, name};

/// How much to measure, where the options do not say.
#[derive(Clone, Copy)]
pub struct Pace {
    pub runs: u16,
    pub seconds: f64,
    /// After this long, one run of each entrant is enough.
    pub limit: Duration,
}

impl Pace {
    /// For one test.
    pub const THOROUGH: Self = Self {
        runs: 5,
        seconds: 0.25,
        limit: Duration::from_secs(12),
    };
    /// For one of many.
    pub const BRIEF: Self = Self {
        runs: 3,
        seconds: 0.08,
        limit: Duration::from_secs(4),
    };
}

pub struct Contenders<'a> {
    options: &'a Options,
    clients: PathBuf,
    tautline: Option<PathBuf>,
    plug_in: Option<PathBuf>,
}

impl<'a> Contenders<'a> {
    pub fn prepare(options: &'a Options) -> Result<Self> {
        let benches = Path::new(env!("CARGO_MANIFEST_DIR"));
        let mut build = Command::new(benches.join("peers/build"));
        let clients = output(build.args(Library::peers().map(Library::program)))?;
        let tautline = match &options.tautline {
            None if options.peers_only => None,
            None => Some(build_tautline(benches)?),
            Some(path) => Some(path.canonicalize().with_context(|| format!("{path:?}"))?),
        };
        let wanted = |parts: &Vec<Part>| {
            parts.is_empty()
                || parts
                    .iter()
                    .any(|part| matches!(part, Part::Workloads | Part::Mpi))
        };
        let plug_in = match &options.plug_in {
            None if options.page.as_ref().is_some_and(wanted) => Some(build_plug_in(benches)?),
            None => None,
            Some(path) => Some(path.canonicalize().with_context(|| format!("{path:?}"))?),
        };
        Ok(Self {
            options,
            clients: clients.trim_end().into(),
            tautline,
            plug_in,
        })
    }

    pub fn version(&self, peer: Library) -> Result<String> {
        let path = self.clients.join(peer.program()).with_extension("version");
        let version = fs::read_to_string(&path).with_context(|| format!("{path:?}"))?;
        Ok(version.trim().to_owned())
    }

    /// Gives a row for each test, all from one placement.
    pub fn measure(&self, tests: &[Test], libraries: &[Library], pace: Pace) -> Result<Vec<Row>> {
        let options = self.options;
        let seconds = options.seconds.unwrap_or(pace.seconds);
        let entrants: Vec<_> = (tests.iter())
            .flat_map(|test| {
                let entrant = move |library: &Library| self.entrant(*library, *test, seconds);
                libraries.iter().filter_map(entrant)
            })
            .collect();
        let as_long_as_it_takes = options.runs.is_some() || options.seconds.is_some();
        let effort = Effort {
            runs: options.runs.unwrap_or(pace.runs).into(),
            time: if as_long_as_it_takes {
                Duration::MAX
            } else {
                pace.limit
            },
            within_ns: options.within.unwrap_or(f64::INFINITY),
        };
        let probe = || placement::cache_line_ns(options.cpus);
        let run = |index: usize| entrants[index].run();
        let steady = placement::sample_in_turns(entrants.len(), effort, probe, run)?;
        let row = |test: &Test| Row {
            test: *test,
            cache_line_ns: steady.cache_line_ns,
            runs: (entrants.iter().zip(&steady.runs))
                .filter(|(entrant, _)| entrant.test == *test)
                .map(|(entrant, runs)| (entrant.library, runs.clone()))
                .collect(),
        };
        Ok(tests.iter().map(row).collect())
    }

    fn entrant(&self, library: Library, test: Test, seconds: f64) -> Option<Entrant> {
        let transport = match &self.options.libfabric {
            Some(provider) if library == Library::Libfabric => provider,
            _ => library.transport(test.provider)?,
        };
        if !library.runs(test) {
            return None;
        }
        let [a, b] = self.options.cpus;
        let (kind, size) = (name(test.kind), test.size.to_string());
        let (cpus, duration) = (format!("{a},{b}"), seconds.to_string());
        let flag = test.flag.map(|flag| format!("--{}", name(flag)));
        let (program, arguments) = if library.is_ours() {
            let mut arguments = vec!["bench", &kind, "--size", &size, "-p", transport, "--json"];
            arguments.extend(["--cpus", &cpus, "--seconds", &duration]);
            if test.provider != Provider::Shm {
                arguments.extend(["-d", "lo"]);
            }
            arguments.extend(flag.as_deref());
            (self.tautline.clone()?, arguments)
        } else {
            let mut arguments = vec![transport, &kind, &size, &cpus, &duration];
            arguments.extend(flag.as_deref().filter(|_| test.kind.is_one_sided()));
            (self.clients.join(library.program()), arguments)
        };
        Some(Entrant {
            library,
            test,
            program,
            arguments: arguments.into_iter().map(String::from).collect(),
            plug_in: self.plug_in.clone().filter(|_| library.is_over_plug_in()),
            limit_seconds: 60 + 4 * seconds as u64,
        })
    }
}

fn build_tautline(inside_workspace: &Path) -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(inside_workspace);
    cargo.args(["build", "--release", "--workspace", "--bin", "tautline"]);
    output(cargo.arg("--message-format=json-render-diagnostics"))?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no binary")
}

/// Installs it beside this program, and gives the folder.
fn build_plug_in(benches: &Path) -> Result<PathBuf> {
    let folder = env::current_exe()?.with_file_name("plug-in");
    output(Command::new(benches.join("../ofi/install")).arg(&folder))?;
    Ok(folder)
}

fn output(command: &mut Command) -> Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {command:?}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(
        output.status.success(),
        "{command:?} ended with {}\n{text}",
        output.status
    );
    Ok(text.into_owned())
}
