//! The filling end of a ring whose ends share no indices.

use zerocopy::IntoBytes;

use super::slots::{Slots, total_len, word_of};
use super::{
    BadIndex, BadMemory, Doorbell, Memory, Ownership, PushError, ToDevice, Unindexed, Variable,
};
use crate::shared::{DestBuf, SourceBuf};
use crate::{Barrier, Field};

/// Fills a ring.
///
/// Push entries, then write [`doorbell`](Self::doorbell) to its register once for the batch. Slots
/// stay taken until they are released, when completions or credits show that the device is done.
#[derive(Debug)]
pub struct Producer<R: ToDevice + Unindexed> {
    slots: Slots<R>,
    /// The mapping through which each entry's first slot is written.
    alias: *mut u8,
    in_flight: u32,
}

// SAFETY: `alias` is only another address of the memory in `slots`, which is `Send`.
unsafe impl<R: ToDevice + Unindexed> Send for Producer<R> {}

impl<R: ToDevice + Unindexed> Producer<R> {
    /// Starts at the first slot of an empty ring.
    ///
    /// # Safety
    ///
    /// `memory` must stay writable while the producer is used, with no other producer and no
    /// reference to it. If the device acts on entries without a doorbell, each must be safe to act
    /// on.
    ///
    /// # Errors
    ///
    /// If `memory` does not suit the ring's spec.
    pub unsafe fn new(memory: Memory) -> Result<Self, BadMemory> {
        // SAFETY: the caller vouches for the memory.
        let slots = unsafe { Slots::new(memory) }?;
        Ok(Self {
            alias: slots.start(),
            slots,
            in_flight: 0,
        })
    }

    /// As [`new`](Self::new), for a write-only ring whose device finds the start of an entry because
    /// its first slot is written through a second mapping, at `alias`.
    ///
    /// # Safety
    ///
    /// As [`new`](Self::new), for both mappings.
    ///
    /// # Errors
    ///
    /// If either mapping does not suit the ring's spec.
    pub unsafe fn with_alias(memory: Memory, alias: *mut u8) -> Result<Self, BadMemory>
    where
        R: Variable,
    {
        const { assert!(R::SHAPE.write_only, "only a write-only ring has an alias") };
        // SAFETY: the caller vouches for both mappings.
        unsafe {
            let alias = Self::new(Memory {
                start: alias,
                ..memory
            })?
            .alias;
            Ok(Self {
                alias,
                ..Self::new(memory)?
            })
        }
    }

    /// The most slots that can be taken at once.
    #[inline(always)]
    pub fn capacity(&self) -> u32 {
        self.slots.usable() - R::SHAPE.spare
    }

    /// The slots that can be filled now.
    #[inline(always)]
    pub fn free(&self) -> u32 {
        self.capacity() - self.in_flight
    }

