//! Chooses providers and devices, and says why.
//!
//! [`select`] is a pure function of a table of specs, a [`Request`] and a host's [`Inventory`].
//! Opening an endpoint and `tautline info` both go through it.
//!
//! ```
//! use tautline::select::{self, Inventory, PROVIDERS, Request};
//!
//! let request = Request::from_env()?;
//! let report = select::select(PROVIDERS, &select::is_compiled, &request, &Inventory::host());
//! println!("{report}");
//! # Ok::<(), select::InputError>(())
//! ```

#![forbid(unsafe_code)]

mod adapters;
mod device;
mod diagnosis;
mod environment;
mod field;
mod input;
mod inventory;
mod judge;
mod list;
mod policy;
mod profile;
mod report;
mod request;
mod scope;
mod spelling;

pub use tautline_transport::{
    Caps, Device, Fabric, PROVIDERS, Profile, Selection, Spec, Status, Variable,
};

pub use self::environment::{log_level, variable};
pub use self::input::{InputError, parse_profile, parse_providers};
pub use self::inventory::{Backing, Details, Hardware, Inventory, Port};
pub use self::policy::{select, settle};
pub use self::profile::{WITH_GPU, build_meets, is_compiled};
pub use self::report::{Adapter, Candidate, Choice, NoProvider, Report, Verdict};
pub use self::request::Request;
