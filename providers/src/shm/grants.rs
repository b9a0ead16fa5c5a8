//! The table in which an endpoint says what memory its peers may reach.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use slab::Slab;
use tautline_hw::shared::Landing;
use tautline_transport::{Access, Exposure, Medium, Remote};
use zerocopy::IntoBytes;

use super::heap::Heap;
use super::segment::Segment;
use super::spec::Grant;
use super::spec::limits::EXPOSURES;

const KEY_WORD: usize = Grant::KEY.offset / size_of::<u64>();

#[derive(Debug)]
pub(super) struct Grants {
    open: Slab<()>,
    last_key: u64,
}

impl Grants {
    pub fn new() -> Self {
        Self {
            open: Slab::new(),
            last_key: tautline_transport::random() >> 1,
        }
    }

    pub fn open(
        &mut self,
        own: &Segment,
        heap: &Heap,
        memory: Landing<'_>,
        access: Access,
    ) -> Option<Exposure> {
        let address = memory.as_ptr().expose_provenance();
        let (medium, grant) = match heap.holding(memory) {
            Some(block) => {
                let grant = Grant::new()
                    .with_block_offset(block.offset)
                    .with_block_length(block.len as u64)
                    .with_start((address - block.address) as u64);
                (Medium::Mapped, grant)
            }
            // The kernel could also write private memory, but nothing could call that write off.
            None if access == Access::Read => {
                (Medium::Kernel, Grant::new().with_start(address as u64))
            }
            None => return None,
        };
        let region = (self.open.len() < EXPOSURES).then(|| self.open.insert(()))?;
        let entry = &own.grants[region];
        let grant = grant
            .with_key_address(entry[KEY_WORD].as_ptr().addr() as u64)
            .with_length(memory.len() as u64)
            .with_access(access as u8);
        Landing::of(entry).copy_from(grant.as_bytes().into());
        self.last_key += 1;
        entry[KEY_WORD].store(self.last_key, Release);
        let remote = Remote {
            medium,
            region: region as u32,
            key: self.last_key,
            address: 0,
        };
        let handle = region as u64;
        Some(Exposure { handle, remote })
    }

    pub fn close(&mut self, own: &Segment, exposure: &Exposure) {
        if self.open.try_remove(exposure.handle as usize).is_some() {
            withdraw(&own.grants[exposure.handle as usize][KEY_WORD]);
        }
    }

    pub fn close_all(&mut self, own: &Segment) {
        for (region, ()) in &self.open {
            withdraw(&own.grants[region][KEY_WORD]);
        }
    }
}

fn withdraw(key: &AtomicU64) {
    key.store(0, Relaxed);
    // Pairs with the fence in `still_stands`: whoever sees a later write also sees the key gone.
    fence(SeqCst);
}

/// A consistent copy of a peer's grant, if it is the one that `remote` names.
#[inline]
pub(super) fn look_up(theirs: &Segment, remote: Remote) -> Option<Grant> {
    let entry = theirs.grants.get(remote.region as usize)?;
    let stands = remote.key != 0 && entry[KEY_WORD].load(Acquire) == remote.key;
    let (grant, _) = Landing::of(entry).payload().read()?;
    (stands && still_stands(theirs, remote)).then_some(grant)
}

/// Whether everything read since `look_up` was read under the grant.
#[inline]
pub(super) fn still_stands(theirs: &Segment, remote: Remote) -> bool {
    fence(Acquire);
    let entry = theirs.grants.get(remote.region as usize);
    entry.is_some_and(|entry| entry[KEY_WORD].load(Relaxed) == remote.key)
}
