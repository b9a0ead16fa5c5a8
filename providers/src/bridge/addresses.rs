//! The peers in the address vector of the port that carries packets, and the sends to each.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline_abi::libfabric::fi_addr_t;
use tautline_transport::Spec;
use tautline_transport::os::coarse_now;

use super::path::Destination;
use super::port::Port;

/// Removing an address cuts the provider's connection to it, which a goodbye may still be on.
const KEEP_ADDRESS: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Entry {
    pub name: Vec<u8>,
    pub address: fi_addr_t,
    /// The id of the last endpoint of this name that was sent anything.
    pub contacted: Option<u64>,
    /// How many more packets may be injected.
    pub injectable: usize,
    /// The bytes that have been sent since no send was under way.
    pub burst: usize,
    pub sends: usize,
    paths: usize,
    /// When it joined `unused`, and when it was last released.
    listed: Option<Duration>,
    released: Duration,
}

#[derive(Default)]
pub(super) struct Addresses {
    /// The sends under way to those that a path leads to.
    pub sends: usize,
    entries: Slab<Entry>,
    by_name: HashMap<Vec<u8>, Destination>,
    /// Addresses that have been released, oldest first, and how many of them stay.
    unused: VecDeque<Destination>,
    kept: usize,
}

impl Index<Destination> for Addresses {
    type Output = Entry;

    #[inline]
    fn index(&self, at: Destination) -> &Entry {
        &self.entries[at.0]
    }
}

impl IndexMut<Destination> for Addresses {
    #[inline]
    fn index_mut(&mut self, at: Destination) -> &mut Entry {
        &mut self.entries[at.0]
    }
}

impl Addresses {
    pub fn new(spec: &Spec) -> Self {
        Self {
            kept: spec.limit("kept_addresses").unwrap_or(0),
            ..Self::default()
        }
    }

    /// Makes a name ready for sends, until [`release`](Self::release).
    pub fn resolve(&mut self, port: &mut Port, name: &[u8]) -> Option<Destination> {
        let known = self.by_name.get(name).copied();
        let destination = known.or_else(|| {
            let destination = Destination(self.entries.insert(Entry {
                name: name.to_vec(),
                address: port.insert(name)?,
                ..Entry::default()
            }));
            self.by_name.insert(name.to_vec(), destination);
            Some(destination)
        })?;
        let entry = &mut self.entries[destination.0];
        if entry.paths == 0 {
            self.sends += entry.sends;
            // It may have gone since, so it is a stranger again.
            (entry.contacted, entry.injectable) = (None, 0);
        }
        entry.paths += 1;
        Some(destination)
    }

    pub fn release(&mut self, destination: Destination) {
        let entry = &mut self.entries[destination.0];
        entry.paths -= 1;
        if entry.paths == 0 {
            self.sends -= entry.sends;
            entry.released = coarse_now();
            if entry.listed.is_none() {
                entry.listed = Some(entry.released);
                self.unused.push_back(destination);
            }
        }
    }

    /// Counts a send, which keeps its address in the vector until [`end_send`](Self::end_send).
    #[inline]
    pub fn begin_send(&mut self, to: Destination) -> &mut Entry {
        let entry = &mut self.entries[to.0];
        entry.sends += 1;
        self.sends += usize::from(entry.paths > 0);
        entry
    }

    #[inline]
    pub fn end_send(&mut self, to: Destination) -> &mut Entry {
        let entry = &mut self.entries[to.0];
        entry.sends -= 1;
        self.sends -= usize::from(entry.paths > 0);
        entry
    }

    /// Removes the addresses that nothing has used for a while.
    ///
    /// # Safety
    ///
    /// `port` must be the one that they were resolved on.
    pub unsafe fn tidy(&mut self, port: &mut Port, now: Duration) {
        let is_old = |since: Duration| now >= since + KEEP_ADDRESS;
        while self.unused.len() > self.kept
            && let Some(oldest) =
                (self.unused).pop_front_if(|it| self.entries[it.0].listed.is_none_or(is_old))
        {
            let entry = &mut self.entries[oldest.0];
            if entry.paths > 0 {
                entry.listed = None;
            } else if entry.sends > 0 || !is_old(entry.released) {
                entry.listed = Some(now);
                self.unused.push_back(oldest);
            } else {
                let entry = self.entries.remove(oldest.0);
                self.by_name.remove(&entry.name);
                // SAFETY: it came from this port, and no send is using it.
                unsafe { port.remove(entry.address) };
            }
        }
    }
}
