//! The kit for writing a Tautline provider: the transport trait, registers, rings and shared memory.

mod caps;
mod device;
mod entry;
mod generate;
mod profile;
mod ring;
mod selection;
mod spec;

pub use caps::{Caps, UnknownCapability, native};
pub use device::Device;
pub use entry::{Endian, Entry, Field};
#[doc(hidden)]
pub use generate::__private;
pub use profile::Profile;
pub use ring::{RingLayout, Stamped, Stamping};
pub use selection::{Fabric, Selection, Variable};
pub use spec::{Described, Link, PROVIDERS, Spec, Status};
