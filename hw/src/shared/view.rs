//! Views of bytes that never become slices.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

use zerocopy::{FromBytes, IntoBytes};

use super::atomic::{Atomic, Width};
use super::copy::{copy, copy_past_caches, load, replace_lines};
use super::lines::{LINE, prefetch_for_read, prefetch_for_write};
use super::processor::PROCESSOR;

/// Bytes that can be read but may be changing. Copy first, then check, then use.
#[derive(Clone, Copy, Debug)]
pub struct SourceBuf<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be written, and that others may be reading or writing.
#[derive(Clone, Copy, Debug)]
pub struct DestBuf<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

macro_rules! slicing {
    ($view:ident, $pointer:ty) => {
        impl $view<'_> {
            /// No bytes.
            pub const EMPTY: Self = Self {
                start: std::ptr::dangling_mut(),
                len: 0,
                borrow: PhantomData,
            };

            /// A view of raw memory.
            ///
            /// # Safety
            ///
            /// The memory must stay valid for this kind of access while the view is used, and
            /// nothing may be written through a view while a reference to those bytes is in use.
            #[inline(always)]
            pub unsafe fn from_raw(start: $pointer, len: usize) -> Self {
                Self {
                    start,
                    len,
                    borrow: PhantomData,
                }
            }

            /// The first byte's address.
            #[inline(always)]
            pub fn as_ptr(self) -> $pointer {
                self.start
            }

            /// The number of bytes.
            #[inline(always)]
            pub fn len(self) -> usize {
                self.len
            }

            /// Whether there are no bytes.
            #[inline(always)]
            pub fn is_empty(self) -> bool {
                self.len == 0
            }

            /// The first `len` bytes, or all if there are fewer.
            #[inline(always)]
            #[must_use]
            pub fn take(self, len: usize) -> Self {
                Self {
                    len: self.len.min(len),
                    ..self
                }
            }

            /// What follows the first `len` bytes, which may be nothing.
            #[inline(always)]
            #[must_use]
            pub fn skip(self, len: usize) -> Self {
                let len = self.len.min(len);
                Self {
                    start: self.start.wrapping_add(len),
                    len: self.len - len,
                    ..self
                }
            }

            /// Exactly `len` bytes from `offset`, if they are all inside.
            #[inline(always)]
            pub fn range(self, offset: usize, len: usize) -> Option<Self> {
                (offset <= self.len && len <= self.len - offset).then(|| Self {
                    start: self.start.wrapping_add(offset),
                    len,
                    ..self
                })
            }
        }
    };
}

slicing!(SourceBuf, *const u8);
slicing!(DestBuf, *mut u8);

impl<'a> SourceBuf<'a> {
    /// Starts to fetch the first cache line.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch_for_read(self.start);
    }

    /// Starts to fetch the cache line at `offset`, which may lie past the end.
    #[inline(always)]
    pub fn prefetch_at(self, offset: usize) {
        prefetch_for_read(self.start.wrapping_add(offset));
    }

    /// Copies a value off the front, and returns it with the rest.
    #[inline(always)]
    pub fn read<T: FromBytes + IntoBytes>(self) -> Option<(T, SourceBuf<'a>)> {
        let mut value = T::new_zeroed();
        let from = self.range(0, size_of::<T>())?.start;
        // SAFETY: the view is readable for that many bytes.
        unsafe { load(value.as_mut_bytes(), from) };
        Some((value, self.skip(size_of::<T>())))
    }

    /// Copies the bytes onto the end of a vector.
    #[inline]
    pub fn append_to(self, to: &mut Vec<u8>) {
        to.reserve(self.len);
        // SAFETY: the view is readable, and the copy initialises the room that was just reserved.
        unsafe {
            copy(to.as_mut_ptr().add(to.len()), self.start, self.len);
            to.set_len(to.len() + self.len);
        }
    }
}

impl<'a> DestBuf<'a> {
    /// The bytes of a value made of atomics.
    #[inline(always)]
    pub fn of<T: Atomics + ?Sized>(value: &'a T) -> Self {
        // SAFETY: atomics may be written through a shared reference, and hold any bits.
        unsafe { Self::from_raw(std::ptr::from_ref(value) as *mut u8, size_of_val(value)) }
    }

