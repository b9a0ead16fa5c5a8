//! `[blocks.NAME]`: registers at fixed offsets in one mapping.

use crate::field::Position;
use crate::reader::{Section, Table, Value};
use crate::{Endian, Enum, Field, Name};

/// The largest offset of a register.
const MAX_OFFSET: u64 = 1 << 30;

/// Registers at fixed offsets, in device memory or in a record that a device reads or writes.
#[derive(Clone, Debug)]
pub struct Block {
    /// Its name.
    pub name: Name,
    /// What it is.
    pub doc: Option<String>,
    /// Its registers, lowest offset first.
    pub registers: Vec<Register>,
}

/// A word that is always read or written whole.
#[derive(Clone, Debug)]
pub struct Register {
    /// Its name.
    pub name: Name,
    /// What it is.
    pub doc: Option<String>,
    /// Where it starts in its block, in bytes.
    pub offset: usize,
    /// 1, 2, 4 or 8 bytes.
    pub size: usize,
    /// What software may do with it.
    pub access: Access,
    /// The barriers before each write.
    pub before: Vec<Barrier>,
    /// The barriers after each read or write.
    pub after: Vec<Barrier>,
    /// Its fields. If the spec lists none, there is one called `value`.
    pub fields: Vec<Field>,
}

/// What software may do with a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Read it.
    ReadOnly,
    /// Write it.
    WriteOnly,
    /// Read, write and modify it.
    ReadWrite,
    /// Read it, which resets it.
    ClearOnRead,
    /// Read it, and reset bits by writing ones.
    WriteOneToClear,
}

impl Access {
    /// Each right, with its word in a spec.
    pub const WORDS: &[(&str, Self)] = &[
        ("read_only", Self::ReadOnly),
        ("write_only", Self::WriteOnly),
        ("read_write", Self::ReadWrite),
        ("clear_on_read", Self::ClearOnRead),
        ("write_one_to_clear", Self::WriteOneToClear),
    ];
}

/// An ordering between the processor's accesses, as a device sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Barrier {
    /// Earlier stores before later stores.
    DmaWrite,
    /// Earlier loads before later loads and stores.
    DmaRead,
    /// As `DmaWrite`, and also empties the write-combining buffers.
    WcFlush,
}

impl Barrier {
    /// Each barrier, with its word in a spec.
    pub const WORDS: &[(&str, Self)] = &[
        ("dma_write", Self::DmaWrite),
        ("dma_read", Self::DmaRead),
        ("wc_flush", Self::WcFlush),
    ];

    fn read_list(list: Option<Value>) -> Option<Vec<Self>> {
        list.map_or(Some(Vec::new()), |list| {
            list.each(|item| item.choice("barrier", Self::WORDS))
        })
    }
}

impl Block {
    pub(crate) fn read(name: &Name, value: Value, enums: &Section<Enum>) -> Option<Self> {
        value.table(|table| {
            let doc = table.doc();
            let endian = table
                .required("endian")
                .and_then(Endian::read)
                .unwrap_or(Endian::Little);
            let list = table.required("registers")?.list()?;
            let read: Vec<_> = list
                .map(|item| item.table(|table| Register::read(table, endian, enums)))
                .collect();
            let sound = read.iter().all(Option::is_some);
            let mut registers: Vec<_> = read.into_iter().flatten().collect();

            for (index, register) in registers.iter().enumerate() {
                let name = &register.name;
                if let Some(other) = registers[..index]
                    .iter()
                    .find(|other| other.overlaps(register))
                {
                    let message = format!("register `{name}` overlaps `{}`", other.name);
                    value.errors.clash(&name.at, &other.name.at, message);
                }
            }
            registers.sort_by_key(|register| register.offset);
            sound.then(|| Self {
                name: name.clone(),
                doc,
                registers,
            })
        })
    }

    /// The name of the type generated for `register`, in snake case.
    pub fn type_of(&self, register: &Register) -> Name {
        Name::new(
            &format!("{}_{}", self.name, register.name),
            register.name.at.clone(),
        )
    }
}

impl Register {
    fn read(table: &mut Table, endian: Endian, enums: &Section<Enum>) -> Option<Self> {
        let name = table.required("name").and_then(|v| v.name('_'));
        let doc = table.doc();
        let size = table
            .required("size")
            .and_then(|v| match v.integer::<usize>(1..=8)? {
                size if size.is_power_of_two() => Some(size),
                _ => v.refuse("a register is 1, 2, 4 or 8 bytes long"),
            });
        let offset = table.required("offset").and_then(|v| {
            match (v.integer::<usize>(0..=MAX_OFFSET)?, size?) {
                (offset, size) if offset.is_multiple_of(size) => Some(offset),
                (_, size) => v.refuse(format!(
                    "a register of {size} bytes must start at a multiple of {size}"
                )),
            }
        });
        let access = table
            .required("access")
            .and_then(|v| v.choice("access right", Access::WORDS));
        let endian = table
            .optional("endian")
            .and_then(Endian::read)
            .unwrap_or(endian);
        let before = table.optional("before");
        if let (Some(before), Some(Access::ReadOnly | Access::ClearOnRead)) = (before, access) {
            before
                .error("`before` orders writes, and this register cannot be written; use `after`");
        }
        let before = Barrier::read_list(before);
        let after = Barrier::read_list(table.optional("after"));

        let word = size.unwrap_or(8);
        let fields = match table.optional("fields") {
            Some(list) => {
                let position = |field: &mut Table| {
                    Position::in_word(0, word, endian, Some(field.required("bits")?))
                };
                let (fields, sound) = Field::read_list(list, enums, position);
                sound.then_some(fields)?
            }
            None => vec![Field::whole(
                Name::new("value", name.as_ref()?.at.clone()),
                word,
                endian,
            )],
        };
        Some(Self {
            name: name?,
            doc,
            offset: offset?,
            size: size?,
            access: access?,
            before: before?,
            after: after?,
            fields,
        })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.offset < other.offset + other.size && other.offset < self.offset + self.size
    }
}
