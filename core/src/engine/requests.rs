//! The initiator's side of one-sided operations.
//!
//! A window is first reached by frames. If the link could do better, the target's reply says how.

#![forbid(unsafe_code)]

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Access, Frame, PeerId, Transport};

use super::connection::KnownWindow;
use super::memory::Lent;
use super::ops::{Op, OpId, Stage, Task, Transfer};
use super::outflow::lead;
use super::state::State;
use super::stream::Source;
use super::wire::{self, Head, LONG, MAX_REQUESTS, SHORT_FRAME, Violation};
use super::{Engine, Pass};
use crate::engine::OWN;
use crate::{Error, Label, Piece, Target};

/// Windows of one peer that are remembered. One more starts afresh.
const MAX_KNOWN_WINDOWS: usize = 1 << 17;

impl State {
    pub(super) fn request_done(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        if !op.transfer.notifies {
            return self.end(id.index);
        }
        op.memory.clear();
        op.transfer = Transfer {
            has_begun: true,
            ..Transfer::default()
        };
        self.queue_send(id);
    }

    pub(super) fn replied(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (reply, rest) = payload.read::<wire::Reply>().ok_or(SHORT_FRAME)?;
        let Some(connection) = self.peers.connection(from) else {
            return Ok(());
        };
        connection.unanswered = connection
            .unanswered
            .checked_sub(1)
            .ok_or("a reply to no request")?;
        let Some(op) = self
            .ops
            .with_peer(id, from, &[Stage::Requested])
            .filter(|op| op.transfer.replies_due > 0)
        else {
            return Ok(());
        };
        let streaming = connection.outflow.as_ref().map(|flow| flow.source);
        op.transfer.replies_due -= 1;
        if op.transfer.replies_due == 0 && matches!(streaming, Some(Source::Op(ours)) if ours == id)
        {
            return Err("a reply to a put that it had not seen whole");
        }
        if let Some((info, _)) = rest.read::<wire::WindowInfo>()
            && let Some(access) = Access::from_code(info.access)
        {
            if connection.windows.len() == MAX_KNOWN_WINDOWS {
                connection.windows.clear();
            }
            let (len, remote) = (info.len.get(), info.reachable.into());
            connection.windows.insert(
                op.transfer.theirs,
                KnownWindow {
                    remote,
                    len,
                    access,
                },
            );
        } else if connection.has_rma && reply.outcome().is_ok() {
            let was_known = std::mem::replace(&mut connection.has_served_windows, true);
            self.counters.fallbacks += u64::from(!was_known);
            connection.traffic.fallbacks += u64::from(!was_known);
        }
        op.transfer.steps += 1;
        let is_all_requested = op.transfer.copy.is_empty();
        match reply.outcome() {
            Ok(value) if is_all_requested && op.transfer.replies_due == 0 => {
                if let Task::Atomic(..) = op.task {
                    op.label.data = value;
                }
                self.request_done(id);
            }
            Ok(_) => {}
            Err(denial) => self.fail_queued(id, Error::Denied(denial)),
        }
        Ok(())
    }
}

impl KnownWindow {
    /// Anything doubtful goes by frames, so that the target can say what is wrong with it.
    pub(super) fn admits(&self, op: &Op) -> bool {
        let needed = match op.task {
            Task::Put => Access::Write,
            Task::Get => Access::Read,
            Task::Atomic(..) if op.transfer.offset.is_multiple_of(op.len as u64) => {
                Access::ReadWrite
            }
            _ => return false,
        };
        let after_offset = if op.transfer.extents.is_some() {
            0
        } else {
            op.len as u64
        };
        let end = op.transfer.offset.checked_add(after_offset);
        op.len > 0 && self.access.allows(needed) && end.is_some_and(|end| end <= self.len)
    }
}

