//! Every fabric that the site's libfabric reaches.
//!
//! One module serves each spec whose `driver` is the bridge. The spec's name is libfabric's name for
//! the provider, and its limits size the link.
//! Packets travel as plain RDM messages, which every provider has. They complete in any order, so
//! the bridge is a datagram link that loses nothing.

mod addresses;
mod bodies;
mod bounce;
mod decoy;
mod domain;
mod door;
mod library;
mod link;
mod mr_table;
mod note;
mod offer;
mod opening;
mod path;
mod port;
mod side_port;
mod signals;
mod transfers;
mod way;

use tautline_transport::Reliable;

#[doc(hidden)]
pub use self::library::c_conditions;
pub use self::link::Libfabric;
pub use self::opening::{KnownProviders, SafeReads};

/// A bridged provider. `R` says which providers may use RMA.
pub type Bridge<R = KnownProviders> = Reliable<Libfabric<R>>;
