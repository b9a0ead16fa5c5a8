//! The progress bar, on standard error.

use std::io::{self, IsTerminal, Write};

const WIDTH: usize = 20;

/// A launcher's pipe gets a line whenever the bar grows, and a terminal one line that changes.
pub fn show(doing: &str, done: usize, rounds: usize) {
    let filled = |done| done * WIDTH / rounds;
    let mut stderr = io::stderr();
    let (start, end) = match stderr.is_terminal() {
        true if done < rounds => ("\r", ""),
        true => ("\r", "\n"),
        false if done > 0 && filled(done) > filled(done - 1) => ("", "\n"),
        false => return,
    };
    let bar = "#".repeat(filled(done));
    let line = format!("{start}[{bar:WIDTH$}] {doing}: round {done} of {rounds}{end}");
    let _ = stderr.write_all(line.as_bytes());
}
