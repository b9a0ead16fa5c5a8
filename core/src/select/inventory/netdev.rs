//! Network interfaces: what sysfs says of them, and on a live host what the kernel does.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use tautline_hw::Fabric;

use super::port::{Backing, Details, Port};
use super::sysfs::{Dir, Hardware};

const ARPHRD_ETHER: u32 = 1;
const ARPHRD_LOOPBACK: u32 = 772;
/// A VLAN on a bridge on a bond on a NIC.
const MAX_STACKING: u32 = 3;

/// An interface that has addresses, in this process's network namespace.
#[derive(Default)]
pub(super) struct Configured {
    pub index: Option<u32>,
    pub running: bool,
    pub addresses: Vec<IpAddr>,
}

/// Reads every interface of a sysroot, assuming that it has an address.
pub(super) fn read(sys: &Dir) -> Vec<Port> {
    let interfaces = sys.join("class/net");
    let with_address = |(name, dir): (String, Dir)| {
        let mut port = from_sysfs(&name, dir.clone(), true);
        if let Some(master) = dir.link_name("master") {
            port.fault.get_or_insert(format!("is part of {master}"));
        }
        port
    };
    interfaces.children().map(with_address).collect()
}

/// Reads a live host's interfaces. `configured` has the last word, since `/sys` may be missing or
/// show another network namespace.
pub(super) fn read_live(sys: &Dir, mut configured: BTreeMap<String, Configured>) -> Vec<Port> {
    let mut ports = Vec::new();
    for (name, dir) in sys.join("class/net").children() {
        let Some(interface) = configured.get(&name) else {
            let mut port = from_sysfs(&name, dir, false);
            port.fault.get_or_insert("has no IP address".into());
            ports.push(port);
            continue;
        };
        if dir.number("ifindex") == interface.index {
            ports.push(configure(from_sysfs(&name, dir, true), interface));
            configured.remove(&name);
        }
    }
    for (name, interface) in &configured {
        let (fabric, backing) = if interface.addresses.iter().any(IpAddr::is_loopback) {
            (Fabric::Loopback, Backing::Loopback)
        } else {
            (Fabric::Ethernet, Backing::Software)
        };
        let port = Port {
            backing,
            netdevs: vec![name.clone()],
            ..Port::new(name, fabric)
        };
        ports.push(configure(port, interface));
    }
    ports
}

fn configure(mut port: Port, interface: &Configured) -> Port {
    port.addresses.clone_from(&interface.addresses);
    port.addresses.sort_by_key(|address| {
        let link_local = matches!(address, IpAddr::V4(v4) if v4.is_link_local());
        // An address added to `lo`, as for a load balancer, comes after 127.0.0.1 and ::1.
        (!address.is_loopback(), link_local, address.is_ipv6())
    });
    set_link(&mut port, interface.running);
    port
}

fn set_link(port: &mut Port, up: bool) {
    port.state = if up { "up" } else { "down" }.into();
    port.fault = (!up).then(|| "is down".into());
}

fn from_sysfs(name: &str, dir: Dir, has_address: bool) -> Port {
    let fabric = match dir.number("type") {
        Some(ARPHRD_LOOPBACK) => Fabric::Loopback,
        None if name == "lo" => Fabric::Loopback,
        Some(ARPHRD_ETHER) | None => Fabric::Ethernet,
        Some(_) => Fabric::Ip,
    };
    let mut port = Port::new(name, fabric);
    port.netdevs.push(name.to_owned());
    // Loopback and tunnels never leave the state `unknown`.
    let up = match dir.text("operstate").as_deref() {
        Some("up") => true,
        Some("unknown") | None => dir.number("carrier") != Some(0),
        Some(_) => false,
    };
    set_link(&mut port, up);
    // A container host has hundreds of veths without an address, so those are not looked under.
    let depth = if has_address { MAX_STACKING } else { 0 };
    if fabric == Fabric::Loopback {
        port.backing = Backing::Loopback;
    } else if let Some(nic) = nic_under(&dir, depth) {
        port.hardware = Hardware::read(&nic);
        port.rate_mbps = dir.number("speed").filter(|&mbps| mbps > 0);
    } else if has_address && dir.has("bridge") {
        port.backing = Backing::Bridge;
    } else {
        port.backing = Backing::Software;
    }
    port.dir = Some(dir);
    port
}

/// This interface if it is a NIC's, else the first such one that it is stacked on.
fn nic_under(dir: &Dir, depth: u32) -> Option<Dir> {
    if dir.has("device") {
        return Some(dir.clone());
    }
    let depth = depth.checked_sub(1)?;
    let names = dir.names();
    let mut lower = names.iter().filter(|name| name.starts_with("lower_"));
    lower.find_map(|name| nic_under(&dir.join(name), depth))
}

pub(super) fn configured_here() -> BTreeMap<String, Configured> {
    let mut configured = BTreeMap::<_, Configured>::new();
    let entries = match if_addrs::get_if_addrs() {
        Ok(entries) => entries,
        Err(error) => {
            tracing::warn!("cannot list this host's addresses, so only loopback is used: {error}");
            let loopback = Configured {
                index: Some(1),
                running: true,
                addresses: vec![Ipv4Addr::LOCALHOST.into()],
            };
            return [("lo".into(), loopback)].into();
        }
    };
    for entry in entries {
        // It means nothing to a peer without a scope, which differs from host to host.
        if matches!(entry.ip(), IpAddr::V6(v6) if v6.is_unicast_link_local()) {
            continue;
        }
        // An alias such as `eth0:1` is one more address of `eth0`.
        let name = entry.name.split(':').next().unwrap_or_default();
        let interface = configured.entry(name.to_owned()).or_default();
        interface.index = interface.index.or(entry.index);
        interface.running = entry.is_oper_up();
        interface.addresses.push(entry.ip());
    }
    configured
}

/// The interface of this thread's IPv4 default route. The kernel lists those first.
pub(super) fn default_route() -> Option<String> {
    let routes = Dir("/proc/thread-self/net".into()).text("route")?;
    routes.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let name = fields.next()?;
        (fields.next()? == "00000000").then(|| name.to_owned())
    })
}

pub(super) fn details(dir: &Dir) -> Details {
    let mut details = Details::new([("mac", dir.text("address"))]);
    details.mtu = dir.number("mtu");
    details.read_counters(&dir.join("statistics"), |_| true);
    details
}
