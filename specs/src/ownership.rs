//! A ring's `ownership`: how the consumer learns that a slot is filled.

use crate::reader::{Table, Value};
use crate::{Entry, Field, Name};

/// How a ring's consumer learns that a slot is filled.
#[derive(Clone, Debug)]
pub enum Ownership {
    /// A bit is 0 on the first lap, and flips on each lap after.
    OwnerBit {
        /// The bit.
        field: Name,
        /// The field and value that tell a slot never yet filled from one filled on the first lap.
        invalid: Option<(Name, u64)>,
    },
    /// A bit is `first` on the first lap, and flips on each lap after.
    Phase {
        /// The bit.
        field: Name,
        /// Its value on the first lap.
        first: bool,
    },
    /// A field counts entries from `first` to `last`, and starts again.
    Sequence {
        /// The counter.
        field: Name,
        /// Its value in the first entry.
        first: u64,
        /// Its largest value.
        last: u64,
    },
    /// A field is not zero, and the consumer zeroes the slots it has read.
    Nonzero {
        /// The field.
        field: Name,
    },
    /// Each end publishes a free-running 32-bit count in shared memory.
    Index,
    /// The slot says nothing: the driver tells the device, and learns elsewhere which slots are free.
    Driver,
}

/// Reads the keys of one kind. The entry is absent if it was faulty.
type Reader = fn(&mut Table, Option<&Entry>) -> Option<Ownership>;

const KINDS: &[(&str, Reader)] = &[
    ("owner_bit", owner_bit),
    ("phase", phase),
    ("sequence", sequence),
    ("nonzero", |table, entry| {
        Some(Ownership::Nonzero {
            field: flag(table, entry)?.name.clone(),
        })
    }),
    ("index", |_, _| Some(Ownership::Index)),
    ("driver", |_, _| Some(Ownership::Driver)),
];

impl Ownership {
    pub(crate) fn read(value: Value, entry: Option<&Entry>) -> Option<Self> {
        value.table(|table| {
            match table
                .required("by")
                .and_then(|v| v.choice("ownership", KINDS))
            {
                Some(read) => read(table, entry),
                None => {
                    // Which keys belong depends on the kind, so pass those of every kind.
                    for key in ["field", "first", "last", "invalid"] {
                        table.optional(key);
                    }
                    None
                }
            }
        })
    }

    /// Whether each entry carries a value that depends on its number.
    pub fn is_stamped(&self) -> bool {
        matches!(
            self,
            Self::OwnerBit { .. } | Self::Phase { .. } | Self::Sequence { .. }
        )
    }
}

/// The field that the consumer polls, which one aligned load must fetch.
fn flag<'a>(table: &mut Table, entry: Option<&'a Entry>) -> Option<&'a Field> {
    let reference = table.required("field")?;
    let field = Field::find(&entry?.fields, reference)?;
    if field.offset % 8 + field.size > 8 {
        return reference.refuse(format!(
            "`{}` crosses a multiple of 8 bytes, so one load cannot read it",
            field.name
        ));
    }
    Some(field)
}

fn bit<'a>(table: &mut Table, entry: Option<&'a Entry>) -> Option<&'a Field> {
    let field = flag(table, entry)?;
    if field.width != 1 {
        let message = format!(
            "`{}` has {} bits, and this kind of ownership needs one",
            field.name, field.width
        );
        return table.required("field")?.refuse(message);
    }
    Some(field)
}

fn owner_bit(table: &mut Table, entry: Option<&Entry>) -> Option<Ownership> {
    let owner = bit(table, entry);
    let invalid = table.optional("invalid").map_or(Some(None), |invalid| {
        invalid.table(|table| {
            let field = flag(table, entry);
            let value = table
                .required("value")?
                .integer(0..=field.map_or(u64::MAX, Field::max));
            let (field, owner) = (field?, owner?);
            if field.offset / 8 != owner.offset / 8 || *field.name == *owner.name {
                return invalid.refuse(format!(
                    "`invalid` must name another field in the same 8 bytes as `{}`",
                    owner.name
                ));
            }
            Some(Some((field.name.clone(), value?)))
        })
    });
    Some(Ownership::OwnerBit {
        field: owner?.name.clone(),
        invalid: invalid?,
    })
}

fn phase(table: &mut Table, entry: Option<&Entry>) -> Option<Ownership> {
    let field = bit(table, entry);
    let first: u64 = table.required("first")?.integer(0..=1)?;
    Some(Ownership::Phase {
        field: field?.name.clone(),
        first: first == 1,
    })
}

fn sequence(table: &mut Table, entry: Option<&Entry>) -> Option<Ownership> {
    let field = flag(table, entry);
    let max = field.map_or(u64::MAX, Field::max);
    let first = table.required("first").and_then(|v| v.integer(0..=max - 1));
    let last = table
        .required("last")?
        .integer(first.unwrap_or(0) + 1..=max);
    Some(Ownership::Sequence {
        field: field?.name.clone(),
        first: first?,
        last: last?,
    })
}
