//! The tautline command: query providers, check specs and links, and measure speed.

mod bench;
mod check;
mod devices;
mod exit;
mod fabric;
mod host;
mod info;
mod logging;
mod manual;
mod output;
mod pair;
mod providers;
mod selection;
mod spec;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::output::Output;

/// Query providers, check specs and links, and measure speed.
#[derive(Parser)]
#[command(name = "tautline", version, after_long_help = manual::REFERENCE)]
struct Cli {
    /// Print results as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show which providers and devices would be used, and why
    Info(info::InfoArgs),
    /// List, filter and compare providers
    Providers(providers::ProvidersArgs),
    /// Show each network device's state, addresses and counters
    Devices(devices::DevicesArgs),
    /// Measure latency, message rate and bandwidth
    Bench(bench::BenchArgs),
    /// Test that a provider does all that it claims
    Check(check::CheckArgs),
    /// Test every pair of a job's ranks, and name slow hosts and broken pairs
    Fabric(fabric::FabricArgs),
    /// Show this user's running endpoints: their peers, their traffic and what they wait for
    Top(top::TopArgs),
    /// Check provider specs, and show their layouts
    #[command(subcommand)]
    Spec(spec::Command),
    /// Print a shell's completion script
    Completions(manual::CompletionsArgs),
    /// Print the man page, or write one for each command
    Man(manual::ManArgs),
}

/// Runs the command on the process's arguments, with the providers of `R`.
///
/// `bench` and `check` start a copy of the running program as their peer, so call this before
/// anything else in `main`.
pub fn main<R: tautline::Registry>() -> ExitCode {
    let cli = Cli::parse();
    logging::init();
    let out = Output { json: cli.json };
    exit::status(match cli.command {
        Command::Info(args) => info::run::<R>(&args, out),
        Command::Providers(args) => providers::run::<R>(&args, out),
        Command::Devices(args) => devices::run(&args, out),
        Command::Bench(args) => bench::run::<R>(&args, out),
        Command::Check(args) => check::run::<R>(&args, out),
        Command::Fabric(args) => fabric::run::<R>(&args, out),
        Command::Top(args) => top::run(&args, out),
        Command::Spec(command) => spec::run(&command, out),
        Command::Completions(args) => manual::completions(&args, Cli::command(), out),
        Command::Man(args) => manual::man(&args, Cli::command(), out),
    })
}
