//! Carrying hellos through the UD queue pair, and joining the queue pairs that they describe.

use std::time::Duration;

use tautline_transport::connection::{Hello, Outcome, StateMachine, Step};
use tautline_transport::{Address, Loss, LossKind, PeerId, Sink};

use super::completions::CONTROL;
use super::connection::Connection;
use super::spec::{IfaceAddress, Immediate, PrivateData, SPEC};
use super::{Connected, PathInfo, Purpose, Queues};
use crate::rdma::Nic;

/// The most polls for hellos in one call.
const BUDGET: usize = 8;
/// As a rejection's private data, it asks the caller to call again over datagrams.
const USE_DATAGRAMS: u8 = 2;

fn sends_to_datagrams(hello: &Hello) -> bool {
    hello.step() == Some(Step::Reject) && hello.private::<u8>() == USE_DATAGRAMS
}

fn private_data<Q: Queues>(nic: &Nic, peer: PeerId, connection: &Connection<Q>) -> PrivateData {
    let PathInfo { mtu, reads, .. } = PathInfo::offered_by(nic);
    PrivateData::new()
        .with_mtu(mtu)
        .with_reads(reads)
        .with_label(peer.0)
        .with_end(u64::from_le_bytes(zerocopy::transmute!(
            connection.messages.end
        )))
        .with_received(connection.received)
}

impl<Q: Queues> Connected<Q> {
    /// Whether a new peer may have a reliable connection.
    pub(super) fn has_connection_left(&self) -> bool {
        self.connections.len() < self.max_connections && self.pairs.has_room_for_peer()
    }

    pub(super) fn add(
        &mut self,
        peer: PeerId,
        address: &Address,
        state: StateMachine,
    ) -> Result<(), Loss> {
        let iface_address = IfaceAddress::find(address, SPEC.wire_id)
            .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        if peer.0 >= CONTROL {
            return Err(Loss::new(
                LossKind::Limit,
                format!("an endpoint has at most {CONTROL} peers"),
            ));
        }
        let messages = match self.pairs.create(peer, Purpose::Messages) {
            Err(_) if self.mr_table.unpin_idle() => self.pairs.create(peer, Purpose::Messages),
            made => made,
        };
        let messages = messages.inspect_err(|loss| {
            self.max_connections = self.connections.len();
            tracing::warn!("further peers share one queue pair: {}", loss.detail);
        })?;
        let port = iface_address.port();
        let way = PathInfo {
            port,
            is_loopback: port == self.nic.port
                && address.identity().host == self.setup.identity.host,
            ..PathInfo::offered_by(&self.nic)
        };
        self.by_identity.insert(state.peer_id(), peer);
        self.connections
            .insert(peer, Connection::new(messages, way, state, *address));
        self.greeting.insert(peer);
        Ok(())
    }

    pub(super) fn hang_up(&mut self, peer: PeerId) {
        if let Some(connection) = self.connections.get(peer) {
            let private = private_data(&self.nic, peer, connection);
            let close = self.manager.close(&connection.state).with_private(private);
            let _ = (self.overflow.link.link_mut()).send_hello(&connection.address, close);
        }
        self.remove(peer);
    }

    /// Ends a peer's connection, if it has one, without a word.
    fn remove(&mut self, peer: PeerId) {
        self.pending.retain(|other| *other != peer);
        self.greeting.remove(&peer);
        let Some(connection) = self.connections.remove(peer) else {
            return;
        };
        self.by_identity.remove(&connection.state.peer_id());
        if let Some(rma_qp) = connection.rma_qp.into_pair() {
            self.pairs.retire(rma_qp);
        }
        self.pairs.retire(connection.messages);
    }

    /// Sends the hello that is due to a peer, if any.
    pub(super) fn greet(&mut self, peer: PeerId, now: Duration) {
        let Some(connection) = self.connections.get_mut(peer) else {
            return;
        };
        let private = private_data(&self.nic, peer, connection);
        let send = |hello: Hello| {
            (self.overflow.link.link_mut())
                .send_hello(&connection.address, hello.with_private(private))
        };
        if let Err(loss) = connection.state.transmit(&self.manager, now, send) {
            self.lose(peer, loss);
        }
    }

