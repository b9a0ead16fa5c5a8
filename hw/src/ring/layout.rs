//! What a spec says of a ring.

use zerocopy::IntoBytes;

use crate::{Entry, Field};

/// A ring in a spec's `[rings]`.
pub trait RingLayout {
    /// What a slot holds.
    type Entry: Entry;
}

/// The values that a [`Stamped`] ring's stamp takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stamping {
    /// One bit that flips on each lap.
    Lap {
        /// Its value on the first lap.
        first: bool,
    },
    /// A count of entries that starts again after `last`.
    Sequence {
        /// Its value in the first entry.
        first: u64,
        /// Its largest value.
        last: u64,
    },
}

impl Stamping {
    /// The stamp of entry number `index` in a ring of `entries` slots.
    #[inline(always)]
    pub const fn at(self, index: u64, entries: u32) -> u64 {
        match self {
            Self::Lap { first } if entries.is_power_of_two() => {
                ((index & entries as u64 != 0) ^ first) as u64
            }
            Self::Lap { first } => ((index / entries as u64) & 1) ^ first as u64,
            Self::Sequence { first, last } => match (last - first).checked_add(1) {
                Some(period) => first + index % period,
                None => index,
            },
        }
    }
}

/// A ring whose entries say themselves that they are ready: by owner bit, phase or sequence.
///
/// `index` counts entries from 0 and never wraps; `entries` is the number of slots.
pub trait Stamped: RingLayout {
    /// The field that the producer writes last and the consumer reads first.
    const STAMP: Field;
    /// The values that it takes.
    const STAMPING: Stamping;

    /// Marks `entry` as the ready entry number `index`.
    #[inline(always)]
    fn stamp(mut entry: Self::Entry, index: u64, entries: u32) -> Self::Entry {
        Self::STAMP.set(entry.as_mut_bytes(), Self::STAMPING.at(index, entries));
        entry
    }

    /// Whether `entry` is entry number `index`, rather than what its slot held before.
    #[inline(always)]
    fn is_ready(entry: &Self::Entry, index: u64, entries: u32) -> bool {
        Self::STAMP.get(entry.as_bytes()) == Self::STAMPING.at(index, entries)
    }
}
