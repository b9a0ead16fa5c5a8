//! Wide stores to write-combining memory, which fill its buffers in fewer steps than words do.

use crate::shared::SourceBuf;

/// Copies `from` in ascending stores of 32 bytes, each made once. False if the processor has none.
///
/// # Safety
///
/// `to` must be writable for as long as `from`, which is a multiple of 32 bytes and not empty.
#[inline]
pub unsafe fn copy(to: *mut u8, from: SourceBuf<'_>) -> bool {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx") {
        // SAFETY: the caller vouches for the ranges. The source may be changing, which only
        // assembly can bear.
        unsafe {
            std::arch::asm!(
                "2:",
                "vmovdqu ymm0, [rsi]",
                "vmovdqu [rdi], ymm0",
                "add rsi, 32",
                "add rdi, 32",
                "sub rcx, 32",
                "jnz 2b",
                "vzeroupper",
                inout("rdi") to => _,
                inout("rsi") from.as_ptr() => _,
                inout("rcx") from.len() => _,
                clobber_abi("sysv64"),
                options(nostack),
            );
        }
        return true;
    }
    let _ = (to, from);
    false
}
