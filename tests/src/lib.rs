//! Tests of Tautline that span crates or processes.