impl<T: Transport> Engine<T> {
    /// Starts a put, a get or an atomic. With `pieces`, it moves only those.
    #[inline]
    pub fn post_request(
        &mut self,
        task: Task,
        at: Target,
        notify: Option<Label>,
        lent: Lent<'_>,
        pieces: Option<&[Piece]>,
    ) -> OpId {
        let (id, op) = self.state.ops.begin(task, Stage::Queued, at.peer, lent);
        (op.label, op.transfer.notifies) = (notify.unwrap_or(Label::UNTAGGED), notify.is_some());
        (op.transfer.theirs, op.transfer.offset) = (at.key.into(), at.offset);
        let selected = pieces.map_or(Ok(()), |pieces| select(op, pieces));
        op.len = match task {
            Task::Atomic(_, width) => width as usize,
            _ => op.memory.len(),
        };
        op.transfer.copy = 0..op.len;
        let len = op.len as u64;
        match selected.and_then(|()| self.ensure_connected(at.peer)) {
            Ok(connection) => {
                let flow = match task {
                    Task::Get => &mut connection.traffic.read,
                    _ => &mut connection.traffic.written,
                };
                *flow = (flow.0 + 1, flow.1 + len);
                connection.requests.push_back(id);
                self.state.enlist(id.index);
                self.state.counters.one_sided += 1;
                self.starting(id.index, |engine| {
                    let (to, pass) = (at.peer.id(), &mut Pass::default());
                    engine.send_requests(to, pass);
                    engine.make_copies(to, pass);
                    // One that the link performed, or that went in one frame, leaves nothing to
                    // serve.
                    let has_more =
                        engine.state.peers.connection(to).is_some_and(|with| {
                            with.outflow.is_some() || !with.requests.is_empty()
                        });
                    match engine.state.ops[id.index].stage {
                        Stage::Done => {}
                        Stage::Requested if !has_more && to != OWN => {
                            engine.flush_unless_batching()
                        }
                        _ => engine.serve_now(to),
                    }
                });
            }
            Err(error) => self.state.fail(id.index, error),
        }
        id
    }

    /// Whether the link reaches a peer's window by itself, as far as is known.
    pub fn reaches_directly(&mut self, at: Target) -> bool {
        let connection = self.state.peers.talking_to(at.peer);
        connection.is_some_and(|with| with.windows.contains_key(&at.key.into()))
    }

    /// Whether a link that reaches some windows by itself has met one of this peer's that it does not.
    pub fn has_served_windows(&mut self, peer: crate::Peer) -> bool {
        self.state
            .peers
            .talking_to(peer)
            .is_some_and(|with| with.has_served_windows)
    }

    pub(super) fn send_requests(&mut self, to: PeerId, pass: &mut Pass) {
        while let Some(connection) = self.state.peers.connection(to) {
            self.state.ops.skip_ended(&mut connection.requests);
            let Some(&id) = connection.requests.front() else {
                return;
            };
            let is_atomic = matches!(self.state.ops[id.index].task, Task::Atomic(..));
            let is_direct = |earlier| {
                self.state
                    .ops
                    .with_peer(earlier, to, &[Stage::Direct])
                    .is_some()
            };
            if is_atomic && connection.direct_atomic.is_some_and(is_direct) {
                return;
            }
            let op = &mut self.state.ops[id.index];
            #[cfg(feature = "cuda")]
            if op.memory.is_unprepared() {
                self.prepare_device_request(to, id);
                continue;
            }
            // A direct operation would overtake those that are on their way by frames.
            let known = connection.windows.get(&op.transfer.theirs);
            let known = known.filter(|_| connection.unanswered == 0 && !op.transfer.emulated);
            if let Some(window) = known.filter(|window| window.admits(op)) {
                (op.stage, op.transfer.remote) = (Stage::Direct, Some(window.remote));
                connection.requests.pop_front();
                connection.copies.push_back(id);
                connection.direct_atomic = is_atomic.then_some(id).or(connection.direct_atomic);
            } else if pass.link_full
                || connection.unanswered >= MAX_REQUESTS
                || !self.send_request(to, id, pass)
            {
                return;
            }
        }
    }

