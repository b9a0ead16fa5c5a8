//! Tests of Tautline that span crates or processes.

pub mod checker;
pub mod endpoints;
pub mod fuzzing;
pub mod process;
pub mod simulation;

/// The code in the manual compiles and runs.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
#[doc = include_str!("../../docs/gpu.md")]
#[doc = include_str!("../../docs/launchers.md")]
#[doc = include_str!("../../docs/selection.md")]
mod manual {}
