//! Writing frames for one peer, and the lanes and blocks that all peers draw on.

use std::collections::VecDeque;
use std::ops::Range;

use tautline_hw::Frame;
use tautline_hw::shared::Landing;

use super::baton::Baton;
use super::segment::{Cursor, LINE, PAYLOAD_ALIGN, Segment, SlotWords, takes_two_lines};
use super::spec::limits::{BLOCK_SIZE, BLOCKS, BLOCKS_PER_PEER, MAX_PEERS, WIDE_LANES};
use super::spec::{Marker, Slot};

/// Slots kept back from frames, for one marker of each kind.
const MARKER_SLOTS: u64 = 2;
/// How many slots ahead of itself the writer prefetches.
const LOOKAHEAD: u32 = 4;
/// How many bytes ahead of itself the writer of a burst prefetches, and the longest payload for
/// which that pays.
const POOL_LOOKAHEAD: usize = 1024;
const MAX_BURST_PREFETCH: usize = 2048;
/// More than this would only delay reading the message that has come.
const MAX_ANSWER_PREFETCH: usize = 1024;
/// Preparing for a longer payload would slow the reading of the last one.
const MAX_PREPARED: usize = 4096;
/// A processor drops prefetches that come faster than it can serve them.
const IDLE_PREFETCH: usize = 6 * LINE;
const SLOTS_PER_IDLE_POLL: u64 = 4;
/// How long a burst an idle writer prepares for.
const PREPARED_SLOTS: u64 = 64;

/// The wide lanes and blocks that nobody holds.
#[derive(Debug)]
pub(super) struct Stock {
    lanes: Vec<usize>,
    /// One bit for each free block.
    blocks: u128,
    /// The blocks that some peer has had.
    used: u128,
    lane_wanted: bool,
}

impl Stock {
    pub fn new() -> Self {
        Self {
            lanes: (MAX_PEERS..MAX_PEERS + WIDE_LANES).rev().collect(),
            blocks: const { u128::MAX >> (u128::BITS as usize - BLOCKS) },
            used: 0,
            lane_wanted: false,
        }
    }

    pub fn is_low(&self) -> bool {
        (self.blocks.count_ones() as usize) < 8 * BLOCKS_PER_PEER
    }

    pub fn take_want_of_lanes(&mut self) -> bool {
        std::mem::take(&mut self.lane_wanted)
    }

    /// A peer's share shrinks with the stock, so that peers who stop reading cannot drain it.
    /// It gets blocks that it has had before, whose pages it has mapped and perhaps cached.
    fn take_block(&mut self, held: usize, familiar: &mut u128) -> Option<usize> {
        let share = (self.blocks.count_ones() as usize / 8).clamp(1, BLOCKS_PER_PEER);
        let choices = [*familiar, !self.used, u128::MAX].map(|wanted| wanted & self.blocks);
        let number = choices
            .into_iter()
            .find(|choice| held < share && *choice != 0)?
            .trailing_zeros();
        self.blocks &= !(1 << number);
        self.used |= 1 << number;
        *familiar |= 1 << number;
        Some(number as usize)
    }
}

/// Something that the reader may need until it has consumed `until` slots.
#[derive(Clone, Copy, Debug)]
struct Held {
    number: usize,
    until: u64,
}

#[derive(Debug)]
pub(super) struct Outbound {
    cursor: Cursor,
    /// Slots written in this lane, and how far that may go before looking at the reader again.
    index: u64,
    limit: u64,
    /// The unused part of the newest block, as offsets into the pool.
    free: usize,
    end: usize,
    /// The slot after the one that answers the peer's last frame.
    burst_from: u64,
    /// The slots before this one have been prefetched.
    prepared: u64,
    /// What the next payload would occupy if it were like the last, less what has been prefetched.
    likely_next: Range<usize>,
    /// Whether the last frame offered found no room.
    pub blocked: bool,
    seat: usize,
    lane: usize,
    /// Entries written in earlier lanes and in the baton.
    base: u64,
    consumed: u64,
    /// Oldest first. The newest is needed until everything has been consumed.
    blocks: VecDeque<Held>,
    familiar: u128,
    left_lane: Option<Held>,
    wake_asked_at: u64,
    written_at_review: u64,
}

