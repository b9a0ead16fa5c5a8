//! The stream of bytes that is going to a peer.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::time::Instant;

use tautline_hw::shared::Payload;
use tautline_transport::{Access, Frame, PeerId, Transport};

use super::chooser::Way;
use super::ops::{OpId, Stage};
use super::wire::{self, Head};
use super::{Engine, Pass, State};
use crate::Denial;

/// Bytes streamed to one peer before the others, and incoming frames, get a turn.
const BUDGET: usize = 4 << 20;

/// Where a stream's bytes come from. It is looked up for each piece.
#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Op(OpId),
    Window(u64),
}

#[derive(Clone, Debug)]
pub(super) struct Outflow {
    pub source: Source,
    /// What is left, as offsets into the source.
    pub range: Range<usize>,
    /// The operation that asked for it.
    pub theirs: u64,
}

impl State {
    /// The next piece of a stream, or why its source is gone.
    fn next_piece(
        &mut self,
        to: PeerId,
        flow: &Outflow,
        limit: usize,
    ) -> Result<Payload<'static>, Denial> {
        let Range { start, end } = flow.range;
        let rest = match flow.source {
            Source::Op(id) => {
                let op = self.ops.with_peer(
                    id,
                    to,
                    &[Stage::Streaming, Stage::Announced, Stage::Requested],
                );
                op.ok_or(Denial::Key)?.memory.at(start)
            }
            Source::Window(key) => {
                self.windows
                    .range(key, start as u64, (end - start) as u64, Access::Read)?
            }
        };
        Ok(rest.payload().take(limit.min(end - start)))
    }

    fn outflow_ended(&mut self, to: PeerId, flow: &Outflow, outcome: Result<u64, Denial>) {
        match flow.source {
            Source::Window(key) => self.reply(to, flow.theirs, outcome, Some(key)),
            Source::Op(id) if self.ops.with_peer(id, to, &[Stage::Streaming]).is_some() => {
                self.sent(id)
            }
            Source::Op(_) => {}
        }
    }
}

impl<T: Transport> Engine<T> {
    pub(super) fn send_streams(&mut self, to: PeerId, pass: &mut Pass) {
        let mut budget = BUDGET;
        while let Some(conversation) = self
            .state
            .peers
            .conversation(to)
            .filter(|_| budget > 0 && !pass.link_full)
        {
            let sizes = conversation.sizes;
            let begun = conversation.outflow.is_some();
            let Some(mut flow) = conversation
                .outflow
                .as_ref()
                .or(conversation.asked.front())
                .cloned()
            else {
                return;
            };
            let limit = if begun {
                sizes.stream_frame
            } else {
                sizes.after_head
            };
            let piece = self.state.next_piece(to, &flow, limit);
            let went = match (piece, begun) {
                (Ok(body), true) => self.emit_piece(to, flow.source, body, pass),
                (Ok(body), false) => self.begin_part(to, &mut flow, body, pass),
                (Err(_), true) => self.emit(to, Head::EMPTY.frame(wire::CUT, 0), pass),
                (Err(_), false) => true,
            };
            let Some(conversation) = self.state.peers.conversation(to).filter(|_| went) else {
                return;
            };
            if begun {
                flow.range.start += piece.map_or(0, Payload::len);
            } else {
                conversation.asked.pop_front();
                conversation.own_turn = true;
            }
            budget = budget.saturating_sub(piece.map_or(0, Payload::len));
            if let Source::Op(id) = flow.source
                && let Some(op) = self.state.ops.get(id).filter(|_| piece.is_ok())
            {
                op.transfer.steps += 1;
            }
            if piece.is_ok() && !flow.range.is_empty() {
                conversation.outflow = Some(flow);
                continue;
            }
            conversation.outflow = None;
            self.state.outflow_ended(to, &flow, piece.map(|_| 0));
            // Messages and requests that need the stream get their turn.
            self.send_outbox(to, pass);
            self.send_requests(to, pass);
        }
    }

    fn emit_piece(
        &mut self,
        to: PeerId,
        source: Source,
        body: Payload<'_>,
        pass: &mut Pass,
    ) -> bool {
        let op = match source {
            Source::Op(id) => self.state.ops.get(id),
            Source::Window(_) => None,
        };
        let (stage, asked_way) = op.map(|op| (op.stage, op.transfer.way)).unzip();
        let trial = match self.state.peers.conversation(to) {
            Some(with)
                if stage == Some(Stage::Streaming)
                    && with
                        .sizes
                        .cold_piece
                        .is_some_and(|least| body.len() >= least) =>
            {
                Some((with.eager_chooser.choose(body.len()), Instant::now()))
            }
            _ => None,
        };
        let hint = match trial.map(|(way, _)| way).or(asked_way.flatten()) {
            Some(Way::ColdFrames) => Frame::PAST_CACHES,
            _ => 0,
        };
        let frame = Head::EMPTY.frame(Frame::STREAM, hint);
        let went = self.emit(to, Frame { body, ..frame }, pass);
        if let (true, Some((way, began)), Some(with)) =
            (went, trial, self.state.peers.conversation(to))
        {
            with.eager_chooser.record(way, body.len(), began.elapsed());
        }
        went
    }

    fn begin_part(
        &mut self,
        to: PeerId,
        flow: &mut Outflow,
        body: Payload<'_>,
        pass: &mut Pass,
    ) -> bool {
        let offset = match flow.source {
            Source::Op(_) => flow.range.start as u64,
            Source::Window(_) => 0,
        };
        let len = flow.range.len();
        let head = Head::of(&wire::Part {
            offset: offset.into(),
            len: (len as u64).into(),
        });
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
pub(super) fn lead(first: Payload<'_>, len: usize) -> Payload<'_> {
    if first.len() == len {
        first
    } else {
        Payload::EMPTY
    }
}
