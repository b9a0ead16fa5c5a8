//! Memory that another process or a device may change at any moment.
//!
//! No reference to such memory exists except to atomics. Bytes go in and out through [`SourceBuf`]
//! and [`DestBuf`], whose copies are assembly and so behave as relaxed atomic accesses: a race
//! gives mixed bytes, never undefined behaviour.

mod atomic;
mod copy;
mod lines;
mod mapping;
mod processor;
mod view;

pub use atomic::{Atomic, Width};
pub use lines::{claim, delay};
pub use mapping::{Anchor, Mapped, Mapping};
pub use view::{DestBuf, SourceBuf};

pub use self::view::Atomics;
