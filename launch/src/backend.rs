//! What every kind of launcher provides, and within which limits.

use std::time::Duration;

use crate::deadline::Deadline;
use crate::error::{Error, Result};

/// The most bytes that one rank may give to [`Job::all_gather`](crate::Job::all_gather) or
/// [`Job::publish`](crate::Job::publish).
pub const MAX_GATHER_LEN: usize = 16 << 10;

/// The most ranks in a job.
pub const MAX_RANKS: usize = 1 << 20;

/// How long a step may block, unless `TAUTLINE_LAUNCH_TIMEOUT` or the caller says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// One way to reach the other ranks.
pub(super) trait Backend: Send {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>>;

    fn barrier(&mut self, deadline: Deadline) -> Result<()>;

    /// The launcher's store, if it has one.
    fn store(&mut self) -> Option<&mut dyn Store> {
        None
    }

    /// Tells the launcher that this rank ended well.
    fn finalize(&mut self, _deadline: Deadline) -> Result<()> {
        Ok(())
    }

    /// Asks the launcher to end every rank.
    fn abort(&mut self, _deadline: Deadline) -> Result<()> {
        Ok(())
    }
}

/// A launcher's store, from which a rank reads only what it needs.
pub(super) trait Store {
    /// Stores `mine`, and waits until every rank has done so. Returns the number of the round.
    fn publish(&mut self, mine: &[u8], deadline: Deadline) -> Result<u64>;

    fn fetch(&mut self, round: u64, rank: usize, deadline: Deadline) -> Result<Vec<u8>>;
}

/// A process's position in its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Place {
    pub(super) fn new(rank: usize, size: usize) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            Err(Error::Invalid(format!(
                "a job has 1 to {MAX_RANKS} ranks, not {size}"
            )))
        } else if rank >= size {
            Err(Error::Invalid(format!(
                "rank {rank} is outside a job of size {size}: ranks run from 0 to {}",
                size - 1
            )))
        } else {
            Ok(Self { rank, size })
        }
    }
}

/// A job of one rank, which needs no launcher.
pub(super) struct Alone;

impl Backend for Alone {
    fn all_gather(&mut self, mine: &[u8], _: Deadline) -> Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }

    fn barrier(&mut self, _: Deadline) -> Result<()> {
        Ok(())
    }
}
