//! The control path that `verbs`, `mlx5-direct` and `efa-direct` share: rdma-core, loaded at run
//! time, and owners for the objects that it makes.

#[macro_use]
mod mirror;
pub mod abi;

mod library;
mod memory;
mod nic;
mod objects;
mod operation;

pub use library::Library;
pub use memory::{Buffers, Piece, Region, Registry};
pub use nic::{Nic, Port, queue_key};
pub use objects::{AddressHandle, Channel, CompletionQueue, Object, QueuePair, check};
pub use operation::{Operation, target_of};
