//! How long to leave the reply slot alone after passing it.
//!
//! A look that comes before the answer is written takes the line from its writer, which costs up to
//! two more crossings. One that comes late only adds its lateness. So the wait grows while answers
//! come just after it, and shrinks slowly at all times.

#![forbid(unsafe_code)]

/// A slower answer gains too little from keeping the line.
const MAX_STEPS: u8 = 96;
/// An answer that took no more empty looks than this would have repaid a longer wait.
const CLOSE_LOOKS: u8 = 12;
/// An answer that needs no work takes no more than this.
const QUICK_LOOKS: u8 = 3;
/// The wait grows once more than about one answer in five is close.
const REGRET_PER_CLOSE: u8 = 4;
const MAX_REGRET: u8 = 3 * REGRET_PER_CLOSE;
/// Both sides count the same passes, so they shorten their waits together. One that did so alone
/// would find the other slow, and go back. With rarer cuts, stray late answers keep the wait long.
const PASSES_PER_CUT: u16 = 64;

#[derive(Debug, Default)]
pub(super) struct Backoff {
    steps: u8,
    passes: u16,
    empty_looks: u8,
    /// It rises with each close answer, and falls by one with each other.
    regret: u8,
}

impl Backoff {
    #[inline(always)]
    pub fn passed(&mut self) {
        self.passes = self.passes.wrapping_add(1);
        if self.passes.is_multiple_of(PASSES_PER_CUT) {
            self.steps = self.steps.saturating_sub(1);
        }
    }

    #[inline(always)]
    pub fn found_nothing(&mut self) {
        self.empty_looks = self.empty_looks.saturating_add(1);
    }

    #[inline(always)]
    pub fn is_answer_slow(&self) -> bool {
        self.empty_looks > QUICK_LOOKS
    }

    /// Begins a wait, and gives the steps of `delay` that should precede its first look.
    #[inline(always)]
    pub fn begin_wait(&mut self) -> u8 {
        let is_close = (1..=CLOSE_LOOKS).contains(&std::mem::take(&mut self.empty_looks));
        self.regret = match is_close {
            true => self.regret + REGRET_PER_CLOSE,
            false => self.regret.saturating_sub(1),
        };
        if self.regret > MAX_REGRET {
            (self.regret, self.steps) = (0, MAX_STEPS.min(self.steps + 1));
        }
        self.steps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps before each of 10,000 answers that take this many to come. A look takes five.
    fn waits(backoff: &mut Backoff, answer_time: u8) -> Vec<u8> {
        let mut wait = || {
            backoff.passed();
            let steps = backoff.begin_wait();
            (steps..answer_time)
                .step_by(5)
                .for_each(|_| backoff.found_nothing());
            steps
        };
        (0..10_000).map(|_| wait()).collect()
    }

    #[test]
    fn follows_quick_answers_and_spends_nothing_on_others() {
        let mut backoff = Backoff::default();
        for (answer_time, settled) in [
            (13, 13),
            (2, 2),
            (25, 25),
            (0, 0),
            (55, 55),
            (105, MAX_STEPS),
            (250, 0),
        ] {
            let waits = waits(&mut backoff, answer_time);
            let right = waits[9000..].iter().filter(|steps| **steps == settled);
            assert!(right.count() > 900, "{answer_time}: {waits:?}");
        }
    }
}
