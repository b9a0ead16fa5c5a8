//! Reading one peer's frames out of its segment.

use std::sync::atomic::AtomicU64;

use tautline_hw::shared::Landing;
use tautline_hw::{PeerId, Sink, lane};

use super::segment::{Cursor, Segment};
use super::spec::{Marker, Slot};

/// Slots read from one peer before the others get their turn.
const BUDGET: u64 = 64;

/// How many slots ahead of itself the reader of a run prefetches.
const LOOKAHEAD: u32 = 6;

/// Why reading stopped, where the link has to act.
pub(super) enum Interruption {
    WakeAsked,
    Garbage,
}

#[derive(Debug)]
pub(super) struct Inbound {
    pub cursor: Cursor,
    /// Slots read, in this lane and earlier ones.
    pub consumed: u64,
}

impl Inbound {
    /// Delivers `entry`, which is at the cursor, and what has been published after it.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        entry: Slot,
        from: PeerId,
        theirs: &Segment,
        progress: &AtomicU64,
        sink: &mut impl Sink,
    ) -> Result<(), Interruption> {
        // One short message that someone waits for is spared the loop.
        let payload = Landing::of(&theirs.slot(self.cursor).payload);
        if entry.marker() == Marker::FRAME
            && let Some(inline) = payload.range(0, entry.length().into())
        {
            (self.cursor, self.consumed) = (self.cursor.next(), self.consumed + 1);
            sink.frame(from, entry.kind(), entry.word(), inline.payload());
            if sink.is_sated() {
                lane::report_consumed(progress, self.consumed);
                return Ok(());
            }
        }
        self.deliver_run(from, theirs, progress, sink)
    }

    #[inline(never)]
    fn deliver_run(
        &mut self,
        from: PeerId,
        theirs: &Segment,
        progress: &AtomicU64,
        sink: &mut impl Sink,
    ) -> Result<(), Interruption> {
        let end = self.consumed + BUDGET;
        while self.consumed != end
            && let cursor = self.cursor
            && let Some(entry) = theirs.peek(cursor)
        {
            let len = usize::from(entry.length());
            (self.cursor, self.consumed) = (cursor.next(), self.consumed + 1);
            if entry.marker() != Marker::FRAME {
                return self.follow(entry.marker(), entry.word(), progress);
            } else if let Some(inline) = Landing::of(&theirs.slot(cursor).payload).range(0, len) {
                Landing::of(&theirs.slot(cursor.ahead(LOOKAHEAD)).head)
                    .payload()
                    .prefetch();
                sink.frame(from, entry.kind(), entry.word(), inline.payload());
            } else {
                let pooled = Landing::of(&theirs.pool).range(entry.place() as usize, len);
                let pooled = pooled.ok_or(Interruption::Garbage)?;
                sink.frame(from, entry.kind(), entry.word(), pooled.payload());
                // The writer may be waiting for the block.
                lane::report_consumed(progress, self.consumed);
            }
            if sink.is_sated() {
                break;
            }
        }
        lane::report_consumed(progress, self.consumed);
        Ok(())
    }

    #[cold]
    fn follow(
        &mut self,
        marker: Marker,
        word: u64,
        progress: &AtomicU64,
    ) -> Result<(), Interruption> {
        lane::report_consumed(progress, self.consumed);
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
