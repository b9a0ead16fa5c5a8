//! Network interfaces: what sysfs says of them, and on a live host what the kernel does.

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::{IpAddr, Ipv4Addr};

use tautline_transport::Fabric;

use super::interfaces::{self, Interface};
use super::port::{Backing, Details, Port};
use super::sysfs::{Dir, Hardware};

const ARPHRD_ETHER: u16 = 1;
const ARPHRD_LOOPBACK: u16 = 772;

/// Reads every interface of a sysroot, assuming that it has an address.
pub(super) fn read(sys: &Dir) -> Vec<Port> {
    let nics = nics_under(sys);
    let from_sysfs = |(name, dir): (String, Dir)| {
        let usual_type = match name.as_str() {
            "lo" => ARPHRD_LOOPBACK,
            _ => ARPHRD_ETHER,
        };
        let hardware_type = dir.number("type").unwrap_or(usual_type);
        let mut port = new_port(&name, hardware_type, dir.has("bridge"));
        if let Some(nic) = nics.get(&name) {
            put_on_nic(&mut port, &dir, nic);
        }
        // Loopback and tunnels never leave the state `unknown`.
        let up = match dir.text("operstate").as_deref() {
            Some("up") => true,
            Some("unknown") | None => dir.number("carrier") != Some(0),
            Some(_) => false,
        };
        set_link(&mut port, up);
        if let Some(master) = dir.link_name("master") {
            port.fault.get_or_insert(format!("is part of {master}"));
        }
        port.dir = Some(dir);
        port
    };
    sys.join("class/net").children().map(from_sysfs).collect()
}

/// Reads a live host's interfaces. The kernel has the last word, since `/sys` may be missing or
/// show another network namespace.
pub(super) fn read_live(sys: &Dir) -> Vec<Port> {
    let (class, nics, default_route) = (sys.join("class/net"), nics_under(sys), default_route());
    let from_kernel = |interface: Interface| {
        let Interface { name, index, .. } = &interface;
        let mut port = Port {
            dir: Some(class.join(name)),
            index: Some(*index),
            default_route: default_route.as_ref() == Some(name),
            ..new_port(name, interface.hardware_type, interface.is_bridge)
        };
        if let Some(nic) = nics.get(name)
            && let Some(dir) = port.own_dir().cloned()
        {
            put_on_nic(&mut port, &dir, nic);
        }
        set_link(&mut port, interface.is_running);
        port.addresses = best_first(interface.addresses);
        if port.addresses.is_empty() {
            port.fault.get_or_insert("has no IP address".into());
        }
        port
    };
    let interfaces = interfaces::list().unwrap_or_else(|error| {
        tracing::warn!("cannot list this host's addresses, so only loopback is used: {error}");
        vec![Interface {
            name: "lo".into(),
            index: 1,
            hardware_type: ARPHRD_LOOPBACK,
            is_running: true,
            is_bridge: false,
            addresses: vec![Ipv4Addr::LOCALHOST.into()],
        }]
    });
    interfaces.into_iter().map(from_kernel).collect()
}

fn new_port(name: &str, hardware_type: u16, is_bridge: bool) -> Port {
    let (fabric, backing) = match hardware_type {
        ARPHRD_LOOPBACK => (Fabric::Loopback, Backing::Loopback),
        ARPHRD_ETHER if is_bridge => (Fabric::Ethernet, Backing::Bridge),
        ARPHRD_ETHER => (Fabric::Ethernet, Backing::Software),
        _ => (Fabric::Ip, Backing::Software),
    };
    Port {
        backing,
        netdevs: vec![name.to_owned()],
        ..Port::new(name, fabric)
    }
}

fn put_on_nic(port: &mut Port, dir: &Dir, nic: &Dir) {
    port.backing = Backing::Hardware;
    port.hardware = Hardware::read(nic);
    port.rate_mbps = dir.number("speed").filter(|&mbps| mbps > 0);
}

fn set_link(port: &mut Port, up: bool) {
    port.state = if up { "up" } else { "down" }.into();
    port.fault = (!up).then(|| "is down".into());
}

fn best_first(mut addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    // It means nothing to a peer without a scope, which differs from host to host.
    addresses.retain(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()));
    addresses.sort_by_key(|address| {
        let link_local = matches!(address, IpAddr::V4(v4) if v4.is_link_local());
        // An address added to `lo`, as for a load balancer, comes after 127.0.0.1 and ::1.
        (!address.is_loopback(), link_local, address.is_ipv6())
    });
    addresses
}

/// For each NIC's interface, and each bond, VLAN or bridge above one, the NIC's directory.
/// It walks upwards, because a bridge may have hundreds of veths below it.
fn nics_under(sys: &Dir) -> BTreeMap<String, Dir> {
    let (class, virtual_ones) = (
        sys.join("class/net"),
        sys.join("devices/virtual/net").names(),
    );
    let is_nic =
        |name: &String| virtual_ones.binary_search(name).is_err() && class.join(name).has("device");
    let mut nics = BTreeMap::new();
    for name in class.names().into_iter().filter(is_nic) {
        let nic = class.join(&name);
        let mut pending = vec![name];
        while let Some(name) = pending.pop() {
            let dir = class.join(&name);
            if let Entry::Vacant(entry) = nics.entry(name) {
                entry.insert(nic.clone());
                let links = dir.names();
                let uppers = links.iter().filter_map(|link| link.strip_prefix("upper_"));
                pending.extend(uppers.map(String::from).chain(dir.link_name("master")));
            }
        }
    }
    nics
}

/// The interface of this thread's IPv4 default route. The kernel lists those first.
fn default_route() -> Option<String> {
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
