//! Benchmarks that set Tautline beside other libraries.
