//! The code that `provider!` generates, run on plain memory.

mod entries;
