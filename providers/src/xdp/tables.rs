//! Questions to the kernel's tables of interfaces, routes and neighbours.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use tautline_hw::Entry;
use tautline_transport::ip;
use tautline_transport::os::netlink::{append, find};
use zerocopy::{FromBytes, IntoBytes};

use super::spec::{InterfaceQuery, NeighbourQuery, Netlink, RouteQuery};

pub type Mac = [u8; 6];

/// A neighbour in these states has an address that the kernel itself would use without asking.
const TRUSTED: u16 =
    libc::NUD_REACHABLE | libc::NUD_PERMANENT | libc::NUD_NOARP | libc::NUD_DELAY | libc::NUD_PROBE;

#[derive(Clone, Copy, Debug)]
pub struct Interface {
    pub index: u32,
    pub mac: Mac,
    pub mtu: usize,
    /// The most receive queues that it can have.
    pub queues: usize,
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
pub struct Tables {
    socket: OwnedFd,
    reply: Box<[u8]>,
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn value<T: FromBytes>(attributes: &[u8], kind: u16) -> Option<T> {
    T::read_from_bytes(find(attributes, kind)?).ok()
}

impl Tables {
    pub fn open() -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self {
            socket: net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?,
            reply: vec![0; 8192].into(),
        })
    }

    /// The kernel answers before `send` returns.
    fn ask<Q: Entry>(&mut self, kind: u16, query: Q, with: &[(u16, &[u8])]) -> Result<(Q, &[u8])> {
        let mut body = query.as_bytes().to_vec();
        for &(kind, value) in with {
            append(&mut body, kind, value);
        }
        let header = Netlink::new()
            .with_length((Netlink::SIZE + body.len()) as u32)
            .with_kind(kind)
            .with_flags(libc::NLM_F_REQUEST as u16);
        let request = [header.as_bytes(), &body].concat();
        net::send(&self.socket, &request, SendFlags::empty())?;
        let (len, _) = net::recv(&self.socket, &mut self.reply[..], RecvFlags::empty())?;
        let (header, rest) = Netlink::read_from_prefix(&self.reply[..len]).or(Err(Errno::PROTO))?;
        if header.kind() == libc::NLMSG_ERROR as u16 {
            return Err(Errno::NOENT);
        }
        Q::read_from_prefix(rest).or(Err(Errno::PROTO))
    }

    /// `None` if the interface has no Ethernet address.
    pub fn interface(&mut self, name: &str) -> Result<Option<Interface>> {
        let index = net::netdevice::name_to_index(&self.socket, name)?;
        let query = InterfaceQuery::new().with_index(index);
        let (_, attributes) = self.ask(libc::RTM_GETLINK, query, &[])?;
        let number = |kind| value::<u32>(attributes, kind).ok_or(Errno::PROTO);
        let mtu = number(libc::IFLA_MTU)? as usize;
        let queues = number(libc::IFLA_NUM_RX_QUEUES)? as usize;
        Ok(value(attributes, libc::IFLA_ADDRESS).map(|mac| Interface {
            index,
            mac,
            mtu,
            queues,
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
        let neighbour = self.ask(libc::RTM_GETNEIGH, query, &[(libc::NDA_DST, &hop)]);
        let trusted = neighbour.ok().filter(|(it, _)| it.state() & TRUSTED != 0);
        let mac = trusted.and_then(|(_, attributes)| value(attributes, libc::NDA_LLADDR));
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
        let (route, attributes) = self.ask(libc::RTM_GETROUTE, query, &with).ok()?;
        // The kernel is left a gateway of the other family, which `RTA_VIA` names.
        let is_ours = route.kind() == libc::RTN_UNICAST
            && value(attributes, libc::RTA_OIF) == Some(interface)
            && find(attributes, libc::RTA_VIA).is_none();
        is_ours.then(|| find(attributes, libc::RTA_GATEWAY).map_or(destination, <[u8]>::to_vec))
    }
}
