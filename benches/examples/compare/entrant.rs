//! Runs one library's program for one test, and checks that it measured what it was asked to.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::library::Library;
use crate::test::{Provider, Test, name};

pub struct Entrant {
    pub library: Library,
    pub test: Test,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// The folder that holds our libfabric plug-in, if the library runs over it.
    pub plug_in: Option<PathBuf>,
    pub limit_seconds: u64,
}

impl Entrant {
    /// Gives the line of JSON that the program printed.
    pub fn run(&self) -> Result<Value> {
        let mut command = self.command();
        let output = (command.output()).with_context(|| format!("cannot run {command:?}"))?;
        let text = [output.stdout, output.stderr].concat();
        let text = String::from_utf8_lossy(&text);
        let result = match output.status.success() {
            true => result(self.library, self.test, &text),
            false => Err(anyhow::anyhow!("it ended with {}", output.status)),
        };
        result.with_context(|| format!("{command:?} printed:\n{text}"))
    }

    fn command(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--verbose", "--kill-after=5"]);
        command.arg(self.limit_seconds.to_string());
        command.arg(&self.program).args(&self.arguments);
        command.env_remove("FI_PROVIDER");
        // These steer the plug-in.
        command.env("TAUTLINE_PROVIDER", name(self.test.provider));
        match self.test.provider {
            Provider::Shm => command.env_remove("TAUTLINE_DEVICE"),
            _ => command.env("TAUTLINE_DEVICE", "lo"),
        };
        if let Some(folder) = &self.plug_in {
            command.env("FI_PROVIDER_PATH", folder);
            command.env("TAUTLINE_LOG", "info");
        }
        command
    }
}

fn result(library: Library, test: Test, text: &str) -> Result<Value> {
    // UCX prints its warnings to standard output too, and MPICH its settings.
    let line = text.lines().find(|line| line.starts_with('{'));
    let result: Value = serde_json::from_str(line.context("it gave no result")?)?;
    let provider = name(test.provider);
    let carried = match library {
        Library::Tautline => result["provider"] == *provider,
        // The plug-in logs a peer's route when it first sends there.
        Library::PlugIn | Library::MpichOverPlugIn => {
            text.contains(&format!("is reached over {provider} on "))
        }
        // Their clients name the one transport that the library may use.
        _ => true,
    };
    ensure!(
        carried,
        "it does not show that {provider} carried the traffic"
    );
    let key = test.kind.key();
    let measured = result[key].as_f64().is_some_and(|figure| figure > 0.0);
    ensure!(measured, "it gave no {key}");
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test::Tests;

    #[test]
    fn a_figure_counts_only_with_proof_of_its_provider() {
        let test = "tcp:lat:8".parse::<Tests>().unwrap().0[0];
        let counts = |library, log: &str| {
            let text = format!("{log}\n{{\"latency_ns\": 9, \"provider\": \"shm\"}}");
            result(library, test, &text).is_ok()
        };
        for library in [Library::PlugIn, Library::MpichOverPlugIn] {
            assert!(counts(library, "address 1 is reached over tcp on lo"));
            assert!(!counts(library, "address 1 is reached over shm on memory"));
            assert!(!counts(library, "libfabric provider: tcp - 127.0.0.1/32"));
        }
        assert!(!counts(Library::Tautline, ""));
    }
}