    /// Sends the first request in line, or the next batch of its pieces. False if it must wait.
    fn send_request(&mut self, to: PeerId, id: OpId, pass: &mut Pass) -> bool {
        let Some(connection) = self.state.peers.connection(to) else {
            return false;
        };
        let op = &mut self.state.ops[id.index];
        let (is_put, room) = (op.task == Task::Put, connection.sizes.after_head);
        // A put that has given way goes on from where it was.
        let (start, left) = (op.transfer.copy.start, op.transfer.copy.len());
        let first = lead(op.memory.at(start).as_source().take(room), left);
        let streams = is_put && (first.len() < left || op.transfer.extents.is_some());
        // A short put is a stream that ends at once, and streams do not nest.
        if (streams && !connection.may_start_stream()) || (is_put && connection.outflow.is_some()) {
            connection.is_stream_wanted |= left <= LONG;
            return false;
        }
        let (key, offset, mut range) = (
            op.transfer.theirs,
            op.transfer.offset,
            op.transfer.copy.clone(),
        );
        let extents = op.transfer.extents.take();
        let request = wire::Request {
            key: key.into(),
            offset: offset.saturating_add(start as u64).into(),
            len: (left as u64).into(),
        };
        let (kind, head, body) = match (op.task, &extents) {
            (_, Some(extents)) => {
                let most = (room / size_of::<wire::Extent>()).min(wire::MAX_EXTENTS);
                let (batch, end) = extents.batch(range.start, most);
                range.end = end;
                let request = wire::ListRequest {
                    key: key.into(),
                    position: (range.start as u64).into(),
                    span: offset.into(),
                };
                (
                    if is_put {
                        wire::PUT_LIST
                    } else {
                        wire::GET_LIST
                    },
                    Head::of(&request),
                    batch.into(),
                )
            }
            (Task::Atomic(atomic, width), _) => (
                wire::ATOMIC,
                Head::of(&wire::AtomicRequest::new(key, offset, atomic, width)),
                SourceBuf::EMPTY,
            ),
            _ if is_put => (
                wire::PUT,
                Head::of(&request),
                if streams { SourceBuf::EMPTY } else { first },
            ),
            _ => (wire::GET, Head::of(&request), SourceBuf::EMPTY),
        };
        let went = self.emit(
            to,
            Frame {
                body,
                ..head.frame(kind, id.into())
            },
            pass,
        );
        let op = &mut self.state.ops[id.index];
        op.transfer.extents = extents;
        let Some(connection) = self.state.peers.connection(to).filter(|_| went) else {
            return false;
        };
        (op.stage, op.transfer.copy.start) = (Stage::Requested, range.end);
        op.transfer.replies_due += 1;
        connection.unanswered += 1;
        if op.transfer.copy.is_empty() {
            connection.requests.pop_front();
        }
        if streams {
            self.start_own_stream(to, id, range);
        }
        true
    }
}

/// Narrows an operation to some pieces of its buffer and of the window.
fn select(op: &mut Op, pieces: &[Piece]) -> crate::Result<()> {
    if pieces.len() > Piece::MAX {
        return Err(Error::Invalid(
            "an operation takes 16,777,216 pieces at most; split it",
        ));
    }
    let pieces = pieces.iter().filter(|piece| piece.len > 0);
    if !op
        .memory
        .select(pieces.clone().map(|piece| (piece.local, piece.len)))
    {
        return Err(Error::Invalid(
            "a piece lies outside the buffer, or the buffer is itself in pieces",
        ));
    }
    let (mut extents, mut span) = (Box::<super::extents::Extents>::default(), 0);
    for piece in pieces {
        let offset = op.transfer.offset.saturating_add(piece.remote);
        extents.push(offset, piece.len);
        span = offset.saturating_add(piece.len as u64).max(span);
    }
    if span > 0 {
        (op.transfer.extents, op.transfer.offset) = (Some(extents), span);
    }
    Ok(())
}
