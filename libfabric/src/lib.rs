//! The part of libfabric's C ABI that Tautline's bridge and plug-in use.
//!
//! Every item has its C name and is documented by libfabric's manual. Structures are as of
//! libfabric 1.17; later releases only append to them, so never assume that one from the library
//! ends where its mirror does. [`c_assertions`] lets a C compiler check all of this.
#![allow(non_camel_case_types, missing_docs)]

#[macro_use]
mod mirror;

mod constants;
mod records;
mod tables;

pub use constants::*;
pub use mirror::c_assertions;
pub use records::*;
pub use tables::*;

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
