//! Memory that peers may reach, and the record that tells them whether they still may.
//!
//! On some providers, closing an MR neither stops an access that has begun nor refuses a later one.
//! There no memory is opened for writing, and a reader checks here, after its read, that the MR was
//! open all along. On the others a peer checks beforehand, which gives it a lease. A device uses its
//! keys again, so those that a lease may still name are kept from fitting another MR.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;
use tautline_abi::libfabric::{FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE};
use tautline_hw::shared::{Mapping, SourceBuf};
use tautline_transport::memory::{Sources, Table};
use tautline_transport::os::coarse_now;
use tautline_transport::{Access, Atomic, Mr, OpenError, RemoteKey, Width};

use super::domain::{Domain, FiMr, map};
use super::port::Port;

/// An MR's number is its line, with a serial number above that.
const LINES: u32 = 4096;
pub(super) const LINE_SIZE: usize = size_of::<u64>();

/// How long after seeing an MR open a peer may begin to use it.
pub(super) const LEASE: Duration = Duration::from_secs(1);
/// After this long, a transfer is left to frames, which need nothing of the provider but messages.
pub(super) const TRANSFER_TIMEOUT: Duration = Duration::from_secs(5);
const QUARANTINE: Duration = LEASE.saturating_add(TRANSFER_TIMEOUT).saturating_mul(2);
/// While this many keys are in quarantine, no more memory is opened.
const MAX_QUARANTINED: usize = 4 * LINES as usize;

/// What a provider can be trusted with, beside reads.
#[derive(Clone, Copy)]
pub(super) struct Powers {
    /// Closing an MR ends every access to it.
    pub closes_at_once: bool,
    /// That, and the NIC answers writes.
    pub writes: bool,
}

/// A key, and the addresses at which it works.
type Reach = (u64, Range<u64>);

/// Where in an MR table the number of an open MR stands.
pub(super) fn line_of(number: u32) -> usize {
    (number % LINES) as usize * LINE_SIZE
}

struct Lines {
    region: FiMr,
    memory: Mapping,
    taken: RefCell<Slab<()>>,
    serial: Cell<u32>,
    /// MRs that have been closed, oldest first, each with the end of its quarantine. `None` where
    /// peers have no leases.
    closed: Option<RefCell<VecDeque<(Reach, Duration)>>>,
}

impl Lines {
    /// Whether an operation that was meant for a closed MR could reach this one.
    fn is_quarantined(&self, (key, at): &Reach) -> bool {
        let is_alike =
            |(old, there): &Reach| old == key && there.start < at.end && at.start < there.end;
        self.closed.as_ref().is_some_and(|closed| {
            let closed = closed.borrow();
            closed.len() >= MAX_QUARANTINED || closed.iter().any(|(old, _)| is_alike(old))
        })
    }

    fn write(&self, number: u32, value: u32) {
        let line = self.memory.view().skip(line_of(number));
        line.atomic(Atomic::Swap(u64::from(value).to_le()), Width::Eight);
    }
}

/// Open memory. Its line is cleared before it is closed.
struct Permit {
    number: u32,
    reach: Reach,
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
        let reach = (region.key, region.base..region.base + memory.len() as u64);
        if lines.is_quarantined(&reach) {
            return None;
        }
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
                reach,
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
        if let Some(closed) = &self.lines.closed {
            (closed.borrow_mut()).push_back((self.reach.clone(), coarse_now() + QUARANTINE));
        }
    }
}

pub(super) struct MrTable {
    windows: Table<(), Permit>,
    sources: Sources<Permit>,
    lines: Rc<Lines>,
    powers: Powers,
}

impl MrTable {
    /// # Safety
    ///
    /// `port` must belong to `domain`. Every later call must pass the same two, and both must
    /// outlive the result.
    pub unsafe fn new(domain: &Domain, port: &Port, powers: Powers) -> Result<Self, OpenError> {
        let memory = map(LINES as usize * LINE_SIZE)?;
        // Pages that were never written would be pinned as the kernel's page of zeros.
        let access = FI_REMOTE_READ | FI_READ;
        let lines = Lines {
            // SAFETY: the region drops before the memory.
            region: unsafe { domain.register(&port.endpoint, memory.view().as_source(), access) }?,
            memory,
            taken: RefCell::default(),
            serial: Cell::new(0),
            closed: powers.closes_at_once.then(RefCell::default),
        };
        Ok(Self {
            windows: Table::new(LINES as usize),
            sources: Sources::default(),
            lines: Rc::new(lines),
            powers,
        })
    }

    /// # Safety
    ///
    /// The memory must stay valid until [`close`](Self::close) or the MR table's drop.
    pub unsafe fn open(
        &mut self,
        on: (&Domain, &Port),
        memory: SourceBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        let rights = match access {
            Access::Read => FI_REMOTE_READ,
            _ if !self.powers.writes => return None,
            Access::Write => FI_REMOTE_WRITE,
            Access::ReadWrite => FI_REMOTE_READ | FI_REMOTE_WRITE,
        };
        // SAFETY: the caller's promise.
        let open = || unsafe { Permit::new(&self.lines, on, memory, rights) };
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
        if let Some(closed) = &self.lines.closed {
            let mut closed = closed.borrow_mut();
            while closed.pop_front_if(|(_, end)| now >= *end).is_some() {}
        }
    }
}
