//! Which of an endpoint's links serves each peer.

use tautline_transport::{Address, PeerId, Sink};

pub(super) const NEAR: u8 = 0;

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// It outlasts the connection, for the clearing up that follows.
    side: u8,
    connected: bool,
}

const EMPTY: Entry = Entry {
    side: u8::MAX,
    connected: false,
};

#[derive(Debug, Default)]
pub(super) struct Sides {
    entries: Vec<Entry>,
    /// How many peers each side has.
    pub peers: [usize; 3],
    /// Peers that a far link has just taken on.
    pub new: Vec<PeerId>,
}

impl Sides {
    #[inline(always)]
    pub fn of(&self, peer: PeerId) -> u8 {
        self.entries.get(peer.index()).unwrap_or(&EMPTY).side
    }

    /// False if another side has the peer. One route for each peer keeps its messages in order.
    pub fn assign(&mut self, peer: PeerId, side: u8) -> bool {
        if self.entries.len() <= peer.index() {
            self.entries.resize(peer.index() + 1, EMPTY);
        }
        let entry = &mut self.entries[peer.index()];
        if !std::mem::replace(&mut entry.connected, true) {
            entry.side = side;
            self.peers[usize::from(side)] += 1;
            self.new.extend((side != NEAR).then_some(peer));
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
        self.peers[usize::from(entry.side)] -= 1;
        self.new.retain(|other| *other != peer);
        true
    }
}

/// The engine's sink as one side sees it.
pub(super) struct Routed<'a, S> {
    pub sink: &'a mut S,
    pub sides: &'a mut Sides,
    pub side: u8,
}

impl<S: Sink> Sink for Routed<'_, S> {
    fn admit(&mut self, address: &Address) -> Option<PeerId> {
        self.sink
            .admit(address)
            .filter(|peer| self.sides.assign(*peer, self.side))
    }

    tautline_transport::forward!(Sink, {.sink});
}
