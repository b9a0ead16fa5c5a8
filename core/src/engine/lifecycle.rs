//! How a peer comes to be known, connected, watched and torn down.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use tautline_transport::connection::Pulse;
use tautline_transport::{Address, Loss, LossKind, PROVIDERS, PeerId, Sink, Transport};

use super::connection::{Connection, Sizes};
use super::loopback::Loopback;
use super::ops::Stage;
use super::peers::{MAX_PEERS, OWN, OWN_ROUTE, STALE, Standing};
use super::state::State;
use super::unexpected::Body;
use super::{Engine, wire};
use crate::{Error, Event, Gone, Peer, Result};

fn providers_in(address: &Address) -> String {
    let name = |(wire_id, _)| {
        let named = PROVIDERS.iter().filter(|spec| spec.wire_id == wire_id);
        match named.map(|spec| spec.name).collect::<Vec<_>>() {
            names if names.is_empty() => format!("the provider with wire id {wire_id}"),
            names => names.join(" or "),
        }
    };
    format!(
        "[{}]",
        address.links().map(name).collect::<Vec<_>>().join(", ")
    )
}

impl State {
    pub(super) fn gone(&mut self, id: PeerId, loss: Loss) -> Arc<Gone> {
        Arc::new(Gone {
            peer: self.peers.handle(id),
            id: self.peers.at(id).address.identity().id,
            provider: self.peers.connection(id).map_or("", |with| with.provider),
            loss,
        })
    }
}

impl<T: Transport> Engine<T> {
    /// With `keep_gone`, a peer that has gone but left messages keeps its handle.
    pub fn add_peer(&mut self, address: &Address, keep_gone: bool) -> Result<Peer> {
        let peers = &mut self.state.peers;
        if let Some(id) = peers.find(address, keep_gone) {
            return Ok(peers.handle(id));
        }
        if !peers.paths(address).any(|path| self.link.reaches(&path)) {
            let own = peers.own_address();
            let mut theirs = providers_in(address);
            if own.identity().host != address.identity().host {
                theirs += " on another host or in another network namespace";
            } else if own
                .links()
                .any(|(wire_id, _)| address.iface_address(wire_id).is_some())
            {
                theirs += " under another user or on another device";
            }
            let (ours, theirs) = (providers_in(&own).into(), theirs.into());
            return Err(Error::NoRoute { ours, theirs });
        }
        let id = peers.add(*address).ok_or_else(|| {
            let why = format!(
                "the address clashes with a known peer's, or there are {MAX_PEERS} peers already"
            );
            Error::System(why.into())
        })?;
        self.state.deserted = None;
        Ok(peers.handle(id))
    }

