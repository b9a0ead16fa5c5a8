//! Sending a session's frames: on the main lane, striped over several, or again from the log.

#![forbid(unsafe_code)]

use std::cmp::Reverse;

use tautline_transport::os::Clock;
use tautline_transport::{Busy, Frame, SourceBuf, Transport};

use super::lane::{Lane, SAMPLE};
use super::links::{Link, Merit};
use super::log::Spare;
use super::session::Session;
use super::wire::{self, Record};

/// A transfer with more than this to go is striped.
pub(super) const LONG: usize = 256 << 10;
/// A path this many times slower than the main one is left out of that.
const TOO_SLOW: u32 = 10;

/// Whether a path is worth striping over, beside the main one.
pub(super) fn is_comparable(
    (Reverse(class), rate): Merit,
    (Reverse(main_class), main_rate): Merit,
) -> bool {
    class == main_class && rate > main_rate / TOO_SLOW
}

impl Session {
    #[inline(always)]
    pub fn send<L: Transport>(
        &mut self,
        links: &mut [Link<L>],
        (spare, clock): (&mut Spare, &Clock),
        frame: Frame<'_>,
        more: bool,
    ) -> Result<(), Busy> {
        if self.next != self.log.end {
            self.catch_up(links)?;
        }
        let main = self.main.and_then(|id| self.place(id));
        let main = main
            .filter(|_| self.log.end - self.log.acked < wire::WINDOW)
            .ok_or(Busy)?;
        let len = frame.payload_len();
        if len > self.lanes[main].capacity(frame.kind) {
            // The engine's sizes are those of an earlier route.
            self.log.push(&frame, spare);
            let _ = self.catch_up(links);
            return Ok(());
        }
        if frame.kind == Frame::STREAM {
            let (_, left) = Frame::hint(frame.word);
            self.is_long |= left > LONG;
            self.wants_stripes |= self.is_long;
            match self.is_long && self.lanes.len() > 1 {
                true => self.stripe(links, main, frame, clock)?,
                false => self.send_on(links, main, frame, more)?,
            }
            self.is_long &= left > len;
        } else {
            self.send_on(links, main, frame, more)?;
        }
        self.log.push(&frame, spare);
        self.next = self.log.end;
        Ok(())
    }

    #[inline(always)]
    fn send_on<L: Transport>(
        &mut self,
        links: &mut [Link<L>],
        at: usize,
        frame: Frame<'_>,
        more: bool,
    ) -> Result<(), Busy> {
        let lane = &mut self.lanes[at];
        let link = &mut links[usize::from(lane.link)];
        link.rouse();
        lane.seek(link, self.next)?;
        lane.say(link, frame, more)?;
        lane.advance(wire::span(frame.kind, frame.payload_len()));
        Ok(())
    }

    /// Sends a piece of a long stream on the lane where it would arrive first. If that has no room, the
    /// next best will do, unless it would finish after the rest of the stream.
    #[inline(never)]
    fn stripe<L: Transport>(
        &mut self,
        links: &mut [Link<L>],
        main: usize,
        frame: Frame<'_>,
        clock: &Clock,
    ) -> Result<(), Busy> {
        let (len, (_, left), merit) = (
            frame.payload_len(),
            Frame::hint(frame.word),
            self.lanes[main].merit(),
        );
        let (mut tried, mut latest) = (0u128, f32::INFINITY);
        loop {
            let serves = |&(at, lane): &(usize, &Lane)| {
                let suits = lane.is_sound()
                    && is_comparable(lane.merit(), merit)
                    && len <= lane.capacity(frame.kind);
                tried >> (at % 128) & 1 == 0 && (at == main || suits)
            };
            let delays = self
                .lanes
                .iter()
                .enumerate()
                .filter(serves)
                .map(|(at, lane)| (at, lane.delay(len)));
            let best = delays.min_by(|a, b| a.1.total_cmp(&b.1));
            let (at, _) = best.filter(|&(_, delay)| delay <= latest).ok_or(Busy)?;
            (tried, latest) = (
                tried | 1 << (at % 128),
                latest.min(self.lanes[at].delay(left)),
            );
            if self.send_on(links, at, frame, false).is_ok() {
                let lane = &mut self.lanes[at];
                if lane.sent - lane.arrived >= SAMPLE {
                    lane.pace.since.get_or_insert_with(|| clock.fine());
                }
                self.lanes
                    .iter_mut()
                    .filter(|lane| lane.sent - lane.arrived < SAMPLE)
                    .for_each(|lane| lane.pace.doubt());
                return Ok(());
            }
        }
    }

    /// Sends what the log has from `next` on, all on the main lane.
    #[cold]
    pub fn catch_up<L: Transport>(&mut self, links: &mut [Link<L>]) -> Result<(), Busy> {
        let main = self.main.and_then(|id| self.place(id)).ok_or(Busy)?;
        let lane = &mut self.lanes[main];
        let link = &mut links[usize::from(lane.link)];
        link.rouse();
        let outcome = self
            .log
            .after(self.next)
            .try_for_each(|(start, record, bytes)| {
                let (kind, word, payload) =
                    (record.kind, record.word.get(), &bytes[Record::SIZE..]);
                let (end, capacity) = (
                    start + wire::span(kind, payload.len()),
                    lane.capacity(kind).max(1),
                );
                let piece = |kind, word, bytes| Frame {
                    kind,
                    word,
                    head: &[],
                    body: SourceBuf::from(bytes).take(capacity),
                };
                while kind == Frame::STREAM && self.next < end {
                    let (seen, (hint, left)) = ((self.next - start) as usize, Frame::hint(word));
                    let frame = piece(
                        kind,
                        Frame::stream_word(hint, left.saturating_sub(seen)),
                        &payload[seen..],
                    );
                    lane.seek(link, self.next)?;
                    lane.say(link, frame, false)?;
                    lane.advance(frame.body.len() as u64);
                    self.next = lane.cursor;
                }
                if kind != Frame::STREAM {
                    lane.seek(link, start)?;
                    if payload.len() <= capacity {
                        lane.say(link, piece(kind, word, payload), true)?;
                    }
                    while payload.len() > capacity && lane.fragmented < bytes.len() {
                        lane.say(
                            link,
                            piece(wire::FRAGMENT, 0, &bytes[lane.fragmented..]),
                            true,
                        )?;
                        lane.fragmented += capacity;
                    }
                    lane.advance(end - start);
                    (self.next, lane.fragmented) = (end, 0);
                }
                Ok(())
            });
        link.link.flush();
        outcome
    }

    /// Whether the peer's host holds every frame.
    pub fn is_flushed<L: Transport>(&mut self, links: &mut [Link<L>]) -> bool {
        let safe = self.flushed.max(self.log.acked);
        let is_empty = |lane: &Lane| {
            lane.carried <= safe || links[usize::from(lane.link)].link.is_flushed(lane.id)
        };
        if safe < self.log.end && self.next == self.log.end && self.lanes.iter().all(is_empty) {
            self.flushed = self.log.end;
        }
        self.flushed.max(safe) == self.log.end
    }

    pub fn has_backlog<L: Transport>(&self, links: &[Link<L>]) -> bool {
        let holds = |lane: &Lane| {
            lane.carried > self.log.acked && links[usize::from(lane.link)].link.has_backlog(lane.id)
        };
        self.next != self.log.end || self.lanes.iter().any(holds)
    }
}
