//! A provider's state for each peer.

/// A table indexed by [`PeerId`]. A peer with no entry costs one word.
#[derive(Debug)]
pub struct PeerMap<T> {
    entries: Vec<Option<Box<T>>>,
    len: usize,
}

impl<T> Default for PeerMap<T> {
    fn default() -> Self {
        Self {
            entries: Vec::new(),
            len: 0,
        }
    }
}

impl<T> PeerMap<T> {
    /// A peer's entry.
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.entries.get(peer.index())?.as_deref()
    }

    /// A peer's entry, to change.
    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.entries.get_mut(peer.index())?.as_deref_mut()
    }

    /// Sets a peer's entry.
    pub fn insert(&mut self, peer: PeerId, value: T) -> &mut T {
        self.remove(peer);
        if self.entries.len() <= peer.index() {
            self.entries.resize_with(peer.index() + 1, || None);
        }
        self.len += 1;
        self.entries[peer.index()].insert(Box::new(value))
    }

    /// Takes a peer's entry out.
    pub fn remove(&mut self, peer: PeerId) -> Option<T> {
        let value = self.entries.get_mut(peer.index())?.take()?;
        self.len -= 1;
        Some(*value)
    }

    /// How many peers have an entry.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no peer has one.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every entry, in the order of the peers' numbers.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PeerId, &mut T)> {
        let numbered = (0..).map(PeerId).zip(&mut self.entries);
        numbered.filter_map(|(peer, entry)| Some((peer, entry.as_deref_mut()?)))
    }
}

/// The engine's number for a peer. Numbers are small and dense, and one is used again only after
/// [`Transport::disconnect`](crate::Transport::disconnect).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    /// The number as an index into a table of peers.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
