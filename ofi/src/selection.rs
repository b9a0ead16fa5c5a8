//! Asking the engine's selection what a libfabric program can have.

use std::net::IpAddr;

use tautline::Error;
use tautline::select::{self, Caps, Inventory, PROVIDERS, Report, Request};
use tautline_abi::libfabric::*;

use crate::status::{self, Status};

const CAPS: [(u64, Caps); 7] = [
    (FI_MSG, Caps::MSG),
    (FI_TAGGED, Caps::TAGGED),
    (FI_DIRECTED_RECV, Caps::DIRECTED_RECV),
    (FI_RMA, Caps::RMA),
    (FI_ATOMIC, Caps::ATOMIC),
    (FI_LOCAL_COMM, Caps::LOCAL_COMM),
    (FI_REMOTE_COMM, Caps::REMOTE_COMM),
];

/// What endpoints of one domain are opened with.
#[derive(Clone)]
pub struct Selected {
    pub request: Request,
    /// The name of the device for other hosts, or else for this one.
    pub domain: String,
    /// Those of libfabric's capabilities that depend on the providers.
    pub caps: u64,
}

/// Chooses providers that have `caps`, on the named domain or the device with a local address.
pub fn select(caps: u64, domain: Option<&str>, local: Option<IpAddr>) -> Status<Selected> {
    let wanted = CAPS.iter().filter(|(bit, _)| caps & bit != 0);
    let required = wanted.fold(Caps::NONE, |all, (_, cap)| all | *cap);
    // FI_PROVIDER is how the user chose this plug-in.
    let mut request = Request::new().ignore_fi_provider().require(required);
    if let Some(ip) = local.filter(|ip| !ip.is_unspecified()) {
        request = request.device(&ip.to_string());
    }
    let inventory = Inventory::host();
    let usual = judge(request.clone(), &inventory);
    let selected = match domain {
        Some(name) if !usual.as_ref().is_ok_and(|usual| usual.domain == name) => {
            judge(request.device(name), &inventory)
        }
        _ => usual,
    };
    selected.map_err(|error| {
        status::of(&error);
        FI_ENODATA
    })
}

fn judge(request: Request, inventory: &Inventory) -> Result<Selected, Error> {
    let complete = request.clone().with_env()?;
    let report =
        select::select(PROVIDERS, &select::is_compiled, &complete, inventory).conclude()?;
    let device = report.remote().or(report.local());
    let offered = offered(&report);
    let caps = CAPS.iter().filter(|(_, cap)| offered.contains(*cap));
    Ok(Selected {
        request,
        domain: device
            .map(|choice| choice.device.name.clone())
            .unwrap_or_default(),
        caps: caps.fold(0, |all, (bit, _)| all | bit),
    })
}

/// An endpoint reaches what either of its providers reaches, and does what both do.
fn offered(report: &Report) -> Caps {
    let reach = Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    let choices = [report.local(), report.remote()].into_iter().flatten();
    let each = choices.map(|choice| choice.spec.offered());
    let both = each.reduce(|a, b| a.intersection(b) | (a | b).intersection(reach));
    both.unwrap_or(Caps::NONE)
}
