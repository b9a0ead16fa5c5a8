//! Every fabric that the site's libfabric reaches.
//!
//! One module serves each spec whose `driver` is the bridge. The spec's name is libfabric's name for
//! the provider, and its limits `max_frame`, `max_eager` and `max_copy` (0 for no RMA) size the link.
//! Packets travel as plain RDM messages, which every provider has. They complete in any order, so
//! the bridge is a datagram link that loses nothing.

mod bounce;
mod domain;
mod library;
mod link;
mod liveness_socket;
mod mr_table;
mod offer;
mod opening;
mod port;
mod reader;
mod signals;

use tautline_transport::Reliable;

#[doc(hidden)]
#[doc(hidden)]
pub use self::library::c_conditions;
pub use self::link::Libfabric;
pub use self::opening::{KnownProviders, SafeReads};

/// A bridged provider. `R` says which providers may read by RMA.
pub type Bridge<R = KnownProviders> = Reliable<Libfabric<R>>;
