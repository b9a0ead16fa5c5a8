//! Writing frames for one peer.

mod prefetching;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use tautline_hw::shared::DestBuf;
use tautline_transport::Frame;

use super::chooser::{Chooser, Method, Runs};
use super::free_list::FreeList;
use super::reply_slot::ReplySlot;
use super::segment::{Cursor, PAYLOAD_ALIGN, Segment, SlotWords};
use super::spec::limits::{BLOCK_SIZE, BLOCKS, BLOCKS_PER_PEER, MIN_COLD_PAYLOAD};
use super::spec::{Marker, Slot};

/// Slots kept back from frames, for one marker of each kind.
const MARKER_SLOTS: u64 = 2;

/// Something that the reader may need until it has consumed `until` slots.
#[derive(Clone, Copy, Debug)]
struct InUse {
    number: usize,
    until: u64,
}

#[derive(Debug)]
pub(super) struct Outbound {
    cursor: Cursor,
    /// Slots written in this FIFO, and how far that may go before looking at the reader again.
    index: u64,
    limit: u64,
    /// The unused part of the newest block, as offsets into the pool.
    free: usize,
    end: usize,
    /// The slot after the one that answers the peer's last frame.
    burst_from: u64,
    /// What the next payload would occupy if it were like the last, less what has been prefetched.
    likely_next: Range<usize>,
    /// Whether the last frame offered found no room.
    pub blocked: bool,
    /// For the streams that go unasked, by how long they take to write.
    pub chooser: Box<Chooser>,
    runs: Box<Runs>,
    pub is_in_stream: bool,
    peer_index: usize,
    fifo: usize,
    /// Entries written in earlier FIFOs and in the reply slot.
    base: u64,
    consumed: u64,
    /// Oldest first. The newest is needed until everything has been consumed.
    blocks: VecDeque<InUse>,
    familiar: u128,
    left_fifo: Option<InUse>,
    wake_asked_at: u64,
    /// The latest run of markers, as counts of entries.
    markers: Range<u64>,
    written_at_review: u64,
}

impl Outbound {
    pub fn new(segment: &Segment, peer_index: usize) -> Self {
        let cursor = own_fifo(peer_index);
        segment.clear(cursor);
        Self {
            cursor,
            index: 0,
            limit: u64::from(cursor.slots()) - MARKER_SLOTS,
            free: 0,
            end: 0,
            burst_from: 0,
            likely_next: 0..0,
            blocked: false,
            runs: Box::default(),
            is_in_stream: false,
            chooser: Box::new(Chooser::of_frames()),
            peer_index,
            fifo: peer_index,
            base: 0,
            consumed: 0,
            blocks: VecDeque::with_capacity(BLOCKS_PER_PEER),
            familiar: 0,
            left_fifo: None,
            wake_asked_at: 0,
            markers: 0..0,
            written_at_review: 0,
        }
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.index < self.limit && len <= Slot::PAYLOAD.size.max(self.end - self.free)
    }

    /// What the pool could take before the reader frees anything.
    pub fn spare_bytes(&self, free_list: &FreeList) -> usize {
        let blocks = self.cursor.private_blocks().len().max(free_list.share());
        blocks.saturating_sub(self.blocks.len()) * BLOCK_SIZE + self.end - self.free
    }

