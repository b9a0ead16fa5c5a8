//! Carrying hellos through the UD queue pair, and joining the queue pairs that they describe.

use std::time::Duration;

use tautline_transport::connection::{Hello, Outcome, StateMachine, Step};
use tautline_transport::{Address, Loss, LossKind, PeerId, Sink};

use super::completions::CONTROL;
use super::connection::Connection;
use super::spec::{Immediate, PrivateData};
use super::ud_qp::iface_address_in;
use super::{Connected, PathInfo, Purpose, Queues};
use crate::rdma::Nic;

/// The most hellos that one call reads.
const BUDGET: usize = 256;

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
    pub(super) fn add(
        &mut self,
        peer: PeerId,
        address: &Address,
        state: StateMachine,
    ) -> Result<(), Loss> {
        let iface_address =
            iface_address_in(address).ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        if peer.0 >= CONTROL {
            return Err(Loss::new(
                LossKind::Limit,
                format!("an endpoint has at most {CONTROL} peers"),
            ));
        }
        let messages = match self.pairs.create(peer, Purpose::Messages) {
            Err(_) if self.registry.unpin_idle() => self.pairs.create(peer, Purpose::Messages),
            made => made,
        }?;
        let port = iface_address.port();
        let way = PathInfo {
            port,
            is_loopback: port == self.nic.port
                && address.identity().host == self.setup.identity.host,
            ..PathInfo::offered_by(&self.nic)
        };
        self.by_identity.insert(state.peer_id(), peer);
        self.connections.insert(
            peer,
            Connection::new(messages, way, state, (*address, iface_address)),
        );
        self.greeting.insert(peer);
        Ok(())
    }

    pub(super) fn hang_up(&mut self, peer: PeerId) {
        self.pending.retain(|other| *other != peer);
        self.greeting.remove(&peer);
        let Some(connection) = self.connections.remove(peer) else {
            return;
        };
        let close = self
            .manager
            .close(&connection.state)
            .with_private(private_data(&self.nic, peer, &connection));
        let _ = self
            .ud_qp
            .send(&connection.address, &connection.iface_address, close);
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
            self.ud_qp.send(
                &connection.address,
                &connection.iface_address,
                hello.with_private(private),
            )
        };
        if let Err(error) = connection.state.transmit(&self.manager, now, send) {
            self.lose(
                peer,
                Loss::os(
                    &format!("finding a route to it from {}", self.nic.name),
                    error,
                ),
            );
        }
    }

    /// Handles the hellos that have come, and says whether there were any.
    pub(super) fn read_hellos(&mut self, sink: &mut impl Sink) -> bool {
        for read in 0..BUDGET {
            let Some(hello) = self.ud_qp.receive() else {
                return read > 0;
            };
            let is_taken = hello
                .and_then(|hello| self.read_hello(&hello, sink))
                .is_some();
            self.rejected += u64::from(!is_taken);
        }
        true
    }

    /// `None` rejects it.
    fn read_hello(&mut self, hello: &Hello, sink: &mut impl Sink) -> Option<()> {
        let known = self.by_identity.get(&hello.sender()).copied();
        let peer = known.or_else(|| self.admit(hello, sink))?;
        let connection = self.connections.get_mut(peer)?;
        let private: PrivateData = hello.private();
        match connection.state.receive(&self.manager, hello) {
            Outcome::Foreign => return None,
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
        let iface_address = iface_address_in(&address)?;
        if let Some(peer) = sink.admit(&address) {
            let state = self.manager.accept(&address);
            match self.add(peer, &address, state) {
                Ok(()) => return Some(peer),
                Err(loss) => sink.lost(peer, loss),
            }
        }
        // With no route back, the caller's own deadline ends its wait.
        let _ = self.ud_qp.send(&address, &iface_address, request.denial()?);
        None
    }
}