    /// Handles the datagrams that have come, and says whether there were any. With `now`, it ticks.
    pub(super) fn read_datagrams(
        &mut self,
        mut now: Option<Duration>,
        sink: &mut impl Sink,
    ) -> bool {
        let mut moved = false;
        for _ in 0..BUDGET {
            let is_connected = |peer| self.connections.get(peer).is_some_and(Connection::is_open);
            moved |= self.overflow.poll(now.take(), sink, is_connected);
            // Our own call to such a peer will never be accepted.
            while let Some(peer) = self.overflow.newcomers.pop() {
                self.remove(peer);
            }
            let hellos = std::mem::take(&mut self.overflow.link.link_mut().hellos);
            if hellos.is_empty() {
                break;
            }
            for hello in &hellos {
                self.rejected += u64::from(self.read_hello(hello, sink).is_none());
            }
        }
        moved
    }

    /// `None` rejects it.
    fn read_hello(&mut self, hello: &Hello, sink: &mut impl Sink) -> Option<()> {
        let known = self.by_identity.get(&hello.sender()).copied();
        let uses_datagrams = !self.has_connection_left() || self.overflow.knows(hello.sender());
        if known.is_none() && uses_datagrams {
            // Each copy of our request gets the answer.
            if sends_to_datagrams(hello) && self.overflow.knows(hello.sender()) {
                return Some(());
            }
            let (caller, rejection) = (self.manager.caller(hello)?, hello.denial()?);
            let link = self.overflow.link.link_mut();
            return link
                .send_hello(&caller, rejection.with_private(USE_DATAGRAMS))
                .ok();
        }
        let peer = known.or_else(|| self.admit(hello, sink))?;
        let connection = self.connections.get_mut(peer)?;
        let private: PrivateData = hello.private();
        let is_turned_away =
            sends_to_datagrams(hello) && !connection.state.is_open() && !connection.state.is_over();
        match connection.state.receive(&self.manager, hello) {
            Outcome::Foreign => return None,
            Outcome::Taken if is_turned_away => {
                let (address, own) = (connection.address, self.own?);
                self.remove(peer);
                if let Err(loss) = self.overflow.connect(peer, &address, &own) {
                    sink.lost(peer, loss);
                }
                return Some(());
            }
            Outcome::Paired => {
                // A queue pair is joined once.
                connection.state.commit();
                connection.label = Immediate::new().with_label(private.label());
                (connection.way.mtu, connection.way.reads) = (private.mtu(), private.reads());
                let (ours, theirs) = (
                    &connection.messages,
                    zerocopy::transmute!(private.end().to_le_bytes()),
                );
                let joined = (connection.way).join(&self.nic, &ours.queue_pair, ours.end, theirs);
                if let Err(error) =
                    joined.and_then(|()| self.pairs.queues.start_receiving(&ours.queue_pair))
                {
                    connection.state.fail(Loss::os(
                        &format!("connecting to it from {}", self.nic.name),
                        error,
                    ));
                }
            }
            Outcome::Taken if hello.step() == Some(Step::Close) => {
                connection.acknowledged = Some(private.received())
            }
            Outcome::Taken | Outcome::Later => {}
        }
        connection.follow_state();
        self.greeting.insert(peer);
        self.mark_pending(peer);
        self.greet(peer, self.setup.clock.coarse());
        Some(())
    }

    fn admit(&mut self, request: &Hello, sink: &mut impl Sink) -> Option<PeerId> {
        let address = self.manager.caller(request)?;
        IfaceAddress::find(&address, SPEC.wire_id)?;
        if let Some(peer) = sink.admit(&address) {
            let state = self.manager.accept(&address);
            match self.add(peer, &address, state) {
                Ok(()) => return Some(peer),
                Err(loss) => sink.lost(peer, loss),
            }
        }
        // With no route back, the caller's own deadline ends its wait.
        let _ = (self.overflow.link.link_mut()).send_hello(&address, request.denial()?);
        None
    }
}
