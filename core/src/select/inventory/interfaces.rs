//! Asks the kernel for this network namespace's interfaces, in two dumps.
//!
//! `getifaddrs` does the same but drops an interface's type and kind, and reading those from sysfs
//! takes five times as long on a host with hundreds of containers.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::net::IpAddr;

use rustix::io::Result;
use rustix::net::AddressFamily;
use tautline_transport::os::netlink::{Attributes, LinkMessage, Netlink};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `ifaddrmsg`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressMessage {
    family: u8,
    prefix: u8,
    flags: u8,
    scope: u8,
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

pub(super) fn list() -> Result<Vec<Interface>> {
    let (mut netlink, mut interfaces) = (Netlink::open()?, BTreeMap::new());
    let no_statistics = (
        libc::IFLA_EXT_MASK,
        libc::RTEXT_FILTER_SKIP_STATS.as_bytes(),
    );
    netlink.dump(
        libc::RTM_GETLINK,
        &[no_statistics],
        |message, attributes| {
            interfaces.extend(link(message, attributes).map(|link| (link.index, link)));
        },
    )?;
    netlink.dump(
        libc::RTM_GETADDR,
        &[],
        |message: AddressMessage, attributes| {
            if let Some(address) = address(&message, attributes)
                && let Some(interface) = interfaces.get_mut(&message.index)
            {
                interface.addresses.push(address);
            }
        },
    )?;
    Ok(interfaces.into_values().collect())
}

fn link(link: LinkMessage, attributes: Attributes<'_>) -> Option<Interface> {
    let text = |bytes| CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok();
    let kind = attributes
        .find(libc::IFLA_LINKINFO)
        .and_then(|info| Attributes(info).find(libc::IFLA_INFO_KIND));
    Some(Interface {
        name: text(attributes.find(libc::IFLA_IFNAME)?)?.to_owned(),
        index: link.index,
        hardware_type: link.hardware_type,
        is_running: link.flags & libc::IFF_RUNNING as u32 != 0,
        is_bridge: kind.and_then(text) == Some("bridge"),
        addresses: Vec::new(),
    })
}

fn address(message: &AddressMessage, attributes: Attributes<'_>) -> Option<IpAddr> {
    // Another host has the same address.
    if u32::from(message.flags) & libc::IFA_F_DADFAILED != 0 {
        return None;
    }
    // On a point-to-point link, `IFA_ADDRESS` is the other end's.
    let octets = attributes
        .find(libc::IFA_LOCAL)
        .or_else(|| attributes.find(libc::IFA_ADDRESS))?;
    match AddressFamily::from_raw(message.family.into()) {
        AddressFamily::INET => Some(<[u8; 4]>::try_from(octets).ok()?.into()),
        AddressFamily::INET6 => Some(<[u8; 16]>::try_from(octets).ok()?.into()),
        _ => None,
    }
}
