//! Whether shared memory or the network serves each peer.

use tautline_transport::{Address, PeerId, Sink};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Near,
    Far,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// It outlasts the connection, for the clearing up that follows.
    side: Side,
    connected: bool,
}

const EMPTY: Entry = Entry {
    side: Side::Far,
    connected: false,
};

#[derive(Debug, Default)]
pub(super) struct Sides {
    entries: Vec<Entry>,
    pub near_peers: usize,
}

impl Sides {
    #[inline(always)]
    pub fn is_near(&self, peer: PeerId) -> bool {
        self.entries
            .get(peer.index())
            .is_some_and(|entry| entry.side == Side::Near)
    }

    /// False if the other side has the peer. One side for each peer keeps its messages in order.
    pub fn assign(&mut self, peer: PeerId, side: Side) -> bool {
        if self.entries.len() <= peer.index() {
            self.entries.resize(peer.index() + 1, EMPTY);
        }
        let entry = &mut self.entries[peer.index()];
        if !std::mem::replace(&mut entry.connected, true) {
            entry.side = side;
            self.near_peers += usize::from(side == Side::Near);
        }
        entry.side == side
    }

    /// False if the peer was not connected.
    pub fn release(&mut self, peer: PeerId) -> bool {
        let Some(entry) = self
            .entries
            .get_mut(peer.index())
            .filter(|entry| entry.connected)
        else {
            return false;
        };
        entry.connected = false;
        self.near_peers -= usize::from(entry.side == Side::Near);
        true
    }
}

/// The engine's sink as one side sees it.
pub(super) struct Routed<'a, S> {
    pub sink: &'a mut S,
    pub sides: &'a mut Sides,
    pub side: Side,
}

impl<S: Sink> Sink for Routed<'_, S> {
    fn admit(&mut self, address: &Address) -> Option<PeerId> {
        self.sink
            .admit(address)
            .filter(|peer| self.sides.assign(*peer, self.side))
    }

    tautline_transport::forward!(Sink, {.sink});
}
