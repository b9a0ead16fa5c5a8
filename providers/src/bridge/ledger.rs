//! Memory that peers may read, and the record that tells them whether they still might.
//!
//! Closing a libfabric region neither stops an access that has begun nor, on some providers,
//! refuses a later one. So no memory is ever opened for writing, and a reader checks here, after
//! its read, that the region was open all along.

use slab::Slab;
use tautline_hw::shared::{Landing, Mapping};
use tautline_libfabric::FI_REMOTE_READ;
use tautline_transport::{Atomic, Exposure, Medium, OpenError, Remote, Width};

use super::domain::{Domain, Region};
use super::port::Port;
use super::wire::LedgerKey;

/// A region's number is its line, with a serial number above that.
const LINES: u32 = 512;
pub(super) const LINE_SIZE: usize = size_of::<u64>();

/// Where in a ledger the number of an open region stands.
pub(super) fn line_of(region: u32) -> usize {
    (region % LINES) as usize * LINE_SIZE
}

pub(super) struct Ledger {
    open: Slab<Region>,
    region: Region,
    lines: Mapping,
    serial: u32,
}

impl Ledger {
    /// # Safety
    ///
    /// `port` must belong to `domain`. Every later call must pass the same two, and both must
    /// outlive the result.
    pub unsafe fn new(domain: &Domain, port: &Port) -> Result<Self, OpenError> {
        let lines = super::mail::map(LINES as usize * LINE_SIZE)?;
        Ok(Self {
            open: Slab::new(),
            // SAFETY: the region drops before the lines.
            region: unsafe { domain.register(&port.endpoint, lines.view(), FI_REMOTE_READ) }?,
            lines,
            serial: 0,
        })
    }

    pub fn key(&self) -> LedgerKey {
        LedgerKey {
            base: self.region.base.into(),
            key: self.region.key.into(),
        }
    }

    /// # Safety
    ///
    /// The memory must stay valid until [`close`](Self::close) or the ledger's drop.
    pub unsafe fn open(
        &mut self,
        domain: &Domain,
        port: &Port,
        memory: Landing<'_>,
    ) -> Option<Exposure> {
        let line = u32::try_from(self.open.vacant_key()).ok();
        let line = line.filter(|line| *line < LINES)?;
        // SAFETY: the caller's promise.
        let region = unsafe { domain.register(&port.endpoint, memory, FI_REMOTE_READ) };
        let region = region
            .inspect_err(|why| tracing::debug!(%why, "using frames"))
            .ok()?;
        self.serial = self.serial % (u32::MAX / LINES) + 1;
        let remote = Remote {
            medium: Medium::Device,
            region: self.serial * LINES + line,
            key: region.key,
            address: region.base,
        };
        self.write(remote.region, remote.region.into());
        let handle = self.open.insert(region) as u64;
        Some(Exposure { handle, remote })
    }

    pub fn close(&mut self, exposure: Exposure) {
        self.write(exposure.remote.region, 0);
        self.open.try_remove(exposure.handle as usize);
    }

    fn write(&self, region: u32, value: u64) {
        let line = self.lines.view().skip(line_of(region));
        line.atomic(Atomic::Swap(value.to_le()), Width::Eight);
    }
}
