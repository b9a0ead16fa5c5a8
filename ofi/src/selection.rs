//! Asking the engine's selection what a libfabric program can have.

use std::net::{IpAddr, Ipv4Addr};

use tautline::Error;
use tautline::select::{self, Caps, Choice, Inventory, PROVIDERS, Port, Report, Request, variable};
use tautline_abi::libfabric::*;

use crate::status::{self, Status};

const CAPS: [(u64, Caps); 8] = [
    (FI_HMEM, Caps::HMEM),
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
    /// That device, unless it is memory.
    pub port: Option<Port>,
    /// Those of libfabric's capabilities that depend on the providers.
    pub caps: u64,
    /// An address at which the hosts that it reaches can dial this one.
    pub ip: Ipv4Addr,
    provider: &'static str,
}

/// Chooses providers that have `caps`, on the named domain or the device with a local address.
pub fn select(caps: u64, domain: Option<&str>, local: Option<IpAddr>) -> Status<Selected> {
    select_on(&Inventory::host(), caps, domain, local)
}

fn select_on(
    inventory: &Inventory,
    caps: u64,
    domain: Option<&str>,
    local: Option<IpAddr>,
) -> Status<Selected> {
    let wanted = CAPS.iter().filter(|(bit, _)| caps & bit != 0);
    let required = wanted.fold(Caps::NONE, |all, (_, cap)| all | *cap);
    // FI_PROVIDER is how the user chose this plug-in.
    let mut request = Request::new().ignore_fi_provider().require(required);
    if let Some(ip) = local.filter(|ip| !ip.is_unspecified()) {
        request = request.device(&ip.to_string());
    }
    let decide = |request: Request| {
        let report = judge(&request, inventory)?.conclude()?;
        Ok::<_, Error>(Selected::new(request, &report, inventory))
    };
    let selected = match (decide(request.clone()), domain) {
        (Ok(usual), Some(name)) if usual.domain == name => Ok(usual),
        (_, Some(name)) => decide(request.device(name)),
        (usual, None) => usual,
    };
    selected.map_err(|error| {
        status::of(&error);
        FI_ENODATA
    })
}

/// As [`select`], followed by a domain for each other NIC that would serve as well.
///
/// Programs spread their ranks over all that are listed, so a management network must not be.
pub fn domains(caps: u64, domain: Option<&str>, local: Option<IpAddr>) -> Status<Vec<Selected>> {
    let inventory = Inventory::host();
    let best = select_on(&inventory, caps, domain, local)?;
    let (Some(first), None, None) = (&best.port, domain, local.filter(|ip| !ip.is_unspecified()))
    else {
        return Ok(vec![best]);
    };
    let allowed = inventory.ports_named(&variable("TAUTLINE_DEVICE").unwrap_or_default());
    let kind = |port: &Port| (port.fabric, port.backing, port.rate_mbps);
    let is_alike = |port: &&Port| *port != first && kind(port) == kind(first);
    let others = allowed.unwrap_or_default().into_iter().filter(is_alike);
    let others = others.filter_map(|port| {
        let request = best.request.clone().device(&domain_name(port, &inventory));
        let report = judge(&request, &inventory).ok()?;
        let other = Selected::new(request, &report, &inventory);
        (other.provider == best.provider && other.port.as_ref() == Some(port)).then_some(other)
    });
    Ok([best.clone()].into_iter().chain(others).collect())
}

fn judge(request: &Request, inventory: &Inventory) -> Result<Report, Error> {
    let complete = request.clone().with_env()?;
    Ok(select::select(
        PROVIDERS,
        &select::is_compiled,
        &complete,
        inventory,
    ))
}

impl Selected {
    fn new(request: Request, report: &Report, inventory: &Inventory) -> Self {
        let choice = report.remote().or(report.local());
        let device = choice
            .map(|choice| choice.device.clone())
            .unwrap_or_default();
        let mut ports = inventory.ports().iter();
        let port = ports.find(|port| (&port.name, port.number) == (&device.name, device.port));
        let offered = offered(report);
        let caps = CAPS.iter().filter(|(_, cap)| offered.contains(*cap));
        // A fabric need not carry IP.
        let routed = inventory
            .ports()
            .iter()
            .filter(|it| it.default_route && port.is_some());
        let mut addresses = (device.addresses.iter()).chain(routed.flat_map(|it| &it.addresses));
        let ip = addresses.find_map(|ip| match ip {
            IpAddr::V4(ip) => Some(*ip),
            IpAddr::V6(_) => None,
        });
        Self {
            request,
            ip: ip.unwrap_or(Ipv4Addr::LOCALHOST),
            domain: port.map_or(device.name, |port| domain_name(port, inventory)),
            port: port.cloned(),
            caps: caps.fold(0, |all, (bit, _)| all | bit),
            provider: choice.map_or("", |choice| choice.spec.name),
        }
    }
}

/// The device's name, and the port's number if the device has several that work.
fn domain_name(port: &Port, inventory: &Inventory) -> String {
    let siblings = inventory.ports().iter();
    let siblings = siblings.filter(|other| other.name == port.name && other.fault.is_none());
    match port.number {
        Some(number) if siblings.count() > 1 => format!("{}:{number}", port.name),
        _ => port.name.clone(),
    }
}

/// An endpoint reaches what either of its providers reaches, and does what both do.
fn offered(report: &Report) -> Caps {
    let reach = Caps::LOCAL_COMM | Caps::REMOTE_COMM;
    let choices = [report.local(), report.remote()].into_iter().flatten();
    let found = |choice: &Choice| {
        report
            .candidates()
            .iter()
            .find(|it| it.spec.name == choice.spec.name)
    };
    let gpu = |choice| found(choice).map_or(Caps::NONE, |it| it.caps.intersection(Caps::HMEM));
    let each = choices.map(|choice| choice.spec.offered() | gpu(choice));
    let both = each.reduce(|a, b| a.intersection(b) | (a | b).intersection(reach));
    both.unwrap_or(Caps::NONE)
}
