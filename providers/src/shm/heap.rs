//! Library memory, carved from the memory file after the batons so that peers can map it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::param::page_size;
use tautline_hw::shared::{Landing, Mapping};

use super::baton::end_of_batons;
use super::segment;

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub address: usize,
    pub offset: u64,
    pub len: usize,
}

/// No offset is used twice, so a peer's late write can never reach another allocation.
#[derive(Debug)]
pub(super) struct Heap {
    by_address: BTreeMap<usize, Block>,
    end: u64,
}

impl Heap {
    pub fn new() -> Self {
        Self {
            by_address: BTreeMap::new(),
            end: end_of_batons(),
        }
    }

    pub fn allocate(&mut self, file: BorrowedFd<'_>, len: usize) -> io::Result<Mapping> {
        let page = page_size() as u64;
        let offset = self.end.next_multiple_of(page);
        let end = offset.checked_add(len as u64).ok_or(Errno::NOMEM)?;
        // A size that cannot be mapped must be refused before it makes the file grow for good.
        drop(Mapping::anonymous(len)?);
        segment::grow(file, end)?;
        self.end = end;
        let mapping = Mapping::sealed(file, offset, len)?;
        let address = mapping.view().as_ptr().addr();
        let block = Block {
            address,
            offset,
            len,
        };
        self.by_address.insert(address, block);
        Ok(mapping)
    }

    pub fn release(&mut self, file: BorrowedFd<'_>, memory: Landing<'_>) {
        if let Some(block) = self.by_address.remove(&memory.as_ptr().addr()) {
            let len = block.len.next_multiple_of(page_size()) as u64;
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, punch, block.offset, len);
        }
    }

    /// The allocation that holds all of `memory`.
    pub fn holding(&self, memory: Landing<'_>) -> Option<Block> {
        let address = memory.as_ptr().addr();
        let (_, block) = self.by_address.range(..=address).next_back()?;
        (address + memory.len() <= block.address + block.len).then_some(*block)
    }
}
