//! Fields: runs of bits or bytes in an entry or a register.

use crate::diagnostic::{Sink, quoted};
use crate::names::Scope;
use crate::reader::{Section, Table, Value};
use crate::{Enum, Name};

/// The largest entry, in bytes.
pub(crate) const MAX_ENTRY_SIZE: usize = 4096;

/// The order of a word's bytes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Endian {
    /// Least significant first.
    Little,
    /// Most significant first.
    Big,
}

impl Endian {
    /// Each order, with its word in a spec.
    pub const WORDS: &[(&str, Self)] = &[("little", Self::Little), ("big", Self::Big)];

    pub(crate) fn read(value: Value) -> Option<Self> {
        value.choice("byte order", Self::WORDS)
    }
}

/// What a field holds.
#[derive(Clone, Debug)]
pub enum FieldKind {
    /// An unsigned integer.
    Integer,
    /// One bit.
    Flag,
    /// A value of the enum with this name.
    Enum(Name),
    /// Bytes with no order or meaning.
    Bytes,
}

/// Bits `shift..shift + width` of the `size`-byte word at `offset`, or `size` plain bytes there.
#[derive(Clone, Debug)]
pub struct Field {
    /// Its name.
    pub name: Name,
    /// What it means.
    pub doc: Option<String>,
    /// Where its word starts, in bytes.
    pub offset: usize,
    /// The length of its word, in bytes.
    pub size: usize,
    /// Its lowest bit in the word.
    pub shift: u32,
    /// Its length in bits.
    pub width: u32,
    /// The byte order of its word.
    pub endian: Endian,
    /// What it holds.
    pub kind: FieldKind,
    /// Its arm of a union. Only fields in different views may overlap.
    pub view: Option<Name>,
}

/// The ways in which an entry's field gives its position.
const POSITIONS: &str = "give `offset` and `size`, `offset` and `bytes`, or `bit` and `width`";

/// Where a field lies.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    offset: usize,
    size: usize,
    shift: u32,
    width: u32,
    endian: Endian,
    is_bytes: bool,
}

impl Position {
    /// The whole word at `offset`, or the part of it that `bits` selects.
    pub fn in_word(
        offset: usize,
        size: usize,
        endian: Endian,
        bits: Option<Value>,
    ) -> Option<Self> {
        let word = size as u32 * 8;
        let (high, low) = bits.map_or(Some((word - 1, 0)), |bits| read_bits(bits, word))?;
        Some(Self {
            offset,
            size,
            shift: low,
            width: high - low + 1,
            endian,
            is_bytes: false,
        })
    }

    /// Reads the position of an entry's field, in whichever way it is given.
    pub fn in_entry(table: &mut Table, default: Endian) -> Option<Self> {
        let [offset, size, bits, bytes, bit, width, endian] =
            ["offset", "size", "bits", "bytes", "bit", "width", "endian"]
                .map(|key| table.optional(key));
        if let (Some(_), Some(endian)) = (bytes, endian) {
            endian.error("a byte array has no byte order");
        }
        let endian = endian.map_or(Some(default), Endian::read);
        let max = MAX_ENTRY_SIZE as u64;
        match (offset, size, bits, bytes, bit, width) {
            (Some(offset), Some(size), bits, None, None, None) => {
                let (offset, size) = (offset.integer(0..=max), size.integer(1..=8));
                Self::in_word(offset?, size?, endian?, bits)
            }
            (Some(offset), None, None, Some(bytes), None, None) => {
                let (offset, size) = (offset.integer(0..=max), bytes.integer::<usize>(1..=max));
                let width = size? as u32 * 8;
                Some(Self {
                    offset: offset?,
                    size: size?,
                    shift: 0,
                    width,
                    endian: Endian::Little,
                    is_bytes: true,
                })
            }
            (None, None, None, None, Some(bit), Some(width)) => {
                let (first, width) = (bit.integer::<u32>(0..=max * 8), width.integer(1..=64));
                let (offset, shift, width) = (first? as usize / 8, first? % 8, width?);
                let size = u32::div_ceil(shift + width, 8) as usize;
                if endian? == Endian::Big {
                    return bit.refuse("`bit` counts in little-endian order; give a big-endian field `offset`, `size` and `bits`");
                }
                if size > 8 {
                    return bit.refuse("a field may touch at most 8 bytes; split it in two");
                }
                Some(Self {
                    offset,
                    size,
                    shift,
                    width,
                    endian: endian?,
                    is_bytes: false,
                })
            }
            _ => table
                .value
                .refuse(format!("the field's position is unclear: {POSITIONS}")),
        }
    }
}

