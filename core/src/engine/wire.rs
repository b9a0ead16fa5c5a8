//! The engine's frames. Every number is little-endian.

#![forbid(unsafe_code)]

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Atomic, Frame, Received, RemoteKey, Width};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Denial;
use crate::message::Label;

/// The credit that a sender starts with. The receiver grants more as its memory allows.
pub(crate) const FIRST_CREDIT: usize = 512 << 10;
/// What a message costs beside its bytes: about what it takes to hold one unexpected.
pub(crate) const MESSAGE_COST: usize = 256;
/// Only messages this small may use the last of the credit. Others go by rendezvous.
pub(super) const SMALL: usize = 256;
pub(super) const RESERVED_CREDIT: usize = 128 << 10;
/// No route's frames may be longer, so that the first credit always covers one.
pub(super) const MAX_WHOLE: usize = 256 << 10;
/// No route's eager limit may be higher.
pub(super) const MAX_EAGER: usize = 2 << 20;
/// A longer stream lets short ones go first. No batch of a list's pieces is longer.
pub(super) const LONG: usize = 512 << 10;
/// Requests that may await their replies from one peer.
pub(super) const MAX_REQUESTS: usize = 256;

/// No window has this offset. A get from it is denied, but is told how to reach a window on a GPU.
pub(super) const WHERE_ON_DEVICE: u64 = u64::MAX;

/// Extents that one request may have.
pub(super) const MAX_EXTENTS: usize = 1024;

/// The frames that begin a message. Their `word` is the tag, and the low bits hold the label.
pub(super) const WHOLE: u8 = 0x10;
/// [`Opening`], then the first bytes. Stream frames bring the rest. Unless `confirm` is 0, that
/// operation is told when the last has arrived.
pub(super) const OPENING: u8 = 0x20;
/// [`Rts`], then perhaps a [`Reachable`]. An eager message is fetched even if it has no receive.
pub(super) const RTS: u8 = 0x30;
pub(super) const FORM: u8 = 0xf8;

/// `word` is credit that comes back.
pub(super) const CREDIT: u8 = 0x80;
/// For the sender's operation in `word`: [`Cts`], then perhaps a [`Reachable`] to write to.
pub(super) const CTS: u8 = 0x81;
/// For the get or the [`Cts::attempt`] in `word`: [`Part`], then its first bytes.
pub(super) const PART: u8 = 0x82;
/// As `PART`, for bytes that were written directly.
pub(super) const WRITTEN: u8 = 0x83;
/// The stream in progress ends here, unfinished.
pub(super) const CUT: u8 = 0x84;
/// Three ends of the rendezvous or confirmed send in `word`.
pub(super) const FIN: u8 = 0x85;
pub(super) const RETURNED: u8 = 0x86;
pub(super) const DECLINED: u8 = 0x87;
/// The rendezvous send in `word` is gone.
pub(super) const WITHDRAW: u8 = 0x88;
/// The sender would like the rendezvous send in `word` back, if it is still unmatched.
pub(super) const RECALL: u8 = 0x89;
/// Three requests, each answered by a `REPLY` with the same `word`. [`Request`], then the first
/// bytes.
pub(super) const PUT: u8 = 0x8b;
/// [`Request`]. A `PART` comes before the reply.
pub(super) const GET: u8 = 0x8c;
/// [`AtomicRequest`].
pub(super) const ATOMIC: u8 = 0x8d;
/// [`Reply`], then perhaps a [`WindowInfo`].
pub(super) const REPLY: u8 = 0x8e;
/// In place of a `REPLY` of 0 with nothing after it, for the request in `word` and each that the
/// payload names.
pub(super) const DONE: u8 = 0xc0;
/// In place of a short get's `PART` and `REPLY`: its bytes.
pub(super) const GOT: u8 = 0xc1;
/// As `PUT` and `GET`, for several runs: [`ListRequest`], then an [`Extent`] for each. A put's bytes
/// follow as a stream.
pub(super) const PUT_LIST: u8 = 0x91;
pub(super) const GET_LIST: u8 = 0x92;
/// An address of the sender's with a link that its first had no room for.
pub(super) const PATH: u8 = 0x93;
pub(super) const PING: u8 = 0x8f;
pub(super) const PONG: u8 = 0x90;
/// The part or the put in progress ends here, to let others go first. The rest follows as another.
pub(super) const PAUSE: u8 = 0x94;
/// The receiver no longer wants what it asked for of the send in `word`, and may ask again.
pub(super) const STOP: u8 = 0x95;
/// Sends have been waiting. `word` holds [`stalled`]'s flags, and a `BACKLOG` answers it.
pub(super) const STALLED: u8 = 0x96;
/// [`Backlog`]. `word` holds [`backlog`]'s flags.
pub(super) const BACKLOG: u8 = 0x97;
/// The sender's blocking send has failed as a deadlock, and so should the receiver's.
pub(super) const DEADLOCK: u8 = 0x98;
// The kinds from 0xe0 on are the router's.
/// The connection is about to end, for the reason in `word`.
pub(super) const BYE: u8 = 0x99;
/// Who the sender is, for `tautline top`: its pid and rank in `word`, and its host's name.
pub(super) const ABOUT: u8 = 0x9a;
pub(super) const BYE_FULL: u64 = 1;
pub(super) const BYE_SILENT: u64 = 2;

