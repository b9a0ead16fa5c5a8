//! Keeps a peer's atomics in order, although some are the engine's and some are requests.

#![forbid(unsafe_code)]

use tautline::{Peer, Ticket};

/// A request's target, serial number and bytes.
pub type Request = (Peer, u64, Vec<u8>);

/// The atomics that are under way with one peer.
#[derive(Default)]
pub struct Lane {
    /// The engine's. One starts only while there is no request.
    pub native: u32,
    pub requests: u32,
    /// Those of the requests that wait for the engine's to end.
    pub held: Vec<Request>,
}

#[derive(Default)]
pub struct Lanes {
    /// By [`Peer::index`].
    lanes: Vec<Lane>,
    /// The lane of each operation, by [`Ticket::index`].
    owners: Vec<usize>,
    pub last_serial: u64,
}

#[inline(always)]
fn place<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if index >= table.len() {
        std::hint::cold_path();
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

impl Lanes {
    #[inline(always)]
    pub fn requests(&self, peer: Peer) -> u32 {
        self.lanes.get(peer.index()).map_or(0, |lane| lane.requests)
    }

    /// The lane of an operation that has begun.
    #[inline(always)]
    pub fn enter(&mut self, ticket: Ticket, peer: Peer) -> &mut Lane {
        *place(&mut self.owners, ticket.index()) = peer.index();
        place(&mut self.lanes, peer.index())
    }

    /// Follows [`Lanes::enter`].
    #[inline(always)]
    pub fn of(&mut self, ticket: Ticket) -> &mut Lane {
        &mut self.lanes[self.owners[ticket.index()]]
    }

    /// Gives every request that is held.
    pub fn release_all(&mut self) -> Vec<Request> {
        let held = self.lanes.iter_mut().flat_map(|lane| lane.held.drain(..));
        held.collect()
    }
}
