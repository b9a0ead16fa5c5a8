//! Tautline's provider descriptors, with their schema and validator.
//!
//! [`check`] turns TOML into [`Spec`]s, or into every error it can find. The macros and
//! `tautline spec check` both call it, so they accept the same files and print the same causes.
//!
//! ```
//! let bad = tautline_specs::Source::new("acme.toml", "format = 1\nprority = 7");
//! let errors = tautline_specs::check([bad]).unwrap_err();
//! assert!(errors.to_string().contains("acme.toml:2:1: unknown key `prority`"));
//! ```

#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, clippy::missing_errors_doc)]

mod block;
mod builtin;
mod caps;
mod check;
mod diagnostic;
mod doorbell;
mod entry;
mod enums;
mod field;
mod inherit;
mod names;
mod ownership;
mod profile;
mod reader;
mod retired;
mod ring;
mod selection;
mod source;
mod spec;
mod tree;

pub use block::{Access, Barrier, Block, Register};
pub use builtin::builtin_source;
pub use caps::{CAPABILITIES, Capability};
pub use check::{builtins, check, check_one};
pub use diagnostic::{Diagnostic, Errors};
pub use doorbell::Doorbell;
pub use entry::Entry;
pub use enums::Enum;
pub use field::{Endian, Field, FieldKind};
pub use names::Name;
pub use ownership::Ownership;
pub use profile::{Profile, profiles};
pub use reader::word;
pub use ring::{Direction, Ring};
pub use selection::{Selection, Variable};
pub use source::{Location, Source};
pub use spec::{Link, Spec, Status};
