//! `fi_getinfo`.

mod heap;
mod nic;

use std::ffi::{c_char, c_int};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use tautline_abi::libfabric::*;

use self::heap::{boxed, bytes, string};
use super::{code, name_at, text};
use crate::attributes::Attributes;
use crate::name::{Format, NAME, Name};
use crate::status::{Status, ensure};
use crate::{selection, variables};

/// The source address of an endpoint that does not listen.
const NOWHERE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    result: *mut *mut fi_info,
) -> c_int {
    code(|| {
        let hints = hints.as_ref().copied().unwrap_or_default();
        let wanted = hints.fabric_attr.as_ref().copied().unwrap_or_default();
        let (provider, fabric) = (text(wanted.prov_name), text(wanted.name));
        let hinted = [&provider, &fabric].map(|name| name.as_deref().unwrap_or_default());
        ensure(variables::is_asked_for(hinted[0], hinted[1]), FI_ENODATA)?;
        // The bridge asks so for a vendor's provider, whose name the plug-in may have taken.
        ensure(flags & OFI_GETINFO_HIDDEN == 0, FI_ENODATA)?;
        let asked = attributes(&hints);
        if let Some(what) = asked.unmet() {
            tracing::debug!("fi_getinfo: the program asks for {what}");
            return Err(FI_ENODATA);
        }
        let name = NAME.to_string_lossy();
        ensure(fabric.is_none_or(|fabric| fabric == name), FI_ENODATA)?;

        let format = asked.format();
        let hinted = |address, len| name_at(format, address, len).map_err(|_| FI_ENODATA);
        let mut source = hinted(hints.src_addr, hints.src_addrlen)?;
        let mut destination = hinted(hints.dest_addr, hints.dest_addrlen)?;
        if !node.is_null() || !service.is_null() {
            let is_source = flags & FI_SOURCE != 0;
            let place = resolve(text(node).as_deref(), text(service).as_deref(), is_source)?;
            *(if is_source {
                &mut source
            } else {
                &mut destination
            }) = Some(Name::Place(place));
        }
        let local = source.and_then(Name::place).map(|at| at.ip());
        let domain = text(asked.domain.name);
        let domains = selection::domains(asked.wanted(), domain.as_deref(), local)?;
        let written = |name| format.write(name).ok_or(FI_ENODATA);
        let source = written(source.unwrap_or(Name::Place(NOWHERE)))?;
        let destination = destination.map(written).transpose()?;
        let beneath = variables::stand_in().and_then(|other| other.beneath.as_ref());
        *result = std::ptr::null_mut();
        for selected in domains.iter().rev() {
            let mut answer = asked.answer(selected.caps, api);
            answer.domain.name = string(&selected.domain);
            answer.domain.domain = asked.domain.domain;
            let nic = selected.port.as_ref().map(|port| nic::describe(port));
            *result = boxed(fi_info {
                next: *result,
                caps: answer.caps,
                addr_format: answer.addr_format,
                src_addrlen: source.len(),
                src_addr: bytes(&source),
                dest_addrlen: destination.as_ref().map_or(0, Vec::len),
                dest_addr: destination
                    .as_ref()
                    .map_or(std::ptr::null_mut(), |to| bytes(to)),
                tx_attr: boxed(answer.tx),
                rx_attr: boxed(answer.rx),
                ep_attr: boxed(answer.ep),
                domain_attr: boxed(answer.domain),
                fabric_attr: boxed(fi_fabric_attr {
                    // libfabric appends the provider's own name.
                    prov_name: beneath
                        .map_or(std::ptr::null_mut(), |name| bytes(name.to_bytes()).cast()),
                    name: string(&name),
                    ..Default::default()
                }),
                nic: nic.unwrap_or_default().cast(),
                ..Default::default()
            });
        }
        Ok(())
    })
}

pub(super) unsafe fn attributes(info: &fi_info) -> Attributes {
    Attributes {
        caps: info.caps,
        addr_format: info.addr_format,
        tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
        rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
        ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
        domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
    }
}

/// The format of one of our answers, and where its endpoints are to listen.
pub(super) unsafe fn source(info: &fi_info) -> Status<(Format, Option<SocketAddr>)> {
    let format = Format::of(info.addr_format).ok_or(FI_EINVAL)?;
    let source = name_at(format, info.src_addr, info.src_addrlen)?.and_then(Name::place);
    Ok(match format {
        Format::Opaque => (format, source),
        Format::Socket => (format, source.or(Some(NOWHERE))),
    })
}

/// As `getaddrinfo`: with no node, a source is every address of this host, and a peer is this host.
fn resolve(node: Option<&str>, service: Option<&str>, is_source: bool) -> Status<SocketAddr> {
    let port = service
        .map_or(Ok(0), |port| port.trim().parse())
        .map_err(|_| FI_ENODATA)?;
    let node = node.unwrap_or(if is_source { "0.0.0.0" } else { "127.0.0.1" });
    let found = (node, port).to_socket_addrs().map_err(|_| FI_ENODATA)?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or(FI_ENODATA)
}
