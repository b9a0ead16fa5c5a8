//! The ends of a ring with shared indices, as AF_XDP has them.

use std::sync::atomic::AtomicU32;

use super::counters::End;
use super::slots::Slots;
use super::{BadIndex, BadMemory, FromDevice, Indexed, Memory, PushError, ToDevice};

/// Where a ring's two free-running indices lie.
#[derive(Clone, Copy, Debug)]
pub struct Indices {
    /// The count of entries produced.
    pub producer: *mut u32,
    /// The count of entries consumed.
    pub consumer: *mut u32,
}

/// `'static` stands for "while the end is used", which the constructors' callers promise.
type Shared = &'static AtomicU32;

/// Checks a ring, and puts the cursor where the end that `make` builds left off.
///
/// # Safety
///
/// As [`IndexProducer::new`].
unsafe fn attach<R: Indexed>(
    memory: Memory,
    indices: Indices,
    make: fn(Shared, Shared, u32) -> End<Shared>,
) -> Result<(Slots<R>, End<Shared>), BadMemory> {
    let indices = [indices.producer, indices.consumer];
    if indices
        .iter()
        .any(|index| index.is_null() || !index.is_aligned())
    {
        return Err(BadMemory::new(
            memory,
            "the address of an index is null or misaligned",
        ));
    }
    // SAFETY: the caller vouches for the memory.
    let mut slots = unsafe { Slots::new(memory) }?;
    // SAFETY: both are aligned, and the caller keeps them valid and accessed only atomically.
    let [producer, consumer] = indices.map(|index| unsafe { AtomicU32::from_ptr(index) });
    let end = make(producer, consumer, slots.usable());
    slots.advance(end.index() % slots.usable());
    Ok((slots, end))
}

/// Fills a ring owned by `index`: [`refresh`](Self::refresh) when out of room, push a batch, and
/// [`publish`](Self::publish) it.
#[derive(Debug)]
pub struct IndexProducer<R: ToDevice + Indexed> {
    slots: Slots<R>,
    end: End<Shared>,
}

impl<R: ToDevice + Indexed> IndexProducer<R> {
    /// Starts where the producer's index stands.
    ///
    /// # Safety
    ///
    /// `memory` and `indices` must stay readable and writable until this end is dropped. The ring
    /// must have no second such end, no reference to its slots may be in use, and the indices must
    /// be accessed only atomically. Each entry must be safe for the consumer to act on.
    ///
    /// # Errors
    ///
    /// If they do not suit the ring's spec.
    pub unsafe fn new(memory: Memory, indices: Indices) -> Result<Self, BadMemory> {
        // SAFETY: the caller's promise is the same.
        let (slots, mut end) = unsafe { attach(memory, indices, End::producer) }?;
        end.refresh()
            .map_err(|cause| BadMemory::new(memory, cause.to_string()))?;
        Ok(Self { slots, end })
    }

    /// The slots known to be free.
    #[inline(always)]
    pub fn free(&self) -> u32 {
        self.end.available()
    }

    /// Reads the consumer's index, and returns the slots now free.
    ///
    /// # Errors
    ///
    /// If that index has gone back, or past the producer's.
    #[inline(always)]
    pub fn refresh(&mut self) -> Result<u32, BadIndex> {
        self.end.refresh()
    }

    /// Copies `entry` into the next slot.
    ///
    /// # Errors
    ///
    /// If no slot is known to be free.
    #[inline(always)]
    pub fn push(&mut self, entry: R::Entry) -> Result<(), PushError> {
        if !self.end.claim() {
            return Err(PushError::Full);
        }
        self.slots.store(&entry, |_| true);
        self.slots.advance(1);
        Ok(())
    }

    /// Lets the consumer see every entry pushed so far.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.end.publish();
    }
}

/// Reads a ring owned by `index`: [`refresh`](Self::refresh), pop a batch, and
/// [`release`](Self::release) it.
#[derive(Debug)]
pub struct IndexConsumer<R: FromDevice + Indexed> {
    slots: Slots<R>,
    end: End<Shared>,
}

impl<R: FromDevice + Indexed> IndexConsumer<R> {
    /// Starts where the consumer's index stands.
    ///
    /// # Safety
    ///
    /// As [`IndexProducer::new`].
    ///
    /// # Errors
    ///
    /// If `memory` or `indices` does not suit the ring's spec.
    pub unsafe fn new(memory: Memory, indices: Indices) -> Result<Self, BadMemory> {
        // SAFETY: the caller's promise is the same.
        let (slots, end) = unsafe { attach(memory, indices, End::consumer) }?;
        Ok(Self { slots, end })
    }

    /// Reads the producer's index, and returns the entries now ready.
    ///
    /// # Errors
    ///
    /// If that index has gone back, or is more than a lap ahead.
    #[inline(always)]
    pub fn refresh(&mut self) -> Result<u32, BadIndex> {
        self.end.refresh()
    }

    /// Takes the next entry that is known to be ready.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<R::Entry> {
        if !self.end.claim() {
            return None;
        }
        let entry = self.slots.load(|_| true);
        self.slots.advance(1);
        Some(entry)
    }

    /// Gives the producer the slot of every entry popped so far.
    #[inline(always)]
    pub fn release(&mut self) {
        self.end.publish();
    }
}
