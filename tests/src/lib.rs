//! Tests of Tautline that span crates or processes.

pub mod simulation;