impl Outbound {
    pub fn new(segment: &Segment, seat: usize) -> Self {
        let cursor = own_lane(seat);
        segment.clear(cursor);
        Self {
            cursor,
            index: 0,
            limit: u64::from(cursor.slots()) - MARKER_SLOTS,
            free: 0,
            end: 0,
            burst_from: 0,
            prepared: 0,
            likely_next: 0..0,
            blocked: false,
            seat,
            lane: seat,
            base: 0,
            consumed: 0,
            blocks: VecDeque::with_capacity(BLOCKS_PER_PEER),
            familiar: 0,
            left_lane: None,
            wake_asked_at: 0,
            written_at_review: 0,
        }
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.index < self.limit && len <= Slot::PAYLOAD.size.max(self.end - self.free)
    }

    /// Publishes a frame in the lane, if the room already secured is enough.
    #[inline(always)]
    pub fn push(&mut self, segment: &Segment, frame: Frame<'_>) -> bool {
        let (cursor, index) = (self.cursor, self.index);
        if index >= self.limit {
            return false;
        }
        let Some(entry) = self.store(segment, segment.slot(cursor), frame) else {
            return false;
        };
        segment.publish(cursor, entry);
        (self.cursor, self.index) = (cursor.after(1), index + 1);
        // In a burst, the reader has left this slot and will not be looking at it yet.
        if index >= self.burst_from {
            let ahead = Landing::of(segment.slot(cursor.ahead(LOOKAHEAD)));
            ahead.prefetch();
            if takes_two_lines(frame.payload_len()) && frame.payload_len() <= Slot::PAYLOAD.size {
                ahead.skip(LINE).prefetch();
            }
        }
        true
    }

    /// As [`Outbound::push`], in a baton that is writable.
    #[inline(always)]
    pub fn pass(&mut self, segment: &Segment, baton: &mut Baton, frame: Frame<'_>) -> bool {
        let Some(entry) = self.store(segment, baton.slot(), frame) else {
            return false;
        };
        baton.pass(entry, self.written());
        self.base += 1;
        true
    }

    /// Copies a payload to a slot, or else to the pool if there is room, and gives its entry.
    #[inline(always)]
    fn store(&mut self, segment: &Segment, slot: &SlotWords, frame: Frame<'_>) -> Option<Slot> {
        let (start, len) = (self.free, frame.payload_len());
        let entry = Slot::new()
            .with_kind(frame.kind)
            .with_length(len as u16)
            .with_word(frame.word);
        if len <= Slot::PAYLOAD.size {
            frame.copy_to(slot.room());
            return Some(entry);
        } else if len > self.end - start {
            return None;
        }
        let place = Landing::of(&segment.pool).skip(start);
        if frame.kind == Frame::STREAM && frame.word == Frame::PAST_CACHES && frame.head.is_empty()
        {
            place.copy_past_caches(frame.body);
        } else {
            frame.copy_to(place);
        }
        self.free += len.next_multiple_of(PAYLOAD_ALIGN);
        if len <= MAX_PREPARED {
            self.likely_next = self.free..self.end.min(self.free + len);
        }
        if len <= MAX_BURST_PREFETCH && self.index >= self.burst_from {
            self.prefetch_pool(segment, len.max(POOL_LOOKAHEAD), len);
        }
        Some(entry.with_place((start / PAYLOAD_ALIGN) as u32))
    }

    /// Starts to take over the lines that an answer like `entry` would be written to. One often
    /// follows, and they take as long to fetch as handling the entry.
    #[inline(always)]
    pub fn expect_answer(&mut self, segment: &Segment, entry: Slot, has_baton: bool) {
        let len = usize::from(entry.length());
        if !has_baton {
            self.burst_from = self.index + 1;
            let slot = Landing::of(segment.slot(self.cursor));
            slot.prefetch();
            if takes_two_lines(len) {
                slot.skip(LINE).prefetch();
            }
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
            Landing::of(&segment.pool).prefetch_range(start, len);
        }
    }

    /// Uses an idle poll to take over a few lines, so that the next frames need not wait for them.
    #[inline(always)]
    pub fn prepare(&mut self, segment: &Segment) {
        if self.likely_next.start < self.likely_next.end {
            Landing::of(&segment.pool).prefetch_range(self.likely_next.start, IDLE_PREFETCH);
            self.likely_next.start += IDLE_PREFETCH;
        } else if self.prepared < self.limit.min(self.index + PREPARED_SLOTS) {
            std::hint::cold_path();
            // The reader is polling the very next slot.
            let first = self.prepared.max(self.index + 1);
            self.prepared = self.limit.min(first + SLOTS_PER_IDLE_POLL);
            for index in first..self.prepared {
                let slot = segment.slot(self.cursor.ahead((index - self.index) as u32));
                Landing::of(&slot.head).prefetch();
            }
        }
    }

    fn publish(&mut self, segment: &Segment, entry: Slot) {
        segment.publish(self.cursor, entry);
        (self.cursor, self.index) = (self.cursor.after(1), self.index + 1);
    }

