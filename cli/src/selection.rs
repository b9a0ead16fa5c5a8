//! The flags that commands share to choose providers and hosts.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use tautline::select::{self, Caps, InputError, Inventory, Profile, Request};

/// The selection flags of `info`, `bench` and `check`.
#[derive(Args, Clone)]
pub struct SelectionArgs {
    /// Providers in order of preference, or ^ and those to exclude
    #[arg(short, long, value_name = "LIST", help_heading = HEADING)]
    provider: Vec<String>,

    /// An RDMA name, a netdev name, a PCI address, an IP address or a subnet
    #[arg(short, long, help_heading = HEADING)]
    device: Option<String>,

    /// Required capabilities, such as tagged,wait_fd
    #[arg(short, long, help_heading = HEADING)]
    caps: Vec<Caps>,

    /// Capabilities that outweigh priority, and are dropped if no provider has them
    #[arg(long, value_name = "CAPS", help_heading = HEADING)]
    prefer: Vec<Caps>,

    #[arg(long, value_name = "NAME", value_parser = select::parse_profile)]
    #[arg(help = profile_help("Ask for what a kind of program needs"), help_heading = HEADING)]
    profile: Option<Profile>,

    /// Let beta providers compete without being named
    #[arg(long, help_heading = HEADING)]
    allow_beta: bool,
}

const HEADING: &str = "Selection";

impl SelectionArgs {
    /// The flags, with the environment filling in for those not given.
    pub fn request(&self) -> Result<Request, InputError> {
        let mut request = Request::new()
            .providers(&self.provider.join(","))
            .device(self.device.as_deref().unwrap_or_default())
            .require(self.caps.iter().copied().collect())
            .prefer(self.prefer.iter().copied().collect());
        if let Some(profile) = self.profile {
            request = request.profile(profile);
        }
        if self.allow_beta {
            request = request.allow_beta(true);
        }
        request.with_env()
    }
}

/// Which host a query is about.
#[derive(Args)]
pub struct HostArgs {
    /// Judge another host, from a copy of its /sys in DIR/sys
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub sysroot: Option<PathBuf>,
}

impl HostArgs {
    pub fn inventory(&self) -> Result<Inventory, InputError> {
        match &self.sysroot {
            Some(root) => Inventory::from_sysroot(root),
            None => Ok(Inventory::host()),
        }
    }
}

pub fn profile_help(purpose: &str) -> String {
    let names: Vec<_> = Profile::ALL.iter().map(|profile| profile.name).collect();
    format!("{purpose}: {}", names.join(", "))
}
