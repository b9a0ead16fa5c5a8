//! Low-latency tagged messaging and remote memory access over generated providers.
//!
//! Open an [`Endpoint`], give its [`Address`] to others, and send:
//!
//! ```
//! use tautline::Endpoint;
//!
//! let mut here = Endpoint::open()?;
//! let mut there = Endpoint::open()?;
//!
//! let peer = here.peer(&there.address())?;
//! here.send(peer, 7, b"hello")?;
//!
//! let mut buffer = [0; 64];
//! let message = there.recv(7, &mut buffer)?;
//! assert_eq!(&buffer[..message.len], b"hello");
//! # Ok::<(), tautline::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | send and receive, waiting | [`Endpoint::send`], [`Endpoint::recv`], [`Endpoint::scope`] |
//! | do so without waiting | [`Endpoint::try_send`], [`Endpoint::post_send`], [`Endpoint::post_recv`] |
//! | reach a peer's memory | [`Endpoint::register`], [`Endpoint::put`], [`Endpoint::get`], [`Endpoint::atomic`] |
//! | find peers | [`Endpoint::peer`], [`Endpoint::listen`], [`Endpoint::dial`], [`launch`] |
//! | run an event loop | [`Endpoint::next_event`], [`Endpoint::wait_fd`] |
//! | choose providers, or learn why one was chosen | [`Config`], [`Endpoint::report`], [`select`] |

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod launch;
pub mod select;

mod buffer;
mod config;
mod endpoint;
mod engine;
mod error;
mod links;
mod matching;
mod message;
mod open;
#[cfg(any(feature = "bench", feature = "conformance"))]
mod pattern;
mod reliable;
mod shared_buffer;

pub use buffer::Buffer;
pub use config::{Config, Wait};
#[cfg(feature = "tokio")]
pub use endpoint::AsyncEndpoint;
pub use endpoint::{
    Claim, Completion, Counters, Endpoint, Event, Key, RawBytes, Route, Scope, Scoped, Target,
    Ticket,
};
pub use error::{Denial, Error, Gone, Result, Stall};
pub use links::Auto;
pub use message::{Filter, Label, Level, Message, Peer};
pub use open::App;
pub use reliable::Reliable;
pub use shared_buffer::{Integer, SharedBuffer};
pub use tautline_hw::{
    Access, Address, AddressError, Atomic, Caps, Loss, LossKind, Transport, native,
};
pub use tautline_providers as providers;
