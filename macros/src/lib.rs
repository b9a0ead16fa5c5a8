//! Procedural macros that turn Tautline specs into typed accessors and tables.
