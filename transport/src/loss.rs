//! How a peer came to be gone.

use std::fmt;

/// The ways of losing a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LossKind {
    /// The kernel or the device reported that its endpoint closed or its process ended.
    Exited,
    /// It stayed silent past the deadline, or no path leads to it. It may still be running.
    Unreachable,
    /// It would not take this endpoint.
    Refused,
    /// It sent something that the protocol does not allow.
    Misbehaved,
    /// A resource limit of this process was reached.
    Limit,
    /// This endpoint ended the connection.
    Disconnected,
}

/// Why a peer is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// The category, for programs.
    pub kind: LossKind,
    /// The cause and the remedy, for people.
    pub detail: String,
}

impl Loss {
    /// A loss of the given kind.
    #[cold]
    pub fn new(kind: LossKind, detail: impl Into<String>) -> Self {
        Self {
            kind,
            detail: detail.into(),
        }
    }

    /// The peer's end of the connection closed.
    #[cold]
    pub fn exited() -> Self {
        Self::new(
            LossKind::Exited,
            "its process ended, or it closed its endpoint or this connection",
        )
    }

    /// The peer sent `what`, which no correct peer sends.
    #[cold]
    pub fn misbehaved(what: &str) -> Self {
        Self::new(
            LossKind::Misbehaved,
            format!("it sent {what}; check that both sides run the same release"),
        )
    }

    /// A local system call failed while serving the peer.
    #[cold]
    pub fn os(doing: &str, error: impl Into<std::io::Error>) -> Self {
        let error = error.into();
        let kind = if crate::os::is_limit(&error) {
            LossKind::Limit
        } else {
            LossKind::Unreachable
        };
        Self::new(kind, crate::os::explain(doing, &error))
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            LossKind::Exited => "has exited",
            LossKind::Unreachable => "is unreachable",
            LossKind::Refused => "refused the connection",
            LossKind::Misbehaved => "broke the protocol",
            LossKind::Limit => "cannot be served",
            LossKind::Disconnected => "was disconnected",
        };
        write!(f, "{what}: {}", self.detail)
    }
}

/// Why a provider did not open: the cause, and the remedy where there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct OpenError(pub String);

impl OpenError {
    /// Describes a failed system call, naming the limit if one was reached.
    pub fn os(doing: &str, error: impl Into<std::io::Error>) -> Self {
        Self(crate::os::explain(doing, &error.into()))
    }
}
