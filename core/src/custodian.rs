//! A program's say in what peers do to a window.

use std::fmt;

use tautline_transport::Access;

/// Sees each operation on a window from [`Endpoint::register_raw_with`](crate::Endpoint::register_raw_with).
///
/// It is called on whichever thread makes the endpoint's progress, and must be quick.
pub trait Custodian: Send {
    /// Whether an operation inside the window's bounds and access may begin. If not, the peer gets
    /// [`Denial::Access`](crate::Denial::Access).
    fn admits(&self, offset: u64, len: u64, needed: Access) -> bool;

    /// An operation has been carried out. It either `changed` the memory, or only read it. One in many
    /// pieces may count as several.
    fn served(&self, changed: bool);
}

impl fmt::Debug for dyn Custodian {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Custodian")
    }
}
