//! A lock that costs its owner no atomic operation and no fence.
//!
//! The owner only raises a flag. Whoever else wants in pays for the fence on both sides, with
//! `membarrier`, and the value then stays lent until the owner returns.

mod protocol;
#[cfg(test)]
mod tests;

pub use protocol::{Entered, Gate, Locked};

/// Does the slow part of making the first gate. With other threads running, that takes the kernel
/// many milliseconds.
pub fn prepare() {
    primitives::has_heavy_fence();
}

/// What the protocol is built on. The tests build it on loom's as well.
mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicU8};
    pub use std::sync::{Mutex, MutexGuard};
    pub use std::thread::yield_now;

    use rustix::thread::{MembarrierCommand, membarrier};

    pub fn has_heavy_fence() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    /// Makes each thread's [`light_fence`] a full one. If a sandbox has forbidden that since, it
    /// gives false, after waiting far longer than any store stays in a processor's buffer.
    pub fn heavy_fence() -> bool {
        let wait = |_: &_| std::thread::sleep(std::time::Duration::from_millis(20));
        membarrier(MembarrierCommand::PrivateExpedited)
            .inspect_err(wait)
            .is_ok()
    }

    #[inline(always)]
    pub fn light_fence() {
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    }
}
