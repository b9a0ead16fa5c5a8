//! `tautline top`: the endpoints that are running on this host, and their peers.

mod json;
mod table;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use tautline::status::{self, Running, Users};

use crate::output::{Output, printable_lines};
use crate::pair::parse_seconds;

#[derive(Args)]
pub struct TopArgs {
    /// Only these processes
    #[arg(value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,

    /// Every user's processes, which takes root
    #[arg(short, long)]
    all_users: bool,

    /// Print once and exit, as with --json or without a terminal
    #[arg(long)]
    once: bool,

    /// How often to draw
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
}

pub fn run(args: &TopArgs, out: Output) -> Result<()> {
    if out.json || args.once || !io::stdout().is_terminal() {
        let endpoints = look(args);
        return out.result(&json::of(&endpoints), table::of(&endpoints));
    }
    // No mode of the terminal changes, so there is none to restore when a signal ends this.
    loop {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let size = size.map(|size| [size.ws_row, size.ws_col].map(usize::from));
        let [rows, columns] = size.filter(|size| !size.contains(&0)).unwrap_or([24, 80]);
        out.styled(screen(&table::of(&look(args)), rows, columns))?;
        std::thread::sleep(args.interval);
    }
}

fn look(args: &TopArgs) -> Vec<Running> {
    let mut endpoints = status::running(if args.all_users {
        Users::All
    } else {
        Users::Own
    });
    endpoints.retain(|one| args.pids.is_empty() || args.pids.contains(&one.pid));
    for one in &mut endpoints {
        if one.is_stopped || one.status.endpoint.is_stale() {
            for peer in &mut one.status.peers {
                for flow in [&mut peer.sent, &mut peer.received] {
                    (flow.messages_per_s, flow.bytes_per_s) = (0.0, 0.0);
                }
            }
        }
    }
    endpoints
}

/// What fits of the text, drawn over the last one.
fn screen(text: &str, rows: usize, columns: usize) -> String {
    let text = printable_lines(text);
    let mut lines = Vec::from_iter(text.lines().map(String::from));
    let room = rows.saturating_sub(2).max(1);
    let left_out = lines.len().saturating_sub(room);
    lines.truncate(room);
    lines.push(match left_out {
        0 => "Ctrl-C quits".into(),
        _ => format!("{left_out} more lines: name a process, or give --once. Ctrl-C quits"),
    });
    let cut = |line: &String| String::from_iter(line.chars().take(columns - 1));
    let lines = Vec::from_iter(lines.iter().map(cut));
    format!("\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_neither_wraps_nor_scrolls() {
        let drawn = screen("first line\nsecond\nthird\nfourth", 4, 7);
        assert_eq!(drawn, "\x1b[Hfirst \x1b[K\nsecond\x1b[K\n2 more\x1b[J");
    }
}
