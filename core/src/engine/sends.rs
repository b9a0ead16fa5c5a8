//! Sending messages.

#![forbid(unsafe_code)]

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Frame, Loss, PeerId, Transport};
use zerocopy::little_endian::U64;

use super::connection::Shortage;
use super::memory::Lent;
use super::ops::{OpId, Stage, Task};
use super::outflow::lead;
use super::state::State;
use super::stream::{Outflow, Source};
use super::wire::{self, Head, MESSAGE_COST};
use super::{Engine, Pass};
use crate::{Error, Label, Level, Peer, Result};

impl State {
    /// Has a peer's sends reviewed for as long as any waits.
    pub(super) fn list_sender(&mut self, to: PeerId) {
        if self
            .peers
            .connection(to)
            .is_some_and(|with| !std::mem::replace(&mut with.waits.is_listed, true))
        {
            self.senders.push(to);
        }
    }

    /// All of a message has gone to the link.
    pub(super) fn sent(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        match op.label.level {
            Level::Delivered => op.stage = Stage::Sent,
            _ => self.end(id.index),
        }
    }

    /// Puts a send behind the peer's earlier ones.
    pub(super) fn queue_send(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        (op.task, op.stage, op.len) = (Task::Send, Stage::Queued, op.memory.len());
        let to = op.peer.id();
        if let Some(connection) = self.peers.connection(to) {
            connection.waits.sends += 1;
            connection.outbox.push_back(id);
            self.enlist(id.index);
            self.list_sender(to);
        }
    }

