//! Registers: words that are read and written whole, with their rights checked at compile time.
//!
//! A generated block states each register's width and rights with volatile-register's types. Their
//! methods take `&self`, and a compiler may read through any reference, so [`Registers`] reaches a
//! mapped block through a raw pointer instead.

use std::ptr::NonNull;

use volatile_register::{RO, RW, WO};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Barrier, Entry};

/// The value of one register in a spec's `[blocks]`.
pub trait Register: Entry {
    /// The block that holds it.
    type Block;
    /// Its type in that block.
    type Cell: Cell;
    /// Its offset in that block.
    const OFFSET: usize;
    /// The barriers before each write.
    const BEFORE: &'static [Barrier];
    /// The barriers after each read or write.
    const AFTER: &'static [Barrier];
}

/// One of volatile-register's types.
pub trait Cell {
    /// The integer that one access moves.
    type Word: Copy + FromBytes + IntoBytes + Immutable;
}

macro_rules! cells {
    ($($cell:ident),*) => {$(
        impl<W: Copy + FromBytes + IntoBytes + Immutable> Cell for $cell<W> {
            type Word = W;
        }
    )*};
}

cells!(RO, WO, RW);

type Word<R> = <<R as Register>::Cell as Cell>::Word;

/// A register that can be read without changing it.
#[diagnostic::on_unimplemented(
    message = "register `{Self}` cannot be read",
    label = "its spec makes it `write_only` or `clear_on_read`",
    note = "read a `clear_on_read` register with `take`"
)]
pub trait Readable: Register {}

/// A register that stores what is written to it.
#[diagnostic::on_unimplemented(
    message = "register `{Self}` cannot be written",
    label = "its spec does not make it `write_only` or `read_write`",
    note = "reset bits of a `write_one_to_clear` register with `clear`"
)]
pub trait Writable: Register {}

/// A register that a read resets.
#[diagnostic::on_unimplemented(message = "register `{Self}` is not `clear_on_read`")]
pub trait ClearOnRead: Register {}

/// A register whose bits are reset by writing ones to them.
#[diagnostic::on_unimplemented(message = "register `{Self}` is not `write_one_to_clear`")]
pub trait WriteOneToClear: Register {}

/// Memory that cannot hold a block of registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the registers need {size} bytes aligned to {align}, but were given {len} bytes at {address:#x}"
)]
pub struct BadBlock {
    size: usize,
    align: usize,
    len: usize,
    address: usize,
}

/// A mapped block of registers. Each method takes the register from the type of its value.
pub struct Registers<B> {
    block: NonNull<B>,
}

impl<B> std::fmt::Debug for Registers<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Registers({:p})", self.block)
    }
}

// SAFETY: a mapping belongs to no thread, and `new`'s caller rules out races between handles.
unsafe impl<B> Send for Registers<B> {}

impl<B> Registers<B> {
    /// The block at the start of `len` mapped bytes.
    ///
    /// # Safety
    ///
    /// The bytes must allow the accesses that the spec grants for as long as the handle is used. No
    /// reference to them may be in use, and no other thread may access a register at the same time.
    ///
    /// # Errors
    ///
    /// If `start` is null or misaligned, or `len` is too short.
    pub unsafe fn new(start: *mut u8, len: usize) -> Result<Self, BadBlock> {
        let (size, align) = (size_of::<B>(), align_of::<B>());
        match NonNull::new(start.cast::<B>()) {
            Some(block) if block.is_aligned() && len >= size => Ok(Self { block }),
            _ => Err(BadBlock {
                size,
                align,
                len,
                address: start.addr(),
            }),
        }
    }

    /// Reads a register.
    #[inline(always)]
    pub fn read<R: Readable<Block = B>>(&self) -> R {
        self.load()
    }

    /// Reads a register, and so resets it.
    #[inline(always)]
    #[must_use = "the device has forgotten this value"]
    pub fn take<R: ClearOnRead<Block = B>>(&self) -> R {
        self.load()
    }

    /// Writes a register, between its barriers.
    ///
    /// # Safety
    ///
    /// A write can start DMA. The memory that the device will then touch must be its to touch.
    #[inline(always)]
    pub unsafe fn write<R: Writable<Block = B>>(&self, value: R) {
        self.store(value);
    }

    /// Reads a register, and writes back what `change` makes of it.
    ///
    /// # Safety
    ///
    /// As [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn modify<R: Readable<Block = B> + Writable>(&self, change: impl FnOnce(R) -> R) {
        self.store(change(self.load()));
    }

    /// Resets the bits that are set in `bits`.
    ///
    /// # Safety
    ///
    /// As [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn clear<R: WriteOneToClear<Block = B>>(&self, bits: R) {
        self.store(bits);
    }

    #[inline(always)]
    fn load<R: Register<Block = B>>(&self) -> R {
        // SAFETY: `word` is inside the block and aligned, and `new`'s caller keeps the block mapped.
        let word = unsafe { self.word::<R>().read_volatile() };
        R::AFTER.iter().for_each(|barrier| barrier.issue());
        convert(&word)
    }

    #[inline(always)]
    fn store<R: Register<Block = B>>(&self, value: R) {
        R::BEFORE.iter().for_each(|barrier| barrier.issue());
        // SAFETY: as in `load`.
        unsafe { self.word::<R>().write_volatile(convert(&value)) };
        R::AFTER.iter().for_each(|barrier| barrier.issue());
    }

    #[inline(always)]
    fn word<R: Register<Block = B>>(&self) -> *mut Word<R> {
        // Anyone can implement `Register`, so its constants are checked rather than trusted.
        const {
            let (size, align) = (size_of::<Word<R>>(), align_of::<Word<R>>());
            assert!(size == size_of::<R>() && R::OFFSET + size <= size_of::<B>());
            assert!(R::OFFSET.is_multiple_of(align) && align <= align_of::<B>());
        }
        self.block.as_ptr().wrapping_byte_add(R::OFFSET).cast()
    }
}

/// The same bytes as another type of the same size.
#[inline(always)]
fn convert<T: FromBytes + IntoBytes>(from: &(impl IntoBytes + Immutable)) -> T {
    let mut to = T::new_zeroed();
    to.as_mut_bytes().copy_from_slice(from.as_bytes());
    to
}
