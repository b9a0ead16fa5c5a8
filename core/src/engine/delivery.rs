//! The way in for messages that come whole, in one frame.
#![forbid(unsafe_code)]

use tautline_transport::{PeerId, Received};

use super::connection::Connection;
use super::state::State;
use super::wire::{self, MESSAGE_COST};
use crate::Counters;
use crate::Label;
use crate::matching::{Envelope, Waiting};
use tautline_hw::shared::SourceBuf;

/// Counts messages as received. True if their credit is due to go back.
#[inline(always)]
pub(super) fn count_received(
    with: &mut Connection,
    counters: &mut Counters,
    count: usize,
    len: usize,
) -> bool {
    counters.count_received(count, len);
    with.traffic.messages_received += count as u64;
    with.traffic.bytes_received = with.traffic.bytes_received.wrapping_add(len as u64);
    with.allowance.owe(len + count * MESSAGE_COST)
}

/// The frame as a whole message, if it is of this kind and the receive matches it.
#[inline(always)]
fn open_for<'a>(
    waiting: &Waiting,
    from: PeerId,
    kind: u8,
    frame: Received<'a>,
) -> Option<(Label, SourceBuf<'a>)> {
    if frame.kind != kind {
        return None;
    }
    let (label, bytes) = wire::open_whole(Received { kind, ..frame })?;
    waiting
        .matches(Envelope::new(from.0, label))
        .then_some((label, bytes))
}

/// Why a run of whole messages has ended.
pub(super) enum RunEnd<'a> {
    /// There are no more, or the program has all that it waits for.
    Over,
    /// A receive needed more than a ticket or an event.
    Interrupted,
    /// This frame is something else, or is for the store.
    Other(Received<'a>),
}

impl State {
    /// Gives a frame to the oldest receive, if it is a whole message of the last kind that matches.
    ///
    /// It finds the receive before it asks for the frame, so that a transport which waits inside
    /// `next` leaves little to do when the frame comes.
    #[inline(always)]
    pub(super) fn deliver_awaited<'a>(
        &mut self,
        from: PeerId,
        next: impl FnOnce() -> Option<Received<'a>>,
    ) -> Option<Result<(), Received<'a>>> {
        let (peer, connection) =
            (self.peers.current(from)).filter(|(_, with)| with.failure.is_none())?;
        let kind = self.last_whole;
        let queue = self.posted.of(wire::label(kind, 0).class());
        let first = queue
            .first()
            .map(|waiting| (waiting, &mut self.ops[waiting.id]));
        let frame = next()?;
        let Some((waiting, op)) = first else {
            return Some(Err(frame));
        };
        let Some((label, bytes)) = open_for(&waiting, from, kind, frame) else {
            return Some(Err(frame));
        };
        op.fill((peer, label, self.store.next_arrival()), bytes);
        let is_reported = op.report_to(waiting.id, &mut self.finished);
        queue.advance(1);
        self.stops_polling = queue.is_empty();
        connection.liveness.heard();
        if count_received(connection, &mut self.counters, 1, bytes.len()) | !is_reported {
            self.follow_up(from, Some(waiting.id));
        }
        Some(Ok(()))
    }

    /// Gives whole messages to their receives or to the overflow, and adds them to `taken`.
    #[inline(always)]
    pub(super) fn deliver_run<'a>(
        &mut self,
        from: PeerId,
        frames: &mut impl Iterator<Item = Received<'a>>,
        taken: &mut usize,
    ) -> RunEnd<'a> {
        self.stops_polling = false;
        let Some((peer, connection)) =
            (self.peers.current(from)).filter(|(_, with)| with.failure.is_none())
        else {
            return frames.next().map_or(RunEnd::Over, RunEnd::Other);
        };
        connection.liveness.heard();
        let (mut count, mut len, mut unreported) = (0, 0, None);
        // Most frames are of the last kind, and for the receives in line.
        let (kind, mut other) = (self.last_whole, None);
        let (queue, first_arrival) = (
            self.posted.of(wire::label(kind, 0).class()),
            self.store.last_arrival,
        );
        for waiting in queue.in_line() {
            let op = &mut self.ops[waiting.id];
            let Some(frame) = frames.next() else {
                other = Some(None);
                break;
            };
            match open_for(waiting, from, kind, frame) {
                Some((label, bytes)) if op.is_reported_plainly() => {
                    (count, len) = (count + 1, len + bytes.len());
                    op.fill((peer, label, first_arrival + count as u64), bytes);
                    op.report_to(waiting.id, &mut self.finished);
                }
                _ => {
                    other = Some(Some(frame));
                    break;
                }
            }
        }
        if count > 0 {
            queue.advance(count);
            self.store.last_arrival += count as u64;
            self.stops_polling = other.is_none();
        }
        let end = loop {
            if self.stops_polling {
                break RunEnd::Over;
            }
            let Some(frame) = other.take().unwrap_or_else(
                #[inline(always)]
                || frames.next(),
            ) else {
                break RunEnd::Over;
            };
            let message = (frame.kind & wire::FORM == wire::WHOLE).then(|| wire::open_whole(frame));
            let Some(Some((label, bytes))) = message else {
                break RunEnd::Other(frame);
            };
            self.last_whole = frame.kind;
            let arrival = self.store.next_arrival();
            let Some(waiting) = self.posted.take(Envelope::new(from.0, label)) else {
                let is_plain = !self.closing
                    && self.watchers.of(label.class()).is_empty()
                    && !self.budget.is_exhausted();
                if !(is_plain
                    && self.overflow.push(
                        (from, label, arrival),
                        bytes,
                        connection.allowance.whole,
                    ))
                {
                    break RunEnd::Other(frame);
                }
                self.counters.unexpected += 1;
                *taken += 1;
                continue;
            };
            let op = &mut self.ops[waiting.id];
            op.fill((peer, label, arrival), bytes);
            (count, len) = (count + 1, len + bytes.len());
            let is_reported = op.report_to(waiting.id, &mut self.finished);
            let is_last = self.posted.of(label.class()).is_empty();
            if is_last || !is_reported {
                self.stops_polling = is_last;
                unreported = Some(waiting.id).filter(|_| !is_reported);
                break if is_last {
                    RunEnd::Over
                } else {
                    RunEnd::Interrupted
                };
            }
        };
        *taken += count;
        if count > 0
            && (count_received(connection, &mut self.counters, count, len) | unreported.is_some())
        {
            self.follow_up(from, unreported);
        }
        end
    }

    /// Reports a receive that needs more than a ticket or an event, and returns credit that is due.
    #[cold]
    #[inline(never)]
    fn follow_up(&mut self, from: PeerId, receive: Option<u32>) {
        if let Some(index) = receive {
            self.report_apart(index);
        }
        self.repay(from, 0);
    }
}
