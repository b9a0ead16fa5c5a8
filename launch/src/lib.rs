//! How the ranks of a parallel job find each other.
//!
//! A [`Job`] exchanges a few bytes, such as addresses, through the launcher that started the
//! process (`mpiexec`, `mpirun` or `srun`) or through a plain rendezvous at a host and port.
//!
//! ```
//! use tautline_launch::Job;
//!
//! match Job::from_env()? {
//!     Some(mut job) => {
//!         let greetings = job.all_gather(b"hello")?;
//!         println!("rank {} heard from {} ranks", job.rank(), greetings.len());
//!     }
//!     None => println!("not started by a launcher"),
//! }
//! # Ok::<(), tautline_launch::Error>(())
//! ```

mod backend;
mod deadline;
mod environment;
mod error;
mod pmi;
#[cfg(feature = "pmix")]
mod pmix;
mod stream;
mod tcp;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fmt, io, process, thread};

use backend::{Alone, Backend, Place};
pub use backend::{DEFAULT_TIMEOUT, MAX_GATHER_LEN, MAX_RANKS};
use deadline::Deadline;
use environment::Launcher;
pub use error::{Error, Result};
#[cfg(feature = "pmix")]
#[doc(hidden)]
pub use pmix::abi::c_conditions;
use rustix::fs::{FileType, fstat};
use rustix::io::ioctl_fionread;

/// This process's membership of a parallel job.
///
/// Every rank must make the same calls in the same order, but for [`fetch`](Job::fetch). Once a call
/// has failed, later ones return the same error.
///
/// Dropping a job tells the launcher that this rank ended well, and waits for no other rank.
/// After a failed call it tells the launcher nothing; during a panic it [aborts](Job::abort).
pub struct Job {
    backend: Box<dyn Backend>,
    place: Place,
    timeout: Duration,
    failure: Option<Error>,
    published: Option<Published>,
    aborting: bool,
    /// A forked child must not speak for its parent.
    owner: u32,
}

/// What the ranks gave to the last [`Job::publish`].
enum Published {
    /// It is with the launcher, under this round.
    Stored(u64),
    Gathered(Vec<Vec<u8>>),
}

impl Job {
    /// Joins the job that the environment describes, or returns `None` if it describes none.
    ///
    /// `TAUTLINE_RENDEZVOUS=HOST:PORT` asks for a [rendezvous](Job::rendezvous), with
    /// `TAUTLINE_RANK`, `TAUTLINE_SIZE` and optionally `TAUTLINE_RENDEZVOUS_TOKEN`. Otherwise the
    /// launcher's PMI or PMIx is used, which a process can join only once.
    ///
    /// Call it before starting threads: under PMIx it loads `libpmix`, which calls `setenv`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad variable or a second call, [`Error::NoInterface`] if the launcher
    /// offers nothing usable, or as [`Job::barrier`].
    pub fn from_env() -> Result<Option<Self>> {
        let Some((launcher, timeout)) = environment::read(|name| env::var_os(name))? else {
            return Ok(None);
        };
        tracing::debug!(launcher = launcher.name(), "joining a job");
        let deadline = Deadline::after(timeout);
        let job = match launcher {
            Launcher::Rendezvous {
                address,
                place,
                token,
            } => Self::rendezvous(&address, place.rank, place.size, token.as_deref(), timeout)?,
            // Leaves the socket unused, so a shell in a one-task step can run many programs.
            Launcher::Pmi { place, .. } if place.size == 1 => {
                Self::new(Box::new(Alone), place, timeout)
            }
            Launcher::Pmi { descriptor, place } => {
                claim_launcher()?;
                let backend = pmi::Pmi::join(pmi::inherit(descriptor)?, place, deadline)?;
                Self::new(Box::new(backend), place, timeout)
            }
            #[cfg(feature = "pmix")]
            Launcher::Pmix { libraries } => {
                claim_launcher()?;
                let (backend, place) = pmix::Pmix::join(libraries, deadline)?;
                Self::new(Box::new(backend), place, timeout)
            }
        };
        Ok(Some(job))
    }

    /// Forms a job without a launcher: rank 0 listens at `host_port` and the others dial it.
    ///
    /// Ranks may start in any order; the call returns once all have arrived. Only ranks that give
    /// rank 0's `token` are admitted. `timeout` bounds this call and each later one.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a bad argument, [`Error::TimedOut`] with the ranks that are missing, or
    /// [`Error::Failed`] if the port cannot be had, this rank is refused or a rank joins twice.
    pub fn rendezvous(
        host_port: &str,
        rank: usize,
        size: usize,
        token: Option<&str>,
        timeout: Duration,
    ) -> Result<Self> {
        let place = Place::new(rank, size)?;
        // One that was read from a file often ends in a line break.
        let token = token.unwrap_or_default().trim_start_matches('\u{feff}');
        let token = token.trim().as_bytes();
        let backend = tcp::join(host_port, place, token, Deadline::after(timeout))?;
        Ok(Self::new(backend, place, timeout))
    }

    fn new(backend: Box<dyn Backend>, place: Place, timeout: Duration) -> Self {
        Self {
            backend,
            place,
            timeout,
            failure: None,
            published: None,
            aborting: false,
            owner: process::id(),
        }
    }

