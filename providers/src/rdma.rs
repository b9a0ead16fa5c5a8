//! The control path that `verbs`, `mlx5-direct` and `efa-direct` share: rdma-core, loaded at run
//! time, and owners for the objects that it makes.
//!
//! It is public only for the lab's probe, which compares our requests with the vendors'.

pub mod abi;

mod memory;
mod nic;
mod object;
mod objects;
mod operation;

pub use memory::{Buffers, IbvMr, MrTable, Sge};
pub use nic::{Nic, Port, queue_key};
pub use objects::{AddressHandle, Channel, CompletionQueue, QueuePair};
pub use operation::{Operation, target_of};

pub use self::object::{Object, check};

/// Adds the remedy to the failure to load a library that rdma-core has had whole since `release`.
pub(crate) fn needs(release: u32, cause: &str) -> tautline_transport::OpenError {
    tautline_transport::OpenError(format!(
        "needs rdma-core {release} or newer ({cause}); install it, or put it on LD_LIBRARY_PATH"
    ))
}
