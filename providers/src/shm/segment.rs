//! The layout of an endpoint's memory file. Its size is fixed, and pages appear as they are used.

use std::io;
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use tautline_hw::ring::spsc;
use tautline_hw::shared::{Atomics, DestBuf, Mapped};

use super::spec::limits::{
    BLOCK_SIZE, BLOCKS, BLOCKS_PER_PEER, FIFOS_WITH_BLOCKS, MAX_FRAME, MAX_MRS, MAX_PEERS,
    MAX_STREAM_FRAME, NARROW_SLOTS, WIDE_FIFOS, WIDE_SLOTS,
};
use super::spec::{Fifo, Grant, Slot};

const WORD: usize = size_of::<u64>();
pub(super) const LARGEST_PAGE: usize = 64 << 10;
const NARROW_TOTAL: usize = MAX_PEERS * NARROW_SLOTS;
/// The number of slots, rounded up to a power of two.
const LAP: u32 = (NARROW_TOTAL + WIDE_FIFOS * WIDE_SLOTS).next_power_of_two() as u32;

/// The common blocks, and then the private ones.
const ALL_BLOCKS: usize = BLOCKS + FIFOS_WITH_BLOCKS * BLOCKS_PER_PEER;

/// Payloads start on a pair of cache lines, so that writing one does not disturb reading another.
pub(super) const PAYLOAD_ALIGN: usize = 2 * LINE;
pub(super) const LINE: usize = 64;
pub(super) const BELL_BITS: usize = u64::BITS as usize;

/// A word with two cache lines to itself, since processors fetch lines in pairs.
#[derive(Debug)]
#[repr(C, align(128))]
pub(super) struct Apart(AtomicU64);

impl Deref for Apart {
    type Target = AtomicU64;

    #[inline(always)]
    fn deref(&self) -> &AtomicU64 {
        &self.0
    }
}

#[derive(Debug)]
#[repr(C, align(128))]
pub(super) struct SlotWords {
    pub head: [AtomicU64; Slot::PAYLOAD.offset / WORD],
    pub payload: [AtomicU64; Slot::PAYLOAD.size / WORD],
}

const _: () = assert!(size_of::<SlotWords>() == Slot::SIZE);

// SAFETY: every field is made of atomics.
unsafe impl Atomics for SlotWords {}

/// Whether a payload of `len` bytes goes in a slot, and runs on into its second cache line.
#[inline(always)]
pub(super) fn takes_two_lines(len: usize) -> bool {
    (LINE - Slot::PAYLOAD.offset + 1..=Slot::PAYLOAD.size).contains(&len)
}

impl SlotWords {
    #[inline(always)]
    pub fn room(&self) -> DestBuf<'_> {
        DestBuf::of(&self.payload)
    }

    /// Its entry of the cursor's lap, once that has been published.
    #[inline(always)]
    pub fn peek(&self, cursor: Cursor) -> Option<Slot> {
        spsc::peek::<Fifo, _, _>(&self.head, cursor.at.into(), LAP)
    }

    /// Readies the slot for its first lap.
    pub fn clear(&self) {
        self.head[0].store(0, Relaxed);
    }
}

/// Peers write `asleep` and `bell`, where garbage costs at most a wake-up, and their private blocks.
#[derive(Debug)]
#[repr(C, align(4096))]
pub(super) struct Segment {
    pub asleep: Apart,
    /// One bit for each class of peer indexes whose cold FIFO has news.
    pub bell: Apart,
    _gap: [Apart; LARGEST_PAGE / size_of::<Apart>() - 2],
    slots: [SlotWords; LAP as usize],
    /// The blocks, then each peer's reserve.
    pub pool: [AtomicU64; (ALL_BLOCKS * BLOCK_SIZE + MAX_PEERS * MAX_STREAM_FRAME) / WORD],
    pub grants: [[AtomicU64; Grant::SIZE / WORD]; MAX_MRS],
    cold: [AtomicU64; MAX_PEERS],
    consumed: [Apart; MAX_PEERS],
    partners: [AtomicU64; MAX_PEERS],
}

// SAFETY: every field is made of atomics.
unsafe impl Atomics for Segment {}

impl Segment {
    /// Maps a peer's segment. What it writes for its other peers is safe from this process's bugs.
    pub fn of_peer(file: impl AsFd) -> io::Result<Mapped<Self>> {
        let theirs = Mapped::<Self>::new(file)?;
        // SAFETY: past the gap, a peer stores only through `PrivateBlocks`.
        unsafe { theirs.set_writable(LARGEST_PAGE..size_of::<Self>(), false) }?;
        Ok(theirs)
    }

    #[inline(always)]
    pub fn slot(&self, cursor: Cursor) -> &SlotWords {
        &self.slots[(cursor.at % LAP) as usize]
    }

