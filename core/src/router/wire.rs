//! The frames that the two ends of a session exchange beside the engine's.

#![forbid(unsafe_code)]

use tautline_transport::{Address, Frame, RemoteKey, SourceBuf};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Begins a lane, in each direction: [`Join`].
pub(super) const JOIN: u8 = 0xe0;
/// The lane's next frame has the position in `word`.
pub(super) const SEEK: u8 = 0xe1;
/// Everything before the position in `word` has arrived. The payload counts what this lane has brought.
pub(super) const ACK: u8 = 0xe2;
/// Asks for an `ACK` on this lane.
pub(super) const PROBE: u8 = 0xe3;
/// Nothing more comes on this lane, though the session goes on.
pub(super) const LEAVE: u8 = 0xe4;
/// Part of a [`Record`] and its payload, which together are too long for this lane's frames.
pub(super) const FRAGMENT: u8 = 0xe5;
/// The kinds above concern one lane. The rest have positions, as the engine's do.
pub(super) const LANE_KINDS: std::ops::RangeInclusive<u8> = JOIN..=FRAGMENT;
/// An address with one of the sender's paths. `word` holds its NIC's rate, above the NIC's number.
pub(super) const OFFER: u8 = 0xe6;
/// Two [`Key`]s to the same memory, on different NICs. If they are equal, there is no other.
pub(super) const ALIAS: u8 = 0xe7;

/// How far a sender may run ahead of what has been acknowledged.
pub(super) const WINDOW: u64 = 16 << 20;
/// No frame but a stream frame is longer.
pub(super) const MAX_FRAME: usize = 1 << 20;
/// The number of a NIC that its endpoint did not have when it opened.
pub(super) const NO_NIC: u8 = u8::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Join {
    /// The sender's name for the session, and the receiver's if it is known.
    pub epoch: U64,
    pub echo: U64,
    /// The sender's end of the lane.
    pub rate: U32,
    pub nic: u8,
    pub address: [u8; Address::SIZE],
}

/// What precedes a frame's payload in the log.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Record {
    pub word: U64,
    pub len: U32,
    pub kind: u8,
    pub unused: [u8; 3],
}

impl Record {
    pub const SIZE: usize = size_of::<Self>();

    #[inline(always)]
    pub fn of(frame: &Frame<'_>) -> Self {
        Self {
            word: frame.word.into(),
            len: (frame.payload_len() as u32).into(),
            kind: frame.kind,
            unused: [0; 3],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Key([U64; 5]);

impl From<RemoteKey> for Key {
    fn from(
        RemoteKey {
            index,
            key,
            address,
            extra: [first, second],
            nic,
        }: RemoteKey,
    ) -> Self {
        Self(
            [
                u64::from(nic) << 32 | u64::from(index),
                key,
                address,
                first,
                second,
            ]
            .map(U64::new),
        )
    }
}

impl From<Key> for RemoteKey {
    fn from(Key(words): Key) -> Self {
        let [place, key, address, first, second] = words.map(U64::get);
        Self {
            index: place as u32,
            key,
            address,
            extra: [first, second],
            nic: (place >> 32) as u8,
        }
    }
}

/// How far a frame moves the position. A stream may be cut anywhere, so only its bytes count.
#[inline(always)]
pub(super) fn span(kind: u8, len: usize) -> u64 {
    (len + if kind == Frame::STREAM {
        0
    } else {
        Record::SIZE
    }) as u64
}

pub(super) fn frame(kind: u8, word: u64, head: &[u8]) -> Frame<'_> {
    Frame {
        kind,
        word,
        head,
        body: SourceBuf::EMPTY,
    }
}
