//! Choosing who copies the bytes of a long message.

use tautline_hw::shared::{DestBuf, SourceBuf};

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

    /// The plan of a link that must not register memory for one message: it reads if `can_pin` its
    /// buffer for longer, and otherwise asks for frames.
    pub fn pull_or_stream(
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
        can_pin: impl FnOnce(SourceBuf<'_>) -> bool,
    ) -> Self {
        let pulls = source.is_some() && into.is_none_or(|into| can_pin(into.take(len).as_source()));
        Self {
            pull: if pulls { len } else { 0 },
            ..Self::default()
        }
    }
}

/// A link's policy for long messages. The default suits one on which registering is cheap.
pub trait Bulk {
    /// Whether a posted message within the eager limit would have to wait for room here, although the
    /// receiver could read it without the sender's help.
    fn is_better_offered(&mut self, _to: PeerId, _len: usize) -> bool {
        false
    }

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