    /// Up to `most` slots from the cursor on, without wrapping.
    #[inline(always)]
    pub fn rest_of_lap(&self, cursor: Cursor, most: usize) -> &[SlotWords] {
        let left = cursor.slots() - (cursor.at & cursor.mask);
        &self.slots[(cursor.at % LAP) as usize..][..most.min(left as usize)]
    }

    /// The entry at the cursor, once it has been published.
    #[inline(always)]
    pub fn peek(&self, cursor: Cursor) -> Option<Slot> {
        self.slot(cursor).peek(cursor)
    }

    #[inline(always)]
    pub fn publish(&self, cursor: Cursor, entry: Slot) {
        spsc::publish::<Fifo, _, _>(&self.slot(cursor).head, entry, cursor.at.into(), LAP);
    }

    /// The start and end in the pool of a peer's own room for one frame.
    pub fn reserve(peer_index: usize) -> (usize, usize) {
        const { assert!(MAX_FRAME <= MAX_STREAM_FRAME) };
        let start = ALL_BLOCKS * BLOCK_SIZE + peer_index * MAX_STREAM_FRAME;
        (start, start + MAX_STREAM_FRAME)
    }

    /// How many slots the owner has read from the peer with this index.
    #[inline(always)]
    pub fn consumed(&self, peer_index: usize) -> &AtomicU64 {
        &self.consumed[peer_index % MAX_PEERS]
    }

    /// The epoch of the peer with this index that [`Segment::consumed`] counts for, or 0.
    #[inline(always)]
    pub fn partner(&self, peer_index: usize) -> &AtomicU64 {
        &self.partners[peer_index % MAX_PEERS]
    }

    #[inline(always)]
    pub fn is_cold(&self, peer_index: usize) -> bool {
        self.cold[peer_index % MAX_PEERS].load(Relaxed) != 0
    }

    pub fn set_cold(&self, peer_index: usize, cold: bool) {
        // Writers read this line on every send, so leave it alone if nothing changes.
        if self.is_cold(peer_index) != cold {
            self.cold[peer_index % MAX_PEERS].store(cold.into(), Relaxed);
        }
    }

    #[inline]
    pub fn ring(&self, peer_index: usize) {
        self.bell.fetch_or(1 << (peer_index % BELL_BITS), Release);
    }

    /// Readies a FIFO for its first lap. Publishing the way into it orders these stores.
    pub fn clear(&self, fifo: Cursor) {
        for step in 0..fifo.slots() {
            self.slot(fifo.ahead(step)).clear();
        }
    }
}

/// A place in a FIFO. Each FIFO starts at a multiple of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cursor {
    /// The slot's number in the segment, plus `LAP` on every other lap. So all FIFOs are stamped as
    /// parts of one ring, and no more than a mask stands between a cursor and its slot.
    at: u32,
    mask: u32,
}

impl Cursor {
    /// FIFOs are numbered as peer indexes are, and the wide ones follow.
    pub fn start_of_fifo(number: usize) -> Option<Self> {
        const { assert!(NARROW_SLOTS.is_power_of_two() && WIDE_SLOTS.is_power_of_two()) };
        const { assert!(NARROW_TOTAL.is_multiple_of(WIDE_SLOTS)) };
        let (first, slots) = match number.checked_sub(MAX_PEERS) {
            None => (number * NARROW_SLOTS, NARROW_SLOTS),
            Some(wide) if wide < WIDE_FIFOS => (NARROW_TOTAL + wide * WIDE_SLOTS, WIDE_SLOTS),
            Some(_) => return None,
        };
        Some(Self {
            at: first as u32,
            mask: slots as u32 - 1,
        })
    }

    #[inline(always)]
    pub fn slots(self) -> u32 {
        self.mask + 1
    }

    /// The numbers of the blocks that go with this FIFO. Most have none.
    pub fn private_blocks(self) -> Range<usize> {
        let wide = ((self.at % LAP) as usize).checked_sub(NARROW_TOTAL);
        match wide.map(|slot| slot / WIDE_SLOTS) {
            Some(wide @ ..FIFOS_WITH_BLOCKS) => {
                BLOCKS + wide * BLOCKS_PER_PEER..BLOCKS + (wide + 1) * BLOCKS_PER_PEER
            }
            _ => 0..0,
        }
    }

    /// `steps` must be at least one, and no more than is left of the lap.
    #[inline(always)]
    pub fn after(self, steps: u32) -> Self {
        let mut at = self.at + steps;
        if at & self.mask == 0 {
            std::hint::cold_path();
            at = (at - self.slots()) ^ LAP;
        }
        Self { at, ..self }
    }

    /// A later slot, without regard to the lap.
    #[inline(always)]
    pub fn ahead(self, steps: u32) -> Self {
        let at = self.at & !self.mask | (self.at + steps) & self.mask;
        Self { at, ..self }
    }
}
