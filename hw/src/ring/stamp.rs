//! Entries that say themselves that they are ready: by owner bit, phase or sequence.

use crate::Field;

/// The values that a stamp takes.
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

    /// The stamp that follows `stamp`, which is cheaper to find than by [`at`](Self::at).
    #[inline(always)]
    pub(super) const fn next(self, stamp: u64, new_lap: bool) -> u64 {
        match self {
            Self::Lap { .. } => stamp ^ new_lap as u64,
            Self::Sequence { first, last } if stamp == last => first,
            Self::Sequence { .. } => stamp + 1,
        }
    }
}

/// The field that the producer writes last and the consumer reads first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// Where it lies.
    pub field: Field,
    /// The values that it takes.
    pub values: Stamping,
    /// A field in the same 8 bytes, and its value in a slot that was never filled.
    pub invalid: Option<(Field, u64)>,
}

impl Stamp {
    /// Whether `entry` is valid and carries the stamp `expected`.
    #[inline(always)]
    pub(super) fn matches(self, entry: &[u8], expected: u64) -> bool {
        let valid = match self.invalid {
            Some((field, value)) => field.get(entry) != value,
            None => true,
        };
        valid && self.field.get(entry) == expected
    }
}
