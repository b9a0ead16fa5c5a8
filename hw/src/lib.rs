//! Typed registers, rings, barriers and views of shared memory, generated from Tautline's specs.

pub mod register;
pub mod ring;
pub mod shared;

mod barrier;
mod entry;
mod generate;

pub use barrier::Barrier;
pub use entry::{Endian, Entry, Field};
#[doc(hidden)]
pub use generate::__private;
pub use register::Registers;
pub use ring::{RingLayout, Stamped};
