//! Memory that peers may read, and the record that tells them whether they still might.
//!
//! Closing a libfabric MR neither stops an access that has begun nor, on some providers,
//! refuses a later one. So no memory is ever opened for writing, and a reader checks here, after
//! its read, that the MR was open all along.

use tautline_abi::libfabric::FI_REMOTE_READ;
use tautline_hw::shared::{DestBuf, Mapping};
use tautline_transport::memory::Table;
use tautline_transport::{Atomic, Mr, OpenError, RemoteKey, Width};

use super::domain::{Domain, FiMr};
use super::port::Port;

/// A region's number is its line, with a serial number above that.
const LINES: u32 = 512;
pub(super) const LINE_SIZE: usize = size_of::<u64>();

/// Where in an MR table the number of an open MR stands.
pub(super) fn line_of(region: u32) -> usize {
    (region % LINES) as usize * LINE_SIZE
}

pub(super) struct MrTable {
    open: Table<(), FiMr>,
    region: FiMr,
    lines: Mapping,
    serial: u32,
}

impl MrTable {
    /// # Safety
    ///
    /// `port` must belong to `domain`. Every later call must pass the same two, and both must
    /// outlive the result.
    pub unsafe fn new(domain: &Domain, port: &Port) -> Result<Self, OpenError> {
        let lines = super::bounce::map(LINES as usize * LINE_SIZE)?;
        Ok(Self {
            open: Table::new(LINES as usize),
            // SAFETY: the region drops before the lines.
            region: unsafe { domain.register(&port.endpoint, lines.view(), FI_REMOTE_READ) }?,
            lines,
            serial: 0,
        })
    }

    /// # Safety
    ///
    /// The memory must stay valid until [`close`](Self::close) or the MR table's drop.
    pub unsafe fn open(&mut self, domain: &Domain, port: &Port, memory: DestBuf<'_>) -> Option<Mr> {
        let line = self.open.vacancy()? as u32;
        // SAFETY: the caller's promise.
        let region = unsafe { domain.register(&port.endpoint, memory, FI_REMOTE_READ) };
        let region = region
            .inspect_err(|why| tracing::debug!(%why, "using frames"))
            .ok()?;
        self.serial = self.serial % (u32::MAX / LINES) + 1;
        let remote = RemoteKey {
            index: self.serial * LINES + line,
            key: region.key,
            address: region.base,
            extra: [self.region.base, self.region.key],
        };
        self.write(remote.index, remote.index.into());
        Some(self.open.register_mr(region, remote))
    }

    pub fn close(&mut self, mr: &Mr) {
        self.write(mr.remote.index, 0);
        self.open.deregister_mr(mr);
    }

    fn write(&self, region: u32, value: u64) {
        let line = self.lines.view().skip(line_of(region));
        line.atomic(Atomic::Swap(value.to_le()), Width::Eight);
    }
}
