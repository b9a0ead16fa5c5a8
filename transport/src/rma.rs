//! Operations on a peer's memory that the peer's processor takes no part in.

use tautline_hw::shared::{Atomic, Landing, Payload, Width};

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

/// Who does the copying, which decides how the engine moves a long message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Plain loads and stores, so that two processes can copy half each.
    Mapped,
    /// The kernel, which may or may not beat frames; the engine measures both.
    Kernel,
    /// A NIC.
    Device,
}

impl Medium {
    /// The inverse of `medium as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        [Medium::Mapped, Medium::Kernel, Medium::Device]
            .into_iter()
            .find(|medium| *medium as u8 == code)
    }
}

/// How a peer names exposed memory. The numbers mean what the provider wants them to, and arrive
/// from the peer unchecked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Who does the copying.
    pub medium: Medium,
    /// Which registration.
    pub region: u32,
    /// The proof of permission.
    pub key: u64,
    /// Where the memory starts.
    pub address: u64,
}

/// Memory that is open to a peer.
#[derive(Debug)]
pub struct Exposure {
    /// The provider's own name for it.
    pub handle: u64,
    /// What the peer needs.
    pub remote: Remote,
}

/// An operation on exposed memory.
#[derive(Clone, Copy, Debug)]
pub enum OneSided<'a> {
    /// Reads from the peer.
    Get(Landing<'a>),
    /// Writes to the peer. It is done once the peer can see the bytes.
    Put(Payload<'a>),
    /// A provider performs it only if it is atomic with the target's own processors.
    Atomic(Atomic<u64>, Width),
}

impl OneSided<'_> {
    /// How many bytes it touches, and the permission that it needs.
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
    /// The device has it; [`super::Sink::finished`] follows.
    Pending,
    /// There is no room now.
    Busy,
    /// The memory is not, or no longer, open to it.
    Refused,
    /// This link cannot do it, and the engine should use frames.
    Unsupported,
}
