//! Builds and runs the programs that are compared.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Options;
use crate::test::{Provider, Test, name};

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Tautline,
    Ucx,
    Libfabric,
}

pub struct Contenders<'a> {
    options: &'a Options,
    clients: PathBuf,
    tautline: Option<PathBuf>,
}

impl<'a> Contenders<'a> {
    pub fn prepare(options: &'a Options) -> Result<Self> {
        let benches = Path::new(env!("CARGO_MANIFEST_DIR"));
        let clients = output(&mut Command::new(benches.join("peers/build")))?;
        let tautline = match &options.tautline {
            None if options.peers_only => None,
            None => Some(build_tautline(benches)?),
            Some(path) => Some(path.canonicalize().with_context(|| format!("{path:?}"))?),
        };
        Ok(Self {
            options,
            clients: clients.trim_end().into(),
            tautline,
        })
    }

    pub fn of(&self, test: &Test) -> Vec<Entrant> {
        let (ucx, libfabric) = match test.provider {
            Provider::Shm => (Some("sm"), "shm"),
            Provider::Tcp => (Some("tcp"), "tcp"),
            Provider::Udp => (None, "udp;ofi_rxd"),
        };
        let libfabric = self.options.libfabric.as_deref().unwrap_or(libfabric);
        let (provider, kind, size) = (name(test.provider), name(test.kind), test.size.to_string());
        let [a, b] = self.options.cpus;
        let (cpus, seconds) = (format!("{a},{b}"), self.options.seconds.to_string());
        let entrant = |library, program: PathBuf, arguments: &[&str]| Entrant {
            library,
            test: *test,
            program,
            arguments: arguments.iter().map(OsString::from).collect(),
            limit_seconds: 60 + 4 * self.options.seconds as u64,
        };
        let peer = |library, client, transport: &str| {
            let arguments = [transport, &kind, &size, &cpus, &seconds];
            entrant(library, self.clients.join(client), &arguments)
        };
        let ours = self.tautline.clone().map(|binary| {
            let flag = test.flag.map(|flag| format!("--{}", name(flag)));
            let mut arguments = vec!["bench", &kind, "--size", &size, "-p", &provider, "--json"];
            arguments.extend(["--cpus", &cpus, "--seconds", &seconds]);
            if test.provider != Provider::Shm {
                arguments.extend(["-d", "lo"]);
            }
            arguments.extend(flag.as_deref());
            entrant(Library::Tautline, binary, &arguments)
        });
        let ucx = ucx.map(|transport| peer(Library::Ucx, "ucx", transport));
        let libfabric = Some(peer(Library::Libfabric, "libfabric", libfabric));
        [ours, ucx, libfabric].into_iter().flatten().collect()
    }
}

/// One library, ready to run one test.
pub struct Entrant {
    pub library: Library,
    test: Test,
    program: PathBuf,
    arguments: Vec<OsString>,
    limit_seconds: u64,
}

impl Entrant {
    pub fn run(&self) -> Result<f64> {
        let provider = name(self.test.provider);
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--verbose", "--kill-after=5"]);
        command.arg(self.limit_seconds.to_string());
        command.arg(&self.program).args(&self.arguments);
        if self.library == Library::Libfabric {
            // These steer our plug-in, if that is the provider.
            command.env("TAUTLINE_PROVIDER", &provider);
            if self.test.provider != Provider::Shm {
                command.env("TAUTLINE_DEVICE", "lo");
            }
        }
        let text = output(&mut command)?;
        // UCX prints its warnings to standard output too.
        let line = text.lines().find(|line| line.starts_with('{'));
        let result: Value = serde_json::from_str(line.unwrap_or_default())
            .with_context(|| format!("{command:?} printed {text:?}"))?;
        ensure!(
            self.library != Library::Tautline || result["provider"] == *provider,
            "{command:?} ran on {}",
            result["provider"]
        );
        let key = self.test.kind.key();
        let figure = result[key].as_f64().filter(|figure| *figure > 0.0);
        figure.with_context(|| format!("{command:?} gave no {key} in {result}"))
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