/// Reads `"HIGH:LOW"` or `"BIT"`, within a word of `word` bits.
fn read_bits(value: Value, word: u32) -> Option<(u32, u32)> {
    let text = value.string()?;
    let (high, low) = text.split_once(':').unwrap_or((text, text));
    let (Ok(high), Ok(low)) = (high.trim().parse::<u32>(), low.trim().parse::<u32>()) else {
        let text = quoted(text);
        return value.refuse(format!(
            r#"{text} is not a bit range; write one bit as "3" and several as "7:4""#
        ));
    };
    if high < low {
        return value.refuse(format!(r#"the high bit comes first: write "{low}:{high}""#));
    }
    if high >= word {
        return value.refuse(format!(
            "bit {high} is out of range: the word has bits {}:0",
            word - 1
        ));
    }
    Some((high, low))
}

impl Field {
    /// Reads a list of fields, leaving out the faulty ones, and says whether there were none.
    pub(crate) fn read_list(
        list: Value,
        enums: &Section<Enum>,
        position: impl Fn(&mut Table) -> Option<Position>,
    ) -> (Vec<Self>, bool) {
        let Some(items) = list.list() else {
            return (Vec::new(), false);
        };
        let read: Vec<_> = items
            .map(|item| item.table(|table| Self::read(table, enums, &position)))
            .collect();
        let sound = read.iter().all(Option::is_some);
        let fields: Vec<_> = read.into_iter().flatten().collect();
        check_together(&fields, list.errors);
        (fields, sound)
    }

    fn read(
        table: &mut Table,
        enums: &Section<Enum>,
        position: impl Fn(&mut Table) -> Option<Position>,
    ) -> Option<Self> {
        let name = table.required("name").and_then(|v| v.name('_'));
        let doc = table.doc();
        let position = position(table);
        let values = table
            .optional("enum")
            .and_then(|v| Some((v, enums.find("enum", v)?)));
        let view = table.optional("view").map(|v| v.name('_'));

        let Position {
            offset,
            size,
            shift,
            width,
            endian,
            is_bytes,
        } = position?;
        let kind = match values {
            Some((reference, _)) if is_bytes => {
                return reference.refuse("a byte array cannot be an enum");
            }
            Some((reference, values)) => {
                if values.width() > width {
                    let (name, needed) = (&values.name, values.width());
                    reference.error(format!(
                        "enum `{name}` needs {needed} bits, but the field has {width}"
                    ));
                }
                FieldKind::Enum(values.name.clone())
            }
            None if is_bytes => FieldKind::Bytes,
            None if width == 1 => FieldKind::Flag,
            None => FieldKind::Integer,
        };
        let view = match view {
            Some(view) => Some(view?),
            None => None,
        };
        Some(Self {
            name: name?,
            doc,
            offset,
            size,
            shift,
            width,
            endian,
            kind,
            view,
        })
    }

    /// An integer that fills a word of `size` bytes.
    pub(crate) fn whole(name: Name, size: usize, endian: Endian) -> Self {
        let (width, kind) = (size as u32 * 8, FieldKind::Integer);
        Self {
            name,
            doc: None,
            offset: 0,
            size,
            shift: 0,
            width,
            endian,
            kind,
            view: None,
        }
    }

    /// The field of `fields` that `reference` names, which must hold a number.
    pub(crate) fn find<'a>(fields: &'a [Self], reference: Value) -> Option<&'a Self> {
        let options: Vec<_> = fields.iter().map(|field| (&*field.name, field)).collect();
        let field = reference.choice("field", &options)?;
        match field.kind {
            FieldKind::Bytes => {
                reference.refuse(format!("`{}` is a byte array, not a number", field.name))
            }
            _ => Some(field),
        }
    }

    /// The largest number that fits.
    pub fn max(&self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.width)
    }

    /// The bits that the field takes in byte `index` of its entry or register.
    pub fn mask_in_byte(&self, index: usize) -> u8 {
        if !(self.offset..self.offset + self.size).contains(&index) {
            return 0;
        }
        let significance = match (&self.kind, self.endian) {
            (FieldKind::Bytes, _) => return 0xff,
            (_, Endian::Little) => index - self.offset,
            (_, Endian::Big) => self.offset + self.size - 1 - index,
        };
        (self.max() << self.shift).to_le_bytes()[significance]
    }

    /// The first byte in which both fields claim a bit.
    fn overlap(&self, other: &Self) -> Option<usize> {
        let shared =
            self.offset.max(other.offset)..(self.offset + self.size).min(other.offset + other.size);
        shared
            .into_iter()
            .find(|&byte| self.mask_in_byte(byte) & other.mask_in_byte(byte) != 0)
    }
}

fn check_together(fields: &[Field], errors: &Sink) {
    let mut methods = Scope::new(&["new", "size"], errors);
    for (index, field) in fields.iter().enumerate() {
        let name = &field.name;
        methods.claim(
            name,
            [
                name.to_string(),
                format!("with_{name}"),
                format!("{name}_mut"),
            ],
        );

        let clash = fields[..index]
            .iter()
            .find_map(|other| match (&field.view, &other.view) {
                (Some(ours), Some(theirs)) if **ours != **theirs => None,
                _ => Some((other, field.overlap(other)?)),
            });
        if let Some((other, byte)) = clash {
            let message = format!(
                "field `{name}` overlaps `{}` in byte {byte}; move one, or give each its own `view` if they form a union",
                other.name
            );
            errors.clash(&name.at, &other.name.at, message);
        }
    }
}
