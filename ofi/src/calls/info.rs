//! `fi_getinfo`.

use std::ffi::{c_char, c_int};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use tautline_abi::libfabric::*;

use super::{code, name_at, text};
use crate::attributes::Attributes;
use crate::name::{NAME, Name};
use crate::selection;
use crate::status::{Status, ensure};

/// libfabric copies and frees results at the size of its own structures, which may be newer.
const ROOM: usize = 1024;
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
        let asked = attributes(&hints);
        if let Some(what) = asked.unmet() {
            tracing::debug!("fi_getinfo: the program asks for {what}");
            return Err(FI_ENODATA);
        }
        let name = NAME.to_string_lossy();
        let fabric = hints
            .fabric_attr
            .as_ref()
            .and_then(|fabric| text(fabric.name));
        ensure(fabric.is_none_or(|fabric| fabric == name), FI_ENODATA)?;

        let mut source = name_at(hints.src_addr, hints.src_addrlen).map_err(|_| FI_ENODATA)?;
        let mut destination =
            name_at(hints.dest_addr, hints.dest_addrlen).map_err(|_| FI_ENODATA)?;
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
        let selected =
            selection::select(asked.wanted(), text(asked.domain.name).as_deref(), local)?;

        let mut answer = asked.answer(selected.caps, api);
        answer.domain.name = string(&selected.domain);
        answer.domain.domain = asked.domain.domain;
        let source = source.unwrap_or(Name::Place(NOWHERE));
        *result = boxed(fi_info {
            caps: answer.caps,
            src_addrlen: Name::SIZE,
            src_addr: boxed(source.to_bytes()).cast(),
            dest_addrlen: destination.map_or(0, |_| Name::SIZE),
            dest_addr: destination.map_or(std::ptr::null_mut(), |to| boxed(to.to_bytes()).cast()),
            tx_attr: boxed(answer.tx),
            rx_attr: boxed(answer.rx),
            ep_attr: boxed(answer.ep),
            domain_attr: boxed(answer.domain),
            // libfabric fills in the provider's name, and would take one from us for a layering.
            fabric_attr: boxed(fi_fabric_attr {
                name: string(&name),
                ..Default::default()
            }),
            ..Default::default()
        });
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

/// As `getaddrinfo`: with no node, a source is every address of this host, and a peer is this host.
fn resolve(node: Option<&str>, service: Option<&str>, is_source: bool) -> Status<SocketAddr> {
    let port = service
        .map_or(Ok(0), |port| port.trim().parse())
        .map_err(|_| FI_ENODATA)?;
    let node = node.unwrap_or(if is_source { "0.0.0.0" } else { "127.0.0.1" });
    let found = (node, port).to_socket_addrs().map_err(|_| FI_ENODATA)?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or(FI_ENODATA)
}

/// Zeroed memory that libfabric can `free`.
fn zeroed(len: usize) -> Void {
    // SAFETY: any size may be asked for.
    let memory = unsafe { libc::calloc(1, len) };
    assert!(!memory.is_null(), "out of memory");
    memory
}

unsafe fn boxed<T>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= ROOM / 2) };
    let memory = zeroed(ROOM).cast::<T>();
    memory.write(value);
    memory
}

unsafe fn string(text: &str) -> *mut c_char {
    let memory = zeroed(text.len() + 1);
    std::ptr::copy_nonoverlapping(text.as_ptr(), memory.cast(), text.len());
    memory.cast()
}
