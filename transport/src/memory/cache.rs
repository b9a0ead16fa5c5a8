//! Registrations that outlast their operation, for memory that is used again.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tautline_hw::shared::SourceBuf;

use super::domain::Domain;
use super::monitor::Monitor;
use super::regions::{Finder, RegionInfo};
use crate::os::coarse_now;

/// One more takes the place of the one that was used longest ago.
const MAX_ENTRIES: usize = 4096;
/// The same for their bytes in all, as a share of the host's memory. Pinned pages cannot be swapped out.
const MEMORY_SHARE: usize = 16;
/// One that has not been used for between one and two of these ends.
const SWEEP_INTERVAL: Duration = Duration::from_secs(15);
/// How many entries that start at or before some memory are tried for it.
const NEIGHBOURS: usize = 8;
/// Mappings that are remembered. One more starts afresh.
const MAX_MAPPINGS: usize = 256;

#[derive(Debug)]
struct Entry<T> {
    /// `None` remembers a refusal.
    value: Option<Arc<T>>,
    /// `None` for ordinary memory, which the monitor watches.
    region: Option<RegionInfo>,
    used: u64,
}

fn host_memory() -> usize {
    let host = rustix::system::sysinfo();
    (host.totalram as usize).saturating_mul(host.mem_unit as usize)
}

/// Values that hold for some bytes as long as those stay on the same pages.
#[derive(Debug)]
pub(super) struct Cache<T> {
    /// By start and end.
    entries: BTreeMap<(usize, usize), Entry<T>>,
    /// Mappings, and whether the monitor watches them.
    mappings: Vec<(Range<usize>, bool)>,
    domain: &'static Domain,
    /// From the first ordinary memory on, with how many of its events have been seen.
    monitor: Option<(&'static Monitor, usize)>,
    pub regions: Finder,
    /// The version of the list of regions at the last `tidy`.
    tidied: u64,
    uses: u64,
    pub max_bytes: usize,
    /// The time of the last sweep, and what `uses` was then.
    swept: (Duration, u64),
}

impl<T> Cache<T> {
    pub fn new() -> Self {
        let domain = Domain::get();
        Self {
            entries: BTreeMap::new(),
            mappings: Vec::new(),
            domain,
            monitor: None,
            regions: Finder::new(&domain.regions),
            tidied: 0,
            uses: 0,
            max_bytes: host_memory() / MEMORY_SHARE,
            swept: (coarse_now(), 0),
        }
    }

    /// The value for `memory`, or for more that holds it. If there is none yet, `make` is called,
    /// and may count on the memory being writable. `None` if it could go stale, or `make` fails
    /// even after the idle ones have been dropped.
    pub fn get(
        &mut self,
        memory: SourceBuf<'_>,
        mut make: impl FnMut() -> Option<T>,
    ) -> Option<Arc<T>> {
        let (start, end) = (
            memory.as_ptr().addr(),
            memory.as_ptr().addr() + memory.len(),
        );
        let region = self.regions.find(start, memory.len());
        if region.is_none() && !self.is_watched(start..end) {
            return None;
        }
        self.uses += 1;
        let before = self.entries.range_mut(..=(start, usize::MAX)).rev();
        let found = before.take(NEIGHBOURS).find(|(range, entry)| {
            let is_refused = entry.value.is_none() && **range == (start, end);
            entry.region == region && range.1 >= end && (entry.value.is_some() || is_refused)
        });
        if let Some((_, entry)) = found {
            // A refusal ages, and is then tried again.
            let value = entry.value.clone()?;
            entry.used = self.uses;
            return Some(value);
        }
        self.make_room(if region.is_some() { 0 } else { memory.len() });
        let value = make().or_else(|| self.drop_idle().then(make)?);
        let (value, used) = (value.map(Arc::new), self.uses);
        let entry = Entry {
            value: value.clone(),
            region,
            used,
        };
        self.entries.insert((start, end), entry);
        value
    }

    /// Drops the entries that were used longest ago, until one more fits that has `len` bytes outside
    /// regions. The latest stays, so that two vast buffers can take turns.
    fn make_room(&mut self, len: usize) {
        if self.entries.len() == MAX_ENTRIES {
            let oldest = self.entries.values().map(|entry| entry.used).min();
            self.entries.retain(|_, entry| Some(entry.used) != oldest);
        }
        let is_counted = |entry: &Entry<T>| entry.value.is_some() && entry.region.is_none();
        let counted = self.entries.iter().filter(|(_, entry)| is_counted(entry));
        let mut counted = Vec::from_iter(counted.map(|(range, entry)| (entry.used, *range)));
        let mut bytes = len
            + counted
                .iter()
                .map(|(_, (start, end))| end - start)
                .sum::<usize>();
        if bytes <= self.max_bytes {
            return;
        }
        counted.sort_unstable();
        counted.pop();
        for (_, (start, end)) in counted {
            if bytes > self.max_bytes {
                bytes -= end - start;
                self.entries.remove(&(start, end));
            }
        }
    }

    fn is_watched(&mut self, memory: Range<usize>) -> bool {
        if self.monitor.is_none() {
            self.monitor = self.domain.monitor().map(|monitor| (monitor, 0));
        }
        let Some((monitor, _)) = self.monitor.filter(|(monitor, _)| monitor.settle()) else {
            return false;
        };
        self.catch_up();
        let holds = |known: &Range<usize>| known.start <= memory.start && memory.end <= known.end;
        if let Some((_, is_watched)) = self.mappings.iter().find(|(known, _)| holds(known)) {
            return *is_watched;
        }
        if self.mappings.len() == MAX_MAPPINGS {
            self.mappings.clear();
        }
        self.mappings.push_mut(monitor.watch(memory)).1
    }

    fn catch_up(&mut self) {
        let Some((monitor, seen)) = &mut self.monitor else {
            return;
        };
        monitor.catch_up(seen, |lost| {
            let is_spared = |start, end| end <= lost.start || lost.end <= start;
            self.entries
                .retain(|&(start, end), entry| entry.region.is_some() || is_spared(start, end));
            self.mappings
                .retain(|(known, _)| is_spared(known.start, known.end));
        });
    }

    /// Forgets one value.
    pub fn remove(&mut self, value: &Arc<T>) {
        let is_it = |other: &Arc<T>| Arc::ptr_eq(other, value);
        self.entries
            .retain(|_, entry| !entry.value.as_ref().is_some_and(is_it));
    }

    /// Drops the values that nothing else holds. False if there were none.
    pub fn drop_idle(&mut self) -> bool {
        let before = self.entries.len();
        let is_idle = |value: &Arc<T>| Arc::strong_count(value) == 1;
        self.entries
            .retain(|_, entry| !entry.value.as_ref().is_some_and(is_idle));
        self.entries.len() < before
    }

    /// Drops the values of memory that is gone, or that has not been used for a while.
    pub fn tidy(&mut self, now: Duration) {
        self.catch_up();
        let regions = &self.domain.regions;
        if std::mem::replace(&mut self.tidied, regions.version()) != self.tidied {
            self.entries
                .retain(|_, entry| entry.region.is_none_or(|region| regions.holds(&region)));
        }
        if now >= self.swept.0 + SWEEP_INTERVAL {
            let (_, uses) = std::mem::replace(&mut self.swept, (now, self.uses));
            self.entries.retain(|_, entry| entry.used > uses);
            // No event says when a mapping that is not watched gives way to one that could be.
            self.mappings.retain(|(_, is_watched)| *is_watched);
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }
}
