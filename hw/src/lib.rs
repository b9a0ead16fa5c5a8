//! The kit for writing a Tautline provider: the transport trait, registers, rings and shared memory.

mod device;

pub use device::Device;
