//! Hearing from the kernel when ordinary memory loses its pages.
//!
//! Mappings are registered with a `userfaultfd` for write protection, which is never turned on. No
//! fault comes of that, only an event for each `munmap`, `mremap` and discarding `madvise`. The
//! caller waits until a thread here has read its event, so that thread must never unmap or allocate.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_ZEROPAGE};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::os::spawn_with_signals_blocked;

/// Events that are remembered. A reader that falls further behind distrusts all memory.
const HISTORY: usize = 1024;
/// How long a reader waits for an unmapping that is under way, before it does without.
const PATIENCE: Duration = Duration::from_secs(10);

/// The process's one monitor. It lasts as long as the process, since a forked child may hold the
/// descriptor open, and an event that nobody reads blocks its caller for good.
#[derive(Debug)]
pub(super) struct Monitor {
    fd: OwnedFd,
    is_running: AtomicBool,
    /// Set from before an event is read, which releases its caller, until it is in `history`.
    is_reading: AtomicBool,
    events: AtomicUsize,
    history: [[AtomicUsize; 2]; HISTORY],
}

impl Monitor {
    pub fn start() -> io::Result<&'static Self> {
        // This flag needs no privilege. It came with Linux 5.11, which also gives a forked child its
        // own copy of pinned pages, so that the parent's stay where they are.
        let user_mode_only = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | user_mode_only;
        // SAFETY: it is never used to supply or protect a page.
        let fd = unsafe { userfaultfd(flags) }?;
        let events =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        let api = uffdio_api {
            api: UFFD_API.into(),
            features: (events | UFFD_FEATURE_PAGEFAULT_FLAG_WP).into(),
            ioctls: 0,
        };
        // SAFETY: that is the request's argument.
        unsafe { control(&fd, UFFDIO_API, api) }?;
        let monitor: &'static Self = Box::leak(Box::new(Self {
            fd,
            is_running: AtomicBool::new(false),
            is_reading: AtomicBool::new(false),
            events: AtomicUsize::new(0),
            history: [const { [const { AtomicUsize::new(0) }; 2] }; HISTORY],
        }));
        stay_loaded();
        spawn_with_signals_blocked("tautline-unmap", || monitor.run())?;
        // A thread that starts may unmap, so nothing is watched until then.
        while !monitor.is_running.load(SeqCst) {
            std::thread::yield_now();
        }
        Ok(monitor)
    }

    fn run(&self) {
        self.is_running.store(true, SeqCst);
        loop {
            let _ = poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], None);
            self.is_reading.store(true, SeqCst);
            let mut bytes = [0; size_of::<uffd_msg>()];
            match rustix::io::read(&self.fd, &mut bytes) {
                // SAFETY: any bytes make a message.
                Ok(_) => self.record(unsafe { bytes.as_ptr().cast::<uffd_msg>().read_unaligned() }),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed the descriptor, so nothing is trusted from now on.
                Err(_) => return self.is_running.store(false, SeqCst),
            }
            self.is_reading.store(false, SeqCst);
        }
    }

    fn record(&self, message: uffd_msg) {
        // SAFETY: both members are plain numbers.
        let (moved, removed) = unsafe { (message.arg.remap, message.arg.remove) };
        let range = match u32::from(message.event) {
            UFFD_EVENT_REMAP => [moved.from, moved.from.saturating_add(moved.len)],
            _ => [removed.start, removed.end],
        };
        let number = self.events.load(SeqCst);
        for (cell, address) in self.history[number % HISTORY].iter().zip(range) {
            cell.store(address as usize, SeqCst);
        }
        self.events.store(number + 1, SeqCst);
    }

    /// Waits until every change that has been made is in the history. False if that took too long.
    ///
    /// The kernel frees addresses before it sends the event, so another thread may be using them
    /// again already. Until the event has been read, it answers this empty request with `EAGAIN`.
    pub fn settle(&self) -> bool {
        let mut began = None;
        loop {
            let nothing = uffdio_zeropage {
                range: uffdio_range { start: 0, len: 0 },
                mode: 0,
                zeropage: 0,
            };
            // SAFETY: that is the request's argument, and it names no memory.
            match unsafe { control(&self.fd, UFFDIO_ZEROPAGE, nothing) } {
                Err(Errno::INVAL) if !self.is_reading.load(SeqCst) => return true,
                Err(Errno::INVAL | Errno::AGAIN) if self.is_running.load(SeqCst) => {}
                _ => return false,
            }
            if began.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return false;
            }
            std::thread::yield_now();
        }
    }

    /// Gives `lost` each range that has lost its pages since `seen`, and moves that on.
    pub fn catch_up(&self, seen: &mut usize, mut lost: impl FnMut(Range<usize>)) {
        let first = std::mem::replace(seen, self.events.load(SeqCst));
        for number in (first..*seen).take(HISTORY) {
            let [start, end] = &self.history[number % HISTORY];
            lost(start.load(SeqCst)..end.load(SeqCst));
        }
        if self.events.load(SeqCst) - first >= HISTORY {
            lost(0..usize::MAX);
        }
    }

    /// Watches the mappings that hold `memory`, which must stay mapped meanwhile. Returns their
    /// extent, and whether they are watched.
    ///
    /// Watching part of a mapping would split it, and `mremap` refuses one that is split.
    pub fn watch(&self, memory: Range<usize>) -> (Range<usize>, bool) {
        let watch = || {
            let (extent, is_private) = mappings_of(&memory)?;
            let request = uffdio_register {
                range: uffdio_range {
                    start: extent.start as u64,
                    len: extent.len() as u64,
                },
                // UFFDIO_REGISTER_MODE_WP, which the bindings lack.
                mode: 1 << 1,
                ioctls: 0,
            };
            // SAFETY: that is the request's argument.
            if !is_private || unsafe { control(&self.fd, UFFDIO_REGISTER, request) }.is_err() {
                return Some((extent, false));
            }
            // Another thread may have changed the rest of them before they were watched.
            mappings_of(&memory)
        };
        watch().unwrap_or((memory, false))
    }
}

/// # Safety
///
/// `A` must be the argument of `request`, and the request must leave the program's memory alone.
unsafe fn control<A>(fd: &OwnedFd, request: u32, mut argument: A) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request as _, &raw mut argument) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// The extent of the mappings that hold `memory`, and whether all are private, anonymous and
/// writable. A file's pages can be replaced through the file, which raises no event.
fn mappings_of(memory: &Range<usize>) -> Option<(Range<usize>, bool)> {
    let (mut first, mut is_private) = (None, true);
    for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_whitespace();
        let (start, end) = words.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        if end? > memory.start {
            let (rights, inode) = (words.next()?, words.nth(2)?);
            let is_anonymous = inode == "0" || words.next() == Some("/anon_hugepage");
            is_private &= is_anonymous && rights.starts_with("rw") && rights.ends_with('p');
            let first = *first.get_or_insert(start?);
            if end? >= memory.end {
                return Some((first..end?, is_private));
            }
        }
    }
    None
}

/// Keeps `dlclose` from taking the thread's code away, if this is part of a plug-in.
fn stay_loaded() {
    let mut found = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the name is read only if it was found, and no new library is loaded.
    unsafe {
        if libc::dladdr(stay_loaded as *const _, found.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(found.assume_init().dli_fname, flags);
        }
    }
}
