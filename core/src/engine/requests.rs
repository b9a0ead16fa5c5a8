//! The initiator's side of one-sided operations.
//!
//! A window is first reached by frames. If the link could do better, the target's reply says how.

#![forbid(unsafe_code)]

use super::memory::View;
use tautline_hw::shared::SourceBuf;
use tautline_transport::{Frame, PeerId, Transport};
use zerocopy::IntoBytes;

use super::copies::BUDGET;
use super::memory::Lent;
use super::memory::start_one_sided;
use super::ops::{Op, OpId, Stage, Task};
use super::outflow::lead;
use super::wire::{self, Head, LONG, MAX_REQUESTS};
use super::{Engine, Pass};
use crate::engine::OWN;
use crate::{Error, Label, Piece, Target};
use tautline_transport::Started;

impl<T: Transport> Engine<T> {
    /// Starts a put, a get or an atomic on one buffer.
    #[inline(always)]
    pub fn post_whole_request(&mut self, task: Task, at: Target, whole: View) -> OpId {
        // With the operation entered only afterwards, little stands between the stores of two puts.
        let outcome = self.perform_at_once(task, at, whole);
        if let Started::Done(value) = outcome {
            let len = task.len(whole.dest_buf().len());
            return self.state.ops.begin_done(task, at.peer, len, value);
        }
        std::hint::cold_path();
        let at = at.at(std::hint::black_box(at.offset));
        self.enter_whole_request(task.behind_barrier(), at, whole, outcome)
    }

    #[inline(never)]
    fn enter_whole_request(&mut self, task: Task, at: Target, whole: View, tried: Started) -> OpId {
        self.enter_request(task, at, None, Lent::One(whole), None, tried)
    }

    /// Starts any of them. With `pieces`, it moves only those.
    #[inline(never)]
    pub fn post_request(
        &mut self,
        task: Task,
        at: Target,
        notify: Option<Label>,
        mut lent: Lent<'_>,
        pieces: Option<&[Piece]>,
    ) -> OpId {
        let tried = match (pieces, lent.whole()) {
            (None, Some(whole)) => self.perform_at_once(task, at, whole),
            _ => Started::Unsupported,
        };
        self.enter_request(task, at, notify, lent, pieces, tried)
    }

    /// `outcome` is what [`Engine::perform_at_once`] has made of it.
    #[inline(always)]
    fn enter_request(
        &mut self,
        task: Task,
        at: Target,
        notify: Option<Label>,
        lent: Lent<'_>,
        pieces: Option<&[Piece]>,
        outcome: Started,
    ) -> OpId {
        let (id, op) = self.state.ops.begin(task, Stage::Queued, at.peer, lent);
        (op.label, op.transfer.notifies) = (notify.unwrap_or(Label::UNTAGGED), notify.is_some());
        op.len = task.len(op.memory.len());
        match (outcome, notify) {
            (Started::Done(value), None) => (op.label.data, op.stage) = (value, Stage::Done),
            (Started::Done(_), Some(_)) => {
                self.state.request_done(id);
                self.starting(id.index, |engine| engine.serve_now(at.peer.id()));
            }
            _ => self.starting(
                id.index,
                #[inline(always)]
                |engine| {
                    let is_pending = outcome == Started::Pending;
                    engine.request_in_turn(id, at.key.into(), at.offset, pieces, is_pending);
                },
            ),
        }
        id
    }

    /// Has the link start a short operation, if it reaches the window and nothing is in the way.
    /// It must be the next to be entered.
    #[inline(always)]
    fn perform_at_once(&mut self, task: Task, at: Target, whole: View) -> Started {
        let (Some(id), Some(with)) = (
            self.state.ops.next_id(),
            self.state.peers.talking_to(at.peer),
        ) else {
            return Started::Unsupported;
        };
        let len = task.len(whole.dest_buf().len());
        let is_in_order = with.unanswered == 0
            && with.requests.is_empty()
            && !(matches!(task, Task::Atomic(..)) && with.direct_atomic.is_some());
        if !is_in_order || len > with.sizes.copy.min(BUDGET) || with.failure.is_some() {
            return Started::Unsupported;
        }
        let end = at.offset.checked_add(len as u64);
        let remote = match with.windows.get(at.key.into()) {
            Some(window) if window.admits(task, len, end) && !window.remote.is_by_device() => {
                window.remote
            }
            _ => return Started::Unsupported,
        };
        let place = (at.peer.id(), remote, at.offset);
        let outcome = start_one_sided(&mut self.link, place, task.on(whole.dest_buf()), id.into());
        if let Started::Done(_) = outcome {
            with.count_request(task, len, &mut self.state.counters);
        }
        outcome
    }

