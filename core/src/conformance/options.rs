//! What a run of the suite is given.

use std::time::Duration;

/// Why the suite could not be run. A case that fails is a [`Verdict`](super::Verdict) instead.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// How long a run may wait, and how much it does. Both sides must be given the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(super) timeout: Duration,
    pub(super) quick: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            quick: false,
        }
    }
}

impl Options {
    /// How long any one wait may take. The default is 10 s, and the run ends at the first case
    /// that uses it up.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs every case in one direction only, with fewer and shorter messages.
    pub fn quick(self, quick: bool) -> Self {
        Self { quick, ..self }
    }
}

/// How the sides of a run talk without the provider. With more than two, each in the first half
/// pairs with the one half a run further on.
pub trait Ranks {
    /// This side's number.
    fn rank(&self) -> usize;

    /// What every side gives, in order of rank.
    ///
    /// # Errors
    ///
    /// If another side has gone.
    fn gather(&mut self, mine: String) -> Result<Vec<String>, Error>;
}
