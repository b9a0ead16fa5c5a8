//! The `tautline` command, with `acme` among its providers.

fn main() -> std::process::ExitCode {
    tautline_cli::main::<acme_provider::Providers>()
}
