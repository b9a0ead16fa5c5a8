//! Ordering of the processor's accesses as a device sees them.

use std::arch::asm;

/// An ordering that a device can rely on.
///
/// Rust's fences order accesses between threads only. They use the inner-shareable domain on Arm,
/// which leaves devices out, and never empty x86's write-combining buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    /// Earlier stores before later stores: an entry before its doorbell.
    DmaWrite,
    /// Earlier loads before later loads and stores: an owner bit before the rest of its entry.
    DmaRead,
    /// As `DmaWrite`, and also empties the write-combining buffers.
    WcFlush,
}

impl Barrier {
    /// Issues the barrier. It also stops the compiler from moving any access to shared memory across it.
    #[inline(always)]
    pub fn issue(self) {
        // SAFETY: these instructions change no register, flag or memory.
        unsafe {
            // x86 already keeps these orders in ordinary and uncached memory.
            #[cfg(target_arch = "x86_64")]
            match self {
                Self::DmaWrite | Self::DmaRead => asm!("", options(nostack, preserves_flags)),
                Self::WcFlush => asm!("sfence", options(nostack, preserves_flags)),
            }
            #[cfg(target_arch = "aarch64")]
            match self {
                Self::DmaWrite => asm!("dmb oshst", options(nostack, preserves_flags)),
                Self::DmaRead => asm!("dmb oshld", options(nostack, preserves_flags)),
                Self::WcFlush => asm!("dsb st", options(nostack, preserves_flags)),
            }
        }
    }
}
