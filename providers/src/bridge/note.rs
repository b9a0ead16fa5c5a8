//! What two bridges tell each other about the body of a long message.

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::Header;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Starts a note where a packet has its header. No header is these arbitrary bytes.
pub(super) const MARK: Header = *b"\xb7\x1e\x5a\xc3bridge note\x9d\x42\xe8\x07\x6f";

/// Asks for part of a source, to be sent to the asker's side port.
pub(super) const ASK: u8 = 1;
/// The body has been sent, and its source was open all along.
pub(super) const SENT: u8 = 2;
/// The body will not come, or must not be believed.
pub(super) const VOID: u8 = 3;

/// All but the first three fields are for `ASK` alone.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Note {
    pub kind: u8,
    /// The id in the sender's address.
    pub from: U64,
    /// The tag of the body, which the asker picks.
    pub tag: U64,
    pub source: U64,
    pub key: U64,
    pub offset: U64,
    pub len: U64,
    /// The side port's serial, and its name with zeros after it.
    pub serial: U64,
    pub name: [[u8; 16]; 4],
}

impl Note {
    /// Its bytes without the zeros at their end, so that it is more often injected.
    pub fn trimmed(&self) -> &[u8] {
        let bytes = self.as_bytes();
        &bytes[..bytes
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last + 1)]
    }

    /// The inverse of [`trimmed`](Self::trimmed).
    pub fn read(bytes: SourceBuf<'_>) -> Self {
        let mut note = Self::default();
        DestBuf::from(note.as_mut_bytes()).copy_from(bytes);
        note
    }
}
