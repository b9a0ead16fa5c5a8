//! One suite for every provider, which `tautline check` runs. It needs the Cargo feature
//! `conformance`.
//!
//! The provider's spec decides which cases apply, and its limits decide the message sizes.
//! A provider's own tests need only [`run_in_threads`]:
//!
//! ```
//! use tautline::conformance::{self, Options};
//! use tautline::{Config, providers::shm::Shm};
//!
//! let options = Options::default().quick(true);
//! let summary = conformance::run_in_threads(&Config::new(), Config::open_on::<Shm>, options)?;
//! assert!(summary.conforms(), "{summary}");
//! # Ok::<(), conformance::Error>(())
//! ```

#![forbid(unsafe_code)]

mod cases;
mod flow;
#[cfg(feature = "cuda")]
mod gpu;
mod matching;
mod one_sided;
mod options;
mod outcome;
mod regions;
mod session;
mod side;
mod sizes;
mod transfers;
mod waiting;

use std::sync::mpsc::{Receiver, Sender, channel};
use std::{panic, thread};

pub use self::options::{Error, Options, Ranks};
pub use self::outcome::{Outcome, Summary, Verdict};
pub use self::session::Session;
use crate::{Config, Endpoint, Transport};

struct Threads(usize, Sender<String>, Receiver<String>);

impl Ranks for Threads {
    fn rank(&self) -> usize {
        self.0
    }

    fn gather(&mut self, mine: String) -> Result<Vec<String>, Error> {
        self.1.send(mine.clone())?;
        let mut both = vec![mine, self.2.recv()?];
        both.rotate_left(self.0);
        Ok(both)
    }
}

/// Runs the suite between two threads, on endpoints that `open` makes from variants of `config`.
///
/// # Errors
///
/// If an endpoint cannot be opened, or the two have no route.
pub fn run_in_threads<T: Transport>(
    config: &Config,
    open: impl Fn(&Config) -> crate::Result<Endpoint<T>> + Sync,
    options: Options,
) -> Result<Summary, Error> {
    let run = |mut ranks: Threads| {
        let mut session = Session::open(config, &open, &mut ranks, options)?;
        while session.run_next()?.is_some() {}
        Ok::<_, Error>(session.finish())
    };
    let ((to_first, from_second), (to_second, from_first)) = (channel(), channel());
    thread::scope(|scope| {
        let second = scope.spawn(|| run(Threads(1, to_first, from_first)));
        let first = run(Threads(0, to_second, from_second));
        match second
            .join()
            .unwrap_or_else(|why| panic::resume_unwind(why))
        {
            // The other error is only that this side had gone.
            Err(cause) if cause.is::<crate::Error>() => Err(cause),
            _ => first,
        }
    })
}
