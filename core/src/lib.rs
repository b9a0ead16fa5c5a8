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
//! | use memory of your own, or move many pieces | [`Region`], [`Endpoint::put_pieces`] |
//! | publish and subscribe, or build and read messages in place | [`topic`] |
//! | add a provider | [`registry!`] |
//! | find peers | [`Endpoint::peer`], [`Endpoint::listen`], [`Endpoint::dial`], [`launch`] |
//! | run an event loop | [`Endpoint::next_event`], [`Endpoint::wait_fd`] |
//! | see what an endpoint is doing, or waiting for | [`Endpoint::status`], [`status`] |
//! | choose providers, or learn why one was chosen | [`Config`], [`Endpoint::report`], [`select`] |
//!
//! # Threads
//!
//! An [`Endpoint`] and a [`launch::Job`] are [`Send`], and serve one thread at a time. Addresses,
//! buffers, errors, settings and handles are [`Send`] and [`Sync`]. A [`Peer`], [`Ticket`] or
//! [`Claim`] means something only to the endpoint that gave it. One more thread makes
//! [progress](Progress) for endpoints whose programs are doing something else.
//!
//! # Cargo features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `shm`, `tcp`, `udp`, `xdp`, `verbs`, `mlx5-direct`, `efa-direct`, `hfi1-direct`, `cxi-direct` | yes | The provider of that name |
//! | `ofi` | yes | The providers that run on a site's libfabric |
//! | `cuda` | yes | GPU memory, in the module `cuda` |
//! | `pmix` | yes | Joining a job through PMIx, as under Open MPI |
//! | `tokio` | no | `AsyncEndpoint`, and remote procedure calls in `rpc` |
//! | `tower` | no | `tower::Service` for both sides of `rpc` |
//! | `conformance`, `bench` | no | The modules behind `tautline check` and `tautline bench` |
//!
//! No feature links to a vendor's library: a provider loads its own when it is opened.

#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "conformance")]
pub mod conformance;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "tokio")]
pub mod rpc;
pub mod select;
pub mod status;
pub mod topic;

mod buffer;
mod config;
mod counters;
mod custodian;
mod debug;
mod endpoint;
mod engine;
mod error;
mod event;
mod line;
mod locking;
mod matching;
mod message;
mod open;
#[cfg(any(feature = "bench", feature = "conformance"))]
mod pattern;
mod pieces;
mod progress;
mod region;
mod registry;
mod router;
mod shared_buffer;

pub use buffer::Buffer;
pub use config::{Config, Progress, Wait};
pub use counters::Counters;
pub use custodian::Custodian;
#[cfg(feature = "tokio")]
pub use endpoint::AsyncEndpoint;
pub use endpoint::{
    Claim, Completion, Endpoint, Event, Inquiry, Key, RawBytes, Route, Scope, Scoped, Target,
    Ticket,
};
pub use error::{Denial, End, Error, Gone, Result, Stall};
pub use event::{Backlog, Reroute};
pub use message::{Filter, Label, Level, Message, Peer};
pub use open::App;
pub use pieces::Piece;
pub use region::Region;
pub use router::Auto;
#[doc(hidden)]
pub use router::{Member, Multipath};
pub use shared_buffer::{Integer, SharedBuffer};
pub use tautline_launch as launch;
pub use tautline_providers as providers;
pub use tautline_providers::Builtin;
#[doc(hidden)]
pub use tautline_transport as __transport;
pub use tautline_transport::{
    Access, Address, AddressError, Atomic, Caps, Described, Driver, Loss, LossKind, Registry,
    Reliable, Transport, UnknownCapability, is_compiled, native,
};
