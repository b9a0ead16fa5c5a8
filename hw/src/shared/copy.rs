//! A copy that tolerates races.

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Tautline supports x86-64 and aarch64");

/// Moves the first and the last unit of a range, which covers any length of one to two units.
macro_rules! ends {
    ($to:ident, $from:ident, $len:ident, $unit:literal, $class:ident,
     x86($mov:literal, $x86:literal), arm($suffix:literal, $arm:literal)) => {{
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!($mov, " {a", $x86, "}, [{from}]"),
            concat!($mov, " {b", $x86, "}, [{from} + {len} - ", $unit, "]"),
            concat!($mov, " [{to}], {a", $x86, "}"),
            concat!($mov, " [{to} + {len} - ", $unit, "], {b", $x86, "}"),
            to = in(reg) $to, from = in(reg) $from, len = in(reg) $len,
            a = out($class) _, b = out($class) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("ldr", $suffix, " {a", $arm, "}, [{from}]"),
            concat!("ldr", $suffix, " {b", $arm, "}, [{from}, {last}]"),
            concat!("str", $suffix, " {a", $arm, "}, [{to}]"),
            concat!("str", $suffix, " {b", $arm, "}, [{to}, {last}]"),
            to = in(reg) $to, from = in(reg) $from, last = in(reg) $len - $unit,
            a = out(reg) _, b = out(reg) _,
            options(nostack, preserves_flags),
        );
    }};
}

/// Copies `len` bytes. The ranges may overlap.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: each arm touches only the first `len` bytes of the ranges that the caller vouches for.
    unsafe {
        match len {
            8..=16 => ends!(to, from, len, 8, reg, x86("mov", ":r"), arm("", ":x")),
            4..8 => ends!(to, from, len, 4, reg, x86("mov", ":e"), arm("", ":w")),
            0 => {}
            _ => call_memmove(to, from, len),
        }
    }
}

/// The C library's copy is tuned for each processor. Called from assembly, it is opaque to the
/// compiler, which can therefore assume nothing about races.
#[inline(always)]
unsafe fn call_memmove(to: *mut u8, from: *const u8, len: usize) {
    let memmove = libc::memmove as unsafe extern "C" fn(_, _, _) -> _;
    // SAFETY: an ordinary C call, with the ranges that `copy`'s caller vouches for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "call {}", in(reg) memmove,
            in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "blr {}", in(reg) memmove,
            in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"),
        );
    }
}
