//! The reading end of a ring whose entries say themselves that they are ready.

use zerocopy::IntoBytes;

use super::slots::{Slots, word_of};
use super::{BadIndex, BadMemory, Doorbell, FromDevice, Memory, Ownership, Unindexed, Variable};
use crate::Barrier;
use crate::shared::SourceBuf;

/// Reads a ring.
///
/// Pop entries, then write [`doorbell`](Self::doorbell) to its register to give their slots back.
#[derive(Debug)]
pub struct Consumer<R: FromDevice + Unindexed> {
    slots: Slots<R>,
}

impl<R: FromDevice + Unindexed> Consumer<R> {
    /// Starts at the first slot of a ring that nobody has read yet.
    ///
    /// # Safety
    ///
    /// `memory` must stay readable while the consumer is used, and writable if it is owned by
    /// `nonzero`. It must have no other consumer, and no reference to it may be in use.
    ///
    /// # Errors
    ///
    /// If `memory` does not suit the ring's spec.
    pub unsafe fn new(memory: Memory) -> Result<Self, BadMemory> {
        // SAFETY: the caller vouches for the memory.
        unsafe { Slots::new(memory) }.map(|slots| Self { slots })
    }

    /// The slots read so far. It never wraps.
    #[inline(always)]
    pub fn count(&self) -> u64 {
        self.slots.count()
    }

    /// Whether the next entry is ready. It costs one load.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        match R::OWNERSHIP {
            Ownership::Stamp(stamp) => {
                let entry = self.slots.load(|word| word == word_of(stamp.field));
                stamp.matches(entry.as_bytes(), self.slots.stamp())
            }
            Ownership::Nonzero(field) => {
                field.get(self.slots.load(|word| word == word_of(field)).as_bytes()) != 0
            }
            Ownership::Index | Ownership::Driver => {
                unreachable!("a spec gives such a ring no `Consumer`")
            }
        }
    }

    /// A copy of the next entry if it is ready, and a view for what else the device wrote: the whole
    /// slot or, if entries vary in length, everything from there to the ring's end.
    #[inline(always)]
    pub fn peek(&self) -> Option<(R::Entry, SourceBuf<'_>)> {
        if !self.is_ready() {
            return None;
        }
        // The device writes the ready mark last, so the rest must be read after it.
        Barrier::DmaRead.issue();
        Some((self.slots.load(|_| true), self.slots.view()))
    }

    /// Takes the next entry if it is ready, and moves on one slot.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<R::Entry> {
        let (entry, _) = self.peek()?;
        self.advance();
        Some(entry)
    }

    /// Moves on one slot, past an entry that [`peek`](Self::peek) returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        if let Ownership::Nonzero(_) = R::OWNERSHIP {
            self.slots.zero();
        }
        self.slots.advance(1);
    }

    /// Moves past an entry of `len` bytes that [`peek`](Self::peek) returned the start of.
    ///
    /// # Errors
    ///
    /// If `len`, which the device supplied, is zero or longer than the ring.
    #[inline(always)]
    pub fn advance_by(&mut self, len: usize) -> Result<(), BadIndex>
    where
        R: Variable,
    {
        let slots = len.div_ceil(self.slots.stride());
        if !(1..=self.slots.usable() as usize).contains(&slots) {
            return Err(BadIndex);
        }
        (0..slots).for_each(|_| self.advance());
        Ok(())
    }

    /// The value that gives the device every slot read so far. Its other fields are zero.
    #[inline(always)]
    pub fn doorbell(&self) -> R::Register
    where
        R: Doorbell,
    {
        self.slots.doorbell()
    }
}
