//! Narrows a request to the one provider that is to carry a pair's traffic.

use std::{fmt, fs};

use anyhow::Result;
use serde::Serialize;
use tautline::select::{self, Report, Request};
use tautline::{Config, Registry, Route};

use super::{Pair, Partner};
use crate::host::Host;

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
        let host = Host::new::<R>();
        let mut request = host.for_a_test(request, self.shares_host()?);
        let local = match self.partner {
            Partner::Dialled(_, local) => Some(local),
            _ => None,
        };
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
            endpoint.send(peer, 0, &[])?;
            endpoint.recv(0, &mut [])?;
            // Each side may have had its first answer over another.
            let (order, used) = (
                names(endpoint.report()),
                self.gather(endpoint.route(peer)?.provider.to_owned())?,
            );
            let last = order.iter().rfind(|name| used.contains(name));
            config = config.providers(last.map_or("", String::as_str));
            // Both messages have arrived, so nothing is lost if the peer closes first.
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