pub(super) mod stalled {
    /// The sender is short of credit.
    pub const FULL: u64 = 1;
    /// Its program is in a call that waits for them.
    pub const BLOCKING: u64 = 2;
    /// They have waited too long for a receiver that is merely slow.
    pub const LONG: u64 = 4;
    /// Both programs are to be told.
    pub const REPORT: u64 = 8;
}

pub(super) mod backlog {
    /// One of the messages is being received.
    pub const MOVING: u64 = 1;
    /// Unreceived messages are in the way.
    pub const HOLDS: u64 = 2;
    /// And the receiver's program is itself blocked, sending the other way.
    pub const STUCK: u64 = 4;
    /// The receiver's program has been told.
    pub const REPORTED: u64 = 8;
    /// How many tags are named.
    pub const TAGS: usize = 4;
}

#[inline(always)]
pub(super) fn kind(form: u8, label: Label) -> u8 {
    form | label.marks
}

/// The label that [`kind`] encoded, with its data still to be filled in.
#[inline(always)]
pub(super) fn label(kind: u8, tag: u64) -> Label {
    Label {
        marks: kind & !FORM,
        ..Label::tag(tag)
    }
}

/// The label and the bytes of a frame that is a whole message.
#[inline(always)]
pub(super) fn open_whole(frame: Received<'_>) -> Option<(Label, SourceBuf<'_>)> {
    let mut label = label(frame.kind, frame.word);
    if !label.has_data() {
        return Some((label, frame.payload));
    }
    let (data, bytes) = frame.payload.read()?;
    label.data = u64::from_le_bytes(data);
    Some((label, bytes))
}

/// The longest head that a stream's first bytes follow.
pub(super) const STREAM_HEAD: usize = size_of::<Request>();
const _: () = assert!(size_of::<Part>() <= STREAM_HEAD && size_of::<Opening>() <= STREAM_HEAD);

/// A frame's head, assembled from the structures below.
pub(super) struct Head {
    bytes: [u8; 64],
    len: usize,
}

impl Head {
    pub const EMPTY: Head = Head {
        bytes: [0; 64],
        len: 0,
    };

    #[inline]
    pub fn of(value: &(impl IntoBytes + Immutable)) -> Self {
        Self::EMPTY.and(Some(value))
    }

    #[inline]
    pub fn and(mut self, value: Option<&(impl IntoBytes + Immutable)>) -> Self {
        let bytes = value.map_or(&[][..], IntoBytes::as_bytes);
        self.bytes[self.len..self.len + bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
        self
    }

    #[inline]
    pub fn frame(&self, kind: u8, word: u64) -> Frame<'_> {
        Frame {
            kind,
            word,
            head: &self.bytes[..self.len],
            body: tautline_hw::shared::SourceBuf::EMPTY,
        }
    }
}

macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    Opening { len: U64, data: U64, confirm: U64 }
    Rts { len: U64, data: U64, op: U64, needs_receive: u8, is_eager: u8 }
    Cts { attempt: U64, offset: U64, len: U64, hint: u8 }
    ListRequest { key: U64, position: U64, span: U64 }
    Extent { offset: U64, end: U64 }
    Part { offset: U64, len: U64, send: U64 }
    Backlog { messages: U64, bytes: U64, tags: [U64; backlog::TAGS], tag_count: u8 }
    Request { key: U64, offset: U64, len: U64 }
    AtomicRequest { key: U64, offset: U64, operand: U64, new: U64, code: u8, width: u8 }
    Reply { value: U64, denial: u8 }
    WindowInfo { len: U64, access: u8, reachable: Reachable }
    Reachable { key: U64, address: U64, extra: [U64; 2], index: U32, nic: u8 }
}

