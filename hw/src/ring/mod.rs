//! Rings: circular queues of entries, shared with a device, the kernel or another process.

mod layout;

pub use layout::{RingLayout, Stamped, Stamping};
