//! Copying straight between the GPU memory of two processes of one user on one host.
//!
//! An exporter makes a [`Grant`], and sends its key by any link. An importer [reaches](Reach) the
//! memory with that key. The first time, it asks a thread of the exporter's for the driver's handles,
//! over a Unix socket that can carry descriptors, and it keeps what it maps. Two tables in shared
//! memory then say which grants stand and which are in use, so the exporter takes no further part.

mod exports;
mod imports;
mod mapping;
mod service;
mod tables;
mod wire;

use std::sync::OnceLock;

use tautline_transport::RemoteKey;
use tautline_transport::os::parse_switch;

pub use self::exports::Grant;
pub use self::imports::Reach;
use crate::allocation::Sharing;
use crate::buffer::DeviceBuffer;
use crate::driver::{Error, Result};

const VARIABLE: &str = "TAUTLINE_CUDA_IPC";

/// Why IPC is not to be used at all, if that is so.
pub fn why_off() -> Option<&'static str> {
    static WHY: OnceLock<Option<String>> = OnceLock::new();
    let read = || {
        let value = std::env::var(VARIABLE).ok()?;
        match parse_switch(&value) {
            Some(false) => Some(format!("{VARIABLE} turns IPC off")),
            None if !value.trim().is_empty() => {
                Some(format!("{VARIABLE} is `{value}`; set it to 1 or 0"))
            }
            _ => None,
        }
    };
    WHY.get_or_init(read).as_deref()
}

/// Why no other process could map a buffer, if that is so.
pub fn why_not(buffer: &DeviceBuffer) -> Option<&'static str> {
    why_off().or(match buffer.allocation()?.sharing {
        Sharing::None(why) => Some(why),
        _ => None,
    })
}

/// Opens a buffer to whoever is given the key.
///
/// # Errors
///
/// If descriptors, threads or room for grants have run out.
pub fn grant(buffer: &DeviceBuffer) -> Result<Grant> {
    service::exports()?.grant(buffer)
}

/// Begins to use the memory that a key names, from the context of `local`. `None` if the grant or its
/// process has ended.
///
/// # Errors
///
/// If it cannot be mapped here.
pub fn reach(key: RemoteKey, local: &DeviceBuffer) -> Result<Option<Reach>> {
    if let Some(why) = why_off() {
        return Err(Error::new(why));
    }
    let own = service::exports()?.name();
    local
        .context()
        .map_or(Ok(None), |context| imports::reach(key, context, own))
}
