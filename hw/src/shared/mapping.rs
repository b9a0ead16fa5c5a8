//! Owned memory mappings.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};

use super::DestBuf;
use super::view::Atomics;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Readable and writable pages, unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: the pages belong to no thread, and every access to them tolerates races.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed pages of this process alone.
    ///
    /// # Errors
    ///
    /// If `len` is zero or more than the process may map.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// Part of a memory file that is sealed against shrinking.
    ///
    /// # Errors
    ///
    /// If the file lacks that seal or is too short, since touching the pages could then raise
    /// `SIGBUS`, or if the kernel refuses the mapping.
    pub fn sealed(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        Self::shared(file, offset, len, READ_WRITE)
    }

    /// The start of such a file, for reading only.
    ///
    /// # Safety
    ///
    /// Nothing but loads may touch the pages.
    ///
    /// # Errors
    ///
    /// As [`Mapping::sealed`].
    pub unsafe fn read_only(file: impl AsFd, len: usize) -> io::Result<Self> {
        Self::shared(file, 0, len, ProtFlags::READ)
    }

    fn shared(file: impl AsFd, offset: u64, len: usize, rights: ProtFlags) -> io::Result<Self> {
        let sealed = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        let size = fstat(&file)?.st_size as u64;
        if !sealed || offset.checked_add(len as u64).is_none_or(|end| end > size) {
            let why = "the memory file is too short or not sealed against shrinking";
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { mmap(null_mut(), len, rights, MapFlags::SHARED, file, offset) }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// The mapped bytes.
    #[inline(always)]
    pub fn view(&self) -> DestBuf<'_> {
        // SAFETY: the pages stay mapped while `self` is borrowed, and no slice of them exists.
        unsafe { DestBuf::from_raw(self.start, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every view of it has ended with its borrow.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// A structure of atomics in a memory file.
#[derive(Debug)]
pub struct Mapped<T> {
    mapping: Mapping,
    holds: PhantomData<T>,
}

impl<T: Atomics> Mapped<T> {
    /// Maps the structure.
    ///
    /// # Errors
    ///
    /// As [`Mapping::sealed`].
    pub fn new(file: impl AsFd) -> io::Result<Self> {
        Self::at(file, 0)
    }

    /// Maps a structure that starts on a later page.
    ///
    /// # Errors
    ///
    /// As [`Mapping::sealed`].
    pub fn at(file: impl AsFd, offset: u64) -> io::Result<Self> {
        Ok(Self {
            mapping: Mapping::sealed(file, offset, size_of::<T>())?,
            holds: PhantomData,
        })
    }

    /// Makes the pages from `offset` on read-only, so that a stray write in this process cannot
    /// damage them for others.
    ///
    /// # Safety
    ///
    /// Nothing but loads may touch them afterwards.
    ///
    /// # Errors
    ///
    /// If `offset` is not on a page boundary, or the process has too many mappings.
    pub unsafe fn protect_from(self, offset: usize) -> io::Result<Self> {
        let rest = self.mapping.view().skip(offset);
        // SAFETY: the range is inside our mapping, and the caller will not write to it.
        unsafe { mprotect(rest.as_ptr().cast(), rest.len(), MprotectFlags::READ) }?;
        Ok(self)
    }
}

impl<T: Atomics> Deref for Mapped<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as long as `T`, whose atomics hold any bits.
        unsafe { &*self.mapping.start.cast() }
    }
}
