//! The kit for writing a Tautline provider: its traits, and all that providers share.

pub mod datagram;
pub mod ip;
pub mod os;

mod address;
mod device;
mod driver;
mod loss;
mod peer_map;
mod reliable;
mod rma;
mod transport;

pub use address::{Address, AddressError, Identity, random};
pub use device::Device;
pub use driver::{Driver, OpenError, Setup};
pub use loss::{Loss, LossKind};
pub use peer_map::PeerMap;
pub use reliable::Reliable;
pub use rma::{Access, Exposure, Medium, OneSided, Remote, Started};
pub use tautline_descriptor::*;
pub use tautline_hw::shared::{Atomic, Width};
pub use transport::{Arm, Busy, Frame, LinkCounters, PeerId, Received, Route, Sink, Transport};
