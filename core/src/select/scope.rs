//! Which ports a request leaves open.

use std::net::IpAddr;

use tautline_transport::{Device, Fabric};

use super::input::{DeviceName, InputError};
use super::inventory::{Inventory, Port};
use super::request::Request;
use super::spelling::unknown;

/// The ports that a request leaves open.
pub(super) struct Scope<'a> {
    pub inventory: &'a Inventory,
    pub request: &'a Request,
    /// The ports that answer to the requested names; `None` without any.
    pub named: Option<Vec<&'a Port>>,
    excluded: Vec<&'a Port>,
}

impl<'a> Scope<'a> {
    pub fn new(inventory: &'a Inventory, request: &'a Request) -> Self {
        let all = |names: &[DeviceName]| {
            names
                .iter()
                .flat_map(|name| named(inventory, name))
                .collect()
        };
        let list = request.device.as_ref();
        Self {
            inventory,
            request,
            named: list
                .filter(|_| request.names_device())
                .map(|list| all(&list.included)),
            excluded: list.map_or(Vec::new(), |list| all(&list.excluded)),
        }
    }

    fn included(&self) -> &'a [DeviceName] {
        self.request
            .device
            .as_ref()
            .map_or(&[], |list| &list.included)
    }

    /// A complaint about each device to use that the host does not have.
    pub fn unknown_names(&self) -> impl Iterator<Item = String> {
        let names = self.included().iter();
        let unknown = names.filter(|name| named(self.inventory, name).is_empty());
        unknown.map(|name| explain_unknown(self.inventory, name))
    }

    /// What is wrong, if the host has none of the devices to use. One list may serve unlike hosts.
    pub fn mistake(&self) -> Option<String> {
        self.unknown_names()
            .next()
            .filter(|_| self.named.as_ref().is_some_and(Vec::is_empty))
    }

    pub fn admits(&self, port: &Port) -> bool {
        let is_among = |ports: &[&Port]| ports.iter().any(|&other| std::ptr::eq(other, port));
        let is_wanted = match &self.named {
            Some(named) => is_among(named),
            None => !(self.request.loopback_only && is_external(port)),
        };
        is_wanted && !is_among(&self.excluded)
    }

    pub fn on(&self, fabrics: &[Fabric]) -> Vec<&'a Port> {
        let ports = self.inventory.ports().iter();
        ports
            .filter(|port| fabrics.contains(&port.fabric) && self.admits(port))
            .collect()
    }

    /// Whether the request names a device other than memory.
    pub fn names_a_nic(&self) -> bool {
        let mut named = self.named.iter().flatten();
        named.any(|port| port.fabric != Fabric::Memory)
    }

    /// Describes a port to its provider.
    pub fn device(&self, port: &Port) -> Device {
        let names = self.included();
        let mut netdevs = self.inventory.netdevs_of(port);
        netdevs.sort_by_key(|netdev| !names.iter().any(|name| answers_to(netdev, name)));
        let mut addresses = netdevs.first().map_or(Vec::new(), |n| n.addresses.clone());
        let is_named = |ip: &IpAddr| {
            names
                .iter()
                .filter_map(|name| name.subnet)
                .any(|net| net.contains(ip))
        };
        if let Some(&matching) = addresses.iter().find(|ip| is_named(ip)) {
            addresses = vec![matching];
        } else if self.request.loopback_only && self.named.is_none() {
            addresses.retain(|ip| ip.is_loopback() || port.fabric != Fabric::Loopback);
        }
        let netdev = netdevs.first().map(|netdev| &netdev.name);
        Device {
            name: port.name.clone(),
            port: port.number,
            netdev: netdev.or(port.netdevs.first()).cloned(),
            addresses,
            numa_node: port.hardware.numa_node,
            rate_mbps: port.rate_mbps,
            others: Vec::new(),
            is_unconfined: port.fabric.is_netdev()
                && self.named.is_none()
                && self.excluded.is_empty()
                && !self.request.loopback_only,
        }
    }
}

impl Inventory {
    /// The ports that a name or a list selects, as [`Request::device`] takes it.
    ///
    /// # Errors
    ///
    /// If the host has no such device. It suggests the nearest name.
    pub fn ports_named(&self, name: &str) -> Result<Vec<&Port>, InputError> {
        let request = Request::new().device(name);
        let scope = Scope::new(self, &request);
        if let Some(mistake) = scope.mistake() {
            return Err(InputError::new(mistake));
        }
        let memory = scope.named.as_ref().map(|_| self.memory());
        Ok(self
            .ports()
            .iter()
            .chain(memory)
            .filter(|port| scope.admits(port))
            .collect())
    }
}

/// Whether it is a network interface other than loopback.
pub(super) fn is_external(port: &Port) -> bool {
    matches!(port.fabric, Fabric::Ethernet | Fabric::Ip)
}

/// The ports with this name, and the other faces of the same NIC ports.
fn named<'a>(inventory: &'a Inventory, name: &DeviceName) -> Vec<&'a Port> {
    let all = || inventory.ports().iter().chain([inventory.memory()]);
    let mut direct: Vec<_> = all().filter(|port| answers_to(port, name)).collect();
    // Linux tells `eth0` from `ETH0`, so an exact match excludes the others.
    if direct.iter().any(|port| port.name == name.text) {
        direct.retain(|port| port.name == name.text);
    }
    let is_netdev_of = |a: &Port, b: &Port| a.fabric.is_netdev() && b.netdevs.contains(&a.name);
    let related = |port: &&Port| {
        (direct.iter())
            .any(|&d| std::ptr::eq(d, *port) || is_netdev_of(d, port) || is_netdev_of(port, d))
    };
    all().filter(related).collect()
}

fn answers_to(port: &Port, name: &DeviceName) -> bool {
    if let Some(subnet) = name.subnet {
        return port.addresses.iter().any(|ip| subnet.contains(ip));
    }
    let with_port = port.number.map(|number| format!("{}:{number}", port.name));
    let names = [
        Some(&port.name),
        with_port.as_ref(),
        port.hardware.bus_address.as_ref(),
    ];
    let mut names = names.into_iter().flatten();
    names.any(|own| own.eq_ignore_ascii_case(&name.text))
}

fn explain_unknown(inventory: &Inventory, name: &DeviceName) -> String {
    let DeviceName { text, source, .. } = name;
    if name.subnet.is_none() {
        let mut known: Vec<_> = inventory.ports().iter().map(|p| p.name.as_str()).collect();
        known.dedup();
        let mistake = unknown("device", text, &known);
        format!("{source} names an {mistake}")
    } else if inventory.knows_addresses() {
        format!("{source} names {text}, and no device has such an address (see `tautline devices`)")
    } else {
        format!("{source} names {text}, but a sysroot holds no addresses; name the device")
    }
}
