//! One link's pins and permissions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tautline_hw::shared::SourceBuf;

use super::cache::Cache;
use super::regions::RegionInfo;
use crate::{Mr, RemoteKey};

/// Regions that stay pinned on one link. One more unpins those that are idle.
const MAX_PINS: usize = 4096;

/// What a link has done to the program's memory. Both halves are bounded.
///
/// A `Pin` lets the device use memory for this process's own operations, and gives peers nothing. A
/// region's is made on first use and kept; other memory's is kept while it is in use and the kernel
/// vouches for its pages. A `Permit` opens exactly some bytes to peers, until they are deregistered.
/// Dropping either ends it.
#[derive(Debug)]
pub struct Table<Pin, Permit> {
    permits: Slab<Permit>,
    max_permits: usize,
    /// By the region's id. `None` remembers a refusal.
    pins: BTreeMap<u64, (RegionInfo, Option<Arc<Pin>>)>,
    /// The pins of other memory.
    cache: Cache<Pin>,
    tidied: u64,
}

impl<Pin, Permit> Table<Pin, Permit> {
    /// An empty table.
    pub fn new(max_permits: usize) -> Self {
        Self {
            permits: Slab::new(),
            max_permits,
            pins: BTreeMap::new(),
            cache: Cache::new(),
            tidied: 0,
        }
    }

    /// The region that holds all of `memory`.
    pub fn region(&mut self, memory: SourceBuf<'_>) -> Option<RegionInfo> {
        self.cache
            .regions
            .find(memory.as_ptr().addr(), memory.len())
    }

    /// The pin of the region that holds `memory`. If there is none yet, `pin` is given all of the
    /// region, which is writable. The pin may outlast the region, but is not given out after it.
    pub fn pin(
        &mut self,
        memory: SourceBuf<'_>,
        pin: impl FnOnce(SourceBuf<'_>) -> Option<Pin>,
    ) -> Option<Arc<Pin>> {
        let region = self.region(memory)?;
        if !self.pins.contains_key(&region.id) {
            self.unpin_gone();
            if self.pins.len() == MAX_PINS && !self.unpin_idle() {
                self.pins.pop_first();
            }
            // SAFETY: the region stands while `memory` is lent from it, and its provenance was
            // exposed.
            let whole = unsafe {
                SourceBuf::from_raw(std::ptr::with_exposed_provenance(region.start), region.len)
            };
            self.pins
                .insert(region.id, (region, pin(whole).map(Arc::new)));
        }
        self.pins.get(&region.id)?.1.clone()
    }

    /// As [`pin`](Self::pin), for any memory that can stay pinned. If it is in no region, or its
    /// region is refused, `pin` is given just that memory, which is writable.
    pub fn pin_any(
        &mut self,
        memory: SourceBuf<'_>,
        mut pin: impl FnMut(SourceBuf<'_>) -> Option<Pin>,
    ) -> Option<Arc<Pin>> {
        (self.pin(memory, &mut pin)).or_else(|| self.cache.get(memory, || pin(memory)))
    }

    /// Unpins the memory that nothing is using, and forgets refusals, for when locked memory has run
    /// out. False if there were none.
    pub fn unpin_idle(&mut self) -> bool {
        let before = self.pins.len();
        self.pins
            .retain(|_, (_, pin)| pin.as_ref().is_some_and(|pin| Arc::strong_count(pin) > 1));
        self.cache.drop_idle() | (self.pins.len() < before)
    }

    /// Unpins memory that is gone, or is no region and long unused. Call it now and then.
    pub fn tidy(&mut self, now: Duration) {
        self.unpin_gone();
        self.cache.tidy(now);
    }

    fn unpin_gone(&mut self) {
        let regions = self.cache.regions.regions;
        let version = regions.version();
        if std::mem::replace(&mut self.tidied, version) != version {
            self.pins.retain(|_, (region, _)| regions.holds(region));
        }
    }

    /// The number that the next permit gets, unless the table is full.
    pub fn vacancy(&self) -> Option<usize> {
        (self.permits.len() < self.max_permits).then(|| self.permits.vacant_key())
    }

    /// Keeps a permit under the number of [`vacancy`](Self::vacancy).
    pub fn register_mr(&mut self, permit: Permit, remote: RemoteKey) -> Mr {
        Mr {
            link: 0,
            handle: self.permits.insert(permit),
            remote,
        }
    }

    /// Takes a permit out.
    pub fn deregister_mr(&mut self, mr: &Mr) -> Option<Permit> {
        self.permits.try_remove(mr.handle)
    }

    /// Unpins everything, and takes each permit out with its number.
    pub fn clear(&mut self) -> impl Iterator<Item = (usize, Permit)> + use<Pin, Permit> {
        self.pins.clear();
        self.cache.clear();
        std::mem::take(&mut self.permits).into_iter()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use tautline_hw::shared::DestBuf;

    use super::*;
    use crate::memory::Domain;

    #[test]
    fn a_region_is_pinned_once_and_its_successor_anew() {
        let (mut table, token, pins) = (Table::<Rc<()>, ()>::new(0), Rc::new(()), Cell::new(0));
        let mut bytes = [0; 256];
        let all = DestBuf::from(&mut bytes[..]);
        let pin = |whole: SourceBuf<'_>| {
            assert_eq!(
                (whole.as_ptr(), whole.len()),
                (all.as_source().as_ptr(), 200)
            );
            pins.set(pins.get() + 1);
            Some(token.clone())
        };
        for round in 1..4 {
            assert!(table.pin(all.as_source().take(8), pin).is_none());
            // SAFETY: the bytes outlive the entry.
            let _entry = unsafe { Domain::get().add(all.take(200)) };
            for at in 0..=192 {
                assert!(table.pin(all.as_source().skip(at).take(8), pin).is_some());
            }
            assert!(table.pin(all.as_source().skip(193).take(8), pin).is_none());
            assert_eq!((pins.get(), Rc::strong_count(&token)), (round, 2));
        }
        table.tidy(Duration::ZERO);
        assert_eq!(Rc::strong_count(&token), 1);
    }

    #[test]
    fn pins_are_bounded() {
        let (mut table, token) = (Table::<Rc<()>, ()>::new(0), Rc::new(()));
        let mut bytes = vec![0; MAX_PINS + 10];
        let all = DestBuf::from(&mut bytes[..]);
        let each = (0..all.len()).map(|at| all.skip(at).take(1));
        // SAFETY: the bytes outlive the entries.
        let _entries = Vec::from_iter(each.clone().map(|byte| unsafe { Domain::get().add(byte) }));
        let mut pin = |byte: DestBuf<'_>| table.pin(byte.as_source(), |_| Some(token.clone()));
        let busy = pin(all.take(1));
        each.for_each(|byte| drop(pin(byte)));
        assert_eq!(Rc::strong_count(&token), 1 + 1 + 10);
        assert!(table.unpin_idle() && !table.unpin_idle());
        assert_eq!(Rc::strong_count(&token), 2);
        drop(busy);
    }
}
