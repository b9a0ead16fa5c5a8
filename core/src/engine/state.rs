//! What the engine knows, apart from its transport.

#![forbid(unsafe_code)]

use super::overflow::Overflow;
use foldhash::HashSet;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tautline_transport::{Address, PeerId};

use super::budget::{Budget, Limits};
use super::ops::{OpId, Ops};
use super::peers::Peers;
use super::unexpected::UnexpectedStore;
use super::unreported::Unreported;
use super::window_table::Windows;
use crate::line::Line;
use crate::matching::{Links, Posted};
use crate::{Counters, Error, Event, Peer};

/// Arrivals and departures that are kept for a program that does not read them.
pub(super) const MAX_PEER_EVENTS: usize = 1 << 14;

/// A receive from any source that waits for the bytes of one sender's message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bound {
    pub id: OpId,
    /// Tells this message from a later one of the same receive.
    pub arrival: u64,
    pub steps: u64,
    /// When it was first seen, and when its steps last grew.
    pub times: Option<(Duration, Duration)>,
}

/// A blocking call that waits for sends to one peer.
#[derive(Clone, Debug)]
pub(crate) struct Blocked {
    pub on: Peer,
    pub is_long: bool,
    /// Set when it can never end.
    pub deadlock: Option<Arc<str>>,
}

/// What the engine knows, apart from its transport.
#[derive(Debug)]
pub(crate) struct State {
    /// It comes first, so that its copies end before their buffers are freed.
    #[cfg(feature = "cuda")]
    pub(super) gpus: super::gpu::state::Gpus,
    pub ops: Ops,
    pub peers: Peers,
    pub counters: Counters,
    pub(super) posted: Posted,
    /// Waits for messages, which take none.
    pub(super) watchers: Posted,
    pub(super) store: UnexpectedStore,
    /// Its messages are newer than the store's.
    pub(super) overflow: Overflow,
    pub(super) budget: Budget,
    /// Joins the operations of each connection.
    pub(super) op_links: Links,
    pub(super) bound: Vec<Bound>,
    /// Peers that sends wait for, or lately did.
    pub(super) senders: Vec<PeerId>,
    /// When those two lists next need a look.
    pub(super) next_review: Duration,
    pub blocked: Option<Blocked>,
    /// The places in the table of finished operations whose tasks are to be woken.
    pub woken: Vec<u32>,
    /// Whether a send or a request may have failed since [`State::check_uncollected`] found none.
    pub(super) has_undelivered: bool,
    pub(super) windows: Windows,
    /// The peers and windows for which the link has lately found no direct way.
    pub(super) undescribed: HashSet<(PeerId, u64)>,
    /// Peers that have work for [`Engine::serve`].
    pub(super) attention: Vec<PeerId>,
    /// Operations that are over but for closing their memory.
    pub(super) deregistering: Vec<OpId>,
    /// Finished operations that are reported as events.
    pub finished: Line<OpId>,
    pub peer_events: VecDeque<Event>,
    pub unreported: Unreported,
    /// Set when the last peer has gone, until a wildcard receiver has been told.
    pub deserted: Option<Error>,
    /// Set while a limit keeps new peers out.
    pub out_of_resources: Option<Error>,
    /// Grows with whatever a program may be waiting for, but whole messages, which `counters` has.
    pub happenings: u64,
    /// Grows with whatever a peer may be waiting for: each time that [`Engine::serve`] moves something.
    pub services: u64,
    pub(super) closing: bool,
    /// Whether the last frame took the last posted receive of its class.
    pub(super) stops_polling: bool,
    /// The kind of the last whole message, which the next is likely to share.
    pub(super) last_whole: u8,
}

impl State {
    pub(super) fn new(addresses: &[Address], limits: Limits) -> Self {
        let mut state = Self {
            #[cfg(feature = "cuda")]
            gpus: Default::default(),
            ops: Ops::default(),
            peers: Peers::new(addresses),
            counters: Counters::default(),
            posted: Posted::default(),
            watchers: Posted::default(),
            store: UnexpectedStore::default(),
            overflow: Overflow::default(),
            budget: Budget::new(limits),
            op_links: Links::default(),
            bound: Vec::new(),
            senders: Vec::new(),
            next_review: Duration::ZERO,
            blocked: None,
            woken: Vec::new(),
            has_undelivered: false,
            windows: Windows::default(),
            undescribed: HashSet::default(),
            attention: Vec::new(),
            deregistering: Vec::new(),
            finished: Line::default(),
            peer_events: VecDeque::new(),
            unreported: Unreported::default(),
            deserted: None,
            out_of_resources: None,
            happenings: 0,
            services: 0,
            closing: false,
            stops_polling: false,
            last_whole: super::wire::WHOLE,
        };
        let own = state.peers.begin(super::peers::OWN);
        let credit = state.budget.welcome(&mut own.allowance);
        own.credited(credit);
        state
    }

    /// Gives a peer a connection.
    pub(super) fn begin(&mut self, id: PeerId) {
        let connection = self.peers.begin(id);
        let credit = self.budget.welcome(&mut connection.allowance);
        connection.give_credit(credit);
        self.deserted = None;
        self.attend(id);
    }

    /// Makes sure that [`Engine::serve`] looks at a peer.
    #[inline]
    pub(super) fn attend(&mut self, peer: PeerId) {
        if let Some(connection) = self.peers.connection(peer)
            && !std::mem::replace(&mut connection.attended, true)
        {
            self.attention.push(peer);
        }
    }

    #[cold]
    pub(super) fn keep_for_flush(&mut self, peer: Peer, error: Error) {
        (self.unreported).keep(peer, error, |peer| self.peers.entry(peer).is_err());
    }

    /// Whether nothing is left to do until something arrives.
    pub fn is_idle(&self) -> bool {
        self.attention.is_empty() && self.finished.is_empty()
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.finished.is_empty() || !self.peer_events.is_empty()
    }

    pub(super) fn note(&mut self, event: Event) {
        self.happenings += 1;
        if self.peer_events.len() == MAX_PEER_EVENTS {
            self.peer_events.pop_front();
            self.counters.events_dropped += 1;
        }
        self.peer_events.push_back(event);
    }
}
