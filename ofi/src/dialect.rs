//! What a program and the plug-in have agreed on for a whole domain.

#![forbid(unsafe_code)]

use std::net::Ipv4Addr;

use crate::name::Format;

#[derive(Clone, Default)]
pub struct Dialect {
    pub format: Format,
    /// The address in an endpoint's name, if it listens on all of this host's.
    pub ip: Option<Ipv4Addr>,
    pub token: Option<String>,
    /// `FI_MR_PROV_KEY`.
    pub chooses_keys: bool,
    /// `FI_MR_VIRT_ADDR`, which needs the plug-in to choose the keys.
    pub has_virtual_addresses: bool,
    /// `FI_RMA_EVENT`.
    pub counts_remote: bool,
    /// `FI_HMEM`.
    pub takes_gpu_memory: bool,
}