    /// The same bytes, for reading.
    #[inline(always)]
    pub fn as_source(self) -> SourceBuf<'a> {
        // SAFETY: what can be written can be read, for as long.
        unsafe { SourceBuf::from_raw(self.start, self.len) }
    }

    /// Copies as much of `from` as fits, and returns how much that was.
    #[inline(always)]
    pub fn copy_from(self, from: SourceBuf<'_>) -> usize {
        let len = self.len.min(from.len);
        // SAFETY: both views are valid for at least `len` bytes.
        unsafe { copy(self.start, from.start, len) };
        len
    }

    /// Sets every byte to zero.
    pub fn clear(mut self) {
        while let len @ 1.. = self.copy_from((&[0; 4096][..]).into()) {
            self = self.skip(len);
        }
    }

    /// As [`DestBuf::copy_from`], for a reader that shares no cache with this processor.
    pub fn copy_past_caches(self, from: SourceBuf<'_>) -> usize {
        let len = self.len.min(from.len);
        // SAFETY: both views are valid for at least `len` bytes.
        unsafe { copy_past_caches(self.start, from.start, len) };
        len
    }

    /// As [`DestBuf::copy_from`], without fetching the lines that another processor has read. If that
    /// would be slower, it copies nothing and returns false.
    #[inline]
    #[must_use]
    pub fn replace_lines(self, from: SourceBuf<'_>) -> bool {
        // SAFETY: both views are valid for at least that many bytes.
        unsafe { replace_lines(self.start, from.start, self.len.min(from.len)) }
    }

    /// Readies bytes that have been read for another processor's next write, and may spoil them.
    ///
    /// On AMD's processors, taking a line that was written here costs a third of taking one that was
    /// only read.
    #[inline]
    pub fn hand_back(self) {
        if PROCESSOR.takes_written_lines {
            for offset in (0..self.len).step_by(LINE) {
                // SAFETY: the byte is inside the view.
                unsafe { copy(self.start.add(offset), &0, 1) };
            }
        }
    }

    /// Starts to take the first cache line from other processors, ahead of a write.
    #[inline(always)]
    pub fn prefetch(self) {
        prefetch_for_write(self.start);
    }

    /// As [`DestBuf::prefetch`], for the lines of `len` bytes at `offset`, which may lie past the
    /// end.
    #[inline(always)]
    pub fn prefetch_range(self, mut offset: usize, len: usize) {
        let end = offset + len;
        while offset < end {
            prefetch_for_write(self.start.wrapping_add(offset));
            offset += LINE;
        }
    }

    /// Applies an atomic operation to the first bytes. `None` if they are too few or misaligned.
    #[inline(always)]
    pub fn atomic(self, operation: Atomic<u64>, width: Width) -> Option<u64> {
        let size = width as usize;
        if self.len < size || !self.start.addr().is_multiple_of(size) {
            return None;
        }
        let guess = match width {
            Width::Four => self.as_source().read::<u32>()?.0.into(),
            Width::Eight => self.as_source().read()?.0,
        };
        // SAFETY: the view is writable, and the bytes are in bounds and aligned, as checked.
        Some(unsafe { super::atomic::apply(self.start, operation, width, guess) })
    }
}

impl<'a> From<&'a [u8]> for SourceBuf<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes readable.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for DestBuf<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow keeps the bytes writable and keeps other references away.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// A type that another process may overwrite.
///
/// # Safety
///
/// Every byte of it must belong to an atomic integer or be padding, and its alignment must not
/// exceed 4096.
pub unsafe trait Atomics: Sync {}

// SAFETY: it is one.
unsafe impl Atomics for AtomicU64 {}

// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Atomics, const N: usize> Atomics for [T; N] {}

