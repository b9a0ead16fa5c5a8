//! Library memory: blocks that are carved from mappings of one memory file.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use rustix::param::page_size;
use tautline_hw::shared::{DestBuf, Mapping};

use super::regions::{Backing, Entry, Regions};
use crate::os::grow_memory_file;

/// Blocks share no cache line.
const MIN_BLOCK: usize = 64;
/// A longer block has a mapping to itself.
const MAX_CARVED: usize = 128 << 10;
/// A device pins a whole chunk, so it stays well under the usual 8 MiB of locked memory.
const CHUNK: usize = 1 << 20;

/// How often this process has forked. A child may still write to the blocks that it inherited.
pub(super) static FORKS: AtomicU32 = AtomicU32::new(0);

/// A mapping, cut into blocks of one size. It is a region.
#[derive(Debug)]
struct Chunk {
    _entry: Entry,
    mapping: Mapping,
    backing: Backing,
    block: usize,
    /// What [`FORKS`] was when it was mapped.
    forks: u32,
    /// Where the blocks start that were never handed out.
    fresh: usize,
    free: Vec<usize>,
    live: usize,
    /// Live blocks that will not be handed out again.
    quarantined: HashSet<usize>,
}

impl Chunk {
    /// Gives pages back to the system. A peer's late write to them reaches nobody.
    fn punch(&self, file: BorrowedFd<'_>, at: usize, len: usize) {
        if let Backing::File(offset) = self.backing {
            let _ = fallocate(
                file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                offset + at as u64,
                len as u64,
            );
        }
    }

    fn has_room(&self) -> bool {
        !self.free.is_empty() || self.fresh < self.mapping.view().len()
    }
}

/// No offset in the file serves two chunks, so a peer's mapping of one never shows another.
#[derive(Debug, Default)]
pub(super) struct Heap {
    chunks: BTreeMap<usize, Chunk>,
    /// The block size and the address of each chunk that has room.
    open: BTreeSet<(usize, usize)>,
    end: u64,
}

impl Heap {
    /// Zeroed memory for `len` bytes.
    pub fn allocate(
        &mut self,
        file: BorrowedFd<'_>,
        regions: &'static Regions,
        len: usize,
    ) -> io::Result<DestBuf<'_>> {
        let block = match len {
            ..=MAX_CARVED => len.max(MIN_BLOCK).next_power_of_two(),
            _ => len
                .checked_next_multiple_of(page_size())
                .ok_or(Errno::NOMEM)?,
        };
        let open = self.open_of(block).next();
        let address = open.map_or_else(|| self.add_chunk(file, regions, block), Ok)?;
        let chunk = self.chunks.get_mut(&address).ok_or(Errno::NOMEM)?;
        let used = chunk.free.pop();
        let at = used.unwrap_or(chunk.fresh);
        chunk.fresh = chunk.fresh.max(at + block);
        chunk.live += 1;
        if !chunk.has_room() {
            self.open.remove(&(block, address));
        }
        let memory = chunk.mapping.view().skip(at).take(len);
        if used.is_some() {
            memory.clear();
        }
        Ok(memory)
    }

    fn open_of(&self, block: usize) -> impl Iterator<Item = usize> {
        self.open
            .range((block, 0)..=(block, usize::MAX))
            .map(|(_, address)| *address)
    }

    fn add_chunk(
        &mut self,
        file: BorrowedFd<'_>,
        regions: &'static Regions,
        block: usize,
    ) -> io::Result<usize> {
        let len = if block <= MAX_CARVED { CHUNK } else { block };
        // A size that cannot be mapped must be refused before it makes the file grow for good.
        let private = Mapping::anonymous(len)?;
        let offset = self.end;
        let end = offset.checked_add(len as u64).ok_or(Errno::NOMEM)?;
        // Past `ulimit -f` the memory is private, and peers reach it as they do the program's own.
        let (mapping, backing) = if grow_memory_file(file, end).is_ok() {
            drop(private);
            self.end = end;
            (Mapping::sealed(file, offset, len)?, Backing::File(offset))
        } else {
            (private, Backing::Host)
        };
        let address = mapping.view().as_ptr().expose_provenance();
        let chunk = Chunk {
            _entry: regions.add(address, len, backing),
            mapping,
            backing,
            forks: FORKS.load(Relaxed),
            block,
            fresh: 0,
            free: Vec::new(),
            live: 0,
            quarantined: HashSet::default(),
        };
        self.chunks.insert(address, chunk);
        self.open.insert((block, address));
        Ok(address)
    }

    /// The chunk that holds an address, with its own.
    fn holding(&mut self, address: usize) -> Option<(usize, &mut Chunk)> {
        let (&start, chunk) = self.chunks.range_mut(..=address).next_back()?;
        (address - start < chunk.mapping.view().len()).then_some((start, chunk))
    }

    pub fn free(&mut self, file: BorrowedFd<'_>, address: usize) {
        let Some((start, chunk)) = self.holding(address) else {
            return;
        };
        chunk.live -= 1;
        let at = address - start;
        let is_tainted = chunk.quarantined.remove(&at) || chunk.forks != FORKS.load(Relaxed);
        if chunk.block <= MAX_CARVED && !is_tainted {
            chunk.free.push(at);
        } else if (page_size()..=MAX_CARVED).contains(&chunk.block) {
            chunk.punch(file, at, chunk.block);
        }
        let (block, has_room, is_empty) = (chunk.block, chunk.has_room(), chunk.live == 0);
        if has_room {
            self.open.insert((block, start));
        }
        // One chunk of each size stays, or a loop of allocating and freeing would map each time.
        let is_spare = has_room && self.open_of(block).nth(1).is_none();
        if is_empty
            && !is_spare
            && let Some(chunk) = self.chunks.remove(&start)
        {
            self.open.remove(&(block, start));
            chunk.punch(file, 0, chunk.mapping.view().len());
        }
    }

    pub fn quarantine(&mut self, address: usize, len: usize) {
        if let Some((start, chunk)) = self.holding(address) {
            let (at, block) = (address - start, chunk.block);
            chunk
                .quarantined
                .extend((at / block * block..at + len).step_by(block));
        }
    }
}
