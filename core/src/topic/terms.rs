//! The shape of a topic's queue, and what a publisher and a subscriber tell each other.

#![forbid(unsafe_code)]

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{End, Error, Result};

pub(super) const LINE: usize = 64;
/// No sequence number gets this far, so sums of them do not overflow.
pub(super) const MAX_SEQUENCE: u64 = 1 << 62;

/// The tags between a relay and a subscriber that has dialled. A message's is its sequence number.
pub(super) mod tag {
    /// Carries the topic's name, and is answered with `TERMS`.
    pub const JOIN: u64 = u64::MAX;
    /// The same, from one that will join on the host instead.
    pub const ASK: u64 = JOIN - 1;
    pub const TERMS: u64 = JOIN - 2;
    /// Its data counts the messages that the subscriber has taken.
    pub const TAKEN: u64 = JOIN - 3;
    pub const CLOSED: u64 = JOIN - 4;
    pub const EVICTED: u64 = JOIN - 5;
}

/// What happens when a subscriber is a topic's whole depth behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Slow {
    /// It loses its oldest message, and [learns](super::Sample::missed) how many it lost.
    #[default]
    DropOldest,
    /// The publisher waits, and so do the other subscribers. Nothing is lost.
    Wait,
    /// Its subscription ends with [`End::Evicted`].
    Evict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub depth: usize,
    pub history: usize,
    pub max_len: usize,
    pub max_subscribers: usize,
    pub slow: Slow,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            depth: 1024,
            history: 0,
            max_len: 4096,
            max_subscribers: 256,
            slow: Slow::default(),
        }
    }
}

impl Shape {
    pub fn checked(self) -> Result<Self> {
        Err(Error::Invalid(if !(1..=1 << 24).contains(&self.depth) {
            "a topic's depth must be from 1 to 16,777,216"
        } else if self.history > self.depth {
            "a topic's history cannot be longer than its depth; raise that"
        } else if self.max_len > 1 << 30 {
            "a topic's max_len can be 1 GiB at most"
        } else if !(1..=1 << 16).contains(&self.max_subscribers) {
            "a topic's max_subscribers must be from 1 to 65,536"
        } else {
            return Ok(self);
        }))
    }

    /// An odd number of lines spreads the buffers over the cache's sets.
    pub fn stride(&self) -> usize {
        (self.max_len.div_ceil(LINE) | 1) * LINE
    }

    /// How many buffers one look at the subscribers frees.
    pub fn batch(&self) -> usize {
        ((2 << 20) / self.stride()).clamp(2, 256)
    }

    /// Each subscriber may hold one buffer that has left the queue.
    pub fn buffers(&self) -> usize {
        self.depth + self.batch() + self.max_subscribers
    }
}

/// Why a publisher turns a subscriber away.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    Unknown = 1,
    Full,
    Short,
}

/// A publisher's answer to a subscriber.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Terms {
    magic: [u8; 6],
    refusal: u8,
    slow: u8,
    sizes: [U64; 4],
    first: U64,
}

impl Terms {
    /// Its last byte is the version of these terms, the tags and the ring.
    const MAGIC: [u8; 6] = *b"topic1";

    pub fn new(shape: Shape, first: u64) -> Self {
        let sizes = [
            shape.depth,
            shape.history,
            shape.max_len,
            shape.max_subscribers,
        ];
        Self {
            magic: Self::MAGIC,
            refusal: 0,
            slow: shape.slow as u8,
            sizes: sizes.map(|size| U64::new(size as u64)),
            first: first.into(),
        }
    }

    pub fn refusing(why: Refusal) -> Self {
        Self {
            magic: Self::MAGIC,
            refusal: why as u8,
            ..Self::new_zeroed()
        }
    }

    pub fn is_unknown(&self) -> bool {
        self.refusal == Refusal::Unknown as u8
    }

    /// The topic's shape, and the subscriber's first message.
    pub fn accept(&self, name: &str) -> Result<(Shape, u64)> {
        let refused = |why| Err(Error::Dial(format!("topic {name:?} {why}").into()));
        if self.magic != Self::MAGIC {
            return refused("has a publisher of another release; rebuild both sides with the same");
        } else if self.is_unknown() {
            return refused("is not offered there; check the name, and that its publisher listens");
        } else if self.refusal == Refusal::Full as u8 {
            return refused("has all the subscribers that it allows; raise its max_subscribers");
        } else if self.refusal != 0 {
            return refused(
                "has a publisher that is out of descriptors or memory; see `ulimit -n`",
            );
        }
        let [depth, history, max_len, max_subscribers] = self.sizes.map(|it| it.get() as usize);
        let policies = [Slow::DropOldest, Slow::Wait, Slow::Evict];
        let slow = policies.into_iter().find(|slow| *slow as u8 == self.slow);
        let shape = slow.map(|slow| Shape {
            depth,
            history,
            max_len,
            max_subscribers,
            slow,
        });
        match (shape.map(Shape::checked), self.first.get()) {
            (Some(Ok(shape)), first @ ..MAX_SEQUENCE) => Ok((shape, first)),
            _ => Err(Error::Ended(End::Misbehaved)),
        }
    }
}
