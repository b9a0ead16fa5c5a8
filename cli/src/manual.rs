//! `tautline completions` and `tautline man`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command, ValueHint};
use clap_complete::Shell;
use serde_json::json;

use crate::exit::Usage;
use crate::output::Output;

/// The end of `--help` and of the man page.
pub const REFERENCE: &str = "\
Environment (a flag beats a variable, and an empty variable counts as unset):
  TAUTLINE_PROVIDER    Like -p
  FI_PROVIDER          Used when that is unset: a filter that keeps the built-in order
  TAUTLINE_DEVICE      Like -d
  TAUTLINE_ALLOW_BETA  Like --allow-beta
  TAUTLINE_PROGRESS    auto (the default), or manual for no progress thread
  TAUTLINE_LOG         off, error, warn (the default), info, debug or trace
  FI_LOG_LEVEL         Used when that is unset, with libfabric's levels

Exit status:
  0   Success
  1   Failure while running
  2   Bad usage or a bad spec
  61  No provider matches";

#[derive(Args)]
pub struct CompletionsArgs {
    /// The shell to complete in
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Args)]
pub struct ManArgs {
    /// Write tautline.1 and a page for each command into this directory
    #[arg(long, value_hint = ValueHint::DirPath)]
    dir: Option<PathBuf>,
}

pub fn completions(args: &CompletionsArgs, mut command: Command, out: Output) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "tautline", &mut script);
    let script = String::from_utf8(script)?;
    out.result(&json!({ "script": script }), script.trim_end())
}

pub fn man(args: &ManArgs, command: Command, out: Output) -> Result<()> {
    let Some(dir) = &args.dir else {
        let mut page = Vec::new();
        clap_mangen::Man::new(command).render(&mut page)?;
        let page = String::from_utf8(page)?;
        return out.result(&json!({ "page": page }), page.trim_end());
    };
    let shown = dir.display().to_string();
    if dir.is_file() {
        return Err(Usage(format!("--dir needs a directory, and {shown} is a file")).into());
    }
    std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(command, dir))
        .with_context(|| format!("cannot write man pages to {shown}"))?;
    out.result(
        &json!({ "dir": shown }),
        format_args!("wrote man pages to {shown}"),
    )
}
