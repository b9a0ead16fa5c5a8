//! Choosing between frames and the kernel's copy by how each has been doing.
//!
//! Which is faster depends on the size and on whether the two processors share a cache, and a
//! scheduler or a hypervisor can change that at any time.

#![forbid(unsafe_code)]

use std::time::Duration;

/// One message in so many goes the slower way, to notice when it no longer is.
const EXPLORE_EVERY: u32 = 64;
/// Both ways are tried in turn for so many messages at first.
const TRIALS: u32 = 4;
const SMALLEST_LOG: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Frames,
    Kernel,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// Nanoseconds a byte, for each way. It is 0 until measured.
    cost: [f32; 2],
    choices: u32,
}

#[derive(Debug, Default)]
pub(super) struct Chooser {
    by_size: [Record; 8],
    kernel_ruled_out: bool,
}

impl Chooser {
    fn record_for(&mut self, len: usize) -> &mut Record {
        let class = len.max(1).ilog2().saturating_sub(SMALLEST_LOG) as usize;
        &mut self.by_size[class.min(self.by_size.len() - 1)]
    }

    pub fn rule_out_kernel(&mut self) {
        self.kernel_ruled_out = true;
    }

    pub fn choose(&mut self, len: usize) -> Way {
        if self.kernel_ruled_out {
            return Way::Frames;
        }
        let record = self.record_for(len);
        let turn = record.choices;
        record.choices = turn.wrapping_add(1);
        let [frames, kernel] = record.cost;
        let kernel_goes = match turn {
            0..TRIALS => turn.is_multiple_of(2),
            _ => (kernel < frames) != turn.is_multiple_of(EXPLORE_EVERY),
        };
        if kernel_goes {
            Way::Kernel
        } else {
            Way::Frames
        }
    }

    /// A sample can be slow for reasons that have nothing to do with the way, but never fast, so
    /// the estimate drops at once and rises gradually.
    pub fn record(&mut self, way: Way, len: usize, took: Duration) {
        let sample = took.as_nanos() as f32 / len.max(1) as f32;
        let cost = &mut self.record_for(len).cost[way as usize];
        *cost = if *cost == 0.0 {
            sample
        } else {
            sample.min(*cost * 1.05)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn share_of_kernel(chooser: &mut Chooser, frames: u64, kernel: u64) -> usize {
        let by_kernel = |_: &usize| {
            let way = chooser.choose(1 << 20);
            let took = Duration::from_micros(if way == Way::Kernel { kernel } else { frames });
            chooser.record(way, 1 << 20, took);
            way == Way::Kernel
        };
        (0..1000).filter(by_kernel).count()
    }

    #[test]
    fn follows_the_faster_way_as_it_changes() {
        let mut chooser = Chooser::default();
        assert!(share_of_kernel(&mut chooser, 50, 90) < 50);
        assert!(share_of_kernel(&mut chooser, 200, 90) > 900);
        assert!(share_of_kernel(&mut chooser, 50, 90) < 100);
        chooser.rule_out_kernel();
        assert_eq!(share_of_kernel(&mut chooser, 200, 90), 0);
    }
}