impl From<RemoteKey> for Reachable {
    fn from(remote: RemoteKey) -> Self {
        Self {
            key: remote.key.into(),
            address: remote.address.into(),
            extra: remote.extra.map(U64::new),
            index: remote.index.into(),
            nic: remote.nic,
        }
    }
}

impl From<Reachable> for RemoteKey {
    fn from(wire: Reachable) -> Self {
        Self {
            index: wire.index.get(),
            nic: wire.nic,
            key: wire.key.get(),
            address: wire.address.get(),
            extra: wire.extra.map(U64::get),
        }
    }
}

impl Part {
    /// `send` is the sender's name for the rendezvous message, or 0 for a get.
    pub fn new(offset: usize, len: usize, send: u64) -> Self {
        Self {
            offset: (offset as u64).into(),
            len: (len as u64).into(),
            send: send.into(),
        }
    }
}

impl Request {
    #[inline(always)]
    pub fn new(key: u64, offset: u64, len: usize) -> Self {
        Self {
            key: key.into(),
            offset: offset.into(),
            len: (len as u64).into(),
        }
    }
}

impl AtomicRequest {
    #[inline(always)]
    pub fn new(key: u64, offset: u64, atomic: Atomic<u64>, width: Width) -> Self {
        let (code, operand, new) = match atomic {
            Atomic::Load => (0, 0, 0),
            Atomic::Swap(value) => (1, value, 0),
            Atomic::Add(value) => (2, value, 0),
            Atomic::And(value) => (3, value, 0),
            Atomic::Or(value) => (4, value, 0),
            Atomic::Xor(value) => (5, value, 0),
            Atomic::Min(value) => (6, value, 0),
            Atomic::Max(value) => (7, value, 0),
            Atomic::CompareSwap { expected, new } => (8, expected, new),
        };
        Self {
            key: key.into(),
            offset: offset.into(),
            operand: operand.into(),
            new: new.into(),
            code,
            width: width as u8,
        }
    }

    #[inline(always)]
    pub fn operation(&self) -> Option<(Atomic<u64>, Width)> {
        let (value, new) = (self.operand.get(), self.new.get());
        let atomic = match self.code {
            0 => Atomic::Load,
            1 => Atomic::Swap(value),
            2 => Atomic::Add(value),
            3 => Atomic::And(value),
            4 => Atomic::Or(value),
            5 => Atomic::Xor(value),
            6 => Atomic::Min(value),
            7 => Atomic::Max(value),
            8 => Atomic::CompareSwap {
                expected: value,
                new,
            },
            _ => return None,
        };
        let width = [Width::Four, Width::Eight]
            .into_iter()
            .find(|width| *width as u8 == self.width);
        Some((atomic, width?))
    }
}

impl From<Result<u64, Denial>> for Reply {
    #[inline]
    fn from(outcome: Result<u64, Denial>) -> Self {
        let (denial, value) = match outcome {
            Ok(value) => (0, value),
            Err(Denial::Key) => (1, 0),
            Err(Denial::Range { window }) => (2, window),
            Err(Denial::Access) => (3, 0),
            Err(Denial::Alignment) => (4, 0),
            Err(Denial::DeviceAtomic) => (5, 0),
            Err(Denial::DeviceFault) => (6, 0),
        };
        let value = value.into();
        Self { value, denial }
    }
}

impl Reply {
    #[inline]
    pub fn outcome(self) -> Result<u64, Denial> {
        let value = self.value.get();
        match self.denial {
            0 => Ok(value),
            2 => Err(Denial::Range { window: value }),
            3 => Err(Denial::Access),
            4 => Err(Denial::Alignment),
            5 => Err(Denial::DeviceAtomic),
            6 => Err(Denial::DeviceFault),
            _ => Err(Denial::Key),
        }
    }
}

/// What a peer sent that no correct peer would.
pub(super) type Violation = &'static str;

pub(super) const SHORT_FRAME: Violation = "a frame that is too short";
