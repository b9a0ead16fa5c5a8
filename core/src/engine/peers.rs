//! The table of peers.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tautline_hw::shared::SourceBuf;
use tautline_transport::{Address, PeerId};

use super::connection::Connection;
use crate::{Error, Gone, Peer, Result};

/// The endpoint itself, whose frames never reach the link.
pub(crate) const OWN: PeerId = PeerId(0);
/// Peers that one endpoint can know at once.
pub(crate) const MAX_PEERS: usize = 1 << 20;
/// So many peers that are gone keep their entries, and with them the reason.
const REMEMBERED: usize = 1024;

/// Further addresses that are kept for one peer.
const MAX_PATHS: usize = 16;

pub(super) const STALE: Error = Error::Invalid(
    "this peer went long ago, or belongs to another endpoint; add its address again",
);

#[derive(Debug)]
pub(super) enum Standing {
    /// Its address is known, and nothing has been sent either way.
    Known,
    Connected(Box<Connection>),
    /// `settled` is false if the link still held something for it.
    Gone {
        why: Arc<Gone>,
        settled: bool,
    },
}

#[derive(Debug)]
pub(super) struct Entry {
    pub generation: u32,
    /// How many of its messages wait for a receive.
    pub messages: u32,
    pub standing: Standing,
    pub address: Address,
    /// Its addresses for the links that the first has no room for. They come on contact.
    pub paths: Vec<Address>,
}

#[derive(Debug)]
pub(crate) struct Peers {
    entries: Vec<Entry>,
    /// The newest entry for each endpoint.
    by_id: HashMap<u64, PeerId>,
    /// Oldest first.
    gone: VecDeque<PeerId>,
    connected: Vec<PeerId>,
}

impl Peers {
    pub(super) fn new(addresses: &[Address], credit_limit: usize) -> Self {
        let address = addresses[0];
        let own = Entry {
            generation: 0,
            messages: 0,
            standing: Standing::Connected(Connection::new(credit_limit)),
            address,
            paths: addresses[1..].into(),
        };
        Self {
            entries: vec![own],
            by_id: [(address.identity().id, OWN)].into_iter().collect(),
            gone: VecDeque::new(),
            connected: vec![OWN],
        }
    }

    pub fn own_address(&self) -> Address {
        self.entries[OWN.index()].address
    }

    pub(super) fn own_path(&self, number: usize) -> Address {
        self.entries[OWN.index()].paths[number]
    }

