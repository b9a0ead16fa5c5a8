//! How a peer comes to be known, connected and torn down.

#![forbid(unsafe_code)]

use std::sync::Arc;
use tautline_transport::{
    Address, Change, Loss, LossKind, Mark, PROVIDERS, PeerId, Route, Sink, Transport,
};

use super::connection::{Connection, Sizes};
use super::loopback::Loopback;
use super::ops::Stage;
use super::peers::{MAX_PEERS, OWN, OWN_ROUTE, STALE, Standing};
use super::state::State;
use super::unexpected::Body;
use super::{Engine, wire};
use crate::{Error, Event, Gone, Peer, Reroute, Result};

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
    /// A peer's name for people, with all that is known of where it runs.
    pub(crate) fn who(&mut self, id: PeerId) -> String {
        let address = self.peers.at(id).address;
        let mut words = format!("peer {:016x}", address.identity().id);
        if address.identity().host != self.peers.own_address().identity().host {
            words += &crate::router::places(&address);
        }
        if let Some(process) = self
            .peers
            .connection(id)
            .map(|with| with.process)
            .filter(|it| !it.host.is_empty())
        {
            words += &format!(" on {}", process.host);
            words.extend(process.pid().map(|pid| format!(", pid {pid}")));
            words.extend(process.rank().map(|rank| format!(", rank {rank}")));
        }
        words
    }

    /// Follows a peer's traffic to another path. The sizes that messages under way rely on stay.
    pub(super) fn follow(&mut self, id: PeerId, route: &Route, change: Change) {
        let Some(with) = self
            .peers
            .connection(id)
            .filter(|with| !with.provider.is_empty())
        else {
            return;
        };
        let Sizes {
            stream_frame, copy, ..
        } = route.into();
        (with.sizes.stream_frame, with.sizes.copy) = (stream_frame, copy.max(with.sizes.copy));
        with.describe(route);
        let failure = match change {
            Change::Settled => return,
            Change::Failover(failure) => Some(failure),
            Change::Recovery => None,
        };
        let (peer, who) = (self.peers.handle(id), self.who(id));
        let news = Reroute {
            peer,
            provider: route.spec.name,
            device: route.device.clone(),
            failure,
            who,
        };
        self.counters.failovers += u64::from(news.failure.is_some());
        match news.failure {
            Some(_) => tracing::warn!("{news}"),
            None => tracing::info!("{news}"),
        }
        self.note(Event::Rerouted(Arc::new(news)));
    }

    pub(super) fn gone(&mut self, id: PeerId, loss: Loss) -> Arc<Gone> {
        Arc::new(Gone {
            who: self.who(id),
            peer: self.peers.handle(id),
            id: self.peers.at(id).address.identity().id,
            provider: self.peers.connection(id).map_or("", |with| with.provider),
            loss,
        })
    }
}

impl State {
    /// Ends a connection for a reason of this endpoint's, which the peer is to be told.
    pub(super) fn part_with(&mut self, id: PeerId, loss: Loss, farewell: u64) {
        if let Some(connection) = self
            .peers
            .connection(id)
            .filter(|with| id != OWN && with.failure.is_none())
        {
            connection.farewell = Some(farewell);
            self.lost(id, loss);
        }
    }

    pub(super) fn heard_farewell(&mut self, from: PeerId, reason: u64) {
        let loss = match reason {
            wire::BYE_FULL => Loss::new(
                LossKind::Refused,
                "its memory for unreceived messages is full; it must receive or discard some, or \
                 raise Config::total_unexpected_limit",
            ),
            _ => Loss::new(
                LossKind::Unreachable,
                "it ended the connection, as this endpoint did not answer it in time; raise its \
                 Config::unreachable_after, or add its address again",
            ),
        };
        self.lost(from, loss);
    }

