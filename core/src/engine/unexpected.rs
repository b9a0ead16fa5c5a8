//! The store of messages that came before their receives.

#![forbid(unsafe_code)]

use slab::Slab;
use tautline_transport::{PeerId, RemoteKey};
use zerocopy::FromZeros;

use super::ops::OpId;
use super::wire::{MAX_EAGER, MESSAGE_COST};
use crate::matching::{Envelope, Links, UnexpectedQueue};
use crate::{Error, Label};

/// Bytes of emptied vectors that are kept, so that steady traffic allocates nothing.
const MAX_SPARE: usize = 4 << 20;
/// Capacities have this many steps to each doubling, so that rounding wastes little.
const STEPS: usize = 16;
const SIZES: usize = size_class(MAX_EAGER).0 + 1;
/// Once this much has been held and nearly all of it received, the memory goes back to the system.
const FLOOD: usize = 32 << 20;

/// Names a claimed message.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnexpectedId {
    pub(super) index: u32,
    pub arrival: u64,
}

/// What an RTS says beside the label and the length.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    pub theirs: u64,
    pub remote: Option<RemoteKey>,
    /// Whether the sender waits for a receive to have it, and not only this endpoint.
    pub needs_receive: bool,
}

#[derive(Debug)]
pub(super) enum Body {
    /// What has come so far.
    Bytes(Vec<u8>),
    Rendezvous(Offer),
    /// A rendezvous message that the store's own receive is fetching, and the receive that waits for it.
    Fetching {
        by: OpId,
        taker: Option<OpId>,
    },
    /// It was claimed, and then its sender gave up or went.
    Lost(Error),
}

#[derive(Debug)]
pub(super) struct Unexpected {
    pub from: PeerId,
    pub label: Label,
    pub len: usize,
    /// The credit that it ties up, and the memory.
    pub cost: usize,
    pub size: usize,
    pub arrival: u64,
    pub claimed: bool,
    /// Whether a receive has waited for its bytes in vain.
    pub is_lagging: bool,
    pub body: Body,
}

impl Unexpected {
    pub fn envelope(&self) -> Envelope {
        Envelope::new(self.from.0, self.label)
    }

    pub fn is_whole(&self) -> bool {
        matches!(&self.body, Body::Bytes(bytes) if bytes.len() == self.len)
    }
}

#[derive(Debug)]
pub(super) struct UnexpectedStore {
    pub messages: Slab<Unexpected>,
    pub queue: UnexpectedQueue,
    /// Joins the messages of each peer.
    pub links: Links,
    /// After a flood, memory goes back when less than this is held, and again at each eighth of that.
    mark: usize,
    is_drained: bool,
    pub last_arrival: u64,
    /// By their capacity's class.
    spares: [Vec<Vec<u8>>; SIZES],
    spare_bytes: usize,
}

impl Default for UnexpectedStore {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            queue: UnexpectedQueue::default(),
            links: Links::default(),
            mark: 0,
            is_drained: false,
            last_arrival: 0,
            spares: [const { Vec::new() }; SIZES],
            spare_bytes: 0,
        }
    }
}

/// The number and the capacity of the least class that holds `len` bytes.
#[inline]
const fn size_class(len: usize) -> (usize, usize) {
    let last = len.saturating_sub(1);
    let shift = (last | (STEPS * STEPS)).ilog2() - STEPS.ilog2();
    let doublings = (shift - STEPS.ilog2()) as usize;
    (
        doublings * STEPS + (last >> shift),
        ((last >> shift) + 1) << shift,
    )
}

impl UnexpectedStore {
    #[inline]
    pub fn next_arrival(&mut self) -> u64 {
        self.last_arrival += 1;
        self.last_arrival
    }

    /// An empty vector with room for `len` bytes, which is at most the eager limit. `None` if memory
    /// has run out.
    #[inline]
    pub fn vector(&mut self, len: usize) -> Option<Vec<u8>> {
        let (class, capacity) = size_class(len);
        if let Some(spare) = self.spares[class].pop() {
            self.spare_bytes -= capacity;
            return Some(spare);
        }
        let mut new = Vec::new();
        new.try_reserve_exact(capacity).ok().map(|()| new)
    }

    /// As [`UnexpectedStore::vector`], but full and of any length.
    pub fn zeroes(&mut self, len: usize) -> Option<Vec<u8>> {
        if len > MAX_EAGER {
            return u8::new_vec_zeroed(len).ok();
        }
        let mut bytes = self.vector(len)?;
        bytes.resize(len, 0);
        Some(bytes)
    }

    #[inline]
    pub fn recycle(&mut self, mut bytes: Vec<u8>) {
        let (class, capacity) = size_class(bytes.capacity());
        if let Some(spares) = self.spares.get_mut(class)
            && capacity == bytes.capacity()
            && self.spare_bytes + capacity <= MAX_SPARE
        {
            bytes.clear();
            self.spare_bytes += capacity;
            spares.push(bytes);
        }
    }

    /// Follows each change of the size of all the messages.
    #[inline]
    pub fn note_size(&mut self, held: usize) {
        if held >= FLOOD {
            self.mark = self.mark.max(held / 8);
        }
        self.is_drained =
            held < self.mark || (held == 0 && self.messages.capacity() * MESSAGE_COST >= FLOOD);
    }

    pub fn give_back(&mut self) {
        if std::mem::take(&mut self.is_drained) {
            if self.messages.is_empty() {
                *self = Self {
                    last_arrival: self.last_arrival,
                    ..Self::default()
                };
            }
            self.mark /= 8;
            tautline_transport::os::release_free_memory();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_length_has_the_least_class_that_holds_it_and_wastes_little() {
        let mut before = size_class(0);
        for len in 1..=MAX_EAGER {
            let (class, capacity) = size_class(len);
            assert!(
                (len..=len + (len / STEPS).max(STEPS)).contains(&capacity),
                "{len}"
            );
            assert_eq!(class, before.0 + usize::from(len > before.1), "{len}");
            assert_eq!(size_class(capacity), (class, capacity));
            before = (class, capacity);
        }
    }
}
