//! `[rings.NAME]`: a circular queue of entries.

use crate::field::MAX_ENTRY_SIZE;
use crate::reader::{Section, Table, Value};
use crate::{Barrier, Block, Doorbell, Entry, Name, Ownership};

/// A circular queue. Its address and length are known only at run time.
#[derive(Clone, Debug)]
pub struct Ring {
    /// Its name.
    pub name: Name,
    /// What it is.
    pub doc: Option<String>,
    /// The name of the entry in its slots.
    pub entry: Name,
    /// Which end the driver has. If absent, it has both.
    pub direction: Option<Direction>,
    /// How the consumer learns that a slot is filled.
    pub ownership: Ownership,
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
    /// The register that reports progress to the device.
    pub doorbell: Option<Doorbell>,
}

/// Which end of a ring the driver has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// It produces.
    ToDevice,
    /// It consumes.
    FromDevice,
}

impl Direction {
    /// Each direction, with its word in a spec.
    pub const WORDS: &[(&str, Self)] = &[
        ("to_device", Self::ToDevice),
        ("from_device", Self::FromDevice),
    ];
}

impl Ring {
    pub(crate) fn read(
        name: &Name,
        value: Value,
        entries: &Section<Entry>,
        blocks: &Section<Block>,
    ) -> Option<Self> {
        value.table(|table| {
            let doc = table.doc();
            let entry = table.required("entry").and_then(|v| find_entry(entries, v));
            let direction = table
                .optional("direction")
                .map(|v| v.choice("direction", Direction::WORDS));
            let ownership = table
                .required("ownership")
                .and_then(|v| Ownership::read(v, entry));
            let variable_slot = table
                .optional("variable")
                .and_then(|v| v.table(|table| read_slot(table, entry)));
            let [entry_at_end, write_only] = ["entry_at_end", "write_only"].map(|key| {
                table
                    .optional(key)
                    .and_then(Value::boolean)
                    .unwrap_or(false)
            });
            let [reserved, spare] = ["reserved", "spare"].map(|key| {
                table
                    .optional(key)
                    .and_then(|v| v.integer(0..=65535))
                    .unwrap_or(0)
            });
            let needed = barriers_needed(direction.flatten(), ownership.as_ref(), write_only);
            let doorbell = table
                .optional("doorbell")
                .and_then(|v| v.table(|table| Doorbell::read(table, blocks, needed)));

            let ring = Self {
                name: name.clone(),
                doc,
                entry: entry?.name.clone(),
                direction: direction.map_or(Some(None), |valid| valid.map(Some))?,
                ownership: ownership?,
                variable_slot,
                entry_at_end,
                write_only,
                reserved,
                spare,
                doorbell,
            };
            ring.check_combination(table);
            Some(ring)
        })
    }

    /// Refuses keys that make no sense together.
    fn check_combination(&self, table: &mut Table) {
        let outbound = self.direction == Some(Direction::ToDevice);
        let inbound = self.direction == Some(Direction::FromDevice);
        let variable = self.variable_slot.is_some();
        let [driver, nonzero, index] = [
            matches!(self.ownership, Ownership::Driver),
            matches!(self.ownership, Ownership::Nonzero { .. }),
            matches!(self.ownership, Ownership::Index),
        ];
        let rules = [
            (
                "ownership",
                driver && !outbound,
                r#"ownership by `driver` needs `direction = "to_device"`"#,
            ),
            (
                "ownership",
                nonzero && !inbound,
                r#"ownership by `nonzero` needs `direction = "from_device"`"#,
            ),
            (
                "variable",
                variable && !driver && !nonzero,
                "variable-length entries need ownership by `driver` or `nonzero`",
            ),
            (
                "write_only",
                self.write_only && !outbound,
                r#"a write-only ring needs `direction = "to_device"`"#,
            ),
            (
                "entry_at_end",
                self.entry_at_end && (variable || self.write_only),
                "`entry_at_end` does not apply to variable-length or write-only rings",
            ),
            (
                "doorbell",
                self.doorbell.is_some() && self.direction.is_none(),
                "a ring with a doorbell needs a `direction`",
            ),
            (
                "spare",
                self.spare > 0 && inbound,
                "`spare` binds the producer, which here is the device",
            ),
            (
                "ownership",
                index
                    && (self.write_only
                        || self.reserved > 0
                        || self.spare > 0
                        || self.doorbell.is_some()),
                "a ring owned by `index` takes no `write_only`, `reserved`, `spare` or `doorbell`",
            ),
        ];
        for (key, broken, message) in rules {
            if broken && let Some(value) = table.optional(key) {
                value.error(message);
            }
        }
    }
}

fn find_entry<'a>(entries: &'a Section<Entry>, reference: Value) -> Option<&'a Entry> {
    let entry = entries.find("entry", reference)?;
    if !entry.size.is_multiple_of(8) {
        reference.error(format!(
            "a ring's entry must be a multiple of 8 bytes long, and `{}` has {}",
            entry.name, entry.size
        ));
    }
    Some(entry)
}

fn read_slot(table: &mut Table, entry: Option<&Entry>) -> Option<usize> {
    let value = table.required("slot")?;
    let slot: usize = value.integer(8..=MAX_ENTRY_SIZE as u64)?;
    if !slot.is_multiple_of(8) || slot < entry?.size {
        return value.refuse(format!(
            "`slot` must be a multiple of 8 and hold the entry's {} bytes",
            entry?.size
        ));
    }
    Some(slot)
}

/// What must come before a doorbell, so that the device sees the slots as the driver left them.
fn barriers_needed(
    direction: Option<Direction>,
    ownership: Option<&Ownership>,
    write_only: bool,
) -> &'static [&'static [Barrier]] {
    const STORES: &[Barrier] = &[Barrier::DmaWrite, Barrier::WcFlush];
    const LOADS: &[Barrier] = &[Barrier::DmaRead];
    match (direction, ownership) {
        (Some(Direction::ToDevice), _) if write_only => &[&[Barrier::WcFlush]],
        (Some(Direction::ToDevice), _) => &[STORES],
        (Some(Direction::FromDevice), Some(Ownership::Nonzero { .. })) => &[LOADS, STORES],
        (Some(Direction::FromDevice), _) => &[LOADS],
        (None, _) => &[],
    }
}
