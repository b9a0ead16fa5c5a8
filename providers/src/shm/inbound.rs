//! Reading one peer's frames, out of its segment or the baton.

use std::sync::atomic::AtomicU64;

use tautline_hw::ring::spsc;
use tautline_hw::shared::{Landing, Mapped};
use tautline_transport::{Frame, PeerId, Received, Sink};

use super::baton::Baton;
use super::chooser::Timing;
use super::segment::{Cursor, PAYLOAD_ALIGN, Segment, SlotWords};
use super::spec::{Marker, Slot};

/// Slots read from one peer before the others get their turn.
const BUDGET: u64 = 64;

/// How many slots ahead of itself the reader of a lane prefetches.
const LOOKAHEAD: usize = 6;

/// Why reading stopped, where the link has to act.
pub(super) enum Interruption {
    WakeAsked,
    Garbage,
}

#[derive(Debug)]
pub(super) struct Inbound {
    pub theirs: Mapped<Segment>,
    pub baton: Baton,
    pub cursor: Cursor,
    /// Entries read, from the baton, this lane and earlier ones.
    pub consumed: u64,
    pub timing: Timing,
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
        Landing::of(&theirs.pool).range(place, entry.length().into()),
    )
}

#[inline(always)]
fn frame(entry: Slot, payload: Option<Landing<'_>>) -> Option<Received<'_>> {
    Some(Received {
        kind: entry.kind(),
        word: entry.word(),
        payload: payload
            .filter(|_| entry.marker() == Marker::FRAME)?
            .payload(),
    })
}

/// The entry of the baton, or else of the cursor, as a frame.
#[inline(always)]
fn frame_at<'a>(
    entry: Slot,
    baton: Option<&'a SlotWords>,
    theirs: &'a Segment,
    cursor: Cursor,
) -> Option<Received<'a>> {
    let short = match baton {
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
    /// in the baton.
    #[inline(always)]
    pub fn arrival(&self) -> Option<(Slot, bool)> {
        match self.baton.peek(self.consumed) {
            Some(entry) => Some((entry, true)),
            None => Some((self.theirs.peek(self.cursor)?, self.baton.is_held())),
        }
    }

    /// The lane's next entry, unless a frame in the baton comes first.
    #[inline(always)]
    fn peek_lane(&self) -> Option<Slot> {
        // Seeing the entry shows whatever the baton was given before it.
        let entry = self.theirs.peek(self.cursor)?;
        self.baton.peek(self.consumed).is_none().then_some(entry)
    }

    #[inline(always)]
    fn count(&mut self, entries: u64, progress: &AtomicU64) {
        self.consumed += entries;
        spsc::report_consumed(progress, self.consumed);
    }

    /// The next entry, and whether it is in the baton.
    #[inline(always)]
    pub fn look(&self) -> Option<(Slot, bool)> {
        match self.baton.peek(self.consumed) {
            Some(entry) => Some((entry, true)),
            None => Some((self.peek_lane()?, false)),
        }
    }

    /// Moves past what [`Inbound::look`] gave.
    #[inline(always)]
    pub fn consume(&mut self, is_baton: bool, progress: &AtomicU64) {
        if is_baton {
            self.baton.take();
        } else {
            self.cursor = self.cursor.after(1);
        }
        self.count(1, progress);
    }

    /// The entry as a frame, if it is one.
    #[inline(always)]
    pub fn frame(&self, entry: Slot, is_baton: bool) -> Option<Received<'_>> {
        frame_at(
            entry,
            is_baton.then(|| self.baton.slot()),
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
            let Some((entry, is_baton)) = self.look() else {
                break;
            };
            // While the baton is away, any entry of the lane may have to wait for it.
            if self.baton.is_held()
                && usize::from(entry.length()) <= Slot::PAYLOAD.size
                && let count @ 1.. = self.deliver_run(from, sink)
            {
                self.cursor = self.cursor.after(count as u32);
                self.count(count as u64, progress);
                if sink.is_sated() {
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
                is_baton.then(|| self.baton.slot()),
                &self.theirs,
                self.cursor,
            )
            else {
                self.consume(is_baton, progress);
                return self.follow(entry.marker(), entry.word());
            };
            if kind == Frame::STREAM && word != 0 {
                self.timing.around(word, payload.len(), || {
                    sink.frame(from, kind, word, payload)
                });
            } else {
                sink.frame(from, kind, word, payload);
            }
            self.consume(is_baton, progress);
            if sink.is_sated() {
                break;
            }
        }
        Ok(())
    }

    /// Delivers some of the lane's short frames from the cursor on, no further than the end of the lap.
    #[inline(never)]
    fn deliver_run(&self, from: PeerId, sink: &mut impl Sink) -> usize {
        let cursor = self.cursor;
        let slots = self.theirs.rest_of_lap(cursor, BUDGET as usize);
        let frames = slots.iter().map_while(
            #[inline(always)]
            move |slot| {
                let entry = slot.peek(cursor)?;
                Landing::of(slot)
                    .payload()
                    .prefetch_at(LOOKAHEAD * Slot::SIZE);
                short_frame(entry, slot)
            },
        );
        sink.frames(from, frames)
    }

    #[cold]
    fn follow(&mut self, marker: Marker, word: u64) -> Result<(), Interruption> {
        match marker {
            Marker::WAKE_ME => Err(Interruption::WakeAsked),
            Marker::MOVE_ON => {
                // A writer alternates between widths, which also rules out a lane naming itself.
                let next = Cursor::start_of_lane(word as usize)
                    .filter(|to| to.slots() != self.cursor.slots());
                self.cursor = next.ok_or(Interruption::Garbage)?;
                Ok(())
            }
            _ => Err(Interruption::Garbage),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::baton::end_of_batons;
    use super::*;

    /// A reader meets this state when both frames are written between its looks at the two places.
    #[test]
    fn the_lane_waits_for_an_earlier_frame_in_the_baton() {
        let (file, cursor) = (
            tautline_transport::os::memory_file(end_of_batons()).unwrap(),
            Cursor::start_of_lane(0).unwrap(),
        );
        let mut writer = Baton::host(&file, 0).unwrap();
        let mut reader = Inbound {
            theirs: Mapped::new(&file).unwrap(),
            baton: Baton::guest(&file, 0).unwrap(),
            cursor,
            consumed: 0,
            timing: Timing::default(),
        };
        writer.pass(Slot::new().with_word(1), 0);
        reader.theirs.publish(cursor, Slot::new().with_word(2));
        assert!(reader.peek_lane().is_none());
        assert_eq!(reader.arrival().map(|(entry, _)| entry.word()), Some(1));
        reader.baton.take();
        assert_eq!(reader.peek_lane().map(|entry| entry.word()), Some(2));
    }
}
