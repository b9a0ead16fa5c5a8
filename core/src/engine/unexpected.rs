//! The store of messages that came before their receives.

#![forbid(unsafe_code)]

use slab::Slab;
use tautline_transport::{PeerId, RemoteKey};

use crate::matching::UnexpectedQueue;
use crate::{Error, Label};

/// Bytes of emptied vectors that are kept, so that steady traffic allocates nothing.
const MAX_SPARE: usize = 4 << 20;
const MIN_CAPACITY: usize = 16;

/// Names a claimed message.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnexpectedId {
    pub(super) index: u32,
    pub arrival: u64,
}

#[derive(Debug)]
pub(super) enum Body {
    /// What has come so far.
    Bytes(Vec<u8>),
    Rendezvous {
        theirs: u64,
        remote: Option<RemoteKey>,
    },
    /// It was claimed, and then its sender gave up or went.
    Lost(Error),
}

#[derive(Debug)]
pub(super) struct Unexpected {
    pub from: PeerId,
    pub label: Label,
    pub len: usize,
    /// The credit that it ties up.
    pub cost: usize,
    pub arrival: u64,
    pub claimed: bool,
    pub body: Body,
}

#[derive(Debug, Default)]
pub(super) struct UnexpectedStore {
    pub messages: Slab<Unexpected>,
    pub queue: UnexpectedQueue,
    /// The cost of the messages whose senders have gone.
    pub orphaned: usize,
    last_arrival: u64,
    /// By the logarithm of their capacity.
    spares: [Vec<Vec<u8>>; 20],
    spare_bytes: usize,
}

impl UnexpectedStore {
    #[inline]
    pub fn next_arrival(&mut self) -> u64 {
        self.last_arrival += 1;
        self.last_arrival
    }

    /// An empty vector with room for `len` bytes, which is at most the eager limit.
    #[inline]
    pub fn vector(&mut self, len: usize) -> Vec<u8> {
        let capacity = len.max(MIN_CAPACITY).next_power_of_two();
        let spare = self.spares[capacity.ilog2() as usize].pop();
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        spare.unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    #[inline]
    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        if self.spare_bytes + bytes.capacity() <= MAX_SPARE {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spares[bytes.capacity().ilog2() as usize].push(bytes);
        }
    }
}
