//! Why a job could not be joined or a step not taken.

pub(super) const IN_STEP: &str = "every rank must make the same calls in the same order";

/// Why a job could not be joined, or could not go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A variable or an argument is wrong.
    #[error("{0}")]
    Invalid(String),
    /// A launcher started this process, but offers no interface that can be used.
    #[error("{0}")]
    NoInterface(String),
    /// A step did not finish by its deadline.
    #[error("{0}")]
    TimedOut(String),
    /// The launcher, the network or another rank failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Explains a failure to fetch what `rank` should have stored with the launcher.
    pub(super) fn reading_from(self, rank: usize) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!(
                "found nothing from rank {rank} ({cause}): {IN_STEP}"
            )),
            other => other,
        }
    }
}

/// The result of a step of a [`Job`](crate::Job).
pub type Result<T, E = Error> = std::result::Result<T, E>;
