//! The sizes of a packet's parts, and the way to one peer.

use super::spec::Packet;

/// The unit of sending, of credit and of space in an eager buffer.
pub(super) const BLOCK: usize = Packet::SIZE;

/// The unit of the lengths in headers.
pub(super) const DWORD: usize = 4;

/// The start of a packet's first block, which is not sent.
pub(super) const PBC: usize = Packet::CLASS_LOW.offset;

/// The end of a packet on the wire, which the NIC adds and removes.
pub(super) const CRC: usize = 4;

/// A context on some port of the fabric.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Path {
    pub(super) lid: u16,
    pub(super) context: u8,
    pub(super) max_body: usize,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        (self.lid, self.context) == (other.lid, other.context)
    }
}
