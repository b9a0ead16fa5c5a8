//! Turns a command's result into a message and an exit status.

use std::error::Error;
use std::io::Write;
use std::process::ExitCode;

use tautline::launch;
use tautline::select::InputError;

use crate::output::{ClosedPipe, printable_lines};

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
/// `ENODATA`, as `fi_info` exits with.
const NO_MATCH: u8 = 61;

/// Bad usage or a bad spec: exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// No provider matches, and the command has printed the details: exit status 61.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoMatch(pub String);

/// Reports an error on standard error. Its type, or that of any of its causes, sets the status.
pub fn status(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    if error.chain().any(|cause| cause.is::<ClosedPipe>()) {
        return ExitCode::SUCCESS;
    }
    // With standard error gone too, the status is all that is left to report with.
    let _ = writeln!(
        std::io::stderr(),
        "error: {}",
        printable_lines(&format!("{error:#}"))
    );
    ExitCode::from(error.chain().find_map(special_status).unwrap_or(FAILURE))
}

fn special_status(cause: &(dyn Error + 'static)) -> Option<u8> {
    match cause.downcast_ref() {
        Some(tautline::Error::Input(_)) => Some(USAGE),
        Some(tautline::Error::NoProvider(_)) => Some(NO_MATCH),
        _ if cause.is::<Usage>() || cause.is::<InputError>() => Some(USAGE),
        _ if matches!(cause.downcast_ref(), Some(launch::Error::Invalid(_))) => Some(USAGE),
        _ if cause.is::<NoMatch>() => Some(NO_MATCH),
        _ => None,
    }
}