    /// The connection with a peer, which this connects to if need be.
    pub(super) fn ensure_connected(&mut self, peer: Peer) -> Result<&mut Connection> {
        let id = peer.id();
        let entry = self.state.peers.entry(peer)?;
        if matches!(entry.standing, Standing::Known) {
            let (address, own) = (entry.address, self.state.peers.own_address());
            self.state.peers.begin(id, self.state.credit_limit);
            self.state.attend(id);
            let path = self
                .state
                .peers
                .paths(&address)
                .find(|path| self.link.reaches(path));
            if let Err(loss) = self.link.connect(id, &path.unwrap_or(address), &own) {
                self.state.lost(id, loss);
            }
        }
        self.learn_sizes(id);
        self.tear_down_if_failed(id);
        match &mut self.state.peers.at(id).standing {
            Standing::Connected(connection) => Ok(connection),
            Standing::Gone { why, .. } => Err(Error::PeerGone(Arc::clone(why))),
            Standing::Known => Err(STALE),
        }
    }

    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.ensure_connected(peer).map(drop)
    }

    #[inline]
    pub(super) fn learn_sizes(&mut self, id: PeerId) {
        if let Some(connection) = self.state.peers.connection(id)
            && connection.provider.is_empty()
        {
            (connection.sizes, connection.provider) = if id == OWN {
                (Loopback::sizes(), OWN_ROUTE)
            } else {
                let route = self.link.route(id);
                (Sizes::from(&route), route.spec.name)
            };
        }
    }

    /// Asks a peer for a sign of life.
    pub fn ping(&mut self, peer: Peer) -> Result<()> {
        self.ensure_connected(peer)?.ponged = false;
        self.state.say(peer.id(), wire::PING, 0);
        Ok(())
    }

    pub fn has_answered(&mut self, peer: Peer) -> Result<bool> {
        Ok(self.ensure_connected(peer)?.ponged)
    }

    /// Whether everything given to a peer is safe from this process's exit.
    pub fn is_flushed(&mut self, peer: Peer) -> Result<bool> {
        match &self.state.peers.entry(peer)?.standing {
            Standing::Known | Standing::Gone { settled: true, .. } => Ok(true),
            Standing::Gone { why, .. } => Err(Error::PeerGone(Arc::clone(why))),
            Standing::Connected(with) => {
                let idle = with.unflushed == 0
                    && with.control.is_empty()
                    && with.outflow.is_none()
                    && with.asked.is_empty();
                Ok(idle
                    && with.failure.is_none()
                    && (peer.id() == OWN || self.link.is_flushed(peer.id())))
            }
        }
    }

    /// Whether no message can be lost in the link. Once it is so, it stays so until the next send,
    /// whatever becomes of credit and answers to a peer that has left.
    pub(super) fn has_flushed_messages(&mut self, id: PeerId) -> bool {
        let Some(with) = self.state.peers.connection(id) else {
            return true;
        };
        let settled = with.credit == with.settled_credit || id == OWN || self.link.is_flushed(id);
        if settled && with.outflow.is_none() {
            with.settled_credit = with.credit;
        }
        settled
    }

    /// As [`Engine::has_flushed_messages`], for every peer.
    pub fn has_flushed_all_messages(&mut self) -> bool {
        (1..self.state.peers.connected().len()).fold(true, |all, at| {
            let id = self.state.peers.connected()[at];
            let is_flushed = self.has_flushed_messages(id);
            if let Some(with) = self.state.peers.connection(id) {
                with.awaited |= !is_flushed;
            }
            all && is_flushed
        })
    }

    pub fn disconnect(&mut self, peer: Peer, detail: &str) {
        if peer.id() == OWN {
            return;
        }
        if self
            .state
            .peers
            .entry(peer)
            .is_ok_and(|entry| matches!(entry.standing, Standing::Known))
        {
            let why = self
                .state
                .gone(peer.id(), Loss::new(LossKind::Disconnected, detail));
            self.state.peers.end(peer.id(), why, true);
        } else if self.state.peers.talking_to(peer).is_some() {
            self.state
                .lost(peer.id(), Loss::new(LossKind::Disconnected, detail));
            self.tear_down_if_failed(peer.id());
        }
    }

    #[inline]
    pub(super) fn tear_down_if_failed(&mut self, id: PeerId) -> bool {
        let failure = self
            .state
            .peers
            .connection(id)
            .and_then(|with| with.failure.clone());
        failure.map(|loss| self.tear_down(id, loss)).is_some()
    }

    /// Ends each operation with a peer exactly once, and keeps its messages that are whole.
    #[cold]
    fn tear_down(&mut self, id: PeerId, loss: Loss) {
        self.learn_sizes(id);
        let why = self.state.gone(id, loss);
        match why.loss.kind {
            LossKind::Exited | LossKind::Disconnected => tracing::debug!("{why}"),
            _ => tracing::warn!("{why}"),
        }
        let settled = self.has_flushed_messages(id);
        self.link.disconnect(id);
        let (state, error) = (&mut self.state, Error::PeerGone(Arc::clone(&why)));
        let failed = state.ops.pending().filter(|(_, op)| op.peer.id() == id);
        for op in failed.map(|(op, _)| op.index).collect::<Vec<_>>() {
            state.ops[op].transfer.in_flight = 0;
            match state.ops[op].stage {
                Stage::Ending => {
                    state.end(op);
                    continue;
                }
                Stage::Posted => state.posted.remove(op, state.ops[op].class),
                _ => {}
            }
            state.fail(op, error.clone());
        }
        let unfinished = state.unexpected_from(
            id,
            |unexpected| !matches!(&unexpected.body, Body::Bytes(bytes) if bytes.len() == unexpected.len),
        );
        for unexpected in unfinished {
            state.lose(unexpected, error.clone());
        }
        self.deregister_finished();
        let state = &mut self.state;
        state.store.orphaned += state.peers.connection(id).map_or(0, |with| with.unexpected);
        state.peers.end(id, Arc::clone(&why), settled);
        if why.loss.kind != LossKind::Disconnected {
            state.deserted = state.peers.are_all_gone().then(|| error.clone());
            if !settled {
                state.keep_for_flush(why.peer, error);
            }
        }
        state.note(Event::Gone(why));
    }

    /// Pings the peers that something waits for, and gives up on those that stay silent.
    pub fn watch_silence(&mut self, now: Duration, limit: Duration, also: Option<Peer>) {
        let state = &mut self.state;
        let awaited = state.ops.pending().map(|(_, op)| op.peer).chain(also);
        for peer in awaited {
            if let Some(connection) = state.peers.talking_to(peer) {
                connection.awaited = true;
            }
        }
        for at in 1..state.peers.connected().len() {
            let id = state.peers.connected()[at];
            let Some(with) = state.peers.connection(id) else {
                continue;
            };
            let is_awaited = std::mem::take(&mut with.awaited);
            if !(std::mem::replace(&mut with.was_awaited, is_awaited) && is_awaited) {
                with.liveness.heard();
            }
            let pulse = with.liveness.check(now, limit / 4, limit);
            if pulse == Pulse::Probe {
                state.say(id, wire::PING, 0);
            } else if pulse == Pulse::Silent {
                let why = format!(
                    "it has not answered for {limit:?}; if it is only busy, raise Config::unreachable_after"
                );
                state.lost(id, Loss::new(LossKind::Unreachable, why));
            }
        }
    }
}