    /// Drops a lost peer's messages that are not whole, and ends the credit of the rest.
    fn orphan_messages(&mut self, id: PeerId, error: &Error) {
        for index in Vec::from_iter(self.unexpected_from(id)) {
            let unexpected = &mut self.store.messages[index as usize];
            // Its receive fails with the peer's other operations, when no such message is left to take.
            if let Body::Fetching {
                taker: taker @ Some(_),
                ..
            } = &mut unexpected.body
            {
                *taker = None;
                self.take_out(index);
                continue;
            }
            let cost = std::mem::take(&mut unexpected.cost);
            self.budget.uncovered += cost;
            if !unexpected.is_whole() {
                self.lose(index, error.clone());
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// With `keep_gone`, a peer that has gone but left messages keeps its handle, which will connect
    /// anew.
    pub fn add_peer(&mut self, address: &Address, keep_gone: bool) -> Result<Peer> {
        let peers = &mut self.state.peers;
        if let Some(id) = peers.find(address, keep_gone) {
            if let Standing::Gone { may_return, .. } = &mut peers.at(id).standing {
                *may_return = true;
            }
            if address.has_mark(Mark::Dialled) {
                peers.at(id).address = *address;
            }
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
        self.state.peers.entry(peer)?;
        if self.state.peers.is_dormant(id) {
            let (address, own) = (
                self.state.peers.at(id).address,
                self.state.peers.own_address(),
            );
            self.state.begin(id);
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
                connection.describe(&route);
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
        match &mut self.state.peers.entry(peer)?.standing {
            Standing::Known | Standing::Gone { settled: true, .. } => Ok(true),
            Standing::Gone { why, .. } => Err(Error::PeerGone(Arc::clone(why))),
            Standing::Connected(with) => {
                let idle = with.unflushed == 0
                    && with.control.is_empty()
                    && with.outflow.is_none()
                    && !with.is_asked();
                if let Some(why) = with.declined.as_ref().filter(|_| idle) {
                    return Err(Error::PeerGone(Arc::clone(why)));
                }
                let is_flushed = idle
                    && with.failure.is_none()
                    && (peer.id() == OWN || self.link.is_flushed(peer.id()));
                if is_flushed {
                    with.settled_credit = with.credit;
                }
                with.awaited |= !is_flushed;
                Ok(is_flushed)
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

    /// Whether the link holds frames for a peer that need more polling. While it does, streams hold back.
    pub fn yield_to_backlog(&mut self, peer: Peer, yields: bool) -> bool {
        let has_backlog = yields && self.link.has_backlog(peer.id());
        if let Some(with) = self.state.peers.talking_to(peer) {
            with.awaited |= has_backlog;
            if std::mem::replace(&mut with.is_yielding, has_backlog) && !has_backlog {
                self.state.attend(peer.id());
            }
        }
        has_backlog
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
            .and_then(|with| with.failure.as_ref());
        failure
            .cloned()
            .map(|loss| self.tear_down(id, loss))
            .is_some()
    }

    /// Ends each operation with a peer exactly once, and keeps its messages that are whole.
    #[cold]
    fn tear_down(&mut self, id: PeerId, loss: Loss) {
        self.state.unpack();
        self.learn_sizes(id);
        let why = self.state.gone(id, loss);
        match why.loss.kind {
            LossKind::Exited | LossKind::Disconnected => tracing::debug!("{why}"),
            _ => tracing::warn!("{why}"),
        }
        let is_flushed = self.has_flushed_messages(id);
        let Some(with) = self.state.peers.connection(id) else {
            return;
        };
        // A peer that refuses may have taken frames from its link, and dropped them.
        let is_dropped = why.loss.kind == LossKind::Refused && with.traffic.messages_sent > 0;
        let (is_lost, is_stranger) = (!is_flushed || is_dropped, with.is_stranger);
        let settled = !is_lost && with.unflushed == 0 && with.declined.is_none();
        if let Some(reason) = with.farewell {
            let _ = self
                .link
                .try_send(id, wire::Head::EMPTY.frame(wire::BYE, reason), false);
        }
        let under_way = Vec::from_iter(self.state.op_links.iter(with.ops.first));
        self.link.disconnect(id);
        let (state, error) = (&mut self.state, Error::PeerGone(Arc::clone(&why)));
        state.orphan_messages(id, &error);
        for op in under_way {
            state.ops[op].transfer.in_flight = 0;
            match state.ops[op].stage {
                Stage::Ending => state.end(op),
                _ => state.fail(op, error.clone()),
            }
        }
        for op in [state.posted.naming(id.0), state.watchers.naming(id.0)].concat() {
            state.unpost(op, error.clone());
        }
        self.deregister_finished();
        let state = &mut self.state;
        if let Some(with) = state.peers.connection(id) {
            state.budget.dismiss(&with.allowance);
        }
        state.peers.end(id, Arc::clone(&why), settled);
        if is_stranger {
            return;
        }
        if why.loss.kind != LossKind::Disconnected {
            state.deserted = state.peers.are_all_gone().then(|| error.clone());
            if is_lost {
                state.keep_for_flush(why.peer, error);
            }
        }
        state.note(Event::Gone(why));
    }
}
