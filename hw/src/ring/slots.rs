//! A ring's memory, and one end's place in it. Every access to a ring is in this file.

use std::marker::PhantomData;
use std::num::NonZeroU32;

use zerocopy::{FromZeros, IntoBytes};

use super::{Doorbell, Ownership, RingLayout, Stamp, Stamping};
use crate::Field;
use crate::shared::{DestBuf, SourceBuf};

/// The bytes that one load or store moves.
pub(super) const WORD: usize = 8;

/// Where a ring lies, as the driver or the vendor's library reports it.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The first slot, reserved or not.
    pub start: *mut u8,
    /// The number of slots, with the reserved ones.
    pub slots: u32,
    /// The bytes from one slot to the next.
    pub stride: usize,
}

impl Memory {
    fn check<R: RingLayout>(self) -> Result<(), String> {
        let (shape, size) = (R::SHAPE, size_of::<R::Entry>());
        let exact = shape.variable_slot.or(shape.write_only.then_some(size));
        let least = u64::from(shape.reserved) + u64::from(shape.spare) + 1;
        let usable = self.slots.saturating_sub(shape.reserved);
        if self.start.is_null() || !self.start.addr().is_multiple_of(WORD) {
            return Err(format!(
                "its address {:p} is null or not a multiple of {WORD}",
                self.start
            ));
        }
        if self.stride < size || !self.stride.is_multiple_of(WORD) {
            return Err(format!(
                "a slot must be a multiple of {WORD} bytes and hold {size}"
            ));
        }
        if let Some(exact) = exact.filter(|exact| *exact != self.stride) {
            return Err(format!("its spec needs slots of {exact} bytes"));
        }
        if u64::from(self.slots) < least {
            return Err(format!("it needs at least {least} slots"));
        }
        if self
            .stride
            .checked_mul(self.slots as usize)
            .is_none_or(|len| len > isize::MAX as usize)
        {
            return Err("it is larger than the address space".into());
        }
        match R::OWNERSHIP {
            Ownership::Index if !self.slots.is_power_of_two() => {
                Err("shared indices need a power of two of slots".into())
            }
            Ownership::Stamp(Stamp {
                values: values @ Stamping::Sequence { first, .. },
                ..
            }) if values.at(usable.into(), usable) == first => {
                Err("each lap would repeat the sequence numbers of the one before".into())
            }
            _ => Ok(()),
        }
    }
}

/// A checked ring and a cursor, which is always on a slot that is not reserved.
#[derive(Debug)]
pub(super) struct Slots<R> {
    start: *mut u8,
    /// The ring's length in bytes.
    end: usize,
    stride: usize,
    /// The slots that are not reserved.
    usable: NonZeroU32,
    /// The cursor, in bytes.
    offset: usize,
    /// The slots that the cursor has passed.
    count: u64,
    /// The stamp that belongs in the slot at the cursor.
    stamp: u64,
    layout: PhantomData<fn() -> R>,
}

// SAFETY: the memory belongs to no thread, and `new`'s caller gives this end to one owner.
unsafe impl<R> Send for Slots<R> {}

