//! Choosing who copies the bytes of a long message.

use tautline_hw::shared::DestBuf;

use crate::{PeerId, RemoteKey};

/// How the bytes of one long message travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// How many of the first bytes the receiver reads from the sender's memory.
    pub pull: usize,
    /// Whether the receiver registers its buffer, so that the sender can write the rest there.
    pub push: bool,
    /// What the sender's link finds in [`Frame::hint`](crate::Frame::hint) if it streams the rest.
    pub hint: u8,
}

impl Plan {
    /// Below this, asking the sender to write costs more than it saves.
    pub const MIN_PUSH: usize = 32 << 10;
}

/// A link's policy for long messages. The default suits a NIC.
pub trait Bulk {
    /// Plans a message of `len` bytes whose receive has matched. `source` is the sender's memory if
    /// that is registered, and `into` the receive's if that is in one piece.
    fn plan(
        &mut self,
        _from: PeerId,
        source: Option<RemoteKey>,
        _into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        Plan {
            pull: source.map_or(0, |_| len),
            push: source.is_none() && len >= Plan::MIN_PUSH,
            hint: 0,
        }
    }
}
