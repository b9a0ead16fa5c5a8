//! Records, which travel in parcels. A long body is a message of its own, tagged with its call's id.
//!
//! Each call gets exactly one answer, even if it is cancelled, and its id is in use until then. So a
//! late reply is never taken for another call's, and both sides agree on how many are under way.

use bytes::{Buf, Bytes};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// A parcel's tag. Its low byte is the version of these records.
pub(super) const PARCEL: u64 = u64::from_be_bytes(*b"rpc    1");
/// A parcel is one frame on `shm`.
pub(super) const MAX_PARCEL: usize = 8192;
const MAX_INLINE: usize = 4096;
/// The longest request or reply.
pub(super) const MAX_BODY: usize = u32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Kind {
    /// A call that is answered with [`Limits`].
    Hello = 1,
    Call,
    Cancel,
    Reply,
    /// Its body is the error's text.
    Failed,
    /// The handler was dropped, for a cancellation or the deadline.
    Dropped,
}

#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    pub kind: Kind,
    pub id: U32,
    pub len: U32,
    pub method: U32,
    /// The time left until the deadline, or zero for none. The two sides share no clock.
    pub micros: U64,
}

impl Head {
    pub fn new(kind: Kind, id: u32, len: usize) -> Self {
        let (method, micros) = Default::default();
        Self {
            kind,
            id: id.into(),
            len: (len as u32).into(),
            method,
            micros,
        }
    }

    pub fn body_len(&self) -> usize {
        self.len.get() as usize
    }
}

/// Whether a body travels outside the parcel.
pub(super) fn is_apart(len: usize) -> bool {
    len > MAX_INLINE
}

/// What one client may have under way. Only bodies that travel apart count towards the bytes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Limits {
    pub calls: U32,
    pub bytes: U32,
}

/// How much of its [`Limits`] a client is using.
#[derive(Debug, Default)]
pub(super) struct Load {
    calls: usize,
    bytes: usize,
}

impl Load {
    fn weight(len: usize) -> usize {
        if is_apart(len) { len } else { 0 }
    }

    pub fn has_room(&self, len: usize, limits: Limits) -> bool {
        self.calls < limits.calls.get() as usize
            && self.bytes + Self::weight(len) <= limits.bytes.get() as usize
    }

    pub fn add(&mut self, len: usize) {
        (self.calls, self.bytes) = (self.calls + 1, self.bytes + Self::weight(len));
    }

    pub fn remove(&mut self, len: usize) {
        (self.calls, self.bytes) = (self.calls - 1, self.bytes - Self::weight(len));
    }
}

/// The peer has broken the protocol.
#[derive(Debug)]
pub(super) struct Garbage;

/// Takes the first record off a parcel, with its body unless that travels apart.
pub(super) fn next_record(parcel: &mut Bytes) -> Result<(Head, Option<Bytes>), Garbage> {
    let (head, rest) = Head::try_read_from_prefix(parcel).map_err(|_| Garbage)?;
    let inline = Some(head.body_len()).filter(|len| !is_apart(*len));
    if inline > Some(rest.len()) {
        return Err(Garbage);
    }
    parcel.advance(size_of::<Head>());
    Ok((head, inline.map(|len| parcel.split_to(len))))
}
