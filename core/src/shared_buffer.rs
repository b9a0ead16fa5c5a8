//! Slices of regions: memory that peers and devices can reach directly.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use tautline_hw::shared::DestBuf;
use tautline_transport::memory::Block;
use tautline_transport::{Atomic, Width};

use crate::{Denial, Error, Result};

/// A region's bytes, and what keeps them valid.
#[derive(Debug)]
pub(crate) struct Lease {
    bytes: DestBuf<'static>,
    /// The lock is never taken. It lets threads share an owner that is only `Send`.
    pub owner: Mutex<Box<dyn Any + Send>>,
}

// SAFETY: the bytes belong to no thread, and every access to them tolerates races.
unsafe impl Send for Lease {}
// SAFETY: as above.
unsafe impl Sync for Lease {}

/// A slice of a region: of [`Endpoint::alloc`](crate::Endpoint::alloc)'s, or of a
/// [`Region`](crate::Region) that the program has made. Clones share the bytes, and every endpoint of
/// the process can use them.
///
/// Peers may change the bytes at any time, so they are copied in and out and never lent as a
/// slice. Overlapping writes give mixed bytes and nothing worse.
///
/// ```
/// use tautline::{Atomic, Config};
///
/// let mut endpoint = Config::new().providers("shm").open()?;
/// let memory = endpoint.alloc(4096)?;
/// memory.slice(8..16).write(0, b"hello");
/// assert_eq!(&memory.to_vec()[8..13], b"hello");
/// assert_eq!(memory.atomic(0, Atomic::Add(1u64))?, 0);
/// # Ok::<(), tautline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SharedBuffer {
    pub(crate) lease: Arc<Lease>,
    range: Range<usize>,
}

impl SharedBuffer {
    /// # Safety
    ///
    /// The bytes must stay writable while `owner` lives, wherever that moves, with no reference to
    /// them in use.
    pub(crate) unsafe fn new(start: *mut u8, len: usize, owner: impl Any + Send) -> Self {
        // SAFETY: the caller vouches for the bytes, and the lease keeps their owner.
        let bytes = unsafe { DestBuf::from_raw(start, len) };
        Self {
            lease: Arc::new(Lease {
                bytes,
                owner: Mutex::new(Box::new(owner)),
            }),
            range: 0..len,
        }
    }

    #[inline]
    pub(crate) fn view(&self) -> DestBuf<'_> {
        self.lease.bytes.take(self.range.end).skip(self.range.start)
    }

    #[track_caller]
    fn part(&self, offset: usize, len: usize) -> DestBuf<'_> {
        match self.view().range(offset, len) {
            Some(part) => part,
            None => panic!(
                "{len} bytes at {offset} are not inside a buffer of {}",
                self.len()
            ),
        }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A handle to some of the bytes.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[track_caller]
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let len = self.part(range.start, range.len()).len();
        let start = self.range.start + range.start;
        Self {
            lease: Arc::clone(&self.lease),
            range: start..start + len,
        }
    }

    /// Fills `into` from `offset`.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let part = self.part(offset, into.len());
        DestBuf::from(into).copy_from(part.as_source());
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.part(offset, bytes.len()).copy_from(bytes.into());
    }

    /// A copy of all the bytes.
    #[must_use]
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.view().as_source().append_to(&mut bytes);
        bytes
    }

    /// Applies an operation that is atomic with those of peers, and returns the earlier value.
    ///
    /// # Errors
    ///
    /// [`Error::Denied`] if the offset is outside the buffer or misaligned.
    pub fn atomic<I: Integer>(&self, offset: usize, operation: Atomic<I>) -> Result<I> {
        let window = self.len() as u64;
        let cell = self.view().range(offset, I::WIDTH as usize);
        let cell = cell.ok_or(Error::Denied(Denial::Range { window }))?;
        let before = cell.atomic(operation.map(Into::into), I::WIDTH);
        before
            .map(I::truncate)
            .ok_or(Error::Denied(Denial::Alignment))
    }

    /// The first byte, for filling the buffer in place. It is valid while any handle lives.
    pub fn as_ptr(&self) -> *mut u8 {
        self.view().as_ptr()
    }
}

impl From<Block> for SharedBuffer {
    fn from(block: Block) -> Self {
        // SAFETY: a block keeps its bytes mapped, and makes no reference to them.
        unsafe { Self::new(block.view().as_ptr(), block.view().len(), block) }
    }
}

/// The types that atomics work on: `u32` and `u64`.
pub trait Integer: Copy + Into<u64> + sealed::Sealed {
    #[doc(hidden)]
    const WIDTH: Width;
    #[doc(hidden)]
    fn truncate(value: u64) -> Self;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

impl Integer for u32 {
    const WIDTH: Width = Width::Four;
    fn truncate(value: u64) -> Self {
        value as u32
    }
}

impl Integer for u64 {
    const WIDTH: Width = Width::Eight;
    fn truncate(value: u64) -> Self {
        value
    }
}
