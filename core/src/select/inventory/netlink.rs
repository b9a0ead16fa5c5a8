//! Asks the kernel for this network namespace's interfaces, in two dumps.
//!
//! `getifaddrs` does the same but drops an interface's type and kind, and reading those from sysfs
//! takes five times as long on a host with hundreds of containers.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use tautline_transport::os::netlink::{ALIGNMENT, append, find};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_DUMP: u16 = 0x300;
const RTM_GETLINK: u16 = 18;
const RTM_GETADDR: u16 = 22;
const IFLA_IFNAME: u16 = 3;
const IFLA_LINKINFO: u16 = 18;
const IFLA_EXT_MASK: u16 = 29;
const IFLA_INFO_KIND: u16 = 1;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFF_RUNNING: u32 = 0x40;

/// The kernel puts at most this much in one reply.
const MAX_REPLY: usize = 32 << 10;

/// `nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// `ifinfomsg`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct LinkMessage {
    family: [u8; 2],
    hardware_type: u16,
    index: u32,
    flags: u32,
    change: u32,
}

/// `ifaddrmsg`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressMessage {
    family: u8,
    prefix_flags_and_scope: [u8; 3],
    index: u32,
}

pub(super) struct Interface {
    pub name: String,
    pub index: u32,
    /// An `ARPHRD_` number.
    pub hardware_type: u16,
    pub is_running: bool,
    pub is_bridge: bool,
    pub addresses: Vec<IpAddr>,
}

pub(super) fn interfaces() -> Result<Vec<Interface>> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    let mut any_link = LinkMessage::new_zeroed().as_bytes().to_vec();
    append(
        &mut any_link,
        IFLA_EXT_MASK,
        RTEXT_FILTER_SKIP_STATS.as_bytes(),
    );
    let any_address = AddressMessage::new_zeroed();
    let mut interfaces = BTreeMap::new();
    dump(&socket, RTM_GETLINK, &any_link, |body| {
        interfaces.extend(link(body).map(|link| (link.index, link)));
    })?;
    dump(&socket, RTM_GETADDR, any_address.as_bytes(), |body| {
        if let Some((index, address)) = address(body)
            && let Some(interface) = interfaces.get_mut(&index)
        {
            interface.addresses.push(address);
        }
    })?;
    Ok(interfaces.into_values().collect())
}

fn link(body: &[u8]) -> Option<Interface> {
    let (link, attributes) = LinkMessage::read_from_prefix(body).ok()?;
    let text = |bytes| CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok();
    let kind = find(attributes, IFLA_LINKINFO).and_then(|info| find(info, IFLA_INFO_KIND));
    Some(Interface {
        name: text(find(attributes, IFLA_IFNAME)?)?.to_owned(),
        index: link.index,
        hardware_type: link.hardware_type,
        is_running: link.flags & IFF_RUNNING != 0,
        is_bridge: kind.and_then(text) == Some("bridge"),
        addresses: Vec::new(),
    })
}

fn address(body: &[u8]) -> Option<(u32, IpAddr)> {
    let (message, attributes) = AddressMessage::read_from_prefix(body).ok()?;
    // On a point-to-point link, `IFA_ADDRESS` is the other end's.
    let octets = find(attributes, IFA_LOCAL).or_else(|| find(attributes, IFA_ADDRESS))?;
    let address = match AddressFamily::from_raw(message.family.into()) {
        AddressFamily::INET => <[u8; 4]>::try_from(octets).ok()?.into(),
        AddressFamily::INET6 => <[u8; 16]>::try_from(octets).ok()?.into(),
        _ => return None,
    };
    Some((message.index, address))
}

/// Gives `each` the body of every message in the answer.
fn dump(socket: &OwnedFd, kind: u16, query: &[u8], mut each: impl FnMut(&[u8])) -> Result<()> {
    let header = Header {
        len: (size_of::<Header>() + query.len()) as u32,
        kind,
        flags: NLM_F_REQUEST | NLM_F_DUMP,
        ..Header::new_zeroed()
    };
    let request = [header.as_bytes(), query].concat();
    retry_on_intr(|| net::send(socket, &request, SendFlags::empty()))?;
    let mut reply = vec![0; MAX_REPLY];
    loop {
        let (len, _) = retry_on_intr(|| net::recv(socket, &mut reply[..], RecvFlags::empty()))?;
        let mut messages = &reply[..len];
        loop {
            let (header, _) = Header::read_from_prefix(messages).or(Err(Errno::PROTO))?;
            let len = header.len as usize;
            let body = messages.get(size_of::<Header>()..len).ok_or(Errno::PROTO)?;
            if let NLMSG_DONE | NLMSG_ERROR = header.kind {
                return match i32::read_from_prefix(body) {
                    Ok((code @ -4095..0, _)) => Err(Errno::from_raw_os_error(-code)),
                    _ => Ok(()),
                };
            }
            each(body);
            match messages.get(len.next_multiple_of(ALIGNMENT)..) {
                Some(rest @ [_, ..]) => messages = rest,
                _ => break,
            }
        }
    }
}
