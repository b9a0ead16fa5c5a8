//! The tautline command, with the built-in providers.

fn main() -> std::process::ExitCode {
    tautline_cli::main::<tautline::Builtin>()
}
