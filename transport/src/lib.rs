//! The kit for writing a Tautline provider: its traits, and all that providers share.
//!
//! A provider implements [`Driver`], and either [`Transport`] or [`datagram::Datagram`].
//! [`driver!`] ties it to its spec.

pub mod connection;
pub mod datagram;
pub mod gate;
pub mod ip;
pub mod memory;
pub mod os;

mod address;
mod bulk;
mod device;
mod driver;
mod forward;
mod frame;
mod loss;
mod peer_map;
mod registry;
mod reliable;
mod rma;
mod route;
mod sink;
mod transport;
mod wait;

pub use address::{Address, AddressError, Identity, Mark, random};
pub use bulk::{Bulk, Plan};
pub use device::Device;
pub use driver::{Driver, Setup};
pub use frame::{Busy, Frame, Received};
pub use loss::{Loss, LossKind, OpenError};
pub use peer_map::{PeerId, PeerMap};
pub use registry::{Registry, Visitor, is_compiled};
pub use reliable::Reliable;
pub use rma::{Access, Memory, Mr, OneSided, RemoteAtomics, RemoteKey, Rma, Started};
pub use route::{Change, LinkCounters, Route};
pub use sink::Sink;
pub use tautline_descriptor::*;
pub use tautline_hw::shared::{Atomic, DestBuf, SourceBuf, Width};
pub use transport::Transport;
pub use wait::{Arm, Wait};

/// What generated code needs, so that its crate depends on nothing but this one.
#[doc(hidden)]
pub mod __private {
    pub use tautline_hw::provider;
    pub use tautline_macros::driver;

    pub use crate::registry::{merge_names, merge_specs};
}
