//! Keeps a peer's atomics in order, although some are the engine's and some are requests.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use foldhash::HashMap;
use tautline::{Peer, Ticket};

/// A lane that falls idle is kept while there are no more than this.
const KEPT_LANES: usize = 64;

/// A request's serial number and bytes.
pub type Request = (u64, Vec<u8>);

/// The atomics that are under way with one peer.
#[derive(Default)]
pub struct Lane {
    /// The engine's. One starts only while there is no request.
    pub native: usize,
    pub requests: usize,
    /// Those of the requests that wait for the engine's to end.
    pub held: VecDeque<Request>,
}

#[derive(Default)]
pub struct Lanes {
    lanes: HashMap<Peer, Lane>,
    /// By [`Ticket::index`]: the peer, and whether it is the engine's.
    owners: Vec<Option<(Peer, bool)>>,
    pub last_serial: u64,
}

impl Lanes {
    pub fn requests(&self, peer: Peer) -> usize {
        self.lanes.get(&peer).map_or(0, |lane| lane.requests)
    }

    pub fn begin(&mut self, ticket: Ticket, peer: Peer, is_native: bool) -> &mut Lane {
        if ticket.index() >= self.owners.len() {
            self.owners.resize(ticket.index() + 1, None);
        }
        self.owners[ticket.index()] = Some((peer, is_native));
        let lane = self.lanes.entry(peer).or_default();
        lane.native += usize::from(is_native);
        lane.requests += usize::from(!is_native);
        lane
    }

    /// Gives the requests that may now leave, and their peer.
    pub fn end(&mut self, ticket: Ticket) -> Option<(Peer, VecDeque<Request>)> {
        let (peer, is_native) = self.owners.get_mut(ticket.index())?.take()?;
        let is_crowded = self.lanes.len() > KEPT_LANES;
        let lane = self.lanes.get_mut(&peer)?;
        lane.native -= usize::from(is_native);
        lane.requests -= usize::from(!is_native);
        let free = (lane.native == 0 && !lane.held.is_empty())
            .then(|| (peer, std::mem::take(&mut lane.held)));
        if lane.native + lane.requests == 0 && is_crowded {
            self.lanes.remove(&peer);
        }
        free
    }

    /// Gives every request that is held.
    pub fn release_all(&mut self) -> Vec<(Peer, VecDeque<Request>)> {
        let lanes = self.lanes.drain();
        lanes.map(|(peer, lane)| (peer, lane.held)).collect()
    }
}
