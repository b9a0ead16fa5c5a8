//! Making, watching and ending connections, for every provider.
//!
//! Nothing here does I/O or reads a clock. A link keeps one [`Manager`], and one [`StateMachine`]
//! for each peer. It carries their [`Hello`]s as it likes, with private data of its own in them.
//!
//! ```text
//!  caller                                  called
//!  Connecting -- Request(secret, e1) -->   Accepting
//!  Open       <-- Accept(e2, echo e1) --
//!             -- Confirm(echo e2) ----->   Open       (a stream needs no Confirm)
//! ```
//!
//! Each end of each connection has a new, higher epoch, and is open once the peer has echoed it. So
//! a replayed packet opens nothing, two ends that call at once get one connection, and a peer that
//! has reconnected is told from a late packet.

#![forbid(unsafe_code)]

mod hello;
mod liveness;
mod machine;
#[cfg(test)]
mod tests;

pub use hello::{Hello, Step};
pub use liveness::{Liveness, Pulse, calling_time};
pub use machine::{Delivery, Manager, Outcome, StateMachine};
