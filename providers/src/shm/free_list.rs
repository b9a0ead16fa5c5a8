//! The wide FIFOs and the blocks that all peers draw on.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;

use super::spec::limits::{BLOCKS, BLOCKS_PER_PEER, MAX_PEERS, WIDE_FIFOS};

/// Those that nobody holds.
#[derive(Debug)]
pub(super) struct FreeList {
    fifos: BTreeSet<usize>,
    /// One bit for each free block.
    blocks: u128,
    /// The blocks that some peer has had.
    used: u128,
    fifo_wanted: bool,
}

impl FreeList {
    pub fn new() -> Self {
        Self {
            fifos: (MAX_PEERS..MAX_PEERS + WIDE_FIFOS).collect(),
            blocks: const { u128::MAX >> (u128::BITS as usize - BLOCKS) },
            used: 0,
            fifo_wanted: false,
        }
    }

    pub fn is_low(&self) -> bool {
        (self.blocks.count_ones() as usize) < 8 * BLOCKS_PER_PEER
    }

    pub fn take_want_of_fifos(&mut self) -> bool {
        std::mem::take(&mut self.fifo_wanted)
    }

    /// The blocks that a peer may hold. It shrinks with the free list, so that peers who stop reading
    /// cannot drain that.
    pub fn share(&self) -> usize {
        (self.blocks.count_ones() as usize / 8).clamp(1, BLOCKS_PER_PEER)
    }

    /// A peer gets blocks that it has had before, whose pages it has mapped and perhaps cached.
    pub fn take_block(&mut self, held: usize, familiar: &mut u128) -> Option<usize> {
        let share = self.share();
        let choices = [*familiar, !self.used, u128::MAX].map(|wanted| wanted & self.blocks);
        let number = choices
            .into_iter()
            .find(|choice| held < share && *choice != 0)?
            .trailing_zeros();
        self.blocks &= !(1 << number);
        self.used |= 1 << number;
        *familiar |= 1 << number;
        Some(number as usize)
    }

    /// A private block stays with its FIFO.
    pub fn return_block(&mut self, number: usize) {
        if number < BLOCKS {
            self.blocks |= 1 << number;
        }
    }

    /// Makes the blocks that a peer has had as good as new, since it is gone.
    pub fn forget(&mut self, familiar: u128) {
        self.used &= !familiar;
    }

    pub fn take_fifo(&mut self) -> Option<usize> {
        self.fifo_wanted |= self.fifos.is_empty();
        // Those with blocks have the lowest numbers.
        self.fifos.pop_first()
    }

    pub fn return_fifo(&mut self, number: usize) {
        self.fifos.insert(number);
    }
}
