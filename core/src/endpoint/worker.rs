//! All of an endpoint that one thread at a time works on.

use std::sync::Arc;
use std::time::Duration;

use super::listening::Server;
use super::waiter::Waiter;
use crate::engine::Engine;
use crate::progress::Presence;
use crate::status::Publisher;

/// What the program's calls and the progress thread take turns with.
#[repr(C)]
pub(super) struct Worker<T> {
    pub presence: Arc<Presence>,
    pub waiter: Waiter,
    pub engine: Engine<T>,
    pub server: Option<Server>,
    /// The progress thread's time with it, if the program has not called since.
    pub loan: Option<Loan>,
    /// How many more calls may end with the progress thread left listening, and no look due soon.
    pub unhurried_calls: u8,
    /// When the exit handler first asked about it.
    pub exit_began: Option<Duration>,
    pub publisher: Publisher,
}

#[derive(Clone, Copy)]
pub(super) struct Loan {
    pub began: Duration,
    pub moved_at: Option<Duration>,
    /// A measure of what it has moved, in frames and polls.
    pub work: u64,
}
