//! Reading one peer's frames, out of its segment or the reply slot.

use std::sync::atomic::AtomicU64;

use tautline_hw::ring::spsc;
use tautline_hw::shared::{DestBuf, Mapped};
use tautline_transport::{Frame, PeerId, Received, Sink};

use super::chooser::Timing;
use super::private_blocks::PrivateBlocks;
use super::reply_slot::ReplySlot;
use super::segment::{Cursor, LINE, PAYLOAD_ALIGN, Segment, SlotWords, takes_two_lines};
use super::spec::limits::MIN_COLD_PAYLOAD;
use super::spec::{Marker, Slot};

/// Slots read from one peer before the others get their turn.
const BUDGET: u64 = 64;

/// How many slots ahead of itself the reader of a FIFO prefetches.
const LOOKAHEAD: usize = 2;
/// It does so after this many in a row. Sooner, it would take lines that the writer is about to use.
const STEADY: usize = 2;

/// The writer gets its blocks back after a run, which so ends at about this many bytes of the pool.
const RUN_BYTES: usize = 16 << 10;

/// Frames that are there already. It hides how many, since a sink may wait for a lone one.
struct Run<I>(I);

impl<I: Iterator> Iterator for Run<I> {
    type Item = I::Item;

    #[inline(always)]
    fn next(&mut self) -> Option<I::Item> {
        self.0.next()
    }
}

/// Why reading stopped, where the link has to act.
pub(super) enum Interruption {
    WakeAsked,
    Garbage,
}

#[derive(Debug)]
pub(super) struct Inbound {
    pub theirs: Mapped<Segment>,
    pub reply_slot: ReplySlot,
    pub cursor: Cursor,
    /// Entries read, from the reply slot, this FIFO and earlier ones.
    pub consumed: u64,
    pub timing: Timing,
    pub private_blocks: PrivateBlocks,
}

/// The entry as a frame, if it is one and its payload is in its slot.
#[inline(always)]
fn short_frame(entry: Slot, slot: &SlotWords) -> Option<Received<'_>> {
    frame(entry, slot.room().range(0, entry.length().into()))
}

/// As [`short_frame`], with the payload in the pool.
#[inline(always)]
fn pooled_frame(entry: Slot, theirs: &Segment) -> Option<Received<'_>> {
    let place = entry.place() as usize * PAYLOAD_ALIGN;
    frame(
        entry,
        DestBuf::of(&theirs.pool).range(place, entry.length().into()),
    )
}

#[inline(always)]
fn frame(entry: Slot, payload: Option<DestBuf<'_>>) -> Option<Received<'_>> {
    Some(Received {
        kind: entry.kind(),
        word: entry.word(),
        payload: payload
            .filter(|_| entry.marker() == Marker::FRAME)?
            .as_source(),
    })
}

/// The entry of the reply slot, or else of the cursor, as a frame.
#[inline(always)]
fn frame_at<'a>(
    entry: Slot,
    reply_slot: Option<&'a SlotWords>,
    theirs: &'a Segment,
    cursor: Cursor,
) -> Option<Received<'a>> {
    let short = match reply_slot {
        Some(slot) => short_frame(entry, slot),
        None => {
            std::hint::cold_path();
            short_frame(entry, theirs.slot(cursor))
        }
    };
    short.or_else(|| {
        std::hint::cold_path();
        pooled_frame(entry, theirs)
    })
}

impl Inbound {
    /// An entry that is waiting, though perhaps not the first, and whether an answer to it could go
    /// in the reply slot.
    #[inline(always)]
    pub fn arrival(&self) -> Option<(Slot, bool)> {
        match self.reply_slot.peek(self.consumed) {
            Some(entry) => Some((entry, true)),
            None => {
                self.expect_second_line();
                Some((self.theirs.peek(self.cursor)?, self.reply_slot.is_held()))
            }
        }
    }

    /// The FIFO's next entry, unless a frame in the reply slot comes first.
    #[inline(always)]
    fn peek_fifo(&self) -> Option<Slot> {
        // Seeing the entry shows whatever the reply slot was given before it.
        let entry = self.theirs.peek(self.cursor)?;
        self.reply_slot
            .peek(self.consumed)
            .is_none()
            .then_some(entry)
    }

    #[inline(always)]
    fn count(&mut self, entries: u64, progress: &AtomicU64) {
        self.consumed += entries;
        spsc::report_consumed(progress, self.consumed);
    }

    /// Fetches the next slot's second line beside its first, and not after it.
    #[inline(always)]
    fn expect_second_line(&self) {
        DestBuf::of(self.theirs.slot(self.cursor))
            .as_source()
            .prefetch_at(LINE);
    }

    /// The next entry, and whether it is in the reply slot.
    #[inline(always)]
    pub fn look(&self) -> Option<(Slot, bool)> {
        match self.reply_slot.peek(self.consumed) {
            Some(entry) => Some((entry, true)),
            None => {
                self.expect_second_line();
                Some((self.peek_fifo()?, false))
            }
        }
    }

    /// Moves past what [`Inbound::look`] gave.
    #[inline(always)]
    pub fn consume(&mut self, is_reply_slot: bool, progress: &AtomicU64) {
        if is_reply_slot {
            self.reply_slot.take();
        } else {
            self.cursor = self.cursor.after(1);
        }
        self.count(1, progress);
    }

