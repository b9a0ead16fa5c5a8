//! The control path that `verbs`, `mlx5-direct` and `efa-direct` share: rdma-core, loaded at run
//! time, and owners for the objects that it makes.
//!
//! It is public only for the lab's probe, which compares our requests with the vendors'.

pub mod abi;

#[cfg(feature = "verbs")]
mod datagrams;
mod dma_buf;
mod library;
mod memory;
mod nic;
mod object;
mod objects;
mod operation;
mod settings;

#[cfg(feature = "verbs")]
pub(crate) use datagrams::{Datagrams, Recipient};
#[cfg(any(feature = "mlx5-direct", feature = "efa-direct"))]
pub(crate) use library::{load, needs};
pub(crate) use memory::warn_of_frames;
pub use memory::{Buffers, IbvMr, MrTable, Sge};
pub use nic::{Nic, Port, queue_key};
pub use object::{Object, check};
pub use objects::{AddressHandle, Channel, CompletionQueue, QueuePair};
pub use operation::{Operation, target_of};
