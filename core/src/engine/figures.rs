//! Reads the engine's state for [`status`](crate::status).

#![forbid(unsafe_code)]

use tautline_transport::{PeerId, Transport};

use super::Engine;
use super::connection::Connection;
use super::ops::{Op, OpId, Stage, Task};
use super::stream::Source;
use crate::Peer;
use crate::message::Class;
use crate::status::{Flow, Name, Operation, PeerStatus, Publisher, Waiting, WaitsFor};

impl<T: Transport> Engine<T> {
    pub fn take_figures(&mut self, into: &mut Publisher) {
        into.begin(self.state.ops.capacity());
        let own = &mut into.status.endpoint;
        own.id = self.state.peers.own_address().identity().id;
        own.process = self.state.peers.process;
        (own.receives_from_any, own.oldest) = (0, Waiting::default());
        let link = self.link.counters();
        (own.retransmits, own.rejected) = (link.retransmits, link.rejected);

        for at in 1..self.state.peers.connected().len() {
            let peer = self.peer_figures(self.state.peers.connected()[at], into);
            into.status.peers.push(peer);
        }
        self.add_operations(into);
        into.finish();
    }

    fn peer_figures(&mut self, id: PeerId, publisher: &Publisher) -> PeerStatus {
        let entry = self.state.peers.at(id);
        let mut peer = PeerStatus {
            id: entry.address.identity().id,
            unexpected: entry.messages.into(),
            ..PeerStatus::default()
        };
        let Some(with) = self.state.peers.connection(id) else {
            return peer;
        };
        let flow = |messages, bytes, (operations, theirs): (u64, u64)| Flow {
            messages: messages + operations,
            bytes: bytes + theirs,
            ..Flow::default()
        };
        let traffic = with.traffic;
        peer.sent = flow(traffic.messages_sent, traffic.bytes_sent, traffic.written);
        peer.received = flow(
            traffic.messages_received,
            traffic.bytes_received,
            traffic.read,
        );
        (peer.process, peer.credit) = (with.process, with.credit as u64);
        peer.retries = traffic.retries;
        peer.fallbacks = traffic.fallbacks + u64::from(publisher.fallback == Some(with.provider));
        (peer.provider, peer.device) = (Name::new(with.provider), with.device);
        peer
    }

    fn add_operations(&mut self, into: &mut Publisher) {
        let (ops, peers) = (&self.state.ops, &mut self.state.peers);
        // Only its queue knows the tag that a receive waits for.
        let unmatched = self.state.posted.tags().chain(self.state.watchers.tags());
        let unmatched = unmatched.map(|(index, tag)| (ops.id(index), &ops[index], tag));
        let is_under_way = |op: &Op| {
            !matches!(
                op.stage,
                Stage::Free | Stage::Done | Stage::Posted | Stage::Watching
            )
        };
        let under_way = ops.all().filter(|(_, op)| is_under_way(op));
        for (id, op, tag) in unmatched.chain(under_way.map(|(id, op)| (id, op, op.label.tag))) {
            let with = peers.talking_to(op.peer);
            let is_first = with.as_ref().is_some_and(|with| with.ops.first == id.index);
            let mut waiting = describe(id, op, tag, with.as_deref());
            let is_connected = with.is_some();
            into.sight(id.index as usize, &mut waiting);
            let oldest = if op.peer == Peer::ANY && op.class != Class::NOTICE {
                into.status.endpoint.receives_from_any += 1;
                &mut into.status.endpoint.oldest
            } else if let Some(place) = is_connected
                .then(|| peers.place(op.peer.id()))
                .filter(|at| *at > 0)
            {
                let peer = &mut into.status.peers[place - 1];
                match op.task {
                    Task::Send => peer.sends += 1,
                    Task::Receive => peer.receives += 1,
                    _ => peer.one_sided += 1,
                }
                &mut peer.oldest
            } else {
                continue;
            };
            // Of those first seen together, the first in the connection's list began first.
            if oldest.id == 0 || waiting.first_seen_at < oldest.first_seen_at + u64::from(is_first)
            {
                *oldest = waiting;
            }
        }
    }
}

fn describe(id: OpId, op: &Op, tag: u64, with: Option<&Connection>) -> Waiting {
    let is_unmatched = matches!(op.stage, Stage::Posted | Stage::Watching);
    let lacks_credit = op.task == Task::Send && with.is_some_and(|with| !with.affords(0));
    // The engine asks a peer why sends are not moving. One that is cut off or stopped does not say.
    let is_unanswered = op.task == Task::Send && with.is_some_and(|with| with.waits.is_asking);
    let is_streaming = with.and_then(|with| with.outflow.as_ref());
    let is_streaming =
        is_streaming.is_some_and(|flow| matches!(flow.source, Source::Op(it) if it == id));
    Waiting {
        operation: match op.task {
            Task::Send => Operation::Send,
            Task::Receive => Operation::Receive,
            Task::Put => Operation::Put,
            Task::Get => Operation::Get,
            Task::Atomic(..) => Operation::Atomic,
        },
        waits_for: match op.stage {
            _ if is_unmatched => WaitsFor::Message,
            _ if is_unanswered => WaitsFor::Answer,
            _ if is_streaming => WaitsFor::Room,
            Stage::Queued if lacks_credit => WaitsFor::Credit,
            Stage::Queued | Stage::Streaming => WaitsFor::Room,
            Stage::Rendezvous if op.transfer.steps == 0 => WaitsFor::Receive,
            Stage::Filling | Stage::Fetching | Stage::Claiming => WaitsFor::Bytes,
            Stage::Direct | Stage::Ending => WaitsFor::Device,
            _ => WaitsFor::Answer,
        },
        tag,
        len: if is_unmatched {
            op.memory.len()
        } else {
            op.len
        } as u64,
        id: id.into(),
        first_seen_at: 0,
    }
}
