//! What selection decided, and why.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use tautline_transport::{Caps, Device, Fabric, Spec};

use super::spelling::printable;

/// A provider and the device to open it on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The provider.
    pub spec: Spec,
    /// Its device.
    pub device: Device,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} on {}",
            self.spec.name,
            printable(self.device.to_string())
        )
    }
}

/// What became of a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It serves peers on this host, on others, or both.
    Selected,
    /// It serves the peers that lack the selected provider.
    Fallback,
    /// It could serve, but is not used.
    Usable,
    /// The provider list rules it out.
    Excluded,
    /// It lacks a required capability or limit.
    Lacking,
    /// The host has no device for it.
    NoDevice,
    /// It was left out of this build.
    NotBuilt,
    /// Its device is there, and cannot carry traffic.
    Unusable,
    /// It could serve, but is beta, and neither named nor allowed.
    Beta,
    /// Opening it failed.
    Failed,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Selected => "selected",
            Self::Fallback => "fallback",
            Self::Usable => "usable",
            Self::Excluded => "excluded",
            Self::Lacking => "lacking",
            Self::NoDevice => "no-device",
            Self::NotBuilt => "not-built",
            Self::Unusable => "unusable",
            Self::Beta => "beta",
            Self::Failed => "failed",
        })
    }
}

/// One provider, as selection judged it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Candidate {
    /// The provider.
    pub spec: Spec,
    /// The best device for it, if one was looked for and found.
    pub device: Option<Device>,
    /// What it offers on that device.
    pub caps: Caps,
    /// What it does without the engine's help, as far as opening it has shown.
    pub native: Caps,
    /// What became of it.
    pub verdict: Verdict,
    /// Why.
    pub reason: String,
}

/// One port or network interface, as selection judged it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Adapter {
    /// The kernel's name for the device.
    pub name: String,
    /// The port number, on an RDMA device.
    pub port: Option<u8>,
    /// The network that it is attached to.
    pub fabric: Fabric,
    /// What became of it.
    pub verdict: Verdict,
    /// Why.
    pub reason: String,
}

/// The outcome of selection. `Display` prints the whole explanation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub(super) local: Option<Choice>,
    pub(super) remote: Option<Choice>,
    pub(super) fallback: Option<Choice>,
    pub(super) dropped: Caps,
    pub(super) candidates: Vec<Candidate>,
    pub(super) adapters: Vec<Adapter>,
    pub(super) warnings: Vec<String>,
    pub(super) failure: Option<String>,
}

impl Report {
    /// What serves peers on this host. Without shared memory it is the network provider.
    pub fn local(&self) -> Option<&Choice> {
        self.local.as_ref()
    }

    /// What serves peers on other hosts.
    pub fn remote(&self) -> Option<&Choice> {
        self.remote.as_ref()
    }

    /// What serves peers that lack the remote provider. It is never that provider itself.
    pub fn fallback(&self) -> Option<&Choice> {
        self.fallback.as_ref()
    }

    /// The preferred capabilities that the local or the remote provider lacks.
    pub fn dropped(&self) -> Caps {
        self.dropped
    }

    /// Every provider of the table, in order of preference.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// Every adapter of the host, and each virtual interface that could carry traffic.
    pub fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    /// What the user should hear of even though selection succeeded, such as a slower path.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Why the request cannot be met. Nothing is chosen then.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Logs the verdicts and warnings, and makes an error of a failure. A process hears each
    /// warning once, however many endpoints it opens.
    ///
    /// # Errors
    ///
    /// If there is a [failure](Self::failure).
    pub fn conclude(self) -> Result<Self, NoProvider> {
        static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        for warning in &self.warnings {
            let is_new =
                (GIVEN.lock().unwrap_or_else(PoisonError::into_inner)).insert(warning.clone());
            if is_new {
                tracing::warn!("{warning}");
            }
        }
        let considered = self.candidates.iter();
        for c in considered.filter(|c| c.verdict != Verdict::Excluded) {
            tracing::debug!("{}: {}: {}", c.spec.name, c.verdict, c.reason);
        }
        for (role, choice) in self.roles() {
            if let Some(choice) = choice {
                tracing::info!("{role}: {choice}");
            }
        }
        match self.failure {
            Some(_) => Err(NoProvider(Box::new(self))),
            None => Ok(self),
        }
    }

    /// Notes that the fallback's entry is left out of the address.
    pub(crate) fn crowd_out_fallback(&mut self, is_kept: bool) {
        self.fallback.take_if(|_| !is_kept);
        for candidate in self
            .candidates
            .iter_mut()
            .filter(|c| c.verdict == Verdict::Fallback)
        {
            if is_kept {
                candidate.reason +=
                    "; the address has no room for it, so peers learn of it on contact";
            } else {
                (candidate.verdict, candidate.reason) = (
                    Verdict::Usable,
                    "the address has no room for it as a fallback".into(),
                );
            }
        }
    }

    /// The candidates as a table, one line each.
    pub fn candidate_table(&self) -> String {
        let row = |c: &Candidate| {
            let device = c.device.as_ref().map_or("-".into(), Device::to_string);
            [
                c.spec.name.into(),
                printable(device),
                c.verdict.to_string(),
                c.reason.clone(),
            ]
        };
        table(
            ["PROVIDER", "DEVICE", "VERDICT", "REASON"],
            self.candidates.iter().map(row),
        )
    }

    fn adapter_table(&self) -> String {
        let row = |it: &Adapter| {
            let port = it.port.map_or(String::new(), |port| format!(":{port}"));
            [
                printable(&it.name) + &port,
                it.fabric.to_string(),
                it.verdict.to_string(),
                it.reason.clone(),
            ]
        };
        table(
            ["ADAPTER", "FABRIC", "VERDICT", "REASON"],
            self.adapters.iter().map(row),
        )
    }

    fn roles(&self) -> [(&'static str, Option<&Choice>); 3] {
        [
            ("local", self.local()),
            ("remote", self.remote()),
            ("fallback", self.fallback()),
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(failure) = &self.failure {
            write!(f, "{failure}")?;
            return match self.candidates[..] {
                [] => Ok(()),
                _ => write!(f, "\n\n{}", self.candidate_table()),
            };
        }
        for (role, choice) in self.roles() {
            let label = format!("{role}:");
            match choice {
                Some(choice) => writeln!(f, "{label:10}{choice}")?,
                None if role == "fallback" => {}
                None => writeln!(f, "{label:10}none")?,
            }
        }
        if !self.dropped.is_empty() {
            writeln!(f, "dropped:  {} (preferred, not available)", self.dropped)?;
        }
        write!(f, "\n{}", self.candidate_table())?;
        match self.adapters[..] {
            [] => Ok(()),
            _ => write!(f, "\n\n{}", self.adapter_table()),
        }
    }
}

fn table(header: [&str; 4], rows: impl Iterator<Item = [String; 4]>) -> String {
    let rows = Vec::from_iter([header.map(String::from)].into_iter().chain(rows));
    let [a, b, c] = [0, 1, 2].map(|i| rows.iter().map(|row| row[i].len()).max().unwrap_or(0));
    let line = |[name, device, verdict, reason]: &[String; 4]| {
        format!("{name:a$}  {device:b$}  {verdict:c$}  {reason}")
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// No provider meets the request. `Display` prints the cause and every candidate's verdict.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NoProvider(Box<Report>);

impl NoProvider {
    /// The cause, and every candidate's verdict.
    pub fn report(&self) -> &Report {
        &self.0
    }
}

// Returning an error from `main`, or unwrapping it, prints `Debug`.
impl fmt::Debug for NoProvider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