    /// The receiver has said how a send ended.
    pub(super) fn answered(&mut self, from: PeerId, id: OpId, kind: u8) {
        if self
            .ops
            .with_peer(id, from, &[Stage::Rendezvous, Stage::Sent])
            .is_none()
        {
            return;
        }
        match kind {
            wire::FIN => self.end(id.index),
            wire::RETURNED => self.fail(id.index, Error::Cancelled),
            _ => {
                let mut loss = Loss::exited();
                loss.detail = "it closed its endpoint without receiving this message".into();
                let why = self.gone(from, loss);
                if let Some(connection) = self.peers.connection(from) {
                    connection.declined = Some(std::sync::Arc::clone(&why));
                }
                self.fail(id.index, Error::PeerGone(why));
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Sends a message in one frame if nothing at all is in the way.
    #[inline(always)]
    pub fn send_at_once(&mut self, to: Peer, label: Label, body: SourceBuf<'_>) -> bool {
        let is_next = self
            .state
            .peers
            .talking_to(to)
            .is_some_and(|with| with.outbox.is_empty());
        is_next && self.send_whole(to.id(), label, body, self.batching)
    }

    /// The one way out for a message that fits a frame. False if it does not, or lacks credit or
    /// room.
    #[inline(always)]
    fn send_whole(&mut self, to: PeerId, label: Label, body: SourceBuf<'_>, more: bool) -> bool {
        let (len, data) = (body.len(), label.data.to_le_bytes());
        let connection = self.state.peers.connection(to);
        let Some(connection) =
            connection.filter(|with| with.sends_whole(label, len) && with.affords(len))
        else {
            return false;
        };
        let head = if label.has_data() { &data[..] } else { &[] };
        let frame = Frame {
            kind: wire::kind(wire::WHOLE, label),
            word: label.tag,
            head,
            body,
        };
        let went = match to {
            super::OWN => {
                std::hint::cold_path();
                self.loopback.push(frame.behind_barrier())
            }
            _ => self.link.try_send(to, frame, more).is_ok(),
        };
        if went {
            connection.charge(len, len, &mut self.state.counters);
            if to == super::OWN {
                self.state.attend(to);
            }
        }
        went
    }

    /// The longest message that goes in one frame to a peer, and the longest that goes unasked.
    pub fn message_limits(&mut self, to: Peer) -> Result<(usize, usize)> {
        let sizes = self.ensure_connected(to)?.sizes;
        Ok((sizes.whole, sizes.eager))
    }

    /// As [`Engine::send_at_once`], but it connects first, and says what is in the way.
    #[cold]
    pub fn send_or_refuse(&mut self, to: Peer, label: Label, body: SourceBuf<'_>) -> Result<()> {
        let connection = self.ensure_connected(to)?;
        let (len, limit) = (body.len(), connection.sizes.whole);
        if len > limit {
            return Err(Error::TooLong { len, limit });
        }
        if label.level != Level::Local {
            return Err(Error::Invalid(
                "try_send cannot wait for the peer; use send or post_send",
            ));
        }
        if self.send_at_once(to, label, body) {
            return Ok(());
        }
        self.state.counters.retries += 1;
        if let Some(connection) = self.state.peers.talking_to(to) {
            connection.awaited = true;
            connection.traffic.retries += 1;
            connection.waits.was_refused |= !connection.affords(len);
            self.state.list_sender(to.id());
        }
        Err(Error::Busy)
    }

    fn charge(&mut self, to: PeerId, len: usize, unasked: usize) {
        if let Some(connection) = self.state.peers.connection(to) {
            connection.charge(len, unasked, &mut self.state.counters);
        }
    }

    #[inline(always)]
    pub fn post_send(&mut self, to: Peer, label: Label, lent: Lent<'_>) -> OpId {
        self.start_send(to, label, lent, false)
    }

    #[inline(always)]
    pub fn start_send(
        &mut self,
        to: Peer,
        label: Label,
        mut lent: Lent<'_>,
        is_blocking: bool,
    ) -> OpId {
        // The operation is entered while the message is on its way.
        let whole = lent.whole();
        let went = whole.is_some_and(|it| self.send_at_once(to, label, it.dest_buf().as_source()));
        let (id, op) = self.state.ops.begin(Task::Send, Stage::Done, to, lent);
        (op.label, op.len) = (label, op.memory.len());
        if !went {
            op.transfer.is_blocking = is_blocking;
            self.send_in_turn(id, to);
        }
        id
    }

    #[inline(never)]
    fn send_in_turn(&mut self, id: OpId, to: Peer) {
        if let Err(error) = self.ensure_connected(to) {
            return self.state.fail(id.index, error);
        }
        self.state.queue_send(id);
        self.starting(id.index, |engine| {
            // An eager message goes as far as the link lets it, since the program may not call again soon.
            while engine.serve_peer(to.id()) && engine.state.ops[id.index].stage == Stage::Streaming
            {
            }
            engine.flush_unless_batching();
        });
    }

    pub(super) fn send_outbox(&mut self, to: PeerId, pass: &mut Pass) {
        while let Some(connection) = self.state.peers.connection(to).filter(|_| !pass.link_full) {
            self.state.ops.skip_ended(&mut connection.outbox);
            let Some(&id) = connection.outbox.front() else {
                return;
            };
            let op = &self.state.ops[id.index];
            #[cfg(feature = "cuda")]
            if op.memory.is_unprepared() {
                match self.prepare_device_send(to, id) {
                    true => continue,
                    false => return,
                }
            }
            let (len, sizes) = (op.len, connection.sizes);
            let unasked =
                len <= sizes.eager && op.label.level != Level::Matched && !op.transfer.needs_asking;
            let may_offer =
                !op.transfer.is_blocking && to != super::OWN && op.memory.whole().is_some();
            let went = if unasked && connection.affords(len) {
                match connection.sends_whole(op.label, len) {
                    true => self.send_queued(to, id, pass),
                    false if may_offer && self.link.is_better_offered(to, len) => {
                        self.send_rts(to, id, true, pass)
                    }
                    false => {
                        connection.is_stream_wanted = !connection.may_start_stream();
                        !connection.is_stream_wanted
                            && self.open_stream(to, id, sizes.after_head, pass)
                    }
                }
            } else if connection.credit < MESSAGE_COST || (unasked && len <= wire::SMALL) {
                // Announcing a small message would save no credit.
                false
            } else {
                (!unasked || self.is_peer_full(to, pass)) && self.send_rts(to, id, false, pass)
            };
            match self.state.peers.connection(to) {
                Some(connection) if went => connection.outbox.pop_front(),
                _ => return,
            };
        }
    }

    #[cold]
    fn is_peer_full(&mut self, to: PeerId, pass: &mut Pass) -> bool {
        let Some(connection) = self.state.peers.connection(to) else {
            return false;
        };
        let shortage = connection.shortage;
        match shortage {
            Shortage::Unchecked => {
                connection.shortage = Shortage::Checking;
                connection.say(wire::PING, 0);
                self.send_control(to, pass);
            }
            // The answer does not hold for sends that the program has yet to make.
            Shortage::Real if connection.outbox.len() == 1 => {
                connection.shortage = Shortage::Unchecked;
            }
            _ => {}
        }
        shortage == Shortage::Real
    }

    fn send_queued(&mut self, to: PeerId, id: OpId, pass: &mut Pass) -> bool {
        let op = &self.state.ops[id.index];
        let (label, len) = (op.label, op.len);
        let more = len < wire::SMALL;
        let went = if let Some(whole) = op.memory.whole() {
            self.send_whole(to, label, whole.dest_buf().as_source(), more)
        } else {
            let mut joined = self.state.store.vector(len).unwrap_or_default();
            op.memory.gather(len, &mut joined);
            let went = self.send_whole(to, label, joined.as_slice().into(), more);
            self.state.store.recycle(joined);
            went
        };
        if went {
            self.state.sent(id);
        }
        pass.note(went)
    }

    /// The request to confirm travels ahead of the bytes, so that the answer leaves in the turn that
    /// delivers them, before the receiver can exit.
    fn open_stream(&mut self, to: PeerId, id: OpId, after_head: usize, pass: &mut Pass) -> bool {
        let op = &self.state.ops[id.index];
        let (label, len) = (op.label, op.len);
        let confirm = if label.level == Level::Delivered {
            id.into()
        } else {
            0
        };
        let head = Head::of(&wire::Opening {
            len: (len as u64).into(),
            data: label.data.into(),
            confirm: U64::new(confirm),
        });
        let body = lead(op.memory.at(0).as_source().take(after_head), len);
        let frame = head.frame(wire::kind(wire::OPENING, label), label.tag);
        if !self.emit(to, Frame { body, ..frame }, pass) {
            return false;
        }
        self.charge(to, len, len);
        if body.len() == len {
            self.state.sent(id);
        } else {
            self.state.ops[id.index].stage = Stage::Streaming;
            self.start_own_stream(to, id, 0..len);
        }
        true
    }

    pub(super) fn start_own_stream(&mut self, to: PeerId, id: OpId, range: std::ops::Range<usize>) {
        if let Some(connection) = self.state.peers.connection(to) {
            connection.outflow = Some(Outflow::new(Source::Op(id), range, 0));
            connection.own_turn = false;
        }
    }

    fn send_rts(&mut self, to: PeerId, id: OpId, is_eager: bool, pass: &mut Pass) -> bool {
        let op = &mut self.state.ops[id.index];
        let (label, len) = (op.label, op.len);
        if op.transfer.mr.is_none() && to != super::OWN && len > wire::SMALL {
            op.transfer.mr = op
                .memory
                .whole()
                .and_then(|all| all.register_source(&mut self.link, to));
        }
        let reachable = op
            .transfer
            .mr
            .as_ref()
            .map(|open| wire::Reachable::from(open.remote));
        let rts = wire::Rts {
            len: (len as u64).into(),
            data: label.data.into(),
            op: u64::from(id).into(),
            needs_receive: (label.level == Level::Matched).into(),
            is_eager: is_eager.into(),
        };
        let head = Head::of(&rts).and(reachable.as_ref());
        let went = self.emit(
            to,
            head.frame(wire::kind(wire::RTS, label), label.tag),
            pass,
        );
        if went {
            self.charge(to, len, 0);
            self.state.counters.rendezvous += 1;
            self.state.ops[id.index].stage = Stage::Rendezvous;
        }
        went
    }
}
