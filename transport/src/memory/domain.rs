//! The memory that all of a process's endpoints share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tautline_hw::shared::{DestBuf, SourceBuf};

use super::heap::{FORKS, Heap};
use super::monitor::Monitor;
use super::regions::{Backing, Entry, Regions};
use crate::os::{is_turned_off, memory_file};

/// Makes a dma-buf of the pages that hold some bytes of a GPU's, and says where in it those start.
pub type DmaBufExporter = fn(usize, usize) -> io::Result<(OwnedFd, u64)>;

/// A process's regions and its library memory. A forked child gets a new one.
#[derive(Debug)]
pub struct Domain {
    pub(super) regions: Regions,
    heap: Mutex<Heap>,
    file: OnceLock<OwnedFd>,
    monitor: OnceLock<Option<&'static Monitor>>,
    registrations: AtomicU64,
    exporter: OnceLock<DmaBufExporter>,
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
                monitor: OnceLock::new(),
                registrations: AtomicU64::new(0),
                exporter: OnceLock::new(),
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

    /// Makes a GPU's memory a region. `None` if it overlaps another.
    ///
    /// # Safety
    ///
    /// It must stay allocated until the result is dropped.
    pub unsafe fn add_device(
        &'static self,
        start: usize,
        len: usize,
        exporter: DmaBufExporter,
    ) -> Option<Entry> {
        self.exporter.get_or_init(|| exporter);
        Some(self.regions.add(start, len, Backing::Device)).filter(Entry::is_listed)
    }

    /// Whether any GPU's memory has been a region.
    #[inline]
    pub fn has_devices(&self) -> bool {
        self.exporter.get().is_some()
    }

    /// Gives `register` a dma-buf that holds `memory`, and the offset of that in it. `None` if it is
    /// host memory. A failure is the region's [refusal](Entry::refusal) until the next success.
    pub fn register_dma_buf<T>(
        &self,
        memory: SourceBuf<'_>,
        register: impl FnOnce(BorrowedFd<'_>, u64) -> io::Result<T>,
    ) -> Option<io::Result<T>> {
        let (export, start) = (self.exporter.get()?, memory.as_ptr().addr());
        let region = (self.regions.around(start).1).filter(|it| it.backing == Backing::Device)?;
        let outcome =
            export(start, memory.len()).and_then(|(file, offset)| register(file.as_fd(), offset));
        let refusal = outcome.as_ref().err().map(|error| {
            format!(
                "the NIC refused its dma-buf: {error}; check that the NIC's driver takes dma-bufs, \
                 and that `nvidia-smi -q` shows free BAR1 memory"
            )
        });
        self.regions.set_refusal(region.start, refusal);
        Some(outcome)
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

    /// Counts a call that registers memory with a device.
    pub fn count_registration(&self) {
        self.registrations.fetch_add(1, Relaxed);
    }

    /// How many of those this process has made.
    pub fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }

    /// The monitor, which starts on the first call. `None` if the kernel will not have one.
    pub(super) fn monitor(&self) -> Option<&'static Monitor> {
        let warn = |error: &io::Error| {
            tracing::warn!(
                "long messages outside regions are copied, since a NIC can keep other memory \
                 registered only with a userfaultfd: {error}; use Endpoint::alloc, or Linux 5.11 \
                 and a seccomp profile that allows that call"
            );
        };
        *self.monitor.get_or_init(|| {
            let is_off = is_turned_off("TAUTLINE_PIN_CACHE");
            (!is_off).then(|| Monitor::start().inspect_err(warn).ok())?
        })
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
