//! How long to leave the baton alone after passing it.
//!
//! A look that comes before the answer is written takes the line from its writer, which costs up to
//! two more crossings. One that comes late only adds its lateness. So the wait grows while answers
//! come just after it, and shrinks slowly at all times.

#![forbid(unsafe_code)]

/// A slower answer gains too little from keeping the line.
const MAX_PAUSES: u8 = 6;
/// An answer that took no more empty looks than this would have repaid a longer wait.
const CLOSE_LOOKS: u8 = 8;
/// The wait grows once more than about one answer in five is close.
const REGRET_PER_CLOSE: u8 = 4;
const MAX_REGRET: u8 = 3 * REGRET_PER_CLOSE;
/// Both sides count the same passes, so they shorten their waits together. One that did so alone
/// would find the other slow, and go back.
const PASSES_PER_CUT: u16 = 256;

#[derive(Debug, Default)]
pub(super) struct Restraint {
    pauses: u8,
    passes: u16,
    empty_looks: u8,
    /// It rises with each close answer, and falls by one with each other.
    regret: u8,
}

impl Restraint {
    #[inline(always)]
    pub fn passed(&mut self) {
        self.passes = self.passes.wrapping_add(1);
        if self.passes.is_multiple_of(PASSES_PER_CUT) {
            self.pauses = self.pauses.saturating_sub(1);
        }
    }

    #[inline(always)]
    pub fn found_nothing(&mut self) {
        self.empty_looks = self.empty_looks.saturating_add(1);
    }

    /// Begins a wait, and gives the pauses that should precede its first look.
    #[inline(always)]
    pub fn begin_wait(&mut self) -> u8 {
        let is_close = (1..=CLOSE_LOOKS).contains(&std::mem::take(&mut self.empty_looks));
        self.regret = match is_close {
            true => self.regret + REGRET_PER_CLOSE,
            false => self.regret.saturating_sub(1),
        };
        if self.regret > MAX_REGRET {
            (self.regret, self.pauses) = (0, MAX_PAUSES.min(self.pauses + 1));
        }
        self.pauses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pauses before each of 2,000 answers that take this many pauses to come.
    fn waits(restraint: &mut Restraint, answer_time: u8) -> Vec<u8> {
        let mut wait = || {
            restraint.passed();
            let pauses = restraint.begin_wait();
            (pauses..answer_time).for_each(|_| restraint.found_nothing());
            pauses
        };
        (0..2000).map(|_| wait()).collect()
    }

    #[test]
    fn follows_quick_answers_and_spends_nothing_on_others() {
        let mut restraint = Restraint::default();
        for (answer_time, settled) in [(3, 3), (1, 1), (5, 5), (0, 0), (8, MAX_PAUSES), (100, 0)] {
            let waits = waits(&mut restraint, answer_time);
            let right = waits[1900..].iter().filter(|pauses| **pauses == settled);
            assert!(right.count() > 90, "{answer_time}: {waits:?}");
        }
    }
}