    /// An address, and the further ones that its endpoint has sent.
    pub(super) fn paths<'a>(
        &'a self,
        address: &'a Address,
    ) -> impl Iterator<Item = Address> + use<'a> {
        let entry = self
            .by_id
            .get(&address.identity().id)
            .map(|id| &self.entries[id.index()]);
        let further = entry
            .filter(|entry| entry.address == *address)
            .map(|entry| &entry.paths);
        std::iter::once(address)
            .chain(further.into_iter().flatten())
            .copied()
    }

    /// `None` if the bytes are no address of that peer's.
    pub(super) fn add_path(&mut self, id: PeerId, bytes: SourceBuf<'_>) -> Option<()> {
        let (bytes, _) = bytes.read::<[u8; Address::SIZE]>()?;
        let entry = self.at(id);
        let path = Address::from_bytes(&bytes)
            .ok()
            .filter(|path| path.identity() == entry.address.identity())?;
        if entry.paths.len() < MAX_PATHS && !entry.paths.contains(&path) {
            entry.paths.push(path);
        }
        Some(())
    }

    pub fn address(&self, peer: Peer) -> Option<Address> {
        let entry = self.entries.get(peer.index());
        entry
            .filter(|entry| entry.generation == peer.generation)
            .map(|entry| entry.address)
    }

    /// This endpoint itself comes first.
    pub fn connected(&self) -> &[PeerId] {
        &self.connected
    }

    /// Whether every other endpoint that was ever known is gone.
    pub(super) fn are_all_gone(&self) -> bool {
        self.gone.len() + 1 == self.entries.len()
    }

    #[inline(always)]
    pub(super) fn at(&mut self, id: PeerId) -> &mut Entry {
        &mut self.entries[id.index()]
    }

    #[inline(always)]
    pub fn handle(&self, id: PeerId) -> Peer {
        Peer {
            number: id.0,
            generation: self.entries[id.index()].generation,
        }
    }

    #[inline(always)]
    pub(super) fn entry(&mut self, peer: Peer) -> Result<&mut Entry> {
        match self.entries.get_mut(peer.index()) {
            Some(entry) if entry.generation == peer.generation => Ok(entry),
            _ => Err(STALE),
        }
    }

    #[inline(always)]
    pub(super) fn connection(&mut self, id: PeerId) -> Option<&mut Connection> {
        self.current(id).map(|(_, connection)| connection)
    }

    #[inline(always)]
    pub(super) fn current(&mut self, id: PeerId) -> Option<(Peer, &mut Connection)> {
        match self.entries.get_mut(id.index())? {
            Entry {
                generation,
                standing: Standing::Connected(connection),
                ..
            } => Some((
                Peer {
                    number: id.0,
                    generation: *generation,
                },
                connection,
            )),
            _ => None,
        }
    }

    /// The connection, if the handle is not stale.
    #[inline(always)]
    pub(super) fn talking_to(&mut self, peer: Peer) -> Option<&mut Connection> {
        let (current, connection) = self.current(peer.id())?;
        (current.generation == peer.generation).then_some(connection)
    }

    /// The entry for an address. One that is gone counts only while `keep_gone` says so.
    pub(super) fn find(&self, address: &Address, keep_gone: bool) -> Option<PeerId> {
        let id = *self.by_id.get(&address.identity().id)?;
        let entry = &self.entries[id.index()];
        let gone = matches!(entry.standing, Standing::Gone { .. });
        let counts = !gone || (keep_gone && entry.messages > 0);
        (counts && entry.address == *address).then_some(id)
    }

    /// `None` if the table is full, or a live peer has the same id and another address.
    pub(super) fn add(&mut self, address: Address) -> Option<PeerId> {
        let known = self.by_id.get(&address.identity().id);
        if known
            .is_some_and(|id| !matches!(self.entries[id.index()].standing, Standing::Gone { .. }))
        {
            return None;
        }
        let mut entry = Entry {
            generation: 0,
            messages: 0,
            standing: Standing::Known,
            address,
            paths: self.paths(&address).skip(1).collect(),
        };
        let id = match self.forget_one() {
            Some(id) => {
                entry.generation = self.at(id).generation.wrapping_add(1);
                *self.at(id) = entry;
                id
            }
            None if self.entries.len() == MAX_PEERS => return None,
            None => {
                self.entries.push(entry);
                PeerId(self.entries.len() as u32 - 1)
            }
        };
        self.by_id.insert(address.identity().id, id);
        Some(id)
    }

    fn forget_one(&mut self) -> Option<PeerId> {
        let mut old = self
            .gone
            .iter()
            .take(self.gone.len().saturating_sub(REMEMBERED));
        let at = old.position(|id| self.entries[id.index()].messages == 0)?;
        let id = self.gone.remove(at)?;
        let endpoint = self.at(id).address.identity().id;
        if self.by_id.get(&endpoint) == Some(&id) {
            self.by_id.remove(&endpoint);
        }
        Some(id)
    }

    pub(super) fn begin(&mut self, id: PeerId, credit_limit: usize) {
        let mut connection = Connection::new(credit_limit);
        connection
            .control
            .extend((0..self.at(OWN).paths.len()).map(super::connection::Control::Path));
        self.at(id).standing = Standing::Connected(connection);
        self.connected.push(id);
    }

    pub(super) fn end(&mut self, id: PeerId, why: Arc<Gone>, settled: bool) {
        self.at(id).standing = Standing::Gone { why, settled };
        self.connected.retain(|other| *other != id);
        self.gone.push_back(id);
    }
}

/// The name of the route from an endpoint to itself.
pub(crate) const OWN_ROUTE: &str = "self";
