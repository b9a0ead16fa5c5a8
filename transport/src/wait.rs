//! Sleeping until a link has work.

use std::os::fd::BorrowedFd;
use std::time::Duration;

/// A link that a thread can sleep on. A spec claims it as `wait_fd`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Wait`",
    note = "implement it, or take `wait_fd` out of the spec's `caps`"
)]
pub trait Wait {
    /// Descriptors, fixed for the link's life, of which one is readable when there is work after
    /// [`arm`](Self::arm).
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Prepares for a sleep that ends on an arrival, a loss,  or room for what was refused. The
    /// link may be polled and sent on before the `disarm`.
    fn arm(&mut self) -> Arm;

    /// Follows every [`arm`](Self::arm), when the sleep is over or did not happen.
    fn disarm(&mut self) {}
}

/// Whether the caller of [`Wait::arm`] may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// Work is waiting, or the link cannot wake a sleeper.
    Ready,
    /// Sleep until a descriptor is readable, or for the given time at most.
    Sleep(Option<Duration>),
}

impl Arm {
    /// The answer of a link that cannot wake a sleeper: a nap of the spec's `nap_us`, or else 1 ms.
    pub const fn nap(spec: &crate::Spec) -> Arm {
        Arm::Sleep(Some(Duration::from_micros(match spec.limit("nap_us") {
            Some(micros) => micros as u64,
            None => 1000,
        })))
    }

    /// The answer for two links that are waited on together.
    #[must_use]
    pub fn and(self, other: Arm) -> Arm {
        match (self, other) {
            (Arm::Sleep(a), Arm::Sleep(b)) => Arm::Sleep(a.into_iter().chain(b).min()),
            _ => Arm::Ready,
        }
    }
}
