//! The wide lanes and the blocks that all peers draw on.

#![forbid(unsafe_code)]

use super::spec::limits::{BLOCKS, BLOCKS_PER_PEER, MAX_PEERS, WIDE_LANES};

/// Those that nobody holds.
#[derive(Debug)]
pub(super) struct Stock {
    lanes: Vec<usize>,
    /// One bit for each free block.
    blocks: u128,
    /// The blocks that some peer has had.
    used: u128,
    lane_wanted: bool,
}

impl Stock {
    pub fn new() -> Self {
        Self {
            lanes: (MAX_PEERS..MAX_PEERS + WIDE_LANES).rev().collect(),
            blocks: const { u128::MAX >> (u128::BITS as usize - BLOCKS) },
            used: 0,
            lane_wanted: false,
        }
    }

    pub fn is_low(&self) -> bool {
        (self.blocks.count_ones() as usize) < 8 * BLOCKS_PER_PEER
    }

    pub fn take_want_of_lanes(&mut self) -> bool {
        std::mem::take(&mut self.lane_wanted)
    }

    /// A peer's share shrinks with the stock, so that peers who stop reading cannot drain it.
    /// It gets blocks that it has had before, whose pages it has mapped and perhaps cached.
    pub fn take_block(&mut self, held: usize, familiar: &mut u128) -> Option<usize> {
        let share = (self.blocks.count_ones() as usize / 8).clamp(1, BLOCKS_PER_PEER);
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

    pub fn return_block(&mut self, number: usize) {
        self.blocks |= 1 << number;
    }

    /// Makes the blocks that a peer has had as good as new, since it is gone.
    pub fn forget(&mut self, familiar: u128) {
        self.used &= !familiar;
    }

    pub fn take_lane(&mut self) -> Option<usize> {
        self.lane_wanted |= self.lanes.is_empty();
        self.lanes.pop()
    }

    pub fn return_lane(&mut self, number: usize) {
        self.lanes.push(number);
    }
}
