//! What Tautline's specs say of each provider, as constants.

#![forbid(unsafe_code)]

mod caps;
mod profile;
mod selection;
mod spec;

pub use caps::{Caps, UnknownCapability};
pub use profile::Profile;
pub use selection::{Fabric, Selection, Variable};
pub use spec::{Described, Link, PROVIDERS, Spec, Status, native};
