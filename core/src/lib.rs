//! Low-latency tagged messaging and remote memory access over generated providers.

pub mod launch;
pub mod select;

mod reliable;

pub use reliable::Reliable;