    #[inline(always)]
    fn written(&self) -> u64 {
        self.base + self.index
    }

    /// Whether the reader's count, if believed, frees anything.
    pub fn is_news(&self, consumed: u64) -> bool {
        consumed != self.consumed
    }

    /// Takes back what the reader has finished with. False if its count is impossible.
    pub fn reclaim(&mut self, consumed: u64, stock: &mut Stock) -> bool {
        if !(self.consumed..=self.written()).contains(&consumed) {
            return false;
        }
        self.consumed = consumed;
        // An unread baton makes the reader seem a slot further behind than it is.
        let room = u64::from(self.cursor.slots()) - MARKER_SLOTS;
        self.limit = self.limit.max(consumed.saturating_sub(self.base) + room);
        let idle = consumed == self.written();
        while let Some(block) = self
            .blocks
            .pop_front_if(|held| idle || held.until <= consumed)
        {
            stock.blocks |= 1 << block.number;
        }
        if self.blocks.is_empty() {
            (self.free, self.end) = (0, 0);
        }
        if let Some(lane) = self.left_lane.take_if(|held| held.until <= consumed) {
            stock.lanes.push(lane.number);
        }
        true
    }

    /// Secures what a payload of `len` bytes needs, as far as the stock allows.
    pub fn provide(&mut self, len: usize, segment: &Segment, stock: &mut Stock) {
        let outgrown = self.index >= u64::from(self.cursor.slots()) - MARKER_SLOTS;
        if self.lane == self.seat && outgrown {
            match stock.lanes.pop() {
                Some(wide) => self.move_to(wide, segment),
                None => stock.lane_wanted = true,
            }
        }
        if len <= Slot::PAYLOAD.size.max(self.end - self.free) {
            return;
        }
        let written = self.written();
        if let Some(newest) = self.blocks.back_mut() {
            newest.until = newest.until.min(written);
        }
        (self.free, self.end) = (0, 0);
        if let Some(number) = stock.take_block(self.blocks.len(), &mut self.familiar) {
            let until = u64::MAX;
            self.blocks.push_back(Held { number, until });
            (self.free, self.end) = (number * BLOCK_SIZE, (number + 1) * BLOCK_SIZE);
        } else if !self.awaits_reader() {
            // Other peers hold every block, and may never read.
            (self.free, self.end) = Segment::reserve(self.seat);
        }
    }

    fn move_to(&mut self, lane: usize, segment: &Segment) {
        let cursor = own_lane(lane);
        segment.clear(cursor);
        let marker = Slot::new().with_marker(Marker::MOVE_ON);
        self.publish(segment, marker.with_word(lane as u64));
        (self.base, self.index) = (self.written(), 0);
        (self.burst_from, self.prepared) = (0, 0);
        (self.lane, self.cursor) = (lane, cursor);
        self.limit = u64::from(cursor.slots()) - MARKER_SLOTS;
    }

    /// Goes back to the narrow lane if nothing was written since the last call. True if it did.
    pub fn leave_idle_lane(&mut self, segment: &Segment) -> bool {
        let written = self.written();
        let idle = std::mem::replace(&mut self.written_at_review, written) == written;
        let leaves = idle && self.lane != self.seat && self.consumed == written;
        if leaves {
            let (number, until) = (self.lane, written + 1);
            self.left_lane = Some(Held { number, until });
            self.move_to(self.seat, segment);
        }
        leaves
    }

    /// Whether the reader has yet to consume something, and so could make room by doing that.
    pub fn awaits_reader(&self) -> bool {
        self.consumed < self.written()
    }

    /// Asks the reader for a wake-up when it gets this far. True if that wrote a slot.
    pub fn ask_for_wake(&mut self, segment: &Segment) -> bool {
        let asks = self.wake_asked_at <= self.consumed && self.index <= self.limit;
        if asks {
            self.publish(segment, Slot::new().with_marker(Marker::WAKE_ME));
            self.wake_asked_at = self.written();
        }
        asks
    }

    /// Returns everything, once the reader has stopped for good.
    pub fn return_to(&mut self, stock: &mut Stock) {
        self.blocks
            .drain(..)
            .for_each(|held| stock.blocks |= 1 << held.number);
        stock.used &= !self.familiar;
        stock
            .lanes
            .extend(self.left_lane.take().map(|held| held.number));
        stock
            .lanes
            .extend((self.lane != self.seat).then_some(self.lane));
    }
}

fn own_lane(number: usize) -> Cursor {
    Cursor::start_of_lane(number).expect("seats and the stock hold only lanes that exist")
}
