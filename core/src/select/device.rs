//! Ranks a provider's devices by merit.

use std::cmp::Reverse;

use tautline_transport::{Device, Fabric, Selection};

use super::inventory::{Backing, Port};
use super::scope::{Scope, is_external};

/// A port this many times slower than another loses to it even from the caller's NUMA node.
const MUCH_SLOWER: u64 = 4;
/// What an unknown rate counts as, in Mb/s: more than a management port's, and much less than a
/// fast NIC's.
const UNKNOWN_RATE: u64 = 2500;
/// The drivers of the USB link to a server's management controller.
const MANAGEMENT_DRIVERS: [&str; 4] = ["rndis_host", "cdc_ether", "cdc_eem", "cdc_ncm"];

/// A provider's best port, which may still have a fault.
pub(super) struct Found<'a> {
    pub port: &'a Port,
    /// The port as its provider sees it, with the others that it may use.
    pub device: Device,
    /// A better kind of port that was passed over for its fault.
    pub faulty: Option<&'a Port>,
}

impl<'a> Scope<'a> {
    /// The best port for a provider, or what it looked for in vain. Ports that `has_failed` come last.
    pub fn find(
        &self,
        select: &Selection,
        is_named: bool,
        has_failed: impl Fn(&Port) -> bool,
    ) -> Result<Found<'a>, String> {
        if select.fabrics.contains(&Fabric::Memory) {
            let port = self.inventory.memory();
            return Ok(Found {
                port,
                device: self.device(port),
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

        let rate = |port: &Port| port.rate_mbps.unwrap_or(UNKNOWN_RATE);
        let usable = ports.iter().filter(|port| port.fault.is_none());
        let fastest = usable.map(|port| rate(port)).max().unwrap_or(0);
        let class = |port: &Port| {
            let backing = match is_management(port) {
                true => Backing::Bridge,
                false => port.backing,
            };
            (
                (
                    port.fault.is_some(),
                    has_failed(port),
                    backing,
                    self.is_unrouted_roce(port),
                ),
                rate(port).saturating_mul(MUCH_SLOWER) <= fastest,
                fabrics.iter().position(|&fabric| fabric == port.fabric),
            )
        };
        let merit = |port: &Port| {
            (
                class(port),
                self.inventory.distance(port),
                Reverse(rate(port)),
            )
        };
        ports.sort_by_cached_key(|&port| (merit(port), !port.default_route, port.name_order()));
        let Some(&first) = ports.first() else {
            return Err(self.explain_absence(select, &fabrics, first_of_fabric));
        };
        if first.backing == Backing::Hardware {
            let equals = ports
                .iter()
                .take_while(|port| merit(port) == merit(first))
                .count();
            self.inventory.spread(&mut ports[..equals]);
        }

        let (port, mut others) = (ports[0], ports[1..].to_vec());
        others.retain(|other| match port.fabric.is_netdev() {
            true => other.fault.is_none() && !other.has_only_loopback_addresses(),
            false => other.fault.is_none() && class(other) == class(port),
        });
        // An address has room for only a few, so the one that most hosts can reach comes early.
        let widest = (0..others.len()).min_by_key(|&at| {
            let other = others[at];
            (
                !other.default_route,
                class(other).0,
                other.fabric != Fabric::Ethernet,
            )
        });
        if let Some(at) = widest.filter(|_| port.fabric.is_netdev() && !port.default_route) {
            others[..=at].rotate_right(1);
        }
        // A virtual interface beside an unplugged NIC is ordinary; loopback or Soft-RoCE is not.
        let stand_in = port.backing != Backing::Hardware && !is_external(port);
        let real = ports
            .iter()
            .find(|other| other.backing == Backing::Hardware);
        Ok(Found {
            port,
            device: Device {
                others: others.into_iter().map(|other| self.device(other)).collect(),
                ..self.device(port)
            },
            faulty: real.copied().filter(|_| {
                stand_in && port.has_only_loopback_addresses() == port.fabric.is_netdev()
            }),
        })
    }

    /// Without an IP address in this namespace a RoCE port has only its link-local GID, and reaches one
    /// switch.
    fn is_unrouted_roce(&self, port: &Port) -> bool {
        let netdevs = self.inventory.netdevs_of(port);
        let is_elsewhere = !port.netdevs.is_empty() && self.inventory.knows_addresses();
        port.fabric == Fabric::Roce
            && netdevs
                .first()
                .map_or(is_elsewhere, |netdev| netdev.fault.is_some())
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
            match self.named {
                Some(_) => format!("{} is not on {kinds}", name.text),
                None => format!("{} leaves no {kinds} device", name.text),
            }
        } else if self.request.loopback_only && fabrics.contains(&Fabric::Ethernet) {
            "cannot use loopback; name a device with -d".into()
        } else {
            format!("no {kinds} device found")
        }
    }
}

/// Whether an interface leads only to the management controller, or to whatever is on its cable.
pub(super) fn is_management(port: &Port) -> bool {
    let is_link_local = |ip: &_| matches!(ip, std::net::IpAddr::V4(ip) if ip.is_link_local());
    let is_usb = MANAGEMENT_DRIVERS
        .iter()
        .any(|driver| port.hardware.is(driver));
    !port.default_route && (is_usb || port.addresses.first().is_some_and(is_link_local))
}
