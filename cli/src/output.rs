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
    /// Prints text and a newline.
    pub fn line(self, text: impl Display) -> Result<()> {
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

/// Lines up rows in columns, without borders.
pub fn columns<Row: IntoIterator<Item: Into<String>>>(
    rows: impl IntoIterator<Item = Row>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        table.add_row(row.into_iter().map(Into::into).collect::<Vec<String>>());
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
