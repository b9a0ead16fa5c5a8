//! The table of peers.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tautline_hw::shared::SourceBuf;
use tautline_transport::{Address, PeerId};

use super::connection::{Connection, Control};
use crate::matching::Ends;
use crate::status::Process;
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
        /// Whether its address has been added again, so that its handle connects anew.
        may_return: bool,
    },
}

#[derive(Debug)]
pub(super) struct Entry {
    pub generation: u32,
    pub standing: Standing,
    /// Its messages that wait for a receive, oldest first, with their number and size.
    pub unexpected: Ends,
    pub messages: u32,
    pub held: usize,
    /// Where it is among the connected.
    place: usize,
    pub address: Address,
    /// Its addresses for the links that the first has no room for. They come on contact.
    pub paths: Vec<Address>,
}

impl Entry {
    fn new(address: Address, paths: Vec<Address>) -> Self {
        Self {
            generation: 0,
            standing: Standing::Known,
            unexpected: Ends::default(),
            messages: 0,
            held: 0,
            place: 0,
            address,
            paths,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Peers {
    entries: Vec<Entry>,
    /// The newest entry for each endpoint.
    by_id: HashMap<u64, PeerId>,
    /// Oldest first.
    gone: VecDeque<PeerId>,
    connected: Vec<PeerId>,
    /// What each peer is told on contact.
    pub(super) process: Process,
}

impl Peers {
    pub(super) fn new(addresses: &[Address]) -> Self {
        Self {
            entries: vec![Entry::new(addresses[0], addresses[1..].into())],
            by_id: [(addresses[0].identity().id, OWN)].into_iter().collect(),
            gone: VecDeque::new(),
            connected: Vec::new(),
            process: Process::own(),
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
            .filter(|entry| entry.address.identity() == address.identity())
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

    /// Where a peer that is connected is in [`Peers::connected`].
    pub(super) fn place(&self, id: PeerId) -> usize {
        self.entries[id.index()].place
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
        let counts = !gone || (keep_gone && entry.messages > 0) || self.is_dormant(id);
        (counts && entry.address.identity() == address.identity()).then_some(id)
    }

    /// `None` if the table is full, or a live peer has the same id and another identity.
    pub(super) fn add(&mut self, address: Address) -> Option<PeerId> {
        let known = self.by_id.get(&address.identity().id);
        if known
            .is_some_and(|id| !matches!(self.entries[id.index()].standing, Standing::Gone { .. }))
        {
            return None;
        }
        let mut entry = Entry::new(address, self.paths(&address).skip(1).collect());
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
        let is_old = self.gone.len() > REMEMBERED;
        let id = self.gone.pop_front_if(|_| is_old)?;
        if self.at(id).messages > 0 {
            self.gone.push_back(id);
            return None;
        }
        let endpoint = self.at(id).address.identity().id;
        if self.by_id.get(&endpoint) == Some(&id) {
            self.by_id.remove(&endpoint);
        }
        Some(id)
    }

    /// The peers that have unreceived messages.
    pub(super) fn with_messages(&self) -> impl Iterator<Item = PeerId> {
        let all = (0..).zip(&self.entries);
        all.filter(|(_, entry)| entry.messages > 0)
            .map(|(id, _)| PeerId(id))
    }

    pub fn is_connected_to(&self, address: &Address) -> bool {
        let id = self.by_id.get(&address.identity().id);
        id.is_some_and(|id| matches!(self.entries[id.index()].standing, Standing::Connected(_)))
    }

    /// Whether a peer is to be connected to on its next use.
    #[inline]
    pub(super) fn is_dormant(&self, id: PeerId) -> bool {
        match self.entries[id.index()].standing {
            Standing::Known => true,
            Standing::Connected(_) => false,
            Standing::Gone { may_return, .. } => {
                may_return
                    && self
                        .by_id
                        .get(&self.entries[id.index()].address.identity().id)
                        == Some(&id)
            }
        }
    }

    pub(super) fn begin(&mut self, id: PeerId) -> &mut Connection {
        if matches!(self.at(id).standing, Standing::Gone { .. }) {
            self.gone
                .iter()
                .rposition(|other| *other == id)
                .map(|at| self.gone.remove(at));
        }
        let mut connection = Connection::new();
        let paths = (0..self.at(OWN).paths.len()).filter(|_| id != OWN);
        connection.control.extend(
            paths
                .map(Control::Path)
                .chain((id != OWN).then_some(Control::About)),
        );
        self.at(id).place = self.connected.len();
        self.connected.push(id);
        self.at(id).standing = Standing::Connected(connection);
        self.connection(id).expect("it has just been connected")
    }

    pub(super) fn end(&mut self, id: PeerId, why: Arc<Gone>, settled: bool) {
        let gone = Standing::Gone {
            why,
            settled,
            may_return: false,
        };
        if let Standing::Connected(_) = std::mem::replace(&mut self.at(id).standing, gone) {
            let place = self.at(id).place;
            self.connected.swap_remove(place);
            if let Some(&moved) = self.connected.get(place) {
                self.at(moved).place = place;
            }
        }
        self.gone.push_back(id);
    }
}

/// The name of the route from an endpoint to itself.
pub(crate) const OWN_ROUTE: &str = "self";
