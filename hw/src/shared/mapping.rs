//! Owned memory mappings.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
use rustix::io::Errno;
use rustix::mm::{
    MapFlags, MprotectFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, mremap, munmap,
};
use rustix::thread::futex;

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

/// A hold on a memory file that costs no descriptor. Its parts are mapped by duplicating a mapping.
#[derive(Debug)]
pub struct Anchor {
    /// One page at each of some offsets, from 0 up. None can be touched.
    pages: Vec<(u64, Mapping)>,
    /// Kept only under emulators and sandboxes that cannot duplicate a mapping.
    file: Option<OwnedFd>,
}

impl Anchor {
    /// The most address space that reaching a later offset takes, for a moment.
    const STRIDE: u64 = 256 << 20;
    /// Mappings that lead far into a file. The earliest make way for more.
    const MAX_PAGES: usize = 16;
    /// A file cannot be this long, as nothing could have filled it.
    const MAX_OFFSET: u64 = 1 << 46;

    /// Takes hold of a file that is sealed against shrinking.
    ///
    /// # Errors
    ///
    /// If it is not, or the kernel refuses the mapping.
    pub fn new(file: impl AsFd) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe {
            mmap(
                null_mut(),
                1,
                ProtFlags::empty(),
                MapFlags::SHARED,
                &file,
                0,
            )
        }?;
        let first = Mapping {
            start: start.cast(),
            len: 1,
        };
        let kept = first
            .duplicate(0, 1)
            .is_err()
            .then(|| file.as_fd().try_clone_to_owned());
        Ok(Self {
            pages: vec![(0, first)],
            file: kept.transpose()?,
        })
    }

    /// As [`Mapping::sealed`].
    ///
    /// # Errors
    ///
    /// If the file is too short, or the kernel refuses the mapping.
    pub fn map(&mut self, offset: u64, len: usize) -> io::Result<Mapping> {
        if offset > Self::MAX_OFFSET
            || len == 0
            || !offset.is_multiple_of(rustix::param::page_size() as u64)
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if let Some(file) = &self.file {
            return Mapping::sealed(file, offset, len);
        }
        let at = self.pages.partition_point(|(start, _)| *start <= offset) - 1;
        let (mut reached, mut hop) = (self.pages[at].0, None);
        while offset - reached > Self::STRIDE {
            hop = Some(
                hop.as_ref()
                    .unwrap_or(&self.pages[at].1)
                    .duplicate(Self::STRIDE as usize, 1)?,
            );
            reached += Self::STRIDE;
        }
        let mapping = hop
            .as_ref()
            .unwrap_or(&self.pages[at].1)
            .duplicate((offset - reached) as usize, len)?;
        // SAFETY: the range is the new mapping's.
        unsafe {
            mprotect(
                mapping.start.cast(),
                len,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )
        }?;
        // A page past the file's end gives the kernel a fault, where it would give this process a signal.
        // SAFETY: the word is aligned and in the mapping's last page, and only the kernel reads it.
        let last = unsafe { AtomicU32::from_ptr(mapping.start.add((len - 1) & !3).cast()) };
        if futex::wait(
            last,
            futex::Flags::PRIVATE,
            u32::MAX,
            Some(&Default::default()),
        ) == Err(Errno::FAULT)
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        if let Some(hop) = hop {
            self.pages.insert(at + 1, (reached, hop));
            if self.pages.len() > Self::MAX_PAGES {
                self.pages.remove(1);
            }
        }
        Ok(mapping)
    }
}

impl Mapping {
    /// Maps `len` bytes of the same file, from `skipped` bytes past this mapping's start.
    fn duplicate(&self, skipped: usize, len: usize) -> io::Result<Self> {
        let total = skipped.checked_add(len).ok_or(Errno::NOMEM)?;
        // SAFETY: with an old length of zero, the kernel leaves this mapping alone and picks a free address.
        let start = unsafe { mremap(self.start.cast(), 0, total, MremapFlags::MAYMOVE) }?;
        let mut whole = Self {
            start: start.cast(),
            len: total,
        };
        if skipped > 0 {
            // SAFETY: the range is the start of the new mapping, of which no view exists.
            unsafe { munmap(start, skipped) }?;
            // SAFETY: `skipped` is within it.
            (whole.start, whole.len) = (unsafe { whole.start.add(skipped) }, len);
        }
        Ok(whole)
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

    /// Says whether the pages at these offsets can be written. If not, a stray write in this process
    /// cannot damage them for others.
    ///
    /// # Safety
    ///
    /// Nothing but loads may touch them while they are read-only.
    ///
    /// # Errors
    ///
    /// If the range does not start on a page boundary, or the process has too many mappings.
    pub unsafe fn set_writable(&self, range: Range<usize>, is_writable: bool) -> io::Result<()> {
        let pages = self.mapping.view().take(range.end).skip(range.start);
        let mut flags = MprotectFlags::READ;
        flags.set(MprotectFlags::WRITE, is_writable);
        // SAFETY: the range is inside our mapping, and the caller keeps to the protection.
        Ok(unsafe { mprotect(pages.as_ptr().cast(), pages.len(), flags) }?)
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

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, fcntl_add_seals, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn an_anchor_maps_any_part_of_a_closed_file_and_nothing_past_its_end() {
        const LEN: usize = 1 << 16;
        let file = memfd_create("anchored", MemfdFlags::ALLOW_SEALING).unwrap();
        assert!(Anchor::new(&file).is_err());
        fcntl_add_seals(&file, SealFlags::SHRINK).unwrap();
        let mut anchor = Anchor::new(&file).unwrap();
        let offsets = Vec::from_iter(
            (0..40)
                .chain([3, 0])
                .map(|step| step * (Anchor::STRIDE + LEN as u64)),
        );
        let size = offsets[39] + LEN as u64;
        ftruncate(&file, size).unwrap();
        for &offset in &offsets {
            Mapping::sealed(&file, offset, LEN)
                .unwrap()
                .view()
                .copy_from(offset.to_le_bytes()[..].into());
        }
        drop(file);
        for offset in offsets {
            let mapping = anchor.map(offset, LEN).unwrap();
            assert_eq!(mapping.view().as_source().read::<u64>().unwrap().0, offset);
        }
        assert!(anchor.map(size - LEN as u64, 2 * LEN).is_err());
    }
}
