//! What the providers that run over IP have in common.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use rustix::net::AddressFamily;

use crate::{Address, Device, Loss, LossKind, Mark, OpenError, Setup};

/// Tries at ports that the kernel picks, each of which may be taken on the second address.
const ANY_PORT_TRIES: usize = 64;

/// An address and port as an interface address.
pub fn to_iface_address(at: SocketAddr) -> Vec<u8> {
    let port = at.port().to_be_bytes();
    match at.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &port].concat(),
        IpAddr::V6(ip) => [&ip.octets()[..], &port].concat(),
    }
}

/// The inverse of [`to_iface_address`].
pub fn from_iface_address(iface_address: &[u8]) -> Option<SocketAddr> {
    let (ip, port) = iface_address.split_last_chunk()?;
    let v4 = <[u8; 4]>::try_from(ip).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_be_bytes(*port)))
}

/// As many of some addresses as fit in `room` bytes with their port, as an interface address. It is
/// empty if none does.
///
/// One address is written as [`to_iface_address`] does, and so are two or three of IPv4. Any other list
/// has an odd length, as it starts with a byte that has a bit for each of IPv6.
pub fn pack(ips: &[IpAddr], port: u16, room: usize) -> Vec<u8> {
    let encode = |ips: &[IpAddr]| {
        let is_plain = ips.len() == 1 || (ips.len() < 4 && ips.iter().all(IpAddr::is_ipv4));
        let sixes = ips
            .iter()
            .rev()
            .fold(0, |bits, ip| bits << 1 | u8::from(ip.is_ipv6()));
        let mut bytes = Vec::from_iter((!is_plain).then_some(sixes));
        for &ip in ips {
            bytes.extend(
                to_iface_address((ip, 0).into())
                    .into_iter()
                    .rev()
                    .skip(2)
                    .rev(),
            );
        }
        bytes.extend(port.to_be_bytes());
        bytes
    };
    let mut taken = Vec::new();
    for &ip in ips {
        taken.push(ip);
        taken.truncate(taken.len() - usize::from(taken.len() > 8 || encode(&taken).len() > room));
    }
    if taken.is_empty() {
        Vec::new()
    } else {
        encode(&taken)
    }
}

/// The inverse of [`pack`].
pub fn unpack(iface_address: &[u8]) -> Vec<SocketAddr> {
    let Some((mut rest, port)) = iface_address.split_last_chunk::<2>() else {
        return Vec::new();
    };
    let mut sixes = match rest.len() % 2 {
        0 => u8::from(rest.len() == 16),
        _ => rest.split_off_first().copied().unwrap_or(0),
    };
    let next = || {
        let ip = rest.split_off(..if sixes & 1 == 1 { 16 } else { 4 })?;
        sixes >>= 1;
        from_iface_address(&[ip, port].concat())
    };
    std::iter::from_fn(next).collect()
}

/// Every socket address that an endpoint gives for a provider, in its own order of merit.
pub fn offered(address: &Address, wire_id: u8) -> Vec<SocketAddr> {
    let entries = address.links().filter(|(id, _)| *id == wire_id);
    entries.flat_map(|(_, entry)| unpack(entry)).collect()
}

/// The address that the kernel would send from, if it has a route. Nothing is sent.
fn source_for(to: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((any_for(to.ip()), 0)).ok()?;
    socket.connect(to).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// How this host's routes lead to an address of another host, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// From a device that may be used.
    Routed,
    /// Not at all, for now.
    Unrouted,
    /// From a device that the user has ruled out.
    Detour,
    /// The address is this host's too, as `docker0`'s is.
    Own,
}

impl Reach {
    /// How `to` is reached, and from which of a device and its others.
    pub fn of(to: SocketAddr, device: &Device) -> (Self, Option<&Device>) {
        match source_for(to).map(|source| (source, device.holding(source))) {
            None => (Self::Unrouted, None),
            Some((source, _)) if source == to.ip() => (Self::Own, None),
            Some((_, None)) if !device.is_unconfined => (Self::Detour, None),
            Some((_, from)) => (Self::Routed, from),
        }
    }
}