    /// The entry as a frame, if it is one.
    #[inline(always)]
    pub fn frame(&self, entry: Slot, is_reply_slot: bool) -> Option<Received<'_>> {
        frame_at(
            entry,
            is_reply_slot.then(|| self.reply_slot.slot()),
            &self.theirs,
            self.cursor,
        )
    }

    /// Delivers what has been published.
    #[inline(never)]
    pub fn deliver(
        &mut self,
        from: PeerId,
        progress: &AtomicU64,
        sink: &mut impl Sink,
    ) -> Result<(), Interruption> {
        let end = self.consumed + BUDGET;
        while self.consumed < end {
            let Some((entry, is_reply_slot)) = self.look() else {
                break;
            };
            // While the reply slot is away, any entry of the FIFO may have to wait for it.
            if self.reply_slot.is_held()
                && entry.kind() != Frame::STREAM
                && let count @ 1.. = self.deliver_run(from, sink)
            {
                self.cursor = self.cursor.after(count as u32);
                self.count(count as u64, progress);
                if sink.stops_polling() {
                    break;
                }
                continue;
            }
            let Some(Received {
                kind,
                word,
                payload,
            }) = frame_at(
                entry,
                is_reply_slot.then(|| self.reply_slot.slot()),
                &self.theirs,
                self.cursor,
            )
            else {
                if entry.marker() == Marker::MOVE_ON {
                    self.private_blocks.close(&self.theirs);
                }
                self.consume(is_reply_slot, progress);
                return self.follow(entry.marker(), entry.word());
            };
            if kind == Frame::STREAM && word != 0 {
                self.timing.around(word, payload.len(), || {
                    sink.frame(from, kind, word, payload)
                });
            } else {
                sink.frame(from, kind, word, payload);
            }
            self.consume(is_reply_slot, progress);
            if sink.stops_polling() {
                break;
            }
        }
        Ok(())
    }

    /// Delivers some of the FIFO's frames from the cursor on, no further than a stream frame or the
    /// end of the lap.
    #[inline(never)]
    fn deliver_run(&self, from: PeerId, sink: &mut impl Sink) -> usize {
        let (cursor, theirs, mut pooled) = (self.cursor, &*self.theirs, 0);
        let mut seen = 0;
        let slots = theirs.rest_of_lap(cursor, BUDGET as usize);
        let frames = slots.iter().map_while(
            #[inline(always)]
            |slot| {
                let entry = slot
                    .peek(cursor)
                    .filter(|entry| entry.kind() != Frame::STREAM)?;
                let (ahead, len) = (DestBuf::of(slot).as_source(), usize::from(entry.length()));
                seen += 1;
                if len <= Slot::PAYLOAD.size {
                    if seen > STEADY {
                        ahead.prefetch_at(LOOKAHEAD * Slot::SIZE);
                        if takes_two_lines(len) {
                            ahead.prefetch_at(LOOKAHEAD * Slot::SIZE + LINE);
                        }
                    }
                    return short_frame(entry, slot);
                }
                ahead.prefetch_at(LOOKAHEAD * Slot::SIZE);
                let frame = pooled_frame(entry, theirs).filter(|_| pooled < RUN_BYTES)?;
                pooled += len;
                Some(frame)
            },
        );
        let count = sink.frames(from, Run(frames));
        if pooled > 0 {
            self.hand_back(&slots[..count]);
        }
        count
    }

    /// Follows the reading of these slots, from the cursor on.
    fn hand_back(&self, slots: &[SlotWords]) {
        for entry in slots.iter().filter_map(|slot| slot.peek(self.cursor)) {
            let len = usize::from(entry.length());
            // The writer of a longer payload need not fetch the lines.
            if (Slot::PAYLOAD.size + 1..MIN_COLD_PAYLOAD).contains(&len) {
                let start = entry.place() as usize * PAYLOAD_ALIGN;
                self.private_blocks.hand_back(&self.theirs, start, len);
            }
        }
    }

    #[cold]
    fn follow(&mut self, marker: Marker, word: u64) -> Result<(), Interruption> {
        match marker {
            Marker::WAKE_ME => Err(Interruption::WakeAsked),
            Marker::MOVE_ON => {
                // A writer alternates between widths, which also rules out a FIFO naming itself.
                let next = Cursor::start_of_fifo(word as usize)
                    .filter(|to| to.slots() != self.cursor.slots());
                self.cursor = next.ok_or(Interruption::Garbage)?;
                self.private_blocks.open(&self.theirs, self.cursor);
                Ok(())
            }
            _ => Err(Interruption::Garbage),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::reply_slot::end_of_reply_slots;
    use super::*;

    /// A reader meets this state when both frames are written between its looks at the two places.
    #[test]
    fn the_fifo_waits_for_an_earlier_frame_in_the_reply_slot() {
        let (file, cursor) = (
            tautline_transport::os::memory_file(end_of_reply_slots()).unwrap(),
            Cursor::start_of_fifo(0).unwrap(),
        );
        let mut writer = ReplySlot::host(&file, 0).unwrap();
        let mut reader = Inbound {
            theirs: Mapped::new(&file).unwrap(),
            reply_slot: ReplySlot::guest(&file, 0).unwrap(),
            cursor,
            consumed: 0,
            timing: Timing::default(),
            private_blocks: PrivateBlocks::default(),
        };
        writer.pass(Slot::new().with_word(1), 0);
        reader.theirs.publish(cursor, Slot::new().with_word(2));
        assert!(reader.peek_fifo().is_none());
        assert_eq!(reader.arrival().map(|(entry, _)| entry.word()), Some(1));
        reader.reply_slot.take();
        assert_eq!(reader.peek_fifo().map(|entry| entry.word()), Some(2));
    }
}
