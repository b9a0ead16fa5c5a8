//! Steering cache lines between processors. None of it changes what a program can see.

use std::arch::asm;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

pub(super) const LINE: usize = 64;

/// Asks for the cache line at `at`.
#[inline(always)]
pub(super) fn prefetch_for_read(at: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
    }
}

/// Asks for the cache line at `at` in a state that allows writing.
#[inline(always)]
pub(super) fn prefetch_for_write(at: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) at, options(nostack, preserves_flags, readonly));
    }
}

/// Gives a reference back, such that a load through it fetches the cache line for writing.
#[inline(always)]
pub fn claim<T>(value: &T) -> &T {
    let mut at = std::ptr::from_ref(value);
    prefetch_for_write(at.cast());
    // A load that overtook the prefetch would fetch the line for reading, so its address is held up.
    // SAFETY: multiplying by one changes nothing, so the pointer is still the reference.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("imul {0}, {0}, 1", "imul {0}, {0}, 1", inout(reg) at, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("mul {0}, {0}, {1}", inout(reg) at, in(reg) 1usize, options(nostack, readonly));
        &*at
    }
}

/// Waits for earlier stores to be out, and then for `steps` times about 5 ns. No later load starts
/// meanwhile. A spin-loop hint would be five to ten times as coarse.
#[inline(always)]
pub fn delay(steps: u8) {
    fence(SeqCst);
    // SAFETY: the instructions touch only their own register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            let mut chain = 1usize;
            for _ in 0..steps {
                asm!(".rept 5", "imul {0}, {0}", ".endr", inout(reg) chain, options(nomem, nostack));
            }
            asm!("lfence", "/* {} */", in(reg) chain, options(nostack, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        for _ in 0..steps.div_ceil(2) {
            asm!("isb", options(nostack, preserves_flags));
        }
    }
}
