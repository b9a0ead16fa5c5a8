//! The slow round of all connections, which finds the peers that have gone without a word.

use std::time::Duration;

use super::connection_table::ConnectionTable;
use super::{MILLISECOND, Nanos};
use crate::datagram::{Datagram, MIN_BODY};

/// A round begins this often at most. A peer that was quiet for a whole one is probed.
const ROUND: Nanos = 200 * MILLISECOND;
/// Among many peers rounds are longer, by this much for each, so that idle ones cause little traffic.
const ROUND_PER_PEER: Nanos = 30 * MILLISECOND;
/// A round visits [`VISITS`] connections this often at most, so that many idle peers cost little.
const STEP: Nanos = 25 * MILLISECOND;
const VISITS: usize = 32;

impl<D: Datagram> ConnectionTable<D> {
    /// Takes the next step of the round, if it is due.
    pub fn keep_up(&mut self, link: &mut D, now: Nanos) {
        let upkeep = &mut self.upkeep;
        if now < upkeep.next_at {
            return;
        }
        if upkeep.cursor == 0 {
            upkeep.round_began = now;
        }
        let (mut slot, mut visits, mut open) = (upkeep.cursor, 0, 0);
        while visits < VISITS && slot < self.connections.capacity() {
            if let Some(connection) = self.connections.get(slot) {
                open += Nanos::from(connection.state.is_open());
                self.visit(link, slot, now);
                visits += 1;
            }
            slot += 1;
        }
        link.flush();
        let upkeep = &mut self.upkeep;
        (upkeep.cursor, upkeep.next_at) = (slot, now + STEP.max(open * ROUND_PER_PEER));
        if slot >= self.connections.capacity() {
            upkeep.callers = std::mem::take(&mut upkeep.callers_found);
            upkeep.next_at = upkeep.next_at.max(upkeep.round_began + ROUND);
            (upkeep.cursor, upkeep.denials) = (0, 0);
        }
    }

    fn visit(&mut self, link: &mut D, slot: usize, now: Nanos) {
        let (connection, upkeep) = (&mut self.connections[slot], &mut self.upkeep);
        let is_caller = !connection.state.is_open() && connection.peer.is_none();
        upkeep.callers_found += usize::from(is_caller);
        if let Some(fits) = link.refresh(&mut connection.path) {
            connection.piece = connection.piece.min(fits.max(MIN_BODY));
        }
        let [at, interval] = [now, ROUND].map(Duration::from_nanos);
        if connection.state.watch(&self.common.manager, at, interval) {
            connection.state.probe();
            connection.sender.shrink();
            connection.receiver.shrink();
        }
        self.serve(link, slot, now);
    }
}