    /// The slots filled so far. It never wraps.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.slots.count()
    }

    /// Where the next entry will start, in bytes from the start of the ring's memory.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.slots.offset()
    }

    /// Copies `entry` into the next slot, and stamps it if the ring has a stamp.
    ///
    /// # Errors
    ///
    /// If the ring is full.
    #[inline(always)]
    pub fn push(&mut self, mut entry: R::Entry) -> Result<(), PushError> {
        if R::SHAPE.variable_slot.is_some() {
            return self.push_bytes([entry.as_bytes()]);
        }
        if self.free() == 0 {
            return Err(PushError::Full);
        }
        if let Ownership::Stamp(stamp) = R::OWNERSHIP {
            stamp.field.set(entry.as_mut_bytes(), self.slots.stamp());
        }
        match R::OWNERSHIP {
            Ownership::Stamp(stamp) if !R::SHAPE.write_only => {
                let last = word_of(stamp.field);
                self.slots.store(&entry, |word| word != last);
                // Pairs with the consumer's barrier after it has seen the stamp.
                Barrier::DmaWrite.issue();
                self.slots.store(&entry, |word| word == last);
            }
            _ => self.slots.store(&entry, |_| true),
        }
        self.take(1);
        Ok(())
    }

    /// Copies `parts` end to end as one entry, which starts on a slot and may wrap past the ring's
    /// end.
    ///
    /// The rest of its last slot is zeroed in a write-only ring, and otherwise left as it was.
    ///
    /// # Errors
    ///
    /// If there is too little room now, or ever.
    #[inline(always)]
    pub fn push_parts<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<(), PushError>
    where
        R: Variable,
    {
        self.push_bytes(parts)
    }

    /// Writes `entry`, which fills a slot of a write-only ring, and then `body` in whole slots.
    ///
    /// # Errors
    ///
    /// If there is too little room now, or ever.
    #[inline(always)]
    pub fn push_with_body(&mut self, entry: R::Entry, body: SourceBuf<'_>) -> Result<(), PushError>
    where
        R: Variable,
    {
        let needed = 1 + body.len().div_ceil(self.slots.stride());
        self.check_room(needed)?;
        // SAFETY: `alias` was checked, and vouched for, as the ring's own address was.
        unsafe { self.slots.stream_slots(self.alias, &entry, body) };
        self.take(needed as u32);
        Ok(())
    }

    #[inline(always)]
    fn check_room(&self, needed: usize) -> Result<(), PushError> {
        if needed <= self.free() as usize {
            Ok(())
        } else if needed <= self.capacity() as usize {
            Err(PushError::Full)
        } else {
            Err(PushError::TooLong)
        }
    }

    /// Moves past `slots` for an entry that the driver writes in place, and returns the memory from
    /// their start to the ring's end, and from the ring's start for what wraps. It is for a driver
    /// that keeps its own account of room: the slots do not count as taken.
    ///
    /// # Safety
    ///
    /// The device must be done with those slots.
    #[inline(always)]
    pub unsafe fn claim(&mut self, slots: u32) -> [DestBuf<'_>; 2]
    where
        R: Variable,
    {
        const {
            assert!(
                !R::SHAPE.write_only,
                "a write-only ring takes whole entries"
            )
        };
        self.slots.claim(slots)
    }

    #[inline(always)]
    fn push_bytes<const N: usize>(&mut self, parts: [&[u8]; N]) -> Result<(), PushError> {
        let needed = total_len(parts).div_ceil(self.slots.stride());
        self.check_room(needed)?;
        if R::SHAPE.write_only {
            // SAFETY: `alias` was checked, and vouched for, as the ring's own address was.
            unsafe { self.slots.stream(self.alias, parts) };
        } else {
            self.slots.copy(parts);
        }
        self.take(needed as u32);
        Ok(())
    }

    #[inline(always)]
    fn take(&mut self, slots: u32) {
        self.slots.advance(slots);
        self.in_flight += slots;
    }

    /// The value that tells the device of every entry pushed so far. Its other fields are zero.
    #[inline(always)]
    pub fn doorbell(&self) -> R::Register
    where
        R: Doorbell,
    {
        self.slots.doorbell()
    }

    /// Frees the oldest `slots`.
    ///
    /// # Errors
    ///
    /// If fewer are taken.
    #[inline(always)]
    pub fn release(&mut self, slots: u32) -> Result<(), BadIndex> {
        self.in_flight = self.in_flight.checked_sub(slots).ok_or(BadIndex)?;
        Ok(())
    }

    /// Frees slots up to the device's `count` of them, which wraps at the width of `counter`.
    /// The counter must be able to count past the ring's capacity.
    ///
    /// # Errors
    ///
    /// If that count is ahead of the producer, or behind an earlier one.
    #[inline(always)]
    pub fn release_to_count(&mut self, count: u64, counter: Field) -> Result<(), BadIndex> {
        self.keep(self.count().wrapping_sub(count) & counter.max())
    }

    /// Frees the slots before the device's read pointer, given in bytes from the start of the
    /// ring's memory.
    ///
    /// # Errors
    ///
    /// If no slot starts there, or it is neither taken nor the next to be filled.
    #[inline]
    pub fn release_to_offset(&mut self, offset: usize) -> Result<(), BadIndex> {
        const {
            assert!(
                R::SHAPE.spare > 0,
                "without a `spare` slot, a read pointer cannot tell full from empty"
            )
        };
        self.keep(self.slots.ahead_of(offset).ok_or(BadIndex)?.into())
    }

    #[inline(always)]
    fn keep(&mut self, in_flight: u64) -> Result<(), BadIndex> {
        if in_flight > self.in_flight.into() {
            return Err(BadIndex);
        }
        self.in_flight = in_flight as u32;
        Ok(())
    }
}