    /// Enters an operation that is not over yet. If `is_pending`, the link has all of it.
    #[inline(always)]
    fn request_in_turn(
        &mut self,
        id: OpId,
        key: u64,
        offset: u64,
        pieces: Option<&[Piece]>,
        is_pending: bool,
    ) {
        let op = &mut self.state.ops[id.index];
        (op.transfer.theirs, op.transfer.offset) = (key, offset);
        let (task, peer, to) = (op.task, op.peer, op.peer.id());
        let is_ready = is_pending
            || self
                .state
                .peers
                .talking_to(peer)
                .is_some_and(|with| with.is_ready());
        let selected = pieces.map_or(Ok(()), |pieces| select(op, pieces));
        op.transfer.copy = 0..op.len;
        if let Err(error) =
            selected.and_then(|()| if is_ready { Ok(()) } else { self.connect(peer) })
        {
            return self.state.fail(id.index, error);
        }
        self.state.enlist(id.index);
        let (op, Some(with)) = (
            &mut self.state.ops[id.index],
            self.state.peers.connection(to),
        ) else {
            return;
        };
        with.count_request(task, op.len, &mut self.state.counters);
        if is_pending {
            (op.stage, op.transfer.started, op.transfer.in_flight) = (Stage::Direct, op.len, 1);
            with.direct_atomic = matches!(task, Task::Atomic(..))
                .then_some(id)
                .or(with.direct_atomic);
            return self.flush_unless_batching();
        }
        let is_alone = to != OWN
            && with.windows.get(key).is_none()
            && with.direct_atomic.is_none()
            && !with.has_transfers()
            && with.unanswered < MAX_REQUESTS;
        if is_alone && pieces.is_none() && self.send_whole_request(to, id) {
            return;
        }
        if let Some(with) = self.state.peers.connection(to) {
            with.requests.push_back(id);
        }
        self.serve_now(to);
    }

    /// Sends a request in one frame. False if it does not fit one, or the link has no room.
    #[inline(always)]
    fn send_whole_request(&mut self, to: PeerId, id: OpId) -> bool {
        let op = &mut self.state.ops[id.index];
        let (Some(with), Some(whole)) = (self.state.peers.connection(to), op.memory.whole()) else {
            return false;
        };
        let (key, offset, word) = (op.transfer.theirs, op.transfer.offset, id.into());
        let (request, atomic);
        let (kind, head, body) = match op.task {
            Task::Atomic(operation, width) => {
                atomic = wire::AtomicRequest::new(key, offset, operation, width);
                (wire::ATOMIC, atomic.as_bytes(), SourceBuf::EMPTY)
            }
            Task::Put if op.len > with.sizes.after_head => return false,
            task => {
                request = wire::Request::new(key, offset, op.len);
                match task {
                    Task::Put => (wire::PUT, request.as_bytes(), whole.dest_buf().as_source()),
                    _ => (wire::GET, request.as_bytes(), SourceBuf::EMPTY),
                }
            }
        };
        let went = self
            .link
            .try_send(
                to,
                Frame {
                    kind,
                    word,
                    head,
                    body,
                },
                self.batching,
            )
            .is_ok();
        if went {
            (op.stage, op.transfer.copy.start, op.transfer.replies_due) =
                (Stage::Requested, op.len, 1);
            with.unanswered += 1;
        }
        went
    }

    /// Whether the link reaches a peer's window by itself, as far as is known.
    pub fn reaches_directly(&mut self, at: Target) -> bool {
        let connection = self.state.peers.talking_to(at.peer);
        connection.is_some_and(|with| with.windows.get(at.key.into()).is_some())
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
            let mut is_direct = |earlier| {
                self.state
                    .ops
                    .with_peer(earlier, to, &[Stage::Direct])
                    .is_some()
            };
            connection
                .direct_atomic
                .take_if(|earlier| !is_direct(*earlier));
            if is_atomic && connection.direct_atomic.is_some() {
                return;
            }
            let op = &mut self.state.ops[id.index];
            #[cfg(feature = "cuda")]
            if op.memory.is_unprepared() {
                self.prepare_device_request(to, id);
                continue;
            }
            // A direct operation would overtake those that are on their way by frames.
            let may_go_direct = connection.unanswered == 0 && !op.transfer.emulated;
            let end = op.end_in_window();
            let known = connection.windows.get(op.transfer.theirs);
            if let Some(window) =
                known.filter(|it| may_go_direct && it.admits(op.task, op.len, end))
            {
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
        let request = wire::Request::new(key, offset.saturating_add(start as u64), left);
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
    op.len = op.memory.len();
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
