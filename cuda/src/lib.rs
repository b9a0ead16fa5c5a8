//! CUDA memory for Tautline: what a buffer is, how its bytes reach the host, and how another process
//! maps it. Programs use it as `tautline::cuda`. Nothing loads the driver before it is called.

pub mod abi;
pub mod ipc;

mod allocation;
mod buffer;
mod device;
mod dma_buf;
mod driver;
mod queue;
mod staging;
mod stream;

pub use buffer::DeviceBuffer;
pub use device::Device;
pub use driver::{Context, Error, Result};
pub use queue::{Copy, Mark, Queue};
pub use staging::{Lanes, Reader, Writer};
pub use stream::Stream;
