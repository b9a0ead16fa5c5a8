//! Whether a later receive has taken a message that an earlier one would have matched.

use super::Pattern;

const BUCKETS: usize = 64;

/// The highest rank of a receive that has had a message, by a hash of its tag. It errs towards yes.
#[derive(Debug)]
pub(crate) struct Overtaking([u64; BUCKETS]);

impl Default for Overtaking {
    fn default() -> Self {
        Self([0; BUCKETS])
    }
}

/// Neighbouring tags never share one.
#[inline(always)]
fn bucket(tag: u64) -> usize {
    (tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

impl Overtaking {
    #[inline(always)]
    pub fn note(&mut self, tag: u64, rank: u64) {
        let highest = &mut self.0[bucket(tag)];
        *highest = rank.max(*highest);
    }

    pub(super) fn has_overtaken(&self, pattern: Pattern, rank: u64) -> bool {
        match pattern.compared {
            u64::MAX => self.0[bucket(pattern.tag)] > rank,
            _ => self.0.iter().any(|highest| *highest > rank),
        }
    }
}
