//! Standard output. Commands print through [`Output`], as `println!` panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use serde::Serialize;

/// The reader of standard output has left, as `head` does. The command stops quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct ClosedPipe;

/// Where results go, and in which form the user wants them.
#[derive(Clone, Copy)]
pub struct Output {
    /// Whether `--json` was given.
    pub json: bool,
}

impl Output {
    /// Prints text and a newline. No name in it can steer the terminal.
    pub fn line(self, text: impl Display) -> Result<()> {
        self.styled(printable_lines(&text.to_string()))
    }

    /// As [`Output::line`], for text with escape sequences of ours, and names that are [`printable`].
    pub fn styled(self, text: impl Display) -> Result<()> {
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
            result => result.context("cannot write to standard output"),
        }
    }

    /// Prints a result: `value` as one line of JSON under `--json`, and `text` otherwise.
    pub fn result(self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json {
            self.line(serde_json::to_string(value)?)
        } else {
            self.line(text)
        }
    }
}

/// Text from elsewhere, with nothing left that a terminal would act on. The escapes are JSON's.
pub fn printable(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || reorders(c) {
            true => shown += &format!("\\u{:04x}", u32::from(c)),
            false => shown.push(c),
        }
    }
    shown
}

/// As [`printable`], but line breaks and tabs stay.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.split('\n').map(line)).join("\n")
}

/// A figure to three digits, with the SI prefix that suits it: `2.31 GB/s`, `850 ns`.
pub fn si(value: f64, unit: &str) -> String {
    const PREFIXES: [&str; 8] = ["n", "µ", "m", "", "k", "M", "G", "T"];
    if value <= 0.0 {
        return format!("0 {unit}");
    }
    // Rounded first, so that 999.9 becomes 1.00 k.
    let value: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let step = (value.log10() / 3.0).floor().clamp(-3.0, 4.0);
    let scaled = value / 1e3f64.powf(step);
    let decimals = 2 - scaled.log10().clamp(0.0, 2.0) as usize;
    let prefix = PREFIXES[(step + 3.0) as usize];
    format!("{scaled:.decimals$} {prefix}{unit}")
}

/// Lines up rows in columns, without borders.
pub fn columns<Row: IntoIterator<Item: Into<String>>>(
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(row.into_iter().map(|cell| printable_lines(&cell.into())));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits() {
        assert_eq!(si(2.314e9, "B/s"), "2.31 GB/s");
        assert_eq!(si(999.9, "B"), "1.00 kB");
        assert_eq!(si(850e-9, "s"), "850 ns");
        assert_eq!(si(12.34e-6, "s"), "12.3 µs");
        assert_eq!(si(0.0, "B/s"), "0 B/s");
    }

    #[test]
    fn control_characters_are_shown() {
        assert_eq!(
            printable("né\x1b[2J\n\u{202e}'"),
            r"né\u001b[2J\u000a\u202e'"
        );
    }
}