// SAFETY: as above.
unsafe impl<T: Atomics> Atomics for [T] {}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn copies_every_small_length_and_nothing_more() {
        let source: Vec<u8> = (1..=80).collect();
        for len in 0..70 {
            let mut target = [0; 80];
            let dest_buf = DestBuf::from(&mut target[3..]);
            assert_eq!(dest_buf.copy_from(source[5..5 + len].into()), len);
            assert_eq!(target[3..3 + len], source[5..5 + len]);
            assert_eq!(target.iter().filter(|byte| **byte != 0).count(), len);
        }
    }

    #[test]
    fn copies_within_one_buffer_in_either_direction() {
        let lengths = (0..70).chain([2048, 2049, 4097, 8192, 8193]);
        for (len, gap) in lengths.flat_map(|len| [1, len / 2, len].map(|gap| (len, gap))) {
            for (from, to) in [(0, gap), (gap, 0)] {
                let mut bytes: Vec<u8> = (0..=250).cycle().take(len + gap + 1).collect();
                let mut expected = bytes.clone();
                expected.copy_within(from..from + len, to);
                let all = DestBuf::from(&mut bytes[..]);
                all.skip(to).copy_from(all.as_source().skip(from).take(len));
                assert!(bytes == expected, "{len} bytes from {from} to {to}");
            }
        }
    }

    #[test]
    fn copies_past_caches_at_any_alignment() {
        let source: Vec<u8> = (1..=250).collect();
        for (offset, len) in (0..70).flat_map(|offset| [0, 63, 64, 200].map(|len| (offset, len))) {
            let mut target = [0; 300];
            DestBuf::from(&mut target[offset..]).copy_past_caches(source[..len].into());
            assert_eq!(target[offset..offset + len], source[..len]);
            assert_eq!(target.iter().filter(|byte| **byte != 0).count(), len);
        }
    }

    #[test]
    fn replacing_lines_copies_all_or_nothing() {
        let source: Vec<u8> = (1..=250).cycle().take(9000).collect();
        for (offset, len) in (0..70).flat_map(|offset| [100, 4097, 9000].map(|len| (offset, len))) {
            let mut target = vec![0; 9100];
            let has_copied =
                DestBuf::from(&mut target[offset..]).replace_lines(source[..len].into());
            let len = if has_copied { len } else { 0 };
            assert_eq!(target[offset..offset + len], source[..len]);
            assert_eq!(target.iter().filter(|byte| **byte != 0).count(), len);
        }
    }

    #[test]
    fn reads_values_that_are_no_whole_number_of_words() {
        fn check<const N: usize>() {
            let source: Vec<u8> = (1..=80).collect();
            let (value, rest) = SourceBuf::from(&source[3..]).read::<[u8; N]>().unwrap();
            assert_eq!((&value[..], rest.len()), (&source[3..3 + N], 77 - N));
        }
        [
            check::<7>,
            check::<8>,
            check::<9>,
            check::<20>,
            check::<64>,
            check::<65>,
        ]
        .iter()
        .for_each(|check| check());
    }

    #[test]
    fn ranges_stay_inside() {
        let view = SourceBuf::from(&[0; 10][..]);
        assert_eq!(view.range(4, 6).map(SourceBuf::len), Some(6));
        assert!(view.range(4, 7).is_none());
        assert!(view.range(usize::MAX, 2).is_none());
        assert!(view.skip(11).is_empty());
        assert!(view.read::<[u8; 11]>().is_none());
    }

    #[test]
    fn racing_atomics_of_both_widths_lose_no_update() {
        let cell = AtomicU64::new(0);
        std::thread::scope(|scope| {
            for (operand, width) in [(1, Width::Four), (1 << 32, Width::Eight)] {
                let cell = &cell;
                scope.spawn(move || {
                    for _ in 0..100_000 {
                        DestBuf::of(cell).atomic(Atomic::Add(operand), width);
                    }
                });
            }
        });
        assert_eq!(cell.load(SeqCst), 100_000 << 32 | 100_000);
    }

    #[test]
    fn atomics_need_alignment_and_keep_to_their_width() {
        let cells = [AtomicU64::new(u32::MAX.into()), AtomicU64::new(0)];
        let view = DestBuf::of(&cells);
        assert_eq!(view.skip(4).atomic(Atomic::Load, Width::Eight), None);
        let before = view.atomic(Atomic::Add(1), Width::Four);
        assert_eq!(before, Some(u32::MAX.into()));
        assert_eq!(cells[0].load(SeqCst), 0);
    }
}
