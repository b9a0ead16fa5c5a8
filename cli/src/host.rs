//! Fits a request to this host's providers and devices, without opening any.

use std::net::IpAddr;

use tautline::select::{self, Caps, Inventory, Report, Request, Spec, Verdict};
use tautline::{Registry, is_compiled};

pub struct Host {
    inventory: Inventory,
    specs: &'static [Spec],
    is_compiled: fn(&Spec) -> bool,
}

impl Host {
    pub fn new<R: Registry>() -> Self {
        Self {
            inventory: Inventory::host(),
            specs: R::SPECS,
            is_compiled: is_compiled::<R>,
        }
    }

    /// What a request means to a command that tests a link. Whoever names only a device wants
    /// that device tested, and processes on one host keep off the network.
    pub fn for_a_test(&self, request: Request, is_on_one_host: bool) -> Request {
        let wants_network = request.wants(Caps::REMOTE_COMM)
            || (request.names_device() && !request.names_providers());
        let request = request.loopback_only(is_on_one_host);
        match wants_network {
            true => self.network_only(request),
            false => request,
        }
    }

    pub fn judge(&self, request: &Request) -> Report {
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
    pub fn on_device_of(&self, address: Option<IpAddr>, request: &Request) -> Request {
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
