//! Tests of Tautline that span crates or processes.

pub mod endpoints;
pub mod process;
pub mod simulation;
