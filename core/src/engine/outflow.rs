//! The stream of bytes that is going to a peer.

#![forbid(unsafe_code)]

use std::ops::Range;

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Access, Frame, PeerId, Transport};

use super::connection::Connection;
use super::ops::Stage;
use super::state::State;
use super::stream::{Outflow, Source};
use super::wire::{self, Head};
use super::{Engine, Pass};
use crate::Denial;

/// Bytes streamed to one peer before the others, and incoming frames, get a turn.
const BUDGET: usize = 1 << 20;
/// How much of a long stream goes between two short ones.
const TURN: usize = 128 << 10;

/// Pieces shorter than this are joined, up to the second length, since a frame costs more than the
/// copy.
const MIN_PIECE: usize = 4 << 10;
const MAX_GATHERED: usize = 64 << 10;

impl State {
    /// The next piece of a stream, or why its source is gone.
    fn next_piece(
        &mut self,
        to: PeerId,
        &Outflow { source, theirs, .. }: &Outflow,
        Range { start, end }: Range<usize>,
    ) -> Result<SourceBuf<'static>, Denial> {
        let rest = match source {
            Source::List(key) => {
                let list = self
                    .peers
                    .connection(to)
                    .and_then(|with| with.get_lists.front());
                let (offset, len) = list.ok_or(Denial::Key)?.locate(start);
                self.windows.range(key, offset, len as u64, Access::Read)?
            }
            Source::Op(id) => {
                let op = self.ops.with_peer(
                    id,
                    to,
                    &[Stage::Streaming, Stage::Rendezvous, Stage::Requested],
                );
                op.filter(|op| op.transfer.attempt == theirs)
                    .ok_or(Denial::Key)?
                    .memory
                    .at(start)
            }
            Source::Window { key, .. } => {
                self.windows
                    .range(key, start as u64, (end - start) as u64, Access::Read)?
            }
        };
        Ok(rest.as_source().take(end - start))
    }

    /// The next `limit` bytes of a stream at most, from where they lie or joined in `gathered`.
    fn next_bytes<'a>(
        &mut self,
        to: PeerId,
        flow: &Outflow,
        limit: usize,
        gathered: &'a mut Vec<u8>,
    ) -> Result<SourceBuf<'a>, Denial> {
        let Range { start, end } = flow.range;
        let mut piece = self.next_piece(to, flow, start..end)?;
        if piece.len() >= MIN_PIECE.min(limit).min(end - start) {
            return Ok(piece.take(limit));
        }
        #[cfg(feature = "cuda")]
        if piece.is_empty() {
            return Ok(self.staged_bytes(to, flow)?.take(limit));
        }
        let len = limit.min(MAX_GATHERED).min(end - start);
        gathered.clear();
        while !piece.is_empty() {
            piece.take(len - gathered.len()).append_to(gathered);
            piece = self.next_piece(to, flow, start + gathered.len()..start + len)?;
        }
        Ok(gathered.as_slice().into())
    }

    fn outflow_ended(&mut self, to: PeerId, flow: &Outflow, outcome: Result<u64, Denial>) {
        #[cfg(feature = "cuda")]
        if let Some(with) = self.peers.connection(to) {
            with.gpu.reader = None;
        }
        if let Source::List(key) | Source::Window { key, .. } = flow.source {
            self.windows.served(key, outcome, false);
        }
        match flow.source {
            Source::List(key) => {
                self.peers
                    .connection(to)
                    .map(|with| with.get_lists.pop_front());
                self.reply(to, flow.theirs, outcome, Some(key));
            }
            Source::Window { key, .. } => self.reply(to, flow.theirs, outcome, Some(key)),
            Source::Op(id) if self.ops.with_peer(id, to, &[Stage::Streaming]).is_some() => {
                self.sent(id)
            }
            Source::Op(_) => {}
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Ends a long stream early if a short one waits, and queues its rest.
    fn pause_for_short(&mut self, to: PeerId, pass: &mut Pass) {
        let ops = &mut self.state.ops;
        // An eager message has no name by which it could be resumed.
        let mut is_eager = |source| matches!(source, Source::Op(id) if ops.get(id).is_none_or(|op| op.stage == Stage::Streaming));
        let is_in_the_way = |with: &mut Connection| {
            let has_had_turn = (with.outflow.as_ref())
                .is_some_and(|flow| flow.is_long() && flow.run >= TURN && !is_eager(flow.source));
            has_had_turn && (with.is_stream_wanted || !with.asked.is_empty())
        };
        if !self.state.peers.connection(to).is_some_and(is_in_the_way)
            || !self.emit(to, Head::EMPTY.frame(wire::PAUSE, 0), pass)
        {
            return;
        }
        let Some(connection) = self.state.peers.connection(to) else {
            return;
        };
        connection.is_stream_wanted = false;
        match connection.outflow.take() {
            Some(Outflow {
                source: Source::Op(id),
                range,
                theirs: 0,
                ..
            }) => {
                if let Some(put) = self.state.ops.with_peer(id, to, &[Stage::Requested]) {
                    put.transfer.copy = range;
                    connection.requests.push_back(id);
                }
            }
            Some(flow) => connection.asked_long.push_front(Outflow { run: 0, ..flow }),
            None => {}
        }
        self.send_outbox(to, pass);
        self.send_requests(to, pass);
    }

    pub(super) fn send_streams(&mut self, to: PeerId, pass: &mut Pass) {
        let mut budget = BUDGET;
        while let Some(connection) = self
            .state
            .peers
            .connection(to)
            .filter(|with| budget > 0 && !pass.link_full && !with.is_yielding)
        {
            let sizes = connection.sizes;
            let begun = connection.outflow.is_some();
            let next = connection.outflow.clone();
            let Some(mut flow) = next.or_else(|| connection.next_asked().front().cloned()) else {
                return;
            };
            let limit = if begun {
                sizes.stream_frame
            } else {
                sizes.after_head
            };
            let mut gathered = std::mem::take(&mut self.gathered);
            let piece = self.state.next_bytes(to, &flow, limit, &mut gathered);
            let went = match (piece, begun) {
                (Ok(body), true) => self.emit_piece(to, &flow, body, pass),
                (Ok(body), false) => self.begin_part(to, &mut flow, body, pass),
                (Err(_), true) => self.emit(to, Head::EMPTY.frame(wire::CUT, 0), pass),
                (Err(_), false) => true,
            };
            let piece = piece.map(SourceBuf::len);
            self.gathered = gathered;
            let Some(connection) = self.state.peers.connection(to).filter(|_| went) else {
                return;
            };
            if begun {
                flow.range.start += piece.unwrap_or(0);
                flow.run += piece.unwrap_or(0);
            } else {
                let was_short = !connection.asked.is_empty() && !connection.long_turn;
                connection.next_asked().pop_front();
                (connection.own_turn, connection.long_turn) = (true, was_short);
            }
            budget = budget.saturating_sub(piece.unwrap_or(0));
            if let Source::Op(id) = flow.source
                && let Some(op) = self.state.ops.get(id).filter(|_| piece.is_ok())
            {
                op.transfer.steps += 1;
                connection.waits.has_moved = true;
            }
            if piece.is_ok() && !flow.range.is_empty() {
                connection.outflow = Some(flow);
                self.pause_for_short(to, pass);
                continue;
            }
            connection.outflow = None;
            self.state.outflow_ended(to, &flow, piece.map(|_| 0));
            // Messages and requests that need the stream get their turn.
            self.send_outbox(to, pass);
            self.send_requests(to, pass);
        }
    }

    fn emit_piece(
        &mut self,
        to: PeerId,
        flow: &Outflow,
        body: SourceBuf<'_>,
        pass: &mut Pass,
    ) -> bool {
        let hint = match flow.source {
            Source::Op(id) => self.state.ops.get(id).map_or(0, |op| op.transfer.hint),
            Source::Window { .. } | Source::List(_) => 0,
        };
        let frame = Head::EMPTY.frame(Frame::STREAM, Frame::stream_word(hint, flow.range.len()));
        self.emit(to, Frame { body, ..frame }, pass)
    }

    fn begin_part(
        &mut self,
        to: PeerId,
        flow: &mut Outflow,
        body: SourceBuf<'_>,
        pass: &mut Pass,
    ) -> bool {
        let (offset, send) = match flow.source {
            Source::Op(id) => (flow.range.start, id.into()),
            Source::List(_) => (flow.range.start, 0),
            Source::Window { base, .. } => (flow.range.start - base, 0),
        };
        let len = flow.range.len();
        let head = Head::of(&wire::Part::new(offset, len, send));
        let body = lead(body, len);
        flow.range.start += body.len();
        self.emit(
            to,
            Frame {
                body,
                ..head.frame(wire::PART, flow.theirs)
            },
            pass,
        )
    }
}

/// The bytes that travel with a stream's head: all `len` of them or none, so that the pieces of
/// a longer stream stay aligned.
pub(super) fn lead(first: SourceBuf<'_>, len: usize) -> SourceBuf<'_> {
    if first.len() == len {
        first
    } else {
        SourceBuf::EMPTY
    }
}
