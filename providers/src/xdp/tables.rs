//! Questions to the kernel's tables of interfaces, routes and neighbours.

use std::net::{IpAddr, SocketAddr};

use rustix::io::{Errno, Result};
use rustix::net;
use tautline_transport::ip;
use tautline_transport::os::netlink::{Attributes, LinkMessage, Netlink};
use zerocopy::IntoBytes;

use super::ethtool;
use super::spec::{NeighbourQuery, RouteQuery};

pub type Mac = [u8; 6];

/// A neighbour in these states has an address that the kernel itself would use without asking.
const TRUSTED: u16 =
    libc::NUD_REACHABLE | libc::NUD_PERMANENT | libc::NUD_NOARP | libc::NUD_DELAY | libc::NUD_PROBE;

#[derive(Clone, Copy, Debug)]
pub struct Interface {
    pub index: u32,
    pub mac: Mac,
    pub mtu: usize,
    /// Its receive queues, or the most that it can have if its driver does not say.
    pub queues: usize,
    /// The buffers in each, if its driver says.
    pub ring_len: Option<usize>,
    pub is_bond: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    Known(Mac),
    /// The kernel resolves or confirms it when it next has a packet to send there.
    Unresolved,
    /// The route does not leave by this interface.
    Elsewhere,
}

#[derive(Debug)]
pub struct Tables(Netlink);

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

impl Tables {
    pub fn open() -> Result<Self> {
        Netlink::open().map(Self)
    }

    /// `None` if the interface has no Ethernet address.
    pub fn interface(&mut self, name: &str) -> Result<Option<Interface>> {
        let index = net::netdevice::name_to_index(&self.0, name)?;
        let (active, ring_len) = (
            ethtool::queues(&self.0, name),
            ethtool::ring_len(&self.0, name),
        );
        let query = LinkMessage {
            index,
            ..Default::default()
        };
        let (_, attributes) = self.0.get(libc::RTM_GETLINK, query, &[])?;
        let number = |kind| attributes.value::<u32>(kind).ok_or(Errno::PROTO);
        let mtu = number(libc::IFLA_MTU)? as usize;
        let queues = number(libc::IFLA_NUM_RX_QUEUES)? as usize;
        let info = attributes.find(libc::IFLA_LINKINFO).map(Attributes);
        let kind = info.and_then(|info| info.find(libc::IFLA_INFO_KIND));
        Ok(attributes.value(libc::IFLA_ADDRESS).map(|mac| Interface {
            index,
            mac,
            mtu,
            queues: active.unwrap_or(queues),
            ring_len,
            is_bond: kind == Some(b"bond\0"),
        }))
    }

    pub fn next_hop(&mut self, interface: u32, from: IpAddr, to: SocketAddr) -> NextHop {
        let family = ip::family(from).as_raw() as u8;
        let Some(hop) = self.route(interface, family, from, to) else {
            return NextHop::Elsewhere;
        };
        let query = NeighbourQuery::new()
            .with_family(family)
            .with_interface(interface);
        let neighbour = self
            .0
            .get(libc::RTM_GETNEIGH, query, &[(libc::NDA_DST, &hop)]);
        let trusted = neighbour.ok().filter(|(it, _)| it.state() & TRUSTED != 0);
        let mac = trusted.and_then(|(_, attributes)| attributes.value(libc::NDA_LLADDR));
        mac.map_or(NextHop::Unresolved, NextHop::Known)
    }

    /// The IP address of the next hop, if the route leaves by `interface`.
    fn route(
        &mut self,
        interface: u32,
        family: u8,
        from: IpAddr,
        to: SocketAddr,
    ) -> Option<Vec<u8>> {
        let (source, destination) = (octets(from), octets(to.ip()));
        let bits = 8 * destination.len() as u8;
        let query = RouteQuery::new()
            .with_family(family)
            .with_source_bits(bits)
            .with_destination_bits(bits);
        let scope = match to {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(to) => to.scope_id(),
        };
        let with = [
            (libc::RTA_DST, &destination[..]),
            (libc::RTA_SRC, &source),
            (libc::RTA_OIF, scope.as_bytes()),
        ];
        let (route, attributes) = self.0.get(libc::RTM_GETROUTE, query, &with).ok()?;
        // The kernel is left a gateway of the other family, which `RTA_VIA` names.
        let is_ours = route.kind() == libc::RTN_UNICAST
            && attributes.value(libc::RTA_OIF) == Some(interface)
            && attributes.find(libc::RTA_VIA).is_none();
        is_ours.then(|| {
            attributes
                .find(libc::RTA_GATEWAY)
                .map_or(destination, <[u8]>::to_vec)
        })
    }
}
