//! `[rings.NAME]`: a circular queue of entries, and how its two ends agree on who owns a slot.

use crate::reader::{Section, Table, Value};
use crate::{Entry, Field, Name};

/// A circular queue. Its address and length are known only at run time.
#[derive(Clone, Debug)]
pub struct Ring {
    /// Its name.
    pub name: Name,
    /// What it is.
    pub doc: Option<String>,
    /// The name of the entry in its slots.
    pub entry: Name,
    /// How the consumer learns that a slot is filled.
    pub ownership: Ownership,
}

/// How a ring's consumer learns that a slot is filled.
#[derive(Clone, Debug)]
pub enum Ownership {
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
}

impl Ring {
    pub(crate) fn read(name: &Name, value: Value, entries: &Section<Entry>) -> Option<Self> {
        value.table(|table| {
            let doc = table.doc();
            let entry = table
                .required("entry")
                .and_then(|v| entries.find("entry", v));
            let ownership = table
                .required("ownership")?
                .table(|table| Ownership::read(table, entry));
            Some(Self {
                name: name.clone(),
                doc,
                entry: entry?.name.clone(),
                ownership: ownership?,
            })
        })
    }
}

impl Ownership {
    fn read(table: &mut Table, entry: Option<&Entry>) -> Option<Self> {
        let by = table
            .required("by")
            .and_then(|v| v.choice("ownership", &[("phase", true), ("sequence", false)]));
        let field = table
            .required("field")
            .and_then(|v| Field::find(&entry?.fields, v));
        let max = field.map_or(u64::MAX, Field::max);
        let first = table
            .required("first")
            .and_then(|v| v.integer::<u64>(0..=max - 1 + u64::from(by == Some(true))));
        if by? {
            return Some(Self::Phase {
                field: field?.name.clone(),
                first: first? == 1,
            });
        }
        let last = table.required("last")?.integer(first? + 1..=max);
        Some(Self::Sequence {
            field: field?.name.clone(),
            first: first?,
            last: last?,
        })
    }
}
