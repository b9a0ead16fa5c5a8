//! Memory regions, and reads and writes of those of peers.

use std::ptr::null_mut;

use tautline::{Access, Buffer, Error, Filter, Label, Message, RawBytes, Target};
use tautline_abi::libfabric::*;

use super::Domain;
use super::atomic_request::REQUEST;
use super::call::{Call, OpClass};
use super::gpu::DeviceRegion;
use super::operations::Session;
use super::outputs::Outlet;
use super::pending::{CqInfo, Kind};
use super::region::{Keeper, Region};
use crate::status::{self, Status, ensure};

/// An offset into a peer's region, and the region's key.
pub type Place = (u64, u64);

/// These bits of a key that the plug-in chooses are its region's address, so a peer can find the offset.
const BASE_BITS: u32 = 48;
const BASE: u64 = (1 << BASE_BITS) - 1;

/// The entry that a peer's `fi_writedata` raises here.
const NOTICE: CqInfo = CqInfo {
    context: null_mut(),
    flags: FI_RMA | FI_REMOTE_WRITE,
    buffer: null_mut(),
    way: OpClass::Receive,
    wants_entry: true,
};

impl Domain {
    /// Gives the key of the memory's window if it needs one, and its name if it is on a GPU.
    ///
    /// # Safety
    ///
    /// The memory must allow `access` until [`Domain::deregister`].
    pub unsafe fn register(
        &mut self,
        key: u64,
        memory: RawBytes,
        access: u64,
        is_on_gpu: bool,
    ) -> Status<(Option<u64>, Option<DeviceRegion>)> {
        // SAFETY: the caller's promise.
        unsafe {
            let device = is_on_gpu
                .then(|| self.regions.devices.add(memory))
                .transpose()?;
            let window = self.open_window(key, memory, device, access);
            window
                .map(|key| (key, device))
                .inspect_err(|_| self.deregister(None, device))
        }
    }

    pub fn deregister(&mut self, window: Option<u64>, device: Option<DeviceRegion>) {
        if let Some(key) = window {
            self.close_window(key);
        }
        if let Some(device) = device {
            self.regions.devices.remove(device);
        }
    }

    /// Opens memory to the peers of every endpoint, and gives its key, unless `access` is only local.
    ///
    /// # Safety
    ///
    /// The memory must allow that access until [`Domain::close_window`].
    unsafe fn open_window(
        &mut self,
        mut key: u64,
        mut memory: RawBytes,
        device: Option<DeviceRegion>,
        access: u64,
    ) -> Status<Option<u64>> {
        let access = match (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0) {
            (true, true) => Access::ReadWrite,
            (true, false) => Access::Read,
            (false, true) => Access::Write,
            (false, false) => return Ok(None),
        };
        // MPI libraries open the whole address space for a dynamic window.
        let is_sparse = memory.start.is_null() || memory.len > isize::MAX as usize;
        memory.len = memory.len.min(isize::MAX as usize);
        if self.dialect.chooses_keys {
            key = self.choose_key(memory.start.addr() as u64)?;
        }
        ensure(!self.regions.open.contains_key(&key), FI_ENOKEY)?;
        let region = Region {
            memory,
            device,
            access,
            is_sparse,
            counter: None,
        };
        self.regions.open.insert(key, region);
        // The endpoints that did open it must not outlast the program's memory.
        (self.expose_everywhere(key).map(|()| Some(key))).inspect_err(|_| self.close_window(key))
    }

    fn choose_key(&mut self, address: u64) -> Status<u64> {
        ensure(address <= BASE, FI_EINVAL)?;
        let mut keys = (0..=u16::MAX).map(|_| {
            self.key_serial = self.key_serial.wrapping_add(1);
            u64::from(self.key_serial) << BASE_BITS | address
        });
        keys.find(|key| !self.regions.open.contains_key(key))
            .ok_or(FI_ENOKEY)
    }

    /// Has a counter count peers' writes to a region.
    pub fn count_writes(&mut self, key: u64, counter: usize) -> Status {
        let region = self.regions.open.get_mut(&key).ok_or(FI_EINVAL)?;
        ensure(region.counter.is_none(), FI_EINVAL)?;
        region.counter = Some(counter);
        self.expose_everywhere(key)
    }

    fn expose_everywhere(&mut self, key: u64) -> Status {
        let endpoints = Vec::from_iter(self.endpoints.iter().map(|(index, _)| index));
        endpoints
            .into_iter()
            .try_for_each(|index| self.expose(index, key))
    }

    /// Opens every region on an endpoint, or opens it again for a new counter.
    pub fn expose_all(&mut self, endpoint: usize) -> Status {
        let keys = Vec::from_iter(self.regions.open.keys().copied());
        keys.into_iter()
            .try_for_each(|key| self.expose(endpoint, key))
    }

