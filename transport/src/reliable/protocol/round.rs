//! How far the slow round of all connections has got, and what it rations.

use super::Nanos;

/// How many strangers are told in each round that they are.
pub(super) const DENIALS: u32 = 256;

/// How many callers may be waiting to complete their handshake.
pub(super) const MAX_CALLERS: usize = 16_384;

#[derive(Debug, Default)]
pub struct Upkeep {
    pub next_at: Nanos,
    pub(super) round_began: Nanos,
    pub(super) cursor: usize,
    pub(super) denials: u32,
    /// Unfinished handshakes: those that the last round found, and any begun since.
    pub(super) callers: usize,
    pub(super) callers_found: usize,
}

impl Upkeep {
    pub fn admit_denial(&mut self) -> bool {
        self.denials = self.denials.saturating_add(1);
        self.denials <= DENIALS
    }

    /// One that is turned away repeats its hello.
    pub fn admit_caller(&mut self) -> bool {
        let has_room = self.callers < MAX_CALLERS;
        self.callers += usize::from(has_room);
        has_room
    }
}
