//! The memory that all of a process's endpoints share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tautline_hw::shared::DestBuf;

use super::heap::{FORKS, Heap};
use super::regions::{Backing, Entry, Regions};
use crate::os::memory_file;

/// A process's regions and its library memory. A forked child gets a new one.
#[derive(Debug)]
pub struct Domain {
    pub(super) regions: Regions,
    heap: Mutex<Heap>,
    file: OnceLock<OwnedFd>,
}

impl Domain {
    /// This process's domain. It costs a system call.
    pub fn get() -> &'static Domain {
        static CURRENT: AtomicPtr<Domain> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let current = CURRENT.load(Acquire);
            // SAFETY: it is null or comes from a box that is never freed.
            if let Some(domain) = unsafe { current.as_ref() }.filter(|it| it.regions.is_ours()) {
                return domain;
            }
            let new = Box::leak(Box::new(Domain {
                regions: Regions::new(std::process::id()),
                heap: Mutex::default(),
                file: OnceLock::new(),
            }));
            // Losing the race leaks one that holds nothing.
            let _ = CURRENT.compare_exchange(current, new, AcqRel, Acquire);
        }
    }

    /// Makes host memory a region, which links then pin once and for all their peers.
    ///
    /// # Safety
    ///
    /// It must stay writable, on the same pages, until the result is dropped.
    pub unsafe fn add(&'static self, memory: DestBuf<'_>) -> Entry {
        let start = memory.as_ptr().expose_provenance();
        self.regions.add(start, memory.len(), Backing::Host)
    }

    /// The file that holds all library memory.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn file(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some(file) = self.file.get() {
            return Ok(file.as_fd());
        }
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        let file = memory_file(0)?;
        // SAFETY: the handler only counts, and glibc forgets it if this library is unloaded.
        unsafe { libc::pthread_atfork(Some(count_fork), None, None) };
        Ok(self.file.get_or_init(|| file).as_fd())
    }

    /// Zeroed library memory. A block of a page or more starts on a page, and any other on a cache
    /// line.
    ///
    /// # Errors
    ///
    /// If there is not that much memory.
    pub fn alloc(&'static self, len: usize) -> io::Result<Block> {
        let start = self
            .heap()
            .allocate(self.file()?, &self.regions, len)?
            .as_ptr();
        // SAFETY: the heap keeps the block mapped until it is freed, and makes no slice of it.
        let memory = unsafe { DestBuf::from_raw(start, len) };
        Ok(Block {
            domain: self,
            memory,
        })
    }

    /// Keeps library memory from being handed out again after it is freed, because a peer that has
    /// mapped it may be in the middle of a write. Its whole pages go back to the system.
    pub fn quarantine(&self, address: usize, len: usize) {
        self.heap().quarantine(address, len);
    }

    fn heap(&self) -> MutexGuard<'_, Heap> {
        self.heap.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Library memory, which is freed on drop.
#[derive(Debug)]
pub struct Block {
    domain: &'static Domain,
    memory: DestBuf<'static>,
}

// SAFETY: the bytes belong to no thread, and every access to them tolerates races.
unsafe impl Send for Block {}

impl Block {
    /// The bytes.
    pub fn view(&self) -> DestBuf<'_> {
        self.memory
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(file) = self
            .domain
            .file
            .get()
            .filter(|_| self.domain.regions.is_ours())
        {
            self.domain
                .heap()
                .free(file.as_fd(), self.memory.as_ptr().addr());
        }
    }
}