/// The address that stands for all of a host's, in the family of `ip`.
fn any_for(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// The socket family of an address.
pub fn family(ip: IpAddr) -> AddressFamily {
    match ip {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    }
}

/// Where an endpoint that serves `ip` is reached from its own host.
pub fn loopback_for(ip: IpAddr) -> IpAddr {
    match ip {
        _ if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    }
}

/// The name of the interface that carries traffic: loopback's for a peer on this host.
pub fn carrier(device: &Device, is_local: bool) -> String {
    let on_loopback = device.addresses.first().is_some_and(IpAddr::is_loopback);
    match &device.netdev {
        _ if is_local && !on_loopback => "lo".into(),
        Some(netdev) => netdev.clone(),
        None => device.name.clone(),
    }
}

/// Adds the interface that a link-local address needs.
pub fn on_device(ip: IpAddr, port: u16, device: &Device) -> SocketAddr {
    let mut at = SocketAddr::new(ip, port);
    if let SocketAddr::V6(at) = &mut at
        && at.ip().is_unicast_link_local()
    {
        let name = device.netdev.as_ref().unwrap_or(&device.name);
        let index = std::os::unix::net::UnixDatagram::unbound()
            .and_then(|any| Ok(rustix::net::netdevice::name_to_index(any, name)?));
        at.set_scope_id(index.unwrap_or(0));
    }
    at
}

/// Where to send for the endpoint at `address`.
///
/// # Errors
///
/// If its interface address is malformed, or it is on another host and serves only its loopback.
pub fn destination(address: &Address, setup: &Setup) -> Result<SocketAddr, Loss> {
    let all = offered(address, setup.spec.wire_id);
    let &first = all
        .first()
        .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
    if address.identity().host == setup.identity.host {
        return Ok(SocketAddr::new(loopback_for(first.ip()), first.port()));
    }
    // A forwarded port may be on this host.
    if address.has_mark(Mark::Dialled) {
        return Ok(on_device(first.ip(), first.port(), &setup.device));
    }
    let reach = |at: &&SocketAddr| (all.len() > 1).then(|| Reach::of(**at, &setup.device).0);
    let at = all.iter().min_by_key(reach).unwrap_or(&first);
    if at.ip().is_loopback() {
        let why = "it is on another host or in another network namespace, and listens only on \
                   loopback there; give it a device with TAUTLINE_DEVICE";
        return Err(Loss::new(LossKind::Unreachable, why));
    }
    Ok(on_device(at.ip(), at.port(), &setup.device))
}

/// Calls `bind` with the device's address and one allowed port after another, until one is free.
/// Port 0 leaves the choice to the kernel.
///
/// # Errors
///
/// If the device has no address, every port is taken, or `bind` fails in another way.
pub fn bind_allowed_port<T>(
    setup: &Setup,
    mut bind: impl FnMut(SocketAddr) -> io::Result<T>,
) -> Result<T, OpenError> {
    let device = &setup.device;
    let &ip = device.addresses.first().ok_or_else(|| {
        OpenError(format!(
            "{} has no IP address; give it one or pick another device",
            device.name
        ))
    })?;
    let any = std::iter::repeat_n(
        0,
        if setup.ports.is_some() {
            0
        } else {
            ANY_PORT_TRIES
        },
    );
    for port in setup.ports.clone().into_iter().flatten().chain(any) {
        match bind(on_device(ip, port, device)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            result => {
                return result.map_err(|error| OpenError::os(&format!("listening on {ip}"), error));
            }
        }
    }
    Err(OpenError(match &setup.ports {
        Some(ports) => format!(
            "every port from {} to {} is in use on {ip}; widen the range",
            ports.start(),
            ports.end()
        ),
        None => format!("no port is free on {ip}; widen net.ipv4.ip_local_port_range"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_mix_of_addresses_comes_back_as_far_as_it_fits() {
        for (count, sixes) in (1..7).flat_map(|count| (0..1u8 << count).map(move |it| (count, it)))
        {
            let ip = |at: u8| match sixes >> at & 1 {
                0 => IpAddr::from([at; 4]),
                _ => IpAddr::from([at; 16]),
            };
            let ips = Vec::from_iter((0..count).map(ip));
            let all = Vec::from_iter(ips.iter().map(|&ip| SocketAddr::new(ip, 7)));
            assert_eq!(unpack(&pack(&ips, 7, 100)), all);
            for room in [5, 10, 18, 33] {
                let packed = pack(&ips, 7, room);
                assert!(packed.len() <= room && unpack(&packed).iter().all(|at| all.contains(at)));
            }
        }
    }
}
