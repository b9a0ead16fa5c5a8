//! The slow round of all connections, which finds the peers that have gone without a word.

use std::time::Duration;

use super::switchboard::Switchboard;
use super::wire::Reason;
use super::{MILLISECOND, Nanos};
use crate::datagram::{Datagram, MIN_BODY};
use crate::{Loss, LossKind};

/// A round begins this often at most. A peer that was quiet for a whole one is probed.
const ROUND: Nanos = 200 * MILLISECOND;
/// A round visits [`VISITS`] connections this often, so that many idle peers cost little.
const STEP: Nanos = 25 * MILLISECOND;
const VISITS: usize = 32;
/// A longer gap between steps means that this process was stopped, which is no peer's silence.
const MAX_GAP: Nanos = 5 * ROUND;
/// How many strangers are told in each round that they are.
const DENIALS: u32 = 256;
/// How many callers may be waiting to complete their handshake.
const MAX_CALLERS: usize = 16_384;

#[derive(Debug)]
pub struct Upkeep {
    silence: Duration,
    pub next_at: Nanos,
    last_at: Nanos,
    round_began: Nanos,
    /// The time that this process has been running, by which silence is measured.
    awake: Nanos,
    cursor: usize,
    denials: u32,
    /// Unfinished handshakes: those that the last round found, and any begun since.
    callers: usize,
    callers_found: usize,
}

impl Upkeep {
    pub fn new(silence: Duration) -> Self {
        Self {
            silence,
            next_at: 0,
            last_at: 0,
            round_began: 0,
            awake: 0,
            cursor: 0,
            denials: 0,
            callers: 0,
            callers_found: 0,
        }
    }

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

impl<D: Datagram> Switchboard<D> {
    /// Takes the next step of the round, if it is due.
    pub fn keep_up(&mut self, link: &mut D, now: Nanos) {
        let upkeep = &mut self.upkeep;
        if now < upkeep.next_at {
            return;
        }
        upkeep.awake += (now - upkeep.last_at).min(MAX_GAP);
        upkeep.last_at = now;
        upkeep.next_at = now + STEP;
        if upkeep.cursor == 0 {
            upkeep.round_began = now;
        }
        let (mut slot, mut visits) = (upkeep.cursor, 0);
        while visits < VISITS && slot < self.connections.capacity() {
            if self.connections.contains(slot) {
                self.visit(link, slot, now);
                visits += 1;
            }
            slot += 1;
        }
        link.flush();
        let upkeep = &mut self.upkeep;
        upkeep.cursor = slot;
        if slot >= self.connections.capacity() {
            upkeep.next_at = upkeep.next_at.max(upkeep.round_began + ROUND);
            upkeep.callers = std::mem::take(&mut upkeep.callers_found);
            (upkeep.cursor, upkeep.denials) = (0, 0);
        }
    }

    fn visit(&mut self, link: &mut D, slot: usize, now: Nanos) {
        let (connection, upkeep) = (&mut self.connections[slot], &mut self.upkeep);
        let is_caller = !connection.is_open && connection.peer.is_none();
        upkeep.callers_found += usize::from(is_caller);
        if let Some(fits) = link.refresh(&mut connection.path) {
            connection.piece = connection.piece.min(fits.max(MIN_BODY));
        }
        if std::mem::take(&mut connection.was_heard) {
            connection.quiet_since = upkeep.awake;
            return;
        }
        connection.sender.shrink();
        connection.receiver.shrink();
        let quiet = Duration::from_nanos(upkeep.awake - connection.quiet_since);
        if quiet < upkeep.silence {
            connection.owes_probe = connection.is_open;
        } else if is_caller {
            return self.remove(link, slot, Reason::Gone);
        } else {
            let why = format!(
                "no packet has come from it for {:?}; check its host, the network, and that \
                 firewalls let its packets through both ways",
                upkeep.silence
            );
            connection.end(Loss::new(LossKind::Unreachable, why), now);
        }
        self.serve(link, slot, now);
    }
}
