//! What `specs/verbs.toml` generates.

use tautline_transport::Address;
use zerocopy::FromBytes;

use crate::rdma::Port;

tautline_hw::provider!(builtin = "verbs");

impl IfaceAddress {
    /// The entry that an address has under `wire_id`.
    pub(crate) fn find(address: &Address, wire_id: u8) -> Option<Self> {
        Self::read_from_bytes(address.iface_address(wire_id)?).ok()
    }

    pub(crate) fn of(Port { gid, lid }: Port) -> Self {
        Self::new().with_gid(gid).with_lid(lid)
    }

    pub(crate) fn port(&self) -> Port {
        Port {
            gid: *self.gid(),
            lid: self.lid(),
        }
    }
}
