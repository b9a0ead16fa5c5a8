//! A memory region that peers can reach.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use tautline::{Access, Custodian, RawBytes};

use super::gpu::{DeviceRegion, DeviceRegions};
use crate::mapped;

#[derive(Default)]
pub struct Regions {
    /// Those that peers can reach, by key.
    pub open: HashMap<u64, Region>,
    pub devices: DeviceRegions,
}

#[derive(Clone, Copy)]
pub struct Region {
    pub memory: RawBytes,
    pub device: Option<DeviceRegion>,
    pub access: Access,
    /// It spans the address space, so each operation's bytes may or may not be there.
    pub is_sparse: bool,
    /// The counter of peers' writes.
    pub counter: Option<usize>,
}

// SAFETY: the memory is the program's, which has opened it to any thread by registering it.
unsafe impl Send for Region {}

impl Region {
    /// Where a peer's operation goes, if it may.
    pub fn locate(&self, offset: u64, len: u64, needed: Access) -> Option<*mut u8> {
        let is_inside = offset.checked_add(len)? <= self.memory.len as u64;
        let start = self.memory.start.wrapping_add(offset as usize);
        let is_there = || !self.is_sparse || mapped::allows(start, len as usize, needed);
        (is_inside && self.access.allows(needed) && is_there()).then_some(start)
    }
}

/// By key, how many operations have read a region and how many have changed it.
pub type Served = HashMap<u64, [u64; 2]>;

/// The operations that an endpoint has served and not counted yet. The engine may serve them from
/// any thread, for as long as the program computes.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<Served>>);

impl Tally {
    pub fn with<T>(&self, work: impl FnOnce(&mut Served) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Checks and counts the engine's operations on one region.
pub struct Keeper {
    pub key: u64,
    pub region: Region,
    pub tally: Option<Tally>,
}

impl Custodian for Keeper {
    fn admits(&self, offset: u64, len: u64, needed: Access) -> bool {
        self.region.locate(offset, len, needed).is_some()
    }

    fn served(&self, changed: bool) {
        if let Some(tally) = &self.tally {
            tally.with(|served| served.entry(self.key).or_default()[usize::from(changed)] += 1);
        }
    }
}
