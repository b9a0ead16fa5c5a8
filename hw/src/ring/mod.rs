//! Rings: circular queues of entries, shared with a device, the kernel or another process.
//!
//! | Ownership in the spec | To the device | From the device |
//! |---|---|---|
//! | `owner_bit`, `phase`, `sequence` | [`Producer`] | [`Consumer`] |
//! | `driver` | [`Producer`] | |
//! | `nonzero` | | [`Consumer`] |
//! | `index` | [`IndexProducer`] | [`IndexConsumer`] |
//!
//! Nothing that the other end writes or reports can move an access outside the ring.

mod consumer;
mod counters;
mod error;
mod indexed;
mod layout;
mod producer;
mod slots;
pub mod spsc;
mod stamp;
mod wide;

pub use consumer::Consumer;
pub use error::{BadIndex, PushError};
pub use indexed::{IndexConsumer, IndexProducer, Indices};
pub use layout::{
    Doorbell, FromDevice, Indexed, Ownership, RingLayout, Shape, ToDevice, Unindexed, Variable,
};
pub use producer::Producer;
pub use slots::Memory;
pub use stamp::{Stamp, Stamping};

pub use self::layout::Stamped;
pub use self::slots::BadMemory;
