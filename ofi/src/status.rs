//! libfabric's error numbers, and the engine's errors as those.

use std::ffi::c_int;

use tautline::{Denial, Error, LossKind};
use tautline_abi::libfabric::*;

/// The error is one of libfabric's numbers, and positive.
pub type Status<T = ()> = Result<T, c_int>;

/// Fails with `error` unless the condition holds.
#[inline]
pub fn ensure(holds: bool, error: c_int) -> Status {
    if holds { Ok(()) } else { Err(error) }
}

/// The nearest number. A number cannot hold the cause and the remedy, so those are logged.
#[cold]
pub fn of(error: &Error) -> c_int {
    let number = match error {
        Error::Busy => return FI_EAGAIN,
        Error::Cancelled => return FI_ECANCELED,
        Error::Truncated { .. } => return FI_ETRUNC,
        Error::PeerGone(gone) => match gone.loss.kind {
            // A receive that is still posted when its peer finishes is commonplace.
            LossKind::Exited => {
                tracing::info!("{error}");
                return FI_ECONNRESET;
            }
            LossKind::Refused => FI_ECONNREFUSED,
            LossKind::Unreachable => FI_EHOSTUNREACH,
            _ => FI_EIO,
        },
        Error::NoProvider(_) => FI_ENODATA,
        Error::NoRoute { .. } => FI_EHOSTUNREACH,
        Error::Dial(_) => FI_ECONNREFUSED,
        Error::TimedOut(_) => FI_ETIMEDOUT,
        Error::Denied(Denial::Alignment) | Error::Input(_) | Error::Invalid(_) => FI_EINVAL,
        Error::Denied(_) => FI_EACCES,
        _ => FI_EIO,
    };
    tracing::warn!("{error}");
    number
}

/// The number for a failed system call.
#[cold]
pub fn of_os(doing: &str, error: impl Into<std::io::Error>) -> c_int {
    let error = error.into();
    tracing::warn!("{}", tautline_transport::os::explain(doing, &error));
    error.raw_os_error().unwrap_or(FI_EIO)
}
