//! What a spec says of a ring.

use zerocopy::IntoBytes;

use super::Stamp;
use crate::register::Writable;
use crate::{Entry, Field};

/// A ring in a spec's `[rings]`.
pub trait RingLayout {
    /// What a slot holds. If entries vary in length, what each starts with.
    type Entry: Entry;
    /// How the consumer learns that a slot is filled.
    const OWNERSHIP: Ownership;
    /// How entries lie in the ring's memory.
    const SHAPE: Shape;
}

/// How a ring's consumer learns that a slot is filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// By an owner bit, a phase or a sequence number in the entry.
    Stamp(Stamp),
    /// This field is not zero. The consumer zeroes the slots that it has read.
    Nonzero(Field),
    /// Each end publishes a free-running 32-bit count in shared memory.
    Index,
    /// The driver tells the device, and learns elsewhere which slots are free.
    Driver,
}

/// How entries lie in a ring's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// If entries vary in length: the length of a slot, of which each takes as many as it needs.
    pub variable_slot: Option<usize>,
    /// Whether the entry lies at the end of a slot that is longer than it.
    pub entry_at_end: bool,
    /// Whether the memory must be written in whole slots, in ascending order, and never read.
    pub write_only: bool,
    /// How many slots at the start are no part of the queue.
    pub reserved: u32,
    /// How many slots the producer must leave empty.
    pub spare: u32,
}

/// A ring that the driver may fill.
#[diagnostic::on_unimplemented(
    message = "ring `{Self}` cannot be written",
    label = "its spec says `direction = \"from_device\"`"
)]
pub trait ToDevice: RingLayout {}

/// A ring that the driver may read.
#[diagnostic::on_unimplemented(
    message = "ring `{Self}` cannot be read",
    label = "its spec says `direction = \"to_device\"`"
)]
pub trait FromDevice: RingLayout {}

/// A ring whose ends share two indices.
#[diagnostic::on_unimplemented(
    message = "ring `{Self}` is not owned by `index`",
    note = "use `Producer` or `Consumer`"
)]
pub trait Indexed: RingLayout {}

/// A ring whose ends share no indices.
#[diagnostic::on_unimplemented(
    message = "ring `{Self}` is owned by `index`",
    note = "use `IndexProducer` or `IndexConsumer`"
)]
pub trait Unindexed: RingLayout {}

/// A ring whose entries vary in length.
#[diagnostic::on_unimplemented(
    message = "the entries of ring `{Self}` do not vary in length",
    label = "its spec has no `variable`"
)]
pub trait Variable: RingLayout {}

/// A ring with a register that tells the device how far the driver has come.
#[diagnostic::on_unimplemented(message = "ring `{Self}` has no `doorbell` in its spec")]
pub trait Doorbell: RingLayout {
    /// The register.
    type Register: Writable;
    /// The field that takes the value.
    const FIELD: Field;
    /// If present, the value is the next slot's offset in units of this many bytes. Otherwise it is
    /// the count of slots used so far, cut to the field's width.
    const OFFSET_UNIT: Option<usize>;
}

/// A ring owned by owner bit, phase or sequence.
///
/// `index` counts entries from 0 and never wraps; `entries` is the number of slots.
#[diagnostic::on_unimplemented(
    message = "ring `{Self}` is not owned by `owner_bit`, `phase` or `sequence`"
)]
pub trait Stamped: RingLayout {
    /// The field that the producer writes last and the consumer reads first.
    const STAMP: Field = stamp_of::<Self>().field;

    /// Marks `entry` as the ready entry number `index`.
    #[inline(always)]
    fn stamp(mut entry: Self::Entry, index: u64, entries: u32) -> Self::Entry {
        let stamp = const { stamp_of::<Self>() };
        stamp
            .field
            .set(entry.as_mut_bytes(), stamp.values.at(index, entries));
        entry
    }

    /// Whether `entry` is entry number `index`, rather than what its slot held before.
    #[inline(always)]
    fn is_ready(entry: &Self::Entry, index: u64, entries: u32) -> bool {
        let stamp = const { stamp_of::<Self>() };
        stamp.matches(entry.as_bytes(), stamp.values.at(index, entries))
    }
}

pub(super) const fn stamp_of<R: RingLayout + ?Sized>() -> Stamp {
    match R::OWNERSHIP {
        Ownership::Stamp(stamp) => stamp,
        _ => panic!("only a ring with a stamp may implement `Stamped`"),
    }
}
