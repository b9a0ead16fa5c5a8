//! Operations on a peer's memory that the peer's processor takes no part in.

use crate::shared::{Landing, Payload};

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

/// The size of an atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 32 bits.
    Four = 4,
    /// 64 bits.
    Eight = 8,
}

/// An atomic operation on an unsigned integer. Each yields the value from before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atomic<T> {
    /// Changes nothing.
    Load,
    /// Replaces the value.
    Swap(T),
    /// Adds, wrapping round.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Keeps the smaller.
    Min(T),
    /// Keeps the larger.
    Max(T),
    /// Stores `new` if the value is `expected`.
    CompareSwap {
        /// The value to look for.
        expected: T,
        /// The value to store.
        new: T,
    },
}

impl<T> Atomic<T> {
    /// The same operation on operands of another type.
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Atomic<U> {
        match self {
            Atomic::Load => Atomic::Load,
            Atomic::Swap(value) => Atomic::Swap(convert(value)),
            Atomic::Add(value) => Atomic::Add(convert(value)),
            Atomic::And(value) => Atomic::And(convert(value)),
            Atomic::Or(value) => Atomic::Or(convert(value)),
            Atomic::Xor(value) => Atomic::Xor(convert(value)),
            Atomic::Min(value) => Atomic::Min(convert(value)),
            Atomic::Max(value) => Atomic::Max(convert(value)),
            Atomic::CompareSwap { expected, new } => Atomic::CompareSwap {
                expected: convert(expected),
                new: convert(new),
            },
        }
    }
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
