//! The part of a peer's pool that holds only frames for this process, and that it may therefore write.
//!
//! The lines of a writable page go back to their writer sooner, and sooner still once they have been
//! written here.

use std::mem::offset_of;
use std::ops::Range;

use tautline_hw::shared::{DestBuf, Mapped};

use super::segment::{Cursor, LARGEST_PAGE, Segment};
use super::spec::limits::{BLOCK_SIZE, BLOCKS, BLOCKS_PER_PEER};

const POOL: usize = offset_of!(Segment, pool);

// No page holds another peer's frames too.
const _: () = assert!((POOL + BLOCKS * BLOCK_SIZE).is_multiple_of(LARGEST_PAGE));
const _: () = assert!((BLOCKS_PER_PEER * BLOCK_SIZE).is_multiple_of(LARGEST_PAGE));

/// The offsets into the pool that are writable.
#[derive(Debug, Default)]
pub(super) struct PrivateBlocks(Range<usize>);

impl PrivateBlocks {
    /// Follows a move to this FIFO.
    pub fn open(&mut self, theirs: &Mapped<Segment>, fifo: Cursor) {
        let blocks = fifo.private_blocks();
        self.0 = blocks.start * BLOCK_SIZE..blocks.end * BLOCK_SIZE;
        if !self.set_writable(theirs, true) {
            self.0 = 0..0;
        }
    }

    /// Precedes the report that the FIFO has been left, after which another peer may get it.
    pub fn close(&mut self, theirs: &Mapped<Segment>) {
        self.set_writable(theirs, false);
        self.0 = 0..0;
    }

    fn set_writable(&self, theirs: &Mapped<Segment>, is_writable: bool) -> bool {
        let pages = POOL + self.0.start..POOL + self.0.end;
        // SAFETY: `hand_back` stores only to the range that is writable.
        !pages.is_empty() && unsafe { theirs.set_writable(pages, is_writable) }.is_ok()
    }

    /// Follows the reading of a payload, wherever in the pool it is.
    #[inline]
    pub fn hand_back(&self, theirs: &Segment, start: usize, len: usize) {
        if self.0.contains(&start) {
            let writable = DestBuf::of(&theirs.pool).take(self.0.end);
            writable.skip(start).take(len).hand_back();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::spec::limits::{FIFOS_WITH_BLOCKS, MAX_PEERS};
    use super::*;

    /// The blocks that the kernel will write to through this mapping.
    fn writable(theirs: &Segment) -> Vec<usize> {
        let pool = DestBuf::of(&theirs.pool);
        let takes_a_write = |block: &usize| {
            // SAFETY: the kernel checks the address, which is of atomics.
            unsafe { libc::getrandom(pool.skip(block * BLOCK_SIZE).as_ptr().cast(), 1, 0) == 1 }
        };
        (0..pool.len() / BLOCK_SIZE).filter(takes_a_write).collect()
    }

    #[test]
    fn only_the_blocks_of_the_present_fifo_are_written() {
        let file = tautline_transport::os::memory_file(size_of::<Segment>() as u64).unwrap();
        let (theirs, mut blocks) = (Segment::of_peer(&file).unwrap(), PrivateBlocks::default());
        let mut seen = Vec::new();
        for fifo in MAX_PEERS - 1..=MAX_PEERS + FIFOS_WITH_BLOCKS {
            let fifo = Cursor::start_of_fifo(fifo).unwrap();
            blocks.open(&theirs, fifo);
            assert_eq!(writable(&theirs), Vec::from_iter(fifo.private_blocks()));
            seen.extend(fifo.private_blocks());
            // A payload's place is the peer's word, and may run past the blocks.
            for start in (0..DestBuf::of(&theirs.pool).len()).step_by(BLOCK_SIZE) {
                blocks.hand_back(&theirs, start + BLOCK_SIZE - 128, 2000);
            }
            blocks.close(&theirs);
            assert_eq!(writable(&theirs), []);
        }
        let all = BLOCKS..BLOCKS + FIFOS_WITH_BLOCKS * BLOCKS_PER_PEER;
        assert_eq!(seen, Vec::from_iter(all));
    }
}
