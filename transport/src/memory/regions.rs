//! The list of a process's regions, and each link's copy of the parts that it uses.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Answers that a cache keeps. One more starts it afresh.
const MAX_CACHED: usize = 1 << 14;

/// What kind of memory a region is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Host memory that the program brought.
    Host,
    /// Library memory, at this offset in the domain's file, which peers on the host can map.
    File(u64),
    /// A GPU's memory, which the processor cannot touch. See
    /// [`Domain::register_dma_buf`](super::Domain::register_dma_buf).
    Device,
}

/// Where a region lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionInfo {
    /// No other region ever has it, so whatever is kept under it cannot go stale.
    pub id: u64,
    /// The address of its first byte.
    pub start: usize,
    /// Its length in bytes.
    pub len: usize,
    /// Its kind.
    pub backing: Backing,
}

#[derive(Debug)]
struct Listed {
    region: RegionInfo,
    refusal: Option<String>,
}

#[derive(Debug)]
pub(super) struct Regions {
    pid: u32,
    by_start: Mutex<BTreeMap<usize, Listed>>,
    /// Counts additions and removals, which lets a cache do without the lock.
    version: AtomicU64,
}

impl Regions {
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            by_start: Mutex::default(),
            version: AtomicU64::new(0),
        }
    }

    /// False in a forked child, where a lock may be held for good and the file is the parent's.
    pub fn is_ours(&self) -> bool {
        self.pid == std::process::id()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<usize, Listed>> {
        self.by_start.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn version(&self) -> u64 {
        // Pairs with the releases below, which come before the memory can have another use.
        self.version.load(Acquire)
    }

    /// Memory that is empty or overlaps a region is not listed, and so counts as ordinary.
    pub fn add(&'static self, start: usize, len: usize, backing: Backing) -> Entry {
        let mut all = self.lock();
        let before_end = all
            .range(..start + len)
            .next_back()
            .map(|(_, it)| it.region);
        if len == 0 || before_end.is_some_and(|other| other.start + other.len > start) {
            return Entry(None);
        }
        let id = self.version.fetch_add(1, Release);
        let region = RegionInfo {
            id,
            start,
            len,
            backing,
        };
        all.insert(
            start,
            Listed {
                region,
                refusal: None,
            },
        );
        Entry(Some((self, start)))
    }

    /// The region or the gap between regions that holds an address.
    pub fn around(&self, address: usize) -> (Range<usize>, Option<RegionInfo>) {
        let all = self.lock();
        let before = all.range(..=address).next_back().map(|(_, it)| it.region);
        let end = before.map_or(0, |region| region.start + region.len);
        match before {
            Some(region) if address < end => (region.start..end, before),
            _ => (
                end..all
                    .range(address..)
                    .next()
                    .map_or(usize::MAX, |(start, _)| *start),
                None,
            ),
        }
    }

    pub fn holds(&self, region: &RegionInfo) -> bool {
        self.lock()
            .get(&region.start)
            .is_some_and(|it| it.region == *region)
    }

    pub fn set_refusal(&self, start: usize, refusal: Option<String>) {
        if let Some(listed) = self.lock().get_mut(&start) {
            listed.refusal = refusal;
        }
    }
}

/// Keeps a region in its domain's list.
#[derive(Debug)]
pub struct Entry(Option<(&'static Regions, usize)>);

impl Entry {
    pub(super) fn is_listed(&self) -> bool {
        self.0.is_some()
    }

    /// Why the last NIC that tried could not register this region of a GPU's.
    pub fn refusal(&self) -> Option<String> {
        let (regions, start) = self.0.filter(|(regions, _)| regions.is_ours())?;
        regions.lock().get(&start)?.refusal.clone()
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some((regions, start)) = self.0.filter(|(regions, _)| regions.is_ours()) {
            let mut all = regions.lock();
            all.remove(&start);
            regions.version.fetch_add(1, Release);
        }
    }
}

/// Finds regions by address, and takes no lock while the list stays the same.
#[derive(Debug)]
pub(super) struct Finder {
    pub regions: &'static Regions,
    version: u64,
    /// Regions and gaps by their starts, with their ends.
    known: BTreeMap<usize, (usize, Option<RegionInfo>)>,
}

impl Finder {
    pub fn new(regions: &'static Regions) -> Self {
        Self {
            regions,
            version: 0,
            known: BTreeMap::new(),
        }
    }

    /// The region that holds all `len` bytes at `start`.
    pub fn find(&mut self, start: usize, len: usize) -> Option<RegionInfo> {
        let version = self.regions.version();
        if std::mem::replace(&mut self.version, version) != version
            || self.known.len() == MAX_CACHED
        {
            self.known.clear();
        }
        let (end, region) = match self.known.range(..=start).next_back() {
            Some((_, &known)) if start < known.0 => known,
            _ => {
                let (range, region) = self.regions.around(start);
                self.known.insert(range.start, (range.end, region));
                (range.end, region)
            }
        };
        region.filter(|_| len <= end - start)
    }
}
