//! Narrows a request to the one provider that is to carry a pair's traffic.

use std::net::IpAddr;
use std::{fmt, fs};

use anyhow::Result;
use serde::Serialize;
use tautline::select::{self, Caps, Inventory, Report, Request, Spec, Verdict};
use tautline::{Config, Registry, Route, is_compiled};

use super::{Pair, Partner};

/// What really carried the traffic.
#[derive(Serialize)]
pub struct Carrier {
    provider: &'static str,
    device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u32>,
    #[serde(skip_serializing_if = "str::is_empty")]
    mode: &'static str,
}

impl Carrier {
    pub fn new(route: &Route, report: &Report) -> Self {
        let choice = roles(report).find(|choice| choice.device.name == route.device);
        Self {
            provider: route.provider,
            device: route.device.clone(),
            port: choice.and_then(|choice| choice.device.port).map(u32::from),
            mode: route.mode,
        }
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.provider, self.device)?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        match self.mode {
            "" => Ok(()),
            mode => write!(f, " ({mode})"),
        }
    }
}

impl Pair {
    /// Settings that open one provider: the one that the request means, and the peer has too.
    pub fn configure<R: Registry>(&mut self, request: Request) -> Result<Config> {
        let wants_network = request.wants(Caps::REMOTE_COMM)
            || (request.names_device() && !request.names_providers());
        let mut request = request.loopback_only(self.shares_host()?);
        let local = match self.partner {
            Partner::Dialled(_, local) => Some(local),
            _ => None,
        };
        let host = Host {
            inventory: Inventory::host(),
            specs: R::SPECS,
            is_compiled: is_compiled::<R>,
        };
        if wants_network {
            request = host.network_only(request);
        }
        let leaders = self.agree(names(&host.judge(&host.on_device_of(local, &request))))?;
        if local.is_some() && !self.leads && !request.names_providers() {
            request = request.providers(&leaders.join(","));
        }
        let request = host.on_device_of(local, &request);
        let report = host.judge(&request).conclude();
        let has_choice = names(&report.map_err(tautline::Error::from)?).len() > 1;
        let mut config = Config::new().request(request).timeout(self.timeout);
        if self.gather(has_choice)?.contains(&true) {
            // Only opening shows which providers work, and which of them reach the peer.
            let mut endpoint = config.open_in::<R>()?;
            let peer = endpoint.peer(&self.swap_addresses(endpoint.address())?)?;
            config = config.providers(endpoint.route(peer)?.provider);
            self.gather(())?;
            // It has sent nothing, so nothing is lost if the peer closes first.
            endpoint.set_timeout(Some(std::time::Duration::ZERO));
            let _ = endpoint.close();
        }
        Ok(config)
    }

    fn shares_host(&mut self) -> Result<bool> {
        Ok(match self.partner {
            Partner::Own(..) => true,
            Partner::Dialled(_, local) => local.is_loopback(),
            Partner::Rank(_) => {
                let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
                let host = boot.zip(fs::read_link("/proc/self/ns/net").ok());
                self.swap(host.clone())? == host && host.is_some()
            }
        })
    }
}

fn roles(report: &Report) -> impl Iterator<Item = &select::Choice> {
    let roles = [report.local(), report.remote(), report.fallback()];
    roles.into_iter().flatten()
}

/// The providers that an endpoint would hold.
fn names(report: &Report) -> Vec<String> {
    let mut names = Vec::new();
    for name in roles(report).map(|choice| choice.spec.name.to_owned()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

struct Host {
    inventory: Inventory,
    specs: &'static [Spec],
    is_compiled: fn(&Spec) -> bool,
}

impl Host {
    fn judge(&self, request: &Request) -> Report {
        select::select(self.specs, &self.is_compiled, request, &self.inventory)
    }

    /// Leaves out shared memory, which would otherwise serve any peer on this host.
    fn network_only(&self, request: Request) -> Request {
        let report = self.judge(&request);
        let usable = report.candidates().iter().filter(|candidate| {
            use Verdict::{Fallback, Selected, Usable};
            matches!(candidate.verdict, Selected | Fallback | Usable)
                && candidate.caps.contains(Caps::REMOTE_COMM)
        });
        let names: Vec<_> = usable.map(|candidate| candidate.spec.name).collect();
        match report.failure() {
            None => request.providers(&names.join(",")),
            Some(_) => request,
        }
    }

    /// Takes the device that has an address, unless one is named or that would cost a better
    /// provider, as when two hosts with RDMA meet over their management network.
    fn on_device_of(&self, address: Option<IpAddr>, request: &Request) -> Request {
        let Some(address) = address.filter(|_| !request.names_device()) else {
            return request.clone();
        };
        let named = request.clone().device(&address.to_string());
        let provider = |request| self.judge(request).remote().map(|choice| choice.spec.name);
        match (provider(request), provider(&named)) {
            (best, Some(there)) if best.is_none_or(|best| best == there) => named,
            _ => request.clone(),
        }
    }
}
