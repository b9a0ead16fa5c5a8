//! `[entries.NAME]`: a layout in memory or on the wire.

use crate::field::{MAX_ENTRY_SIZE, Position};
use crate::reader::{Section, Value};
use crate::{Endian, Enum, Field, Name};

/// A fixed number of bytes, divided into fields. Bits that no field claims are reserved.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name.
    pub name: Name,
    /// What it is.
    pub doc: Option<String>,
    /// Its length in bytes.
    pub size: usize,
    /// Its fields, in file order.
    pub fields: Vec<Field>,
}

impl Entry {
    pub(crate) fn read(name: &Name, value: Value, enums: &Section<Enum>) -> Option<Self> {
        value.table(|table| {
            let doc = table.doc();
            let size = table.required("size").and_then(|v| v.integer(1..=MAX_ENTRY_SIZE as u64));
            let endian = table.required("endian").and_then(Endian::read).unwrap_or(Endian::Little);
            let (fields, sound) =
                Field::read_list(table.required("fields")?, enums, |field| Position::in_entry(field, endian));

            let size = size?;
            for field in fields.iter().filter(|field| field.offset + field.size > size) {
                let (field_name, last) = (&field.name, field.offset + field.size - 1);
                let message = format!(
                    "field `{field_name}` is out of range: it ends at byte {last}, and `{name}` has bytes 0 to {}",
                    size - 1
                );
                value.errors.error(&field_name.at, message);
            }
            sound.then(|| Self { name: name.clone(), doc, size, fields })
        })
    }
}
