//! Operations and windows whose memory is on a GPU.
//!
//! The rest of the engine sees such memory as holding no bytes, and turns to these files only where
//! it finds none. Host messages therefore never come here.

pub(super) mod direct;
pub(super) mod memory;
mod operations;
mod paths;
mod staging;
pub(super) mod state;
