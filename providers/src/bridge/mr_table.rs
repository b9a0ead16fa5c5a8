//! Memory that peers may read, and the record that tells them whether they still might.
//!
//! Closing a libfabric MR neither stops an access that has begun nor, on some providers,
//! refuses a later one. So no memory is ever opened for writing, and a reader checks here, after
//! its read, that the MR was open all along.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;
use tautline_abi::libfabric::{FI_READ, FI_REMOTE_READ};
use tautline_hw::shared::{Mapping, SourceBuf};
use tautline_transport::memory::{Sources, Table};
use tautline_transport::{Atomic, Mr, OpenError, RemoteKey, Width};

use super::domain::{Domain, FiMr, map};
use super::port::Port;

/// An MR's number is its line, with a serial number above that.
const LINES: u32 = 4096;
pub(super) const LINE_SIZE: usize = size_of::<u64>();

/// Where in an MR table the number of an open MR stands.
pub(super) fn line_of(number: u32) -> usize {
    (number % LINES) as usize * LINE_SIZE
}

struct Lines {
    region: FiMr,
    memory: Mapping,
    taken: RefCell<Slab<()>>,
    serial: Cell<u32>,
}

impl Lines {
    fn write(&self, number: u32, value: u32) {
        let line = self.memory.view().skip(line_of(number));
        line.atomic(Atomic::Swap(u64::from(value).to_le()), Width::Eight);
    }
}

/// Open memory. Its line is cleared before it is closed.
struct Permit {
    number: u32,
    lines: Rc<Lines>,
    _region: FiMr,
}

impl Permit {
    /// # Safety
    ///
    /// As [`Domain::register`].
    unsafe fn new(
        lines: &Rc<Lines>,
        (domain, port): (&Domain, &Port),
        memory: SourceBuf<'_>,
        access: u64,
    ) -> Option<(Self, RemoteKey)> {
        if lines.taken.borrow().len() == LINES as usize {
            return None;
        }
        // SAFETY: the caller's promise.
        let region = unsafe { domain.register(&port.endpoint, memory, access) };
        let region = region
            .inspect_err(|why| tracing::debug!(%why, "using frames"))
            .ok()?;
        lines
            .serial
            .set(lines.serial.get() % (u32::MAX / LINES) + 1);
        let number = lines.serial.get() * LINES + lines.taken.borrow_mut().insert(()) as u32;
        lines.write(number, number);
        let remote = RemoteKey {
            index: number,
            nic: 0,
            key: region.key,
            address: region.base,
            extra: [lines.region.base, lines.region.key],
        };
        let lines = lines.clone();
        Some((
            Self {
                number,
                lines,
                _region: region,
            },
            remote,
        ))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.lines.write(self.number, 0);
        self.lines
            .taken
            .borrow_mut()
            .remove((self.number % LINES) as usize);
    }
}

pub(super) struct MrTable {
    windows: Table<(), Permit>,
    sources: Sources<Permit>,
    lines: Rc<Lines>,
}

impl MrTable {
    /// # Safety
    ///
    /// `port` must belong to `domain`. Every later call must pass the same two, and both must
    /// outlive the result.
    pub unsafe fn new(domain: &Domain, port: &Port) -> Result<Self, OpenError> {
        let memory = map(LINES as usize * LINE_SIZE)?;
        // Pages that were never written would be pinned as the kernel's page of zeros.
        let access = FI_REMOTE_READ | FI_READ;
        let lines = Lines {
            // SAFETY: the region drops before the memory.
            region: unsafe { domain.register(&port.endpoint, memory.view().as_source(), access) }?,
            memory,
            taken: RefCell::default(),
            serial: Cell::new(0),
        };
        Ok(Self {
            windows: Table::new(LINES as usize),
            sources: Sources::default(),
            lines: Rc::new(lines),
        })
    }

    /// # Safety
    ///
    /// The memory must stay valid until [`close`](Self::close) or the MR table's drop.
    pub unsafe fn open(&mut self, on: (&Domain, &Port), memory: SourceBuf<'_>) -> Option<Mr> {
        // SAFETY: the caller's promise.
        let open = || unsafe { Permit::new(&self.lines, on, memory, FI_REMOTE_READ) };
        let (permit, remote) = open().or_else(|| self.sources.close_idle().then(open)?)?;
        Some(self.windows.register_mr(permit, remote))
    }

    /// Opens the source of a long message, if that can last.
    pub fn open_source(&mut self, on: (&Domain, &Port), memory: SourceBuf<'_>) -> Option<Mr> {
        // SAFETY: a NIC answers the reads, from pages that it has pinned.
        let open = || unsafe { Permit::new(&self.lines, on, memory, FI_REMOTE_READ | FI_READ) };
        self.sources.open(memory, open)
    }

    pub fn close(&mut self, mr: &Mr, is_idle: bool) {
        self.windows.deregister_mr(mr);
        self.sources.close(mr, is_idle);
    }

    pub fn tidy(&mut self, now: Duration) {
        self.sources.tidy(now);
    }
}