    /// This process's number, from 0 to `size() - 1`.
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.place.size
    }

    /// Sets how long each later call may block.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Gives `mine` to every rank, and returns what each rank gave, in rank order.
    ///
    /// Lengths may differ between ranks, up to [`MAX_GATHER_LEN`].
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] past that length, which leaves the job usable, or as [`Job::barrier`].
    pub fn all_gather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        check_len("all_gather", mine)?;
        self.step(|backend, deadline| backend.all_gather(mine, deadline))
    }

    /// Offers `mine` to every rank, and returns once all have made their offers.
    ///
    /// Under a launcher its cost to a rank does not grow with the job, unlike that of
    /// [`all_gather`](Job::all_gather). Under PMIx that holds only for a job's first exchange.
    ///
    /// # Errors
    ///
    /// As [`Job::all_gather`].
    pub fn publish(&mut self, mine: &[u8]) -> Result<()> {
        check_len("publish", mine)?;
        self.published = Some(self.step(|backend, deadline| match backend.store() {
            Some(store) => store.publish(mine, deadline).map(Published::Stored),
            None => backend.all_gather(mine, deadline).map(Published::Gathered),
        })?);
        Ok(())
    }

    /// What a rank gave to the last [`publish`](Job::publish). No other rank takes part.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] before any `publish` or for a rank outside the job, which leaves the job
    /// usable, or as [`Job::barrier`].
    pub fn fetch(&mut self, rank: usize) -> Result<Vec<u8>> {
        Place::new(rank, self.size())?;
        match self.published {
            None => Err(Error::Invalid(
                "nothing can be fetched before publish".into(),
            )),
            Some(Published::Gathered(ref all)) => {
                self.failure.clone().map_or(Ok(all[rank].clone()), Err)
            }
            Some(Published::Stored(round)) => self.step(|backend, deadline| {
                let store = backend.store().expect("it had one to publish to");
                store.fetch(round, rank, deadline)
            }),
        }
    }

    /// Returns once every rank has called it. It does not drive any endpoint while it waits.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], or [`Error::Failed`] if a rank or the launcher has gone or is out of
    /// step.
    pub fn barrier(&mut self) -> Result<()> {
        self.step(|backend, deadline| backend.barrier(deadline))
    }

    /// Fails the whole job, so that no rank is left waiting for this one.
    ///
    /// A launcher then kills every rank, this one included, so report the cause first.
    /// In a rendezvous, the other ranks' calls fail.
    pub fn abort(mut self) {
        self.aborting = true;
    }

    fn step<T>(&mut self, run: impl FnOnce(&mut dyn Backend, Deadline) -> Result<T>) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        run(&mut *self.backend, Deadline::after(self.timeout))
            .inspect_err(|error| self.failure = Some(error.clone()))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.owner != process::id() {
            return;
        }
        let deadline = Deadline::after(self.timeout.min(Duration::from_secs(10)));
        let outcome = if self.aborting || thread::panicking() {
            let_launcher_read_stderr();
            self.backend.abort(deadline)
        } else if self.failure.is_none() {
            self.backend.finalize(deadline)
        } else {
            // An abort could kill this process before it has reported the error.
            Ok(())
        };
        if let Err(error) = outcome {
            tracing::warn!(%error, "could not take leave of the launcher");
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

fn check_len(call: &str, mine: &[u8]) -> Result<()> {
    match mine.len() {
        ..=MAX_GATHER_LEN => Ok(()),
        len => Err(Error::Invalid(format!(
            "a rank may give {call} {MAX_GATHER_LEN} bytes, not {len}: \
             gather addresses, then send the rest through an endpoint"
        ))),
    }
}

/// MPICH discards unread output on an abort, and with it the message that says why.
fn let_launcher_read_stderr() {
    let deadline = Deadline::after(Duration::from_secs(1));
    let is_pipe = fstat(io::stderr()).is_ok_and(|s| FileType::from_raw_mode(s.st_mode).is_fifo());
    while is_pipe
        && ioctl_fionread(io::stderr()).is_ok_and(|unread| unread > 0)
        && !deadline.passed()
    {
        thread::sleep(Duration::from_millis(1));
    }
}

fn claim_launcher() -> Result<()> {
    static CLAIMED: AtomicBool = AtomicBool::new(false);
    if CLAIMED.swap(true, Ordering::Relaxed) {
        return Err(Error::Invalid(
            "a process can join its launcher's job only once: keep the first Job".into(),
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only guards against hangs.
    pub const PATIENT: Duration = Duration::from_secs(60);
    /// For steps that can never finish.
    pub const BRIEF: Duration = Duration::from_millis(50);

    /// One rank's part in a test of any backend.
    pub fn exercise(mut job: Job) {
        let too_long = job.all_gather(&[0; MAX_GATHER_LEN + 1]);
        assert!(matches!(too_long, Err(Error::Invalid(_))));
        assert!(matches!(job.fetch(0), Err(Error::Invalid(_))));
        job.publish(&job.rank().to_le_bytes()).unwrap();
        for len in [64, 0, 1, 31, 32, 62, MAX_GATHER_LEN] {
            let given_by = |rank: usize| {
                let mut bytes = vec![0; len.saturating_sub(rank)];
                fastrand::Rng::with_seed((len + rank) as u64).fill(&mut bytes);
                bytes
            };
            let expected: Vec<_> = (0..job.size()).map(given_by).collect();
            assert_eq!(job.all_gather(&given_by(job.rank())), Ok(expected));
            job.barrier().unwrap();
        }
        assert!(matches!(job.fetch(job.size()), Err(Error::Invalid(_))));
        for rank in 0..job.size() {
            assert_eq!(job.fetch(rank).unwrap(), rank.to_le_bytes());
        }
    }

    #[test]
    fn one_rank_needs_no_network() {
        exercise(Job::rendezvous("nowhere.invalid:1", 0, 1, None, PATIENT).unwrap());
    }
}
