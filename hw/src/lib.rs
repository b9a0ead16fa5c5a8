//! The kit for writing a Tautline provider: the transport trait, registers, rings and shared memory.

pub mod datagram;
pub mod ip;
pub mod lane;
pub mod os;
pub mod shared;

mod address;
mod barrier;
mod caps;
mod device;
mod entry;
mod generate;
mod peer_map;
mod profile;
pub mod register;
pub mod ring;
mod selection;
mod spec;
mod transport;

pub use address::{Address, AddressError, Identity, random};
pub use barrier::Barrier;
pub use caps::{Caps, UnknownCapability, native};
pub use device::Device;
pub use entry::{Endian, Entry, Field};
#[doc(hidden)]
pub use generate::__private;
pub use peer_map::PeerMap;
pub use profile::Profile;
pub use register::Registers;
pub use ring::{RingLayout, Stamped};
pub use selection::{Fabric, Selection, Variable};
pub use spec::{Described, Link, PROVIDERS, Spec, Status};
pub use transport::{
    Access, Arm, Atomic, Busy, Driver, Exposure, Frame, LinkCounters, Loss, LossKind, Medium,
    OneSided, OpenError, PeerId, Received, Remote, Route, Setup, Sink, Started, Transport, Width,
};
