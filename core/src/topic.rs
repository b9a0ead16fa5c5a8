//! Publish and subscribe, with messages that are built and read in place.
//!
//! A [`Publisher`] lends a buffer, and commits what the program has built there. Every [`Subscriber`]
//! on the host reads that same buffer, so the cost depends neither on the message's length nor on
//! their number. Subscribers that [dial](Topic::dial) from elsewhere are sent it from there.
//!
//! ```
//! use tautline::topic::Topic;
//!
//! let prices = Topic::new("prices").depth(256).history(1);
//! let mut publisher = prices.publisher()?;
//! let mut price = publisher.loan_as::<u64>()?;
//! *price = 42;
//! price.commit();
//!
//! let mut subscriber = prices.subscriber()?; // usually in another process
//! let sample = subscriber.recv()?;
//! assert_eq!((sample.get::<u64>(0), sample.missed()), (Some(42), 0));
//! # Ok::<(), tautline::Error>(())
//! ```

mod bell;
mod enrolment;
mod feeds;
mod handshake;
mod local;
mod outlet;
mod pool;
mod publisher;
mod reader;
mod registrar;
mod relay;
mod remote;
mod ring;
mod roster;
mod settings;
mod subscriber;
mod terms;
mod waiting;

pub use self::publisher::{Loan, Publisher};
pub use self::settings::Topic;
pub use self::subscriber::{Sample, Subscriber, Trusted, Untrusted};
pub use self::terms::Slow;
