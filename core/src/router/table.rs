//! Whom each of the network links' connections belongs to.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline_transport::os::Clock;
use tautline_transport::{Address, Identity, Mark, PeerId};

use super::log::Spare;
use super::session::Session;

/// So many sessions that have ended are remembered, since a late lane would repeat one from its start.
const CLOSED_KEPT: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// It is all that a peer has, and carries the engine's frames as they are.
    Peer(PeerId),
    Session(usize),
    /// It has yet to say which session it is for.
    Stranger,
    /// It is to be closed.
    Nobody,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Connection {
    pub owner: Owner,
    pub link: u8,
    pub identity: Identity,
}

/// How one of the engine's peers is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Service {
    None,
    Plain { link: u8, id: PeerId },
    Session(usize),
}

#[derive(Debug)]
pub(super) struct Table {
    pub own: Address,
    pub clock: Clock,
    /// By the links' numbers for them.
    pub connections: Slab<Connection>,
    /// How many each link has.
    pub counts: Vec<usize>,
    /// The connection with each endpoint, on the links that can have only one.
    sole: HashMap<(u8, u64), PeerId>,
    has_sockets: Vec<bool>,
    services: Vec<Service>,
    pub sessions: Slab<Session>,
    /// Each endpoint's sessions, oldest first.
    by_id: HashMap<u64, Vec<usize>>,
    /// Each endpoint's id, and its epoch.
    pub closed: VecDeque<(u64, u64)>,
    last_epoch: u64,
    /// Sessions with work to do, and connections to close, when the links are next free to be called.
    pub listed: Vec<usize>,
    pub strays: Vec<PeerId>,
    /// Whether any session has sent or received since the last check.
    pub is_active: bool,
    pub spare: Spare,
    /// For each token of one-sided operations on lanes, its session and how many are under way.
    pub copying: HashMap<u64, (usize, usize)>,
    /// The peers that a provider serves other than the first.
    pub fallbacks: u64,
}

impl Table {
    pub fn new(own: Address, clock: Clock, has_sockets: Vec<bool>) -> Self {
        Self {
            own,
            clock,
            connections: Slab::new(),
            counts: vec![0; has_sockets.len()],
            sole: HashMap::default(),
            has_sockets,
            services: Vec::new(),
            sessions: Slab::new(),
            by_id: HashMap::default(),
            closed: VecDeque::new(),
            last_epoch: 0,
            listed: Vec::new(),
            strays: Vec::new(),
            is_active: false,
            spare: Spare::default(),
            copying: HashMap::default(),
            fallbacks: 0,
        }
    }

    /// No path fails within a host. Both ends give one answer.
    pub fn needs_session(&self, address: &Address) -> bool {
        self.own.has_mark(Mark::Multipath)
            && address.has_mark(Mark::Multipath)
            && address.identity().host != self.own.identity().host
    }

    #[inline(always)]
    pub fn service(&self, peer: PeerId) -> Service {
        self.services
            .get(peer.index())
            .copied()
            .unwrap_or(Service::None)
    }

    pub fn serve(&mut self, peer: PeerId, service: Service) {
        if self.services.len() <= peer.index() {
            self.services.resize(peer.index() + 1, Service::None);
        }
        self.services[peer.index()] = service;
        if let Service::Session(key) = service {
            self.sessions[key].peer = Some(peer);
        }
    }

    #[inline(always)]
    pub fn owner(&self, id: PeerId) -> Owner {
        self.connections
            .get(id.index())
            .map_or(Owner::Nobody, |it| it.owner)
    }

    /// The connection that keeps a link from making another to an endpoint.
    pub fn occupant(&self, link: u8, identity: Identity) -> Option<PeerId> {
        self.sole.get(&(link, identity.id)).copied()
    }

    pub fn add_connection(&mut self, link: u8, identity: Identity, owner: Owner) -> PeerId {
        let id = PeerId(self.connections.insert(Connection {
            owner,
            link,
            identity,
        }) as u32);
        self.counts[usize::from(link)] += 1;
        if !self.has_sockets[usize::from(link)] {
            self.sole.insert((link, identity.id), id);
        }
        id
    }

    /// Gives the link that it was on.
    pub fn remove_connection(&mut self, id: PeerId) -> usize {
        let Connection { link, identity, .. } = self.connections.remove(id.index());
        self.counts[usize::from(link)] -= 1;
        self.sole.remove(&(link, identity.id));
        link.into()
    }

    pub fn abandon(&mut self, id: PeerId) {
        if let Some(connection) = self
            .connections
            .get_mut(id.index())
            .filter(|it| it.owner != Owner::Nobody)
        {
            connection.owner = Owner::Nobody;
            self.strays.push(id);
        }
    }

    /// An endpoint's sessions, oldest first.
    pub fn sessions_with(&self, identity: Identity) -> impl Iterator<Item = usize> {
        let keys = self.by_id.get(&identity.id).into_iter().flatten().copied();
        keys.filter(move |&key| self.sessions[key].address.identity() == identity)
    }

    pub fn add_session(&mut self, address: Address, now: Duration) -> usize {
        self.last_epoch += 1;
        let key = self
            .sessions
            .insert(Session::new(address, self.last_epoch, now));
        self.by_id
            .entry(address.identity().id)
            .or_default()
            .push(key);
        self.list(key);
        key
    }

    pub fn remove_session(&mut self, key: usize) -> Session {
        let mut session = self.sessions.remove(key);
        let id = session.address.identity().id;
        session.log.acknowledge(session.log.end, &mut self.spare);
        let mut rest = self.by_id.remove(&id).unwrap_or_default();
        rest.retain(|other| *other != key);
        if let Some(&successor) = rest.first() {
            self.list(successor);
            self.by_id.insert(id, rest);
        }
        if self.closed.len() == CLOSED_KEPT {
            self.closed.pop_front();
        }
        self.closed.push_back((id, session.peer_epoch));
        session
    }

    #[inline]
    pub fn list(&mut self, key: usize) {
        self.is_active = true;
        if !std::mem::replace(&mut self.sessions[key].is_listed, true) {
            self.listed.push(key);
        }
    }

    pub fn end_copy(&mut self, token: u64) {
        match self.copying.get_mut(&token) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => _ = self.copying.remove(&token),
        }
    }

    /// Notes a peer that `provider` serves because it lacks our first.
    #[cold]
    pub fn count_fallback(&mut self, provider: &str) {
        self.fallbacks += 1;
        if self.fallbacks == 1 {
            tracing::warn!(
                "a peer lacks this endpoint's network provider, so {provider} serves it"
            );
        }
    }
}
