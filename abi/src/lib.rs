//! C libraries that are loaded at run time, so that building needs none of their headers.
//!
//! [`mirror!`] declares a library's constants, structures and functions, and restates them as
//! conditions for a C++ compiler to check against the real headers.

mod checks;
mod library;
mod mirror;

pub mod libfabric;

pub use checks::{CType, Zeroable, source};
pub use library::Library;