impl<R: RingLayout> Slots<R> {
    /// # Safety
    ///
    /// `memory` must stay valid for this end's accesses, with no reference to it in use.
    pub unsafe fn new(memory: Memory) -> Result<Self, BadMemory> {
        const { assert!(size_of::<R::Entry>() > 0 && size_of::<R::Entry>().is_multiple_of(WORD)) };
        memory
            .check::<R>()
            .map_err(|cause| BadMemory::new(memory, cause))?;
        let usable = memory.slots - R::SHAPE.reserved;
        Ok(Self {
            start: memory.start,
            end: memory.slots as usize * memory.stride,
            stride: memory.stride,
            usable: NonZeroU32::new(usable).expect("`check` leaves a slot"),
            offset: R::SHAPE.reserved as usize * memory.stride,
            count: 0,
            stamp: match R::OWNERSHIP {
                Ownership::Stamp(stamp) => stamp.values.at(0, usable),
                _ => 0,
            },
            layout: PhantomData,
        })
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn usable(&self) -> u32 {
        self.usable.get()
    }

    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.offset
    }

    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.count
    }

    #[inline(always)]
    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    /// A constant wherever the spec fixes it.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        match R::SHAPE.variable_slot {
            Some(slot) => slot,
            None if R::SHAPE.write_only => size_of::<R::Entry>(),
            None => self.stride,
        }
    }

    /// The offset of the first slot that is not reserved.
    #[inline(always)]
    fn first(&self) -> usize {
        R::SHAPE.reserved as usize * self.stride()
    }

    /// Moves the cursor on by `slots`, at most a lap. A ring with a stamp moves one slot at a time.
    #[inline(always)]
    pub fn advance(&mut self, slots: u32) {
        self.count += u64::from(slots);
        self.offset += slots.min(self.usable()) as usize * self.stride();
        let new_lap = self.offset >= self.end;
        if new_lap {
            self.offset -= self.end - self.first();
        }
        if let Ownership::Stamp(stamp) = R::OWNERSHIP {
            self.stamp = stamp.values.next(self.stamp, new_lap);
        }
    }

    /// How many slots the cursor is ahead of the slot at `offset`, if there is such a slot.
    pub fn ahead_of(&self, offset: usize) -> Option<u32> {
        let lap = self.end - self.first();
        let is_slot =
            (self.first()..self.end).contains(&offset) && offset.is_multiple_of(self.stride());
        is_slot.then(|| ((self.offset + lap - offset) % lap / self.stride()) as u32)
    }

    /// The doorbell's value for the cursor.
    #[inline(always)]
    pub fn doorbell(&self) -> R::Register
    where
        R: Doorbell,
    {
        let value = R::OFFSET_UNIT.map_or(self.count, |unit| (self.offset / unit) as u64);
        let mut register = R::Register::new_zeroed();
        R::FIELD.set(register.as_mut_bytes(), value);
        register
    }

    /// The address of word `index` of the entry at the cursor.
    #[inline(always)]
    fn word(&self, index: usize) -> *mut u64 {
        let size = size_of::<R::Entry>();
        assert!(index < size / WORD);
        let inset = if R::SHAPE.entry_at_end {
            self.stride() - size
        } else {
            0
        };
        self.start
            .wrapping_add(self.offset + inset + index * WORD)
            .cast()
    }

    /// Loads the words of the entry at the cursor that `wanted` picks, and leaves the others zero.
    #[inline(always)]
    pub fn load(&self, wanted: impl Fn(usize) -> bool) -> R::Entry {
        let mut entry = R::Entry::new_zeroed();
        for (index, word) in entry
            .as_mut_bytes()
            .as_chunks_mut()
            .0
            .iter_mut()
            .enumerate()
        {
            if wanted(index) {
                // SAFETY: `check` made each word of a slot's entry aligned and part of the ring.
                *word = unsafe { self.word(index).read_volatile() }.to_ne_bytes();
            }
        }
        entry
    }

    /// Stores the words of `entry` that `wanted` picks at the cursor, in ascending order.
    #[inline(always)]
    pub fn store(&mut self, entry: &R::Entry, wanted: impl Fn(usize) -> bool) {
        for (index, word) in entry.as_bytes().as_chunks().0.iter().enumerate() {
            if wanted(index) {
                // SAFETY: as in `load`.
                unsafe { self.word(index).write_volatile(u64::from_ne_bytes(*word)) };
            }
        }
    }

    /// The slot at the cursor or, if entries vary in length, everything from there to the ring's end.
    #[inline(always)]
    pub fn view(&self) -> SourceBuf<'_> {
        let len = if R::SHAPE.variable_slot.is_some() {
            self.end - self.offset
        } else {
            self.stride()
        };
        // SAFETY: the range is in the ring, which outlives the borrow of `self`.
        unsafe { SourceBuf::from_raw(self.start.wrapping_add(self.offset), len) }
    }

    /// Moves the cursor on by `slots`, and returns the ring from where it was and from its start.
    #[inline(always)]
    pub fn claim(&mut self, slots: u32) -> [DestBuf<'_>; 2] {
        let starts = [self.offset, self.first()];
        self.advance(slots);
        // SAFETY: both ranges are in the ring, which outlives the borrow of `self`.
        starts.map(|at| unsafe { DestBuf::from_raw(self.start.wrapping_add(at), self.end - at) })
    }

    /// Zeroes the slot at the cursor.
    #[inline(always)]
    pub fn zero(&mut self) {
        for at in (self.offset..self.offset + self.stride()).step_by(WORD) {
            // SAFETY: the slot is in the ring, and `check` made its words aligned.
            unsafe { self.start.add(at).cast::<u64>().write_volatile(0) };
        }
    }

    /// Copies `parts` end to end from the cursor, wrapping at the ring's end.
    #[inline(always)]
    pub fn copy<const N: usize>(&mut self, parts: [&[u8]; N]) {
        let len = total_len(parts);
        // One slot never wraps. Where the first test is constant, the parts can stay in registers.
        if len > self.stride() && len > self.end - self.offset {
            return self.copy_across_end(&parts);
        }
        let mut at = self.offset;
        for part in parts {
            // SAFETY: all the parts end inside the ring, to which no reference such as `part` exists.
            unsafe {
                self.start
                    .add(at)
                    .copy_from_nonoverlapping(part.as_ptr(), part.len())
            };
            at += part.len();
        }
    }

    #[cold]
    fn copy_across_end(&mut self, parts: &[&[u8]]) {
        let mut at = self.offset;
        for mut rest in parts.iter().copied() {
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.len().min(self.end - at));
                // SAFETY: as in `copy`, for this piece.
                unsafe {
                    self.start
                        .add(at)
                        .copy_from_nonoverlapping(piece.as_ptr(), piece.len())
                };
                at = self.wrapped(at + piece.len());
            }
        }
    }

    /// `offset`, or the first slot's if that is the ring's end.
    #[inline(always)]
    fn wrapped(&self, offset: usize) -> usize {
        if offset == self.end {
            self.first()
        } else {
            offset
        }
    }

    /// As [`stream`](Self::stream), for an entry that fills a slot and a body that may be changing.
    ///
    /// # Safety
    ///
    /// As [`stream`](Self::stream).
    #[inline(always)]
    pub unsafe fn stream_slots(
        &mut self,
        alias: *mut u8,
        entry: &R::Entry,
        mut body: SourceBuf<'_>,
    ) {
        const {
            let fills = matches!(R::SHAPE.variable_slot, Some(len) if len == size_of::<R::Entry>());
            assert!(fills && R::SHAPE.write_only);
        }
        let store = |base: *mut u8, at: usize, slot: &R::Entry| {
            for (index, word) in slot.as_bytes().as_chunks().0.iter().enumerate() {
                // SAFETY: a slot of the ring starts at `at`, and both bases map the ring.
                unsafe {
                    let to = base.add(at + index * WORD).cast::<u64>();
                    to.write_volatile(u64::from_ne_bytes(*word));
                }
            }
        };
        let (mut at, stride) = (self.offset, self.stride());
        store(alias, at, entry);
        while !body.is_empty() {
            at += stride;
            if at == self.end {
                at = self.first();
            }
            let run = body.take((body.len() / stride * stride).min(self.end - at));
            if stride.is_multiple_of(32)
                && !run.is_empty()
                // SAFETY: the run is whole slots, and ends inside the ring.
                && unsafe { super::wide::copy(self.start.add(at), run) }
            {
                at += run.len() - stride;
                body = body.skip(run.len());
                continue;
            }
            let mut slot = R::Entry::new_zeroed();
            let bytes = slot.as_mut_bytes();
            if let Some(whole) = body.range(0, stride) {
                // Copies of up to two words are inline; longer ones are calls.
                for (index, pair) in bytes.chunks_mut(2 * WORD).enumerate() {
                    DestBuf::from(pair).copy_from(whole.skip(index * 2 * WORD));
                }
            } else {
                DestBuf::from(bytes).copy_from(body);
            }
            store(self.start, at, &slot);
            body = body.skip(stride);
        }
    }

    /// Writes `parts` end to end from the cursor as write-combining memory needs it: in ascending
    /// words, each once, with zeros to the end of the last slot.
    ///
    /// # Safety
    ///
    /// The first slot is written at the same offset from `alias`, which must be valid as `start` is.
    #[inline(always)]
    pub unsafe fn stream<const N: usize>(&mut self, alias: *mut u8, parts: [&[u8]; N]) {
        let (mut at, mut written) = (self.offset, 0);
        // Returns whether the word completed a slot.
        let mut store = |word: [u8; WORD]| {
            let base = if written < self.stride() {
                alias
            } else {
                self.start
            };
            // SAFETY: `at` is a multiple of `WORD` inside the ring, and both bases map the ring.
            unsafe {
                base.add(at)
                    .cast::<u64>()
                    .write_volatile(u64::from_ne_bytes(word))
            };
            at = self.wrapped(at + WORD);
            written += WORD;
            written.is_multiple_of(self.stride())
        };

        let (mut carry, mut held, mut slot_done) = ([0; WORD], 0, true);
        for mut part in parts {
            if held > 0 {
                let head;
                (head, part) = part.split_at(part.len().min(WORD - held));
                carry[held..][..head.len()].copy_from_slice(head);
                held += head.len();
                if held < WORD {
                    continue;
                }
                slot_done = store(std::mem::take(&mut carry));
            }
            let (words, rest) = part.as_chunks();
            for word in words {
                slot_done = store(*word);
            }
            held = rest.len();
            if held > 0 {
                carry[..held].copy_from_slice(rest);
            }
        }
        if held > 0 {
            slot_done = store(carry);
        }
        while !slot_done {
            slot_done = store([0; WORD]);
        }
    }
}

/// The length of `parts` end to end.
#[inline(always)]
pub(super) fn total_len<const N: usize>(parts: [&[u8]; N]) -> usize {
    parts
        .iter()
        .fold(0, |len, part| len.saturating_add(part.len()))
}

/// The index of the word that holds `field`.
#[inline(always)]
pub(super) const fn word_of(field: Field) -> usize {
    field.offset / WORD
}

/// Memory that cannot hold a ring.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {slots} slots of {stride} bytes as a ring: {cause}")]
pub struct BadMemory {
    pub(super) slots: u32,
    pub(super) stride: usize,
    pub(super) cause: String,
}

impl BadMemory {
    pub(super) fn new(memory: Memory, cause: impl Into<String>) -> Self {
        Self {
            slots: memory.slots,
            stride: memory.stride,
            cause: cause.into(),
        }
    }
}
