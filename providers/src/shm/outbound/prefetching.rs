//! Taking cache lines over from the reader before they are written. These are only hints.

use tautline_hw::shared::DestBuf;

use super::Outbound;
use crate::shm::segment::{Cursor, LINE, Segment, takes_two_lines};
use crate::shm::spec::Slot;

/// How many slots ahead of itself the writer prefetches.
const LOOKAHEAD: u32 = 4;
/// How many bytes ahead of itself the writer of a burst prefetches, and the longest payload for
/// which that pays.
const POOL_LOOKAHEAD: usize = 1024;
const MAX_BURST_PREFETCH: usize = 4096;
/// More than this would only delay reading the message that has come.
const MAX_ANSWER_PREFETCH: usize = 1024;
/// Preparing for a longer payload would slow the reading of the last one.
const MAX_PREPARED: usize = 4096;
/// A processor drops prefetches that come faster than it can serve them.
const IDLE_PREFETCH: usize = 6 * LINE;

impl Outbound {
    /// Follows a frame of `len` bytes at this place in the FIFO.
    #[inline(always)]
    pub(super) fn expect_more_slots(
        &self,
        segment: &Segment,
        (cursor, index): (Cursor, u64),
        len: usize,
    ) {
        // In a burst, the reader has left this slot and will not be looking at it yet.
        if index >= self.burst_from {
            prefetch_slot(segment, cursor.ahead(LOOKAHEAD), len);
        }
    }

    /// Follows a payload of `len` bytes in the pool.
    #[inline(always)]
    pub(super) fn expect_more_payloads(&mut self, segment: &Segment, len: usize) {
        if len <= MAX_PREPARED {
            self.likely_next = self.free..self.end.min(self.free + len);
        }
        if len <= MAX_BURST_PREFETCH && self.index >= self.burst_from {
            self.prefetch_pool(segment, len.max(POOL_LOOKAHEAD), len);
        }
    }

    /// Starts to take over the lines that an answer like `entry` would be written to. One often
    /// follows, and they take as long to fetch as handling the entry.
    #[inline(always)]
    pub fn expect_answer(&mut self, segment: &Segment, entry: Slot, has_reply_slot: bool) {
        let len = usize::from(entry.length());
        if !has_reply_slot {
            self.burst_from = self.index + 1;
            prefetch_slot(segment, self.cursor, len);
        }
        if len > Slot::PAYLOAD.size {
            std::hint::cold_path();
            self.burst_from = self.index + 1;
            if len <= MAX_ANSWER_PREFETCH {
                self.prefetch_pool(segment, 0, len);
            }
        }
    }

    #[inline(always)]
    fn prefetch_pool(&self, segment: &Segment, ahead: usize, len: usize) {
        let start = self.free + ahead;
        if start + len <= self.end {
            DestBuf::of(&segment.pool).prefetch_range(start, len);
        }
    }

    /// Uses an idle poll to take over a few lines, so that the next payload need not wait for them. Doing
    /// the same for slots only holds up the frame that is awaited.
    #[inline(always)]
    pub fn prepare(&mut self, segment: &Segment) {
        if self.likely_next.start < self.likely_next.end {
            DestBuf::of(&segment.pool).prefetch_range(self.likely_next.start, IDLE_PREFETCH);
            self.likely_next.start += IDLE_PREFETCH;
        }
    }
}

#[inline(always)]
fn prefetch_slot(segment: &Segment, cursor: Cursor, len: usize) {
    let slot = DestBuf::of(segment.slot(cursor));
    slot.prefetch();
    if takes_two_lines(len) {
        slot.skip(LINE).prefetch();
    }
}
