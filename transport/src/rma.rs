//! Operations on a peer's memory that the peer's processor takes no part in.

use std::hint::black_box;
use tautline_hw::shared::{Atomic, DestBuf, SourceBuf, Width};

use crate::PeerId;

/// What peers may do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Get only.
    Read,
    /// Put only.
    Write,
    /// Get, put and atomics.
    ReadWrite,
}

impl Access {
    /// Whether everything that `wanted` allows is allowed.
    #[inline(always)]
    pub fn allows(self, wanted: Access) -> bool {
        self == wanted || self == Access::ReadWrite
    }

    /// The inverse of `access as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        [Access::Read, Access::Write, Access::ReadWrite]
            .into_iter()
            .find(|access| *access as u8 == code)
    }
}

/// How a peer names registered memory. The numbers mean what the provider wants them to, and arrive
/// from the peer unchecked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteKey {
    /// Which registration.
    pub index: u32,
    /// The proof of permission.
    pub key: u64,
    /// Where the memory starts.
    pub address: u64,
    /// Whatever else the provider needs.
    pub extra: [u64; 2],
    /// Which of its owner's NICs it is for. A provider leaves it 0.
    pub nic: u8,
}

impl RemoteKey {
    /// As the last of `extra`, it marks a key that a GPU's driver honours. No link makes or sees one.
    pub const BY_DEVICE: u64 = u64::from_be_bytes(*b"\xffGPU-IPC");

    /// A copy for a call out of line. Passing the original would make the fast path store it too.
    #[inline(always)]
    #[must_use]
    pub fn behind_barrier(self) -> Self {
        let key = black_box(self.key);
        Self { key, ..self }
    }

    /// Whether it has that mark.
    #[inline]
    pub fn is_by_device(&self) -> bool {
        self.extra[1] == Self::BY_DEVICE
    }
}

/// Memory that is open to peers.
#[derive(Debug)]
pub struct Mr {
    /// Which of an endpoint's links made it. A provider leaves it 0.
    pub link: u8,
    /// The provider's own name for it.
    pub handle: usize,
    /// What a peer needs.
    pub remote: RemoteKey,
}

/// An operation on registered memory.
#[derive(Clone, Copy, Debug)]
pub enum OneSided<'a> {
    /// Reads from the peer.
    Get(DestBuf<'a>),
    /// Writes to the peer. It is done once the peer can see the bytes.
    Put(SourceBuf<'a>),
    /// A provider performs it only if it is atomic with the target's own processors.
    Atomic(Atomic<u64>, Width),
}

impl OneSided<'_> {
    /// A copy for a call out of line. Passing the original would make the fast path store it too.
    #[inline(always)]
    #[must_use]
    pub fn behind_barrier(self) -> Self {
        match self {
            OneSided::Get(into) => OneSided::Get(black_box(into.skip(0))),
            OneSided::Put(from) => OneSided::Put(black_box(from.skip(0))),
            OneSided::Atomic(atomic, width) => OneSided::Atomic(atomic.map(black_box), width),
        }
    }

    /// How many bytes it touches, and the permission that it needs.
    #[inline(always)]
    pub fn needs(&self) -> (usize, Access) {
        match self {
            OneSided::Get(into) => (into.len(), Access::Read),
            OneSided::Put(from) => (from.len(), Access::Write),
            OneSided::Atomic(_, width) => (*width as usize, Access::ReadWrite),
        }
    }
}

/// What became of a one-sided operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    /// It is complete. The number is an atomic's earlier value.
    Done(u64),
    /// The device has it; [`Sink::finished`](crate::Sink::finished) follows.
    Pending,
    /// There is no room now.
    Busy,
    /// The memory is not, or no longer, open to it.
    Refused,
    /// This link cannot do it, and the engine should use frames.
    Unsupported,
}

/// A link that can open memory to peers. A spec claims it as `rma`.
///
/// # Safety
///
/// The engine frees memory once it has been deregistered or the link dropped, so no peer may write to
/// it afterwards, and no device or thread of this process may touch it. Library memory is the
/// exception: a link whose peers map it may [quarantine](crate::memory::Domain::quarantine) it. A
/// NIC may also go on reading the pages of a message's source, as long as it keeps them pinned.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Memory`",
    note = "implement it, or take `rma` out of the spec's `caps`"
)]
pub unsafe trait Memory {
    /// Opens memory to one-sided operations, first of all those of `to`. `None` leaves the engine
    /// to use frames.
    ///
    /// # Safety
    ///
    /// The memory must stay valid for `access` until [`deregister_mr`](Self::deregister_mr) or the
    /// link's drop.
    unsafe fn register_mr(&mut self, to: PeerId, memory: DestBuf<'_>, access: Access)
    -> Option<Mr>;

    /// Opens the source of a long message for reading. A link on which registering is dear may
    /// keep it open after an idle [`deregister_mr`](Self::deregister_mr), for the next message.
    ///
    /// # Safety
    ///
    /// As [`register_mr`](Self::register_mr).
    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.register_mr(to, memory, Access::Read) }
    }

    /// Prepares for another peer to use memory that is open. False if it cannot.
    fn share(&mut self, _to: PeerId, _mr: &Mr) -> bool {
        true
    }

    /// Closes memory. A peer that tries it later learns of the refusal and stays connected.
    /// `is_idle` says that every peer which was told of it has finished.
    fn deregister_mr(&mut self, mr: Mr, is_idle: bool);
}

/// A link that works on peers' memory by itself. A spec claims it as `rma`.
///
/// `To` names a peer: a [`PeerId`] on a transport, and a path on a datagram link.
///
/// # Safety
///
/// An operation's memory must be left alone once its end has been reported, its peer has been
/// disconnected or forgotten, or the link dropped. Its end must not be reported after those two.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Rma`",
    note = "implement it, or take `rma` out of the spec's `caps`"
)]
pub unsafe trait Rma<To = PeerId> {
    /// Starts an operation `offset` bytes into memory that a peer has opened. Several may be in
    /// flight with one `token`, and each is reported.
    ///
    /// # Safety
    ///
    /// If the answer is [`Started::Pending`], the operation's memory must stay valid until the link
    /// leaves it alone, as above.
    unsafe fn one_sided(
        &mut self,
        to: &To,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started;
}

/// A link whose [`Rma`] performs every atomic. A spec claims it as `atomic`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `RemoteAtomics`",
    note = "implement it, or take `atomic` out of the spec's `caps`"
)]
pub trait RemoteAtomics {}
