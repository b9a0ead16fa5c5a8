//! The picture of an entry or a register: a letter for each bit, and a legend.

use comfy_table::{Table, presets};
use tautline_specs::{Endian, Field, FieldKind, word};

const BYTES_PER_ROW: usize = 4;
const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const RESERVED: u8 = b'.';

/// How to read the pictures.
pub const KEY: &str = "Bytes are in memory order, each with its highest bit first. A dot is a reserved bit,\nand a question mark one that depends on the view.";

fn letter(index: usize) -> u8 {
    LETTERS[index % LETTERS.len()]
}

/// The lines that show `fields` in `size` bytes.
pub fn lines(size: usize, fields: &[Field]) -> Vec<String> {
    let mut lines = rows(size, fields, None);
    let mut views = Vec::new();
    for view in fields.iter().filter_map(|field| field.view.as_deref()) {
        if !views.contains(&view) {
            views.push(view);
            lines.push(format!("  view {view}:"));
            lines.extend(rows(size, fields, Some(view)));
        }
    }
    lines.push(String::new());
    lines.extend(legend(fields));
    lines
}

/// The fields of one view. Fields in no view get every row, and a view only those that it touches.
fn rows(size: usize, fields: &[Field], view: Option<&str>) -> Vec<String> {
    let mut bytes = vec![[RESERVED; 8]; size];
    for (index, field) in fields.iter().enumerate() {
        let mark = match field.view.as_deref() {
            own if own == view => letter(index),
            _ if view.is_none() => b'?',
            _ => continue,
        };
        for (offset, byte) in bytes
            .iter_mut()
            .enumerate()
            .skip(field.offset)
            .take(field.size)
        {
            let mask = field.mask_in_byte(offset);
            (0..8)
                .filter(|bit| mask & (0x80 >> bit) != 0)
                .for_each(|bit| byte[bit] = mark);
        }
    }

    let rows: Vec<_> = bytes.chunks(BYTES_PER_ROW).enumerate().collect();
    let runs = rows.chunk_by(|(_, row), (_, next)| row == next);
    let shown = runs
        .filter(|run| view.is_none() || run[0].1.as_flattened().iter().any(|bit| *bit != RESERVED));
    let line = |run: &[(usize, &[[u8; 8]])]| {
        let (first, row) = (run[0].0 * BYTES_PER_ROW, run[0].1);
        let bits: Vec<_> = row
            .iter()
            .map(|byte| String::from_utf8_lossy(byte))
            .collect();
        format!(
            "  {:>7}  {}",
            span(first, run.len() * row.len()),
            bits.join(" ")
        )
    };
    shown.map(line).collect()
}

fn span(first: usize, len: usize) -> String {
    if len == 1 {
        first.to_string()
    } else {
        format!("{first}-{}", first + len - 1)
    }
}

fn legend(fields: &[Field]) -> Vec<String> {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["", "field", "bytes", "bits", "type", ""]);
    for (index, field) in fields.iter().enumerate() {
        let (high, low) = (field.shift + field.width - 1, field.shift);
        let (bits, mut kind) = match &field.kind {
            FieldKind::Bytes => (String::new(), "bytes".to_owned()),
            FieldKind::Flag => (low.to_string(), "flag".to_owned()),
            FieldKind::Integer => (format!("{high}:{low}"), format!("u{}", field.width)),
            FieldKind::Enum(name) => (format!("{high}:{low}"), format!("enum {name}")),
        };
        if field.size > 1 && !bits.is_empty() {
            kind += &format!(", {}-endian", word(Endian::WORDS, field.endian));
        }
        let (letter, doc) = (
            char::from(letter(index)),
            field.doc.clone().unwrap_or_default(),
        );
        table.add_row([
            letter.to_string(),
            field.name.to_string(),
            span(field.offset, field.size),
            bits,
            kind,
            doc,
        ]);
    }
    table
        .lines()
        .map(|line| format!(" {}", line.trim_end()))
        .collect()
}