    /// Publishes a frame in the FIFO, if the room already secured is enough.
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
        self.expect_more_slots(segment, (cursor, index), frame.payload_len());
        true
    }

    /// As [`Outbound::push`], in a reply slot that is writable.
    #[inline(always)]
    pub fn pass(
        &mut self,
        segment: &Segment,
        reply_slot: &mut ReplySlot,
        frame: Frame<'_>,
    ) -> bool {
        let Some(entry) = self.store(segment, reply_slot.slot(), frame) else {
            return false;
        };
        reply_slot.pass(entry, self.written());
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
        let place = DestBuf::of(&segment.pool).skip(start);
        let is_cold = if frame.kind == Frame::STREAM && frame.word != 0 {
            Frame::hint(frame.word).0 == Method::ColdFrames.hint()
        } else {
            len >= MIN_COLD_PAYLOAD && {
                self.runs.wrote(len, Instant::now);
                self.runs.method == Method::ColdFrames
            }
        };
        self.free += len.next_multiple_of(PAYLOAD_ALIGN);
        if !frame.head.is_empty() {
            place.copy_from(frame.head.into());
        }
        let body = place.skip(frame.head.len());
        if is_cold {
            body.copy_past_caches(frame.body);
        } else if !(self.is_in_private_burst() && body.replace_lines(frame.body)) {
            body.copy_from(frame.body);
            self.expect_more_payloads(segment, len);
        }
        Some(entry.with_place((start / PAYLOAD_ALIGN) as u32))
    }

    fn publish_marker(&mut self, segment: &Segment, entry: Slot) {
        self.markers = self.end_of_frames()..self.written() + 1;
        segment.publish(self.cursor, entry);
        (self.cursor, self.index) = (self.cursor.after(1), self.index + 1);
    }

    #[inline(always)]
    fn written(&self) -> u64 {
        self.base + self.index
    }

    /// How many entries there are up to the last frame.
    pub fn end_of_frames(&self) -> u64 {
        match self.written() {
            written if written == self.markers.end => self.markers.start,
            written => written,
        }
    }

    /// Whether the reader's count, if believed, frees anything.
    pub fn is_news(&self, consumed: u64) -> bool {
        consumed != self.consumed
    }

    /// Takes back what the reader has finished with. False if its count is impossible.
    pub fn reclaim(&mut self, consumed: u64, free_list: &mut FreeList) -> bool {
        if !(self.consumed..=self.written()).contains(&consumed) {
            return false;
        }
        self.consumed = consumed;
        // An unread reply slot makes the reader seem a slot further behind than it is.
        let room = u64::from(self.cursor.slots()) - MARKER_SLOTS;
        self.limit = self.limit.max(consumed.saturating_sub(self.base) + room);
        let idle = consumed == self.written();
        while let Some(block) = self
            .blocks
            .pop_front_if(|in_use| idle || in_use.until <= consumed)
        {
            free_list.return_block(block.number);
        }
        if self.blocks.is_empty() {
            (self.free, self.end) = (0, 0);
        }
        if let Some(fifo) = self.left_fifo.take_if(|in_use| in_use.until <= consumed) {
            free_list.return_fifo(fifo.number);
        }
        true
    }

    /// Secures what a payload of `len` bytes needs, as far as the free list allows.
    pub fn provide(&mut self, len: usize, segment: &Segment, free_list: &mut FreeList) {
        let fits = len <= Slot::PAYLOAD.size.max(self.end - self.free);
        let outgrown = self.index >= u64::from(self.cursor.slots()) - MARKER_SLOTS
            || (!fits && self.blocks.len() > 1);
        if self.fifo == self.peer_index
            && outgrown
            && let Some(wide) = free_list.take_fifo()
        {
            self.move_to(wide, segment);
        }
        if fits {
            return;
        }
        let written = self.written();
        if let Some(newest) = self.blocks.back_mut() {
            newest.until = newest.until.min(written);
        }
        (self.free, self.end) = (0, 0);
        if let Some(number) = self.take_block(free_list) {
            let until = u64::MAX;
            self.blocks.push_back(InUse { number, until });
            (self.free, self.end) = (number * BLOCK_SIZE, (number + 1) * BLOCK_SIZE);
        } else if !self.awaits_reader() {
            // Other peers hold every block, and may never read.
            (self.free, self.end) = Segment::reserve(self.peer_index);
        }
    }

    fn take_block(&mut self, free_list: &mut FreeList) -> Option<usize> {
        let (mut private, held) = (self.cursor.private_blocks(), self.blocks.len());
        match held < private.len() {
            true => private.find(|number| self.blocks.iter().all(|it| it.number != *number)),
            false => free_list.take_block(held, &mut self.familiar),
        }
    }

    /// Whether the next payload is one of a burst, and goes in a private block.
    #[inline(always)]
    fn is_in_private_burst(&self) -> bool {
        self.index >= self.burst_from && self.free > BLOCKS * BLOCK_SIZE
    }

    fn move_to(&mut self, fifo: usize, segment: &Segment) {
        let cursor = own_fifo(fifo);
        segment.clear(cursor);
        let marker = Slot::new().with_marker(Marker::MOVE_ON);
        self.publish_marker(segment, marker.with_word(fifo as u64));
        (self.base, self.index) = (self.written(), 0);
        self.burst_from = 0;
        (self.fifo, self.cursor) = (fifo, cursor);
        self.limit = u64::from(cursor.slots()) - MARKER_SLOTS;
    }

    /// Goes back to the narrow FIFO if nothing was written since the last call. True if it did.
    pub fn leave_idle_fifo(&mut self, segment: &Segment) -> bool {
        let written = self.written();
        let idle = std::mem::replace(&mut self.written_at_review, written) == written;
        let leaves = idle && self.fifo != self.peer_index && self.consumed == written;
        if leaves {
            let (number, until) = (self.fifo, written + 1);
            self.left_fifo = Some(InUse { number, until });
            self.move_to(self.peer_index, segment);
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
            self.publish_marker(segment, Slot::new().with_marker(Marker::WAKE_ME));
            self.wake_asked_at = self.written();
        }
        asks
    }

    /// Returns everything, once the reader has stopped for good.
    pub fn return_to(&mut self, free_list: &mut FreeList) {
        for in_use in self.blocks.drain(..) {
            free_list.return_block(in_use.number);
        }
        free_list.forget(self.familiar);
        let left = self.left_fifo.take().map(|in_use| in_use.number);
        for fifo in left
            .into_iter()
            .chain((self.fifo != self.peer_index).then_some(self.fifo))
        {
            free_list.return_fifo(fifo);
        }
    }
}

fn own_fifo(number: usize) -> Cursor {
    Cursor::start_of_fifo(number)
        .expect("peer indexes and the free list hold only FIFOs that exist")
}
