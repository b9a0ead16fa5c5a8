//! Network interfaces: what sysfs says of them, and on a live host what the kernel does.

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::net::UnixDatagram;

use rustix::net::netdevice::name_to_index;
use tautline_hw::Fabric;

use super::port::{Backing, Details, Port};
use super::sysfs::{Dir, Hardware};

const ARPHRD_ETHER: u32 = 1;
const ARPHRD_LOOPBACK: u32 = 772;

/// An interface that has addresses, in this process's network namespace.
#[derive(Default)]
pub(super) struct Configured {
    pub index: Option<u32>,
    pub running: bool,
    pub addresses: Vec<IpAddr>,
}

/// Reads every interface of a sysroot, assuming that it has an address.
pub(super) fn read(sys: &Dir) -> Vec<Port> {
    let class = sys.join("class/net");
    let nics = nics_under(&class);
    let with_address = |(name, dir): (String, Dir)| {
        let mut port = from_sysfs(&name, dir.clone(), nics.get(&name));
        if let Some(master) = dir.link_name("master") {
            port.fault.get_or_insert(format!("is part of {master}"));
        }
        port
    };
    class.children().map(with_address).collect()
}

/// Reads a live host's interfaces. The kernel has the last word, since `/sys` may be missing or
/// show another network namespace.
pub(super) fn read_live(sys: &Dir, mut configured: BTreeMap<String, Configured>) -> Vec<Port> {
    let class = sys.join("class/net");
    let nics = nics_under(&class);
    let socket = UnixDatagram::unbound();
    let is_here = |name: &str| {
        socket
            .as_ref()
            .is_ok_and(|s| name_to_index(s, name).is_ok())
    };
    let mut ports = Vec::new();
    for name in class.names() {
        let dir = class.join(&name);
        match configured.get(&name) {
            Some(interface) if dir.number("ifindex") == interface.index => {
                ports.push(configure(
                    from_sysfs(&name, dir, nics.get(&name)),
                    interface,
                ));
                configured.remove(&name);
            }
            None if is_here(&name) => {
                let mut port = from_sysfs(&name, dir, nics.get(&name));
                port.fault.get_or_insert("has no IP address".into());
                ports.push(port);
            }
            _ => {}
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

fn from_sysfs(name: &str, dir: Dir, nic: Option<&Dir>) -> Port {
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
    if fabric == Fabric::Loopback {
        port.backing = Backing::Loopback;
    } else if let Some(nic) = nic {
        port.hardware = Hardware::read(nic);
        port.rate_mbps = dir.number("speed").filter(|&mbps| mbps > 0);
    } else if dir.has("bridge") {
        port.backing = Backing::Bridge;
    } else {
        port.backing = Backing::Software;
    }
    port.dir = Some(dir);
    port
}

/// For each NIC's interface, and each bond, VLAN or bridge above one, the NIC's directory.
/// It walks upwards, because a bridge may have hundreds of veths below it.
fn nics_under(class: &Dir) -> BTreeMap<String, Dir> {
    let mut nics = BTreeMap::new();
    let names = class.names().into_iter();
    for name in names.filter(|name| class.join(name).has("device")) {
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
