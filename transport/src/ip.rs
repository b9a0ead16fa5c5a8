//! What the providers that run over IP have in common.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::AddressFamily;

use crate::{Address, Device, Loss, LossKind, OpenError, Setup};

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
    let at = address
        .iface_address(setup.spec.wire_id)
        .and_then(from_iface_address);
    let at = at.ok_or_else(|| Loss::misbehaved("a malformed address"))?;
    if address.identity().host == setup.identity.host {
        return Ok(SocketAddr::new(loopback_for(at.ip()), at.port()));
    }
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
