//! Chooses a provider's device.

use std::cmp::Reverse;

use tautline_transport::{Device, Fabric, Selection};

use super::input::{DeviceName, InputError};
use super::inventory::{Backing, Inventory, Port};
use super::request::Request;
use super::spelling::unknown;

/// A port this many times slower than another loses to it even from the caller's NUMA node.
const MUCH_SLOWER: u64 = 4;

/// The ports that a request leaves open.
pub(super) struct Scope<'a> {
    inventory: &'a Inventory,
    request: &'a Request,
    /// The ports that answer to the requested name; `None` without a name.
    named: Option<Vec<&'a Port>>,
}

/// A provider's best port, which may still have a fault.
pub(super) struct Found<'a> {
    pub port: &'a Port,
    /// A better kind of port that was passed over for its fault.
    pub faulty: Option<&'a Port>,
}

impl<'a> Scope<'a> {
    pub fn new(inventory: &'a Inventory, request: &'a Request) -> Self {
        Self {
            inventory,
            request,
            named: request.device.as_ref().map(|name| named(inventory, name)),
        }
    }

    /// What is wrong, if the request names a device that the host does not have.
    pub fn mistake(&self) -> Option<String> {
        let name = self.request.device.as_ref()?;
        (self.named.as_ref()?.is_empty()).then(|| explain_unknown(self.inventory, name))
    }

    /// The best port for a provider, or what it looked for in vain.
    pub fn find(&self, select: &Selection, is_named: bool) -> Result<Found<'a>, String> {
        if select.fabrics.contains(&Fabric::Memory) {
            return Ok(Found {
                port: self.inventory.memory(),
                faulty: None,
            });
        }
        let extra = if is_named {
            select.fabrics_if_named
        } else {
            &[]
        };
        let fabrics = [select.fabrics, extra].concat();
        let mut ports = self.on(&fabrics);
        let first_of_fabric = ports.first().copied();
        let supported = |port: &&Port| select.hardware.iter().any(|id| port.hardware.is(id));
        ports.retain(|port| select.hardware.is_empty() || supported(port));

        let usable = ports.iter().filter(|port| port.fault.is_none());
        let fastest = usable.filter_map(|port| port.rate_mbps).max().unwrap_or(0);
        let best = ports.iter().copied().min_by_key(|&port| {
            let rate = port.rate_mbps.unwrap_or(fastest);
            (
                (
                    port.fault.is_some(),
                    port.backing,
                    self.is_unrouted_roce(port),
                ),
                rate.saturating_mul(MUCH_SLOWER) <= fastest,
                fabrics.iter().position(|&fabric| fabric == port.fabric),
                self.inventory.distance(port),
                (Reverse(rate), !port.default_route, port.name_order()),
            )
        });
        let Some(port) = best else {
            return Err(self.explain_absence(select, &fabrics, first_of_fabric));
        };
        // A virtual interface beside an unplugged NIC is ordinary; loopback or Soft-RoCE is not.
        let stand_in = port.backing != Backing::Hardware && !is_external(port);
        let real = ports
            .iter()
            .find(|other| other.backing == Backing::Hardware);
        Ok(Found {
            port,
            faulty: real.copied().filter(|_| stand_in),
        })
    }

    /// Without an IP address a RoCE port has only its link-local GID, and reaches one switch.
    fn is_unrouted_roce(&self, port: &Port) -> bool {
        let has_fault = |netdev: &&Port| netdev.fault.is_some();
        port.fabric == Fabric::Roce
            && self
                .inventory
                .netdevs_of(port)
                .first()
                .is_some_and(has_fault)
    }

    fn on(&self, fabrics: &[Fabric]) -> Vec<&'a Port> {
        let in_scope = |port: &&Port| match &self.named {
            Some(named) => named.iter().any(|&named| std::ptr::eq(named, *port)),
            None => !(self.request.loopback_only && is_external(port)),
        };
        let ports = self.inventory.ports().iter();
        let ports = ports.filter(|port| fabrics.contains(&port.fabric));
        ports.filter(in_scope).collect()
    }

    fn explain_absence(
        &self,
        select: &Selection,
        fabrics: &[Fabric],
        other: Option<&Port>,
    ) -> String {
        let kinds: Vec<_> = fabrics.iter().map(Fabric::to_string).collect();
        let kinds = match &kinds[..] {
            [most @ .., last] if !most.is_empty() => format!("{} or {last}", most.join(", ")),
            _ => kinds.concat(),
        };
        if let Some(port) = other {
            let id = port.hardware.pci_id.as_deref().unwrap_or("no PCI id");
            format!("does not support {} ({id})", port.name)
        } else if let Some(port) = self.on(select.fabrics_if_named).first() {
            format!("serves {} ({}) only when named", port.name, port.fabric)
        } else if self.named.as_ref().is_some_and(Vec::is_empty) {
            "the named device does not exist".into()
        } else if let Some(name) = &self.request.device {
            format!("{} is not on {kinds}", name.text)
        } else if self.request.loopback_only && fabrics.contains(&Fabric::Ethernet) {
            "cannot use loopback; name a device with -d".into()
        } else {
            format!("no {kinds} device found")
        }
    }

    /// Whether the request names a device other than memory.
    pub fn names_a_nic(&self) -> bool {
        let mut named = self.named.iter().flatten();
        named.any(|port| port.fabric != Fabric::Memory)
    }

    /// Describes a port to its provider.
    pub fn device(&self, port: &Port) -> Device {
        let name = self.request.device.as_ref();
        let mut netdevs = self.inventory.netdevs_of(port);
        netdevs.sort_by_key(|netdev| !name.is_some_and(|name| answers_to(netdev, name)));
        let mut addresses = netdevs.first().map_or(Vec::new(), |n| n.addresses.clone());
        if let Some(subnet) = name.and_then(|name| name.subnet) {
            let matching = addresses.into_iter().find(|ip| subnet.contains(ip));
            addresses = matching.into_iter().collect();
        }
        let netdev = netdevs.first().map(|netdev| &netdev.name);
        Device {
            name: port.name.clone(),
            port: port.number,
            netdev: netdev.or(port.netdevs.first()).cloned(),
            addresses,
            numa_node: port.hardware.numa_node,
        }
    }
}

impl Inventory {
    /// The ports that a name selects, as [`Request::device`] takes it.
    ///
    /// # Errors
    ///
    /// If the host has no such device. It suggests the nearest name.
    pub fn ports_named(&self, name: &str) -> Result<Vec<&Port>, InputError> {
        let Some(name) = DeviceName::parse(name, "the request") else {
            return Ok(self.ports().iter().collect());
        };
        match named(self, &name) {
            ports if ports.is_empty() => Err(InputError::new(explain_unknown(self, &name))),
            ports => Ok(ports),
        }
    }
}

/// Whether it is a network interface other than loopback.
fn is_external(port: &Port) -> bool {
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
