//! The table in which an endpoint says what memory its peers may reach.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use tautline_hw::shared::DestBuf;
use tautline_transport::memory::{Backing, Domain, RegionInfo, Table};
use tautline_transport::{Access, Mr, RemoteKey};
use zerocopy::IntoBytes;

use super::segment::Segment;
use super::spec::Grant;
use super::spec::limits::MAX_MRS;

const KEY_WORD: usize = Grant::KEY.offset / size_of::<u64>();

#[derive(Debug)]
pub(super) struct Grants {
    /// A permit holds the addresses that peers can write to.
    table: Table<(), Range<usize>>,
    domain: &'static Domain,
    last_key: u64,
}

impl Grants {
    pub fn new() -> Self {
        Self {
            table: Table::new(MAX_MRS),
            domain: Domain::get(),
            last_key: tautline_transport::random() >> 1,
        }
    }

    /// The region of library memory that holds `memory`, with its place in the file.
    pub fn mappable(&mut self, memory: DestBuf<'_>) -> Option<(RegionInfo, u64)> {
        let region = self.table.region(memory.as_source())?;
        match region.backing {
            Backing::File(offset) => Some((region, offset)),
            _ => None,
        }
    }

    pub fn open(&mut self, own: &Segment, memory: DestBuf<'_>, access: Access) -> Option<Mr> {
        let address = memory.as_ptr().expose_provenance();
        let grant = match self.mappable(memory) {
            Some((region, offset)) => Grant::new()
                .with_region_offset(offset)
                .with_region_length(region.len as u64)
                .with_start((address - region.start) as u64),
            // The kernel could also write private memory, but nothing could call that write off.
            None if access == Access::Read => Grant::new().with_start(address as u64),
            None => return None,
        };
        let index = self.table.vacancy()?;
        let entry = &own.grants[index];
        let grant = grant
            .with_key_address(entry[KEY_WORD].as_ptr().addr() as u64)
            .with_length(memory.len() as u64)
            .with_access(access as u8);
        DestBuf::of(entry).copy_from(grant.as_bytes().into());
        self.last_key += 1;
        entry[KEY_WORD].store(self.last_key, Release);
        let remote = RemoteKey {
            index: index as u32,
            nic: 0,
            key: self.last_key,
            extra: [grant.region_length(), 0],
            ..RemoteKey::default()
        };
        let writable = if access == Access::Read {
            0
        } else {
            memory.len()
        };
        Some(self.table.register_mr(address..address + writable, remote))
    }

    pub fn close(&mut self, own: &Segment, mr: &Mr, is_idle: bool) {
        if let Some(writable) = self.table.deregister_mr(mr) {
            self.withdraw(own, mr.handle, if is_idle { 0..0 } else { writable });
        }
    }

    /// A peer that has already checked the grant may still write to `in_use`.
    fn withdraw(&self, own: &Segment, index: usize, in_use: Range<usize>) {
        own.grants[index][KEY_WORD].store(0, Relaxed);
        // Pairs with the fence in `still_stands`: whoever sees a later write also sees the key gone.
        fence(SeqCst);
        if !in_use.is_empty() {
            self.domain.quarantine(in_use.start, in_use.len());
        }
    }

    pub fn close_all(&mut self, own: &Segment) {
        for (index, writable) in self.table.clear() {
            self.withdraw(own, index, writable);
        }
    }
}

/// A consistent copy of a peer's grant, if it has this key.
pub(super) fn look_up(theirs: &Segment, index: u32, key: u64) -> Option<Grant> {
    let stood = key != 0 && stands(theirs, index, key);
    let (grant, _) = DestBuf::of(theirs.grants.get(index as usize)?)
        .as_source()
        .read()?;
    (stood && still_stands(theirs, index, key)).then_some(grant)
}

#[inline(always)]
pub(super) fn stands(theirs: &Segment, index: u32, key: u64) -> bool {
    let entry = theirs.grants.get(index as usize);
    entry.is_some_and(|entry| entry[KEY_WORD].load(Acquire) == key)
}

/// Whether everything read since the grant was seen to stand was read under it.
#[inline(always)]
pub(super) fn still_stands(theirs: &Segment, index: u32, key: u64) -> bool {
    fence(Acquire);
    stands(theirs, index, key)
}

/// Whether memory that a peer has opened can be mapped.
pub(super) fn is_mappable(remote: RemoteKey) -> bool {
    remote.extra[0] != 0
}
