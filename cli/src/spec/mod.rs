//! `tautline spec`: check provider specs and show their layouts.

mod check;
mod description;
mod layout;
mod show;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::output::Output;

#[derive(Subcommand)]
pub enum Command {
    /// Check spec files, and report every fault with its place
    Check {
        /// The files. They may inherit from each other, and may not share a name or a priority
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Show a spec's entries, registers and rings, bit by bit
    Show {
        /// A built-in provider's name, or a path that ends in .toml
        name: PathBuf,
    },
}

pub fn run(command: &Command, out: Output) -> Result<()> {
    match command {
        Command::Check { files } => check::run(files, out),
        Command::Show { name } => show::run(name, out),
    }
}
