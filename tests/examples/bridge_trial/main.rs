//! Tries the bridge over one of libfabric's providers, for the `bridge` lab suite.
//!
//! Usage: `bridge_trial PROVIDER TRIAL [COMMAND...]`. Peers are copies of this program, started
//! through COMMAND, which may put them on another host. With `READS` set, `tcp` and `shm` read by
//! RMA, and with `WRITES` too they also write.

mod conformance;
mod floods;
mod notes;
mod peer;
mod speed;
mod trials;
mod writes;

mod tcp {
    tautline_hw::provider!(path = "lab/bridge/tcp.toml");
}
mod shm {
    tautline_hw::provider!(path = "lab/bridge/shm.toml");
}

use std::time::Duration;

use tautline::Config;
use tautline::providers::bridge::{Bridge, KnownProviders, SafeReads};
use tautline_transport::{PROVIDERS, Spec};

type Endpoint = tautline::Endpoint<Bridge<AnySpec>>;
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Lets the test specs read by RMA.
struct AnySpec;

// SAFETY: the trials that free memory under an operation run with neither variable.
unsafe impl SafeReads for AnySpec {
    fn allows(provider: &str) -> bool {
        let is_ours = matches!(provider, "tcp" | "shm") && std::env::var_os("READS").is_some();
        is_ours || KnownProviders::allows(provider)
    }

    fn closes_at_once(provider: &str) -> bool {
        std::env::var_os("WRITES").is_some() || KnownProviders::closes_at_once(provider)
    }
}

struct Trial {
    spec: &'static Spec,
    config: Config,
    launcher: Vec<String>,
}

impl Trial {
    fn open(&self) -> Result<Endpoint> {
        Ok(self.config.open_as(self.spec)?)
    }
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [provider, name, rest @ ..] = &arguments[..] else {
        return Err("usage: bridge_trial PROVIDER TRIAL [COMMAND...]".into());
    };
    let mut specs = [&tcp::SPEC, &shm::SPEC].into_iter().chain(PROVIDERS);
    let trial = Trial {
        spec: specs
            .find(|spec| spec.name == provider)
            .ok_or("no such spec")?,
        config: Config::new().timeout(Duration::from_secs(30)),
        launcher: rest.to_vec(),
    };
    match name.as_str() {
        "conformance" | "quick-conformance" => trial.conformance(name),
        "kills" => trial.kills(),
        "exit" => trial.exit(),
        "silence" => trial.silence(),
        "reads" => trial.reads(),
        "writes" => trial.writes(),
        "reopens" => trial.reopens(),
        "bodies" => trial.bodies(),
        "notes" => trial.notes(),
        "strangers" => trial.strangers(),
        "stranger" => trial.stranger(),
        "speed" => trial.speed(),
        "follow" => trial.follow(rest.first().ok_or("no address")?.parse()?),
        "host" => trial.host(rest.first().ok_or("no address")?.parse()?),
        "returns" => trial.returns(),
        "unvouched" => trial.unvouched(),
        "revokes" => trial.revokes(),
        "floods" => trial.floods(),
        "reconnects" => trial.reconnects(),
        "signals" => trial.signals(),
        role => trial.serve(role, rest.first().ok_or("no such trial")?.parse()?),
    }
}
