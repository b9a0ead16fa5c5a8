//! What endpoints are doing: the figures behind `tautline top`.
//!
//! [`Endpoint::status`](crate::Endpoint::status) gives one endpoint's own, and [`running`] those
//! of other processes. None holds a payload, a window's key or an address's secret.
//!
//! ```
//! # let open = || tautline::Config::new().providers("shm").open();
//! # let (mut here, there) = (open()?, open()?);
//! use tautline::status::Operation;
//!
//! let peer = here.peer(&there.address())?;
//! let ticket = here.post_send(peer, 7, vec![0; 4 << 20]);
//!
//! let waiting = here.status()?.peers[0].oldest().unwrap();
//! assert_eq!((waiting.operation, waiting.tag), (Operation::Send, 7));
//! println!("it waits for {}", waiting.waits_for);
//! # here.abandon(ticket);
//! # Ok::<(), tautline::Error>(())
//! ```

#![forbid(unsafe_code)]

mod figures;
mod file;
mod publisher;
mod running;

pub use self::figures::{
    Flow, Name, Operation, PeerStatus, Process, Status, Summary, Waiting, WaitsFor,
};
pub(crate) use self::publisher::Publisher;
pub use self::running::{Running, Users, running};
