//! The reliability protocol. It is told the time, and touches nothing but the link that it is lent.

#![forbid(unsafe_code)]

mod arrivals;
mod congestion;
mod connection;
mod connection_table;
mod greetings;
mod packet;
mod pool;
mod receiver;
mod round;
mod sender;
mod upkeep;
mod wire;

pub(super) use connection_table::ConnectionTable;

/// A moment or a span, in nanoseconds.
pub(super) type Nanos = u64;

const MICROSECOND: Nanos = 1_000;
const MILLISECOND: Nanos = 1_000_000;
/// The deadline of a timer that is not running.
pub(super) const NEVER: Nanos = Nanos::MAX;

/// How far a sender may run ahead of what the receiver has delivered, in packets. One
/// acknowledgement has a bit for each.
const WINDOW: usize = 8 * crate::datagram::MIN_BODY;
/// The same in bytes, as [`pool::weight`] counts them.
const WINDOW_BYTES: usize = 2 << 20;
/// How long an acknowledgement waits for a packet to ride on.
const ACK_DELAY: Nanos = 100 * MICROSECOND;
/// The longest pause between tries.
const MAX_TIMEOUT: Nanos = 200 * MILLISECOND;