    fn expose(&mut self, endpoint: usize, key: u64) -> Status {
        let (region, endpoint) = (self.regions.open[&key], &mut self.endpoints[endpoint]);
        let has_counter = endpoint.books.remote.iter().any(|it| it.counter.is_some());
        let tally = (has_counter || region.counter.is_some()).then(|| endpoint.books.tally.clone());
        self.counts_served |= tally.is_some();
        let Some(engine) = endpoint.engine() else {
            return Ok(());
        };
        engine.revoke(key.into());
        let Region { memory, access, .. } = region;
        let keeper = (region.is_sparse || tally.is_some()).then_some(Keeper { key, region, tally });
        // SAFETY: a region's memory is valid until `close_window`, which revokes it here too. The keeper
        // admits only those parts of a sparse one that are there.
        let opened = unsafe {
            match (region.device, keeper) {
                (Some(device), keeper) => {
                    let keeper = keeper.map(|it| Box::new(it) as _);
                    engine.register_device_as(
                        key.into(),
                        self.regions.devices.get(device),
                        access,
                        keeper,
                    )
                }
                (None, Some(keeper)) => {
                    engine.register_raw_with(key.into(), memory, access, keeper)
                }
                (None, None) => engine.register_raw(key.into(), memory, access),
            }
        };
        opened.map_err(|error| status::of(&error))
    }

    fn close_window(&mut self, key: u64) {
        for index in Vec::from_iter(self.endpoints.iter().map(|(index, _)| index)) {
            if let Ok(mut session) = self.session(index) {
                session.engine.revoke(key.into());
                // A later region with this key must not be credited with them.
                session.count_tally();
            }
        }
        self.regions.open.remove(&key);
    }
}

impl Session<'_> {
    pub(super) fn target(&mut self, call: &Call, (at, key): Place) -> Status<Target> {
        let base = if self.books.dialect.has_virtual_addresses {
            key & BASE
        } else {
            0
        };
        Ok(Target::new(self.peer(call.address)?, key).at(at.wrapping_sub(base)))
    }

    /// Counts what the engine has served. True if there was anything.
    #[cold]
    pub(super) fn count_tally(&mut self) -> bool {
        self.books.tally.clone().with(|served| {
            let is_any = !served.is_empty();
            for (key, counts) in served.drain() {
                for changed in [false, true] {
                    (0..counts[usize::from(changed)])
                        .for_each(|_| self.count_served(key, changed, !changed));
                }
            }
            is_any
        })
    }

    /// A region's counter counts what changes it. An endpoint's take whatever fetches for a read.
    pub(super) fn count_served(&mut self, key: u64, changed: bool, fetched: bool) {
        self.outputs
            .count(&self.books.remote[usize::from(!fetched)], true);
        let counter = self
            .regions
            .open
            .get(&key)
            .and_then(|region| region.counter);
        let outlet = Outlet {
            counter: counter.filter(|_| changed),
            ..Outlet::default()
        };
        self.outputs.count(&outlet, true);
    }

    /// # Safety
    ///
    /// The pieces must be writable until the completion.
    pub unsafe fn read(&mut self, mut call: Call, place: Place, pieces: &[RawBytes]) -> Status {
        let report = self.prepare(&mut call, OpClass::Read, FI_RMA)?;
        let target = self.target(&call, place)?;
        let ticket = match self.regions.devices.find(pieces)? {
            Some(buffer) => self.engine.post_get(target, buffer),
            // SAFETY: the caller's promise.
            None => unsafe { self.engine.post_get_raw(target, pieces) },
        };
        self.track(ticket, report, Kind::Plain, false);
        Ok(())
    }

    /// A write always completes at the level of delivery.
    ///
    /// # Safety
    ///
    /// The pieces must be readable until the completion, or during the call if they are injected.
    pub unsafe fn write(&mut self, mut call: Call, place: Place, pieces: &[RawBytes]) -> Status {
        let report = self.prepare(&mut call, OpClass::Write, FI_RMA)?;
        let target = self.target(&call, place)?;
        let len = || pieces.iter().map(|piece| piece.len as u64).sum();
        let notice = call
            .has(FI_REMOTE_CQ_DATA)
            .then(|| Label::notice(len()).with_data(call.data));
        let owned = if call.has(FI_INJECT) {
            self.ensure_room_for_copy()?;
            // SAFETY: the caller's promise.
            Some(Buffer::from(unsafe { self.copy_of(pieces) }?))
        } else {
            self.regions.devices.find(pieces)?.map(Buffer::from)
        };
        let ticket = if let Some(buffer) = owned {
            match notice {
                Some(label) => self.engine.post_put_notify(target, buffer, label),
                None => self.engine.post_put(target, buffer),
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.engine.post_put_raw(target, pieces, notice) }
        };
        self.track(ticket, report, Kind::Plain, call.has(FI_INJECT));
        Ok(())
    }

    /// Posts the receive for the next notice of a write, whose tag is the write's length.
    pub(super) fn await_notice(&mut self) {
        if self.books.caps & FI_RMA != 0 {
            let ticket = self
                .engine
                .post_recv(Filter::notice(0).ignoring(!REQUEST), Buffer::Empty);
            self.track(ticket, NOTICE, Kind::Notice, false);
        }
    }

    pub(super) fn noticed(&mut self, result: Result<&Message, &Error>) {
        if let Ok(message) = result {
            let mut entry = self.entry(NOTICE, Some(message));
            entry.tagged.len = std::mem::take(&mut entry.tagged.tag) as usize;
            self.outputs
                .push(&self.books.outlets[OpClass::Receive as usize], entry);
        }
        self.await_notice();
    }
}
