//! What the engine knows, apart from its transport.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use tautline_transport::PeerId;

use super::ops::{OpId, Ops};
use super::peers::Peers;
use super::unexpected::UnexpectedStore;
use super::window_table::Windows;
use crate::line::Line;
use crate::matching::Posted;
use crate::{Counters, Error, Event, Peer, Result};

/// Arrivals and departures that are kept for a program that does not read them.
pub(super) const MAX_PEER_EVENTS: usize = 1 << 14;

/// Peers whose failures are kept for a program that does not flush.
pub(super) const MAX_UNREPORTED: usize = 1024;

/// What the engine knows, apart from its transport.
#[derive(Debug)]
pub(crate) struct State {
    pub ops: Ops,
    pub peers: Peers,
    pub counters: Counters,
    pub(super) posted: Posted,
    pub(super) store: UnexpectedStore,
    pub(super) windows: Windows,
    /// Peers that have work for [`Engine::serve`].
    pub(super) attention: Vec<PeerId>,
    /// Operations that are over but for closing their memory.
    pub(super) deregistering: Vec<OpId>,
    /// Finished operations that are reported as events.
    pub finished: Line<OpId>,
    pub peer_events: VecDeque<Event>,
    /// Each peer's first failure that nobody waited for, for its next flush.
    pub(super) unreported: VecDeque<(Peer, Error)>,
    /// Set when the last peer has gone, until a wildcard receiver has been told.
    pub deserted: Option<Error>,
    /// Set while a limit keeps new peers out.
    pub out_of_resources: Option<Error>,
    /// The credit that each peer gets in all.
    pub(super) credit_limit: usize,
    pub(super) closing: bool,
    /// Whether the last frame took the last posted receive of its class.
    pub(super) stops_polling: bool,
    /// The kind of the last whole message, which the next is likely to share.
    pub(super) last_whole: u8,
}

impl State {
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
        if self.unreported.iter().all(|(other, _)| *other != peer) {
            if self.unreported.len() == MAX_UNREPORTED {
                self.unreported.pop_front();
            }
            self.unreported.push_back((peer, error));
        }
    }

    /// Forgets the failures that nobody has seen, one peer's or all, and gives the first.
    pub fn take_unreported(&mut self, of: Option<Peer>) -> Result<()> {
        let mut first = Ok(());
        self.unreported.retain(|(peer, error)| {
            let wanted = of.is_none_or(|of| of == *peer);
            if wanted && first.is_ok() {
                first = Err(error.clone());
            }
            !wanted
        });
        first
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        !self.finished.is_empty() || !self.peer_events.is_empty()
    }

    pub(super) fn note(&mut self, event: Event) {
        if self.peer_events.len() == MAX_PEER_EVENTS {
            self.peer_events.pop_front();
            self.counters.events_dropped += 1;
        }
        self.peer_events.push_back(event);
    }
}
