//! A copy that tolerates races.

use std::arch::asm;

use super::lines::LINE;
use super::processor::PROCESSOR;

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

/// Moves the first, the middle and the last unit, which covers any length of one to three units.
macro_rules! thirds {
    ($to:ident, $from:ident, $len:ident, $unit:literal,
     x86($mov:literal, $x86_class:ident), arm($suffix:literal, $arm_class:ident, $arm:literal)) => {{
        let (middle, last) = (($len - $unit).div_ceil(2), $len - $unit);
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!($mov, " {a}, [{from}]"),
            concat!($mov, " {b}, [{from} + {middle}]"),
            concat!($mov, " {c}, [{from} + {last}]"),
            concat!($mov, " [{to}], {a}"),
            concat!($mov, " [{to} + {middle}], {b}"),
            concat!($mov, " [{to} + {last}], {c}"),
            to = in(reg) $to, from = in(reg) $from, middle = in(reg) middle, last = in(reg) last,
            a = out($x86_class) _, b = out($x86_class) _, c = out($x86_class) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("ldr", $suffix, " {a", $arm, "}, [{from}]"),
            concat!("ldr", $suffix, " {b", $arm, "}, [{from}, {middle}]"),
            concat!("ldr", $suffix, " {c", $arm, "}, [{from}, {last}]"),
            concat!("str", $suffix, " {a", $arm, "}, [{to}]"),
            concat!("str", $suffix, " {b", $arm, "}, [{to}, {middle}]"),
            concat!("str", $suffix, " {c", $arm, "}, [{to}, {last}]"),
            to = in(reg) $to, from = in(reg) $from, middle = in(reg) middle, last = in(reg) last,
            a = out($arm_class) _, b = out($arm_class) _, c = out($arm_class) _,
            options(nostack, preserves_flags),
        );
    }};
}

/// Copies `len` bytes, with no call for up to 96. The ranges may overlap.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: each arm touches only the first `len` bytes of the ranges that the caller vouches for.
    unsafe {
        // The sanitizer watches `memmove`, and cannot see into assembly.
        if cfg!(address_sanitizer) && len > 0 {
            return call_memmove(to, from, len);
        }
        if let 8..=16 = len {
            return ends!(to, from, len, 8, reg, x86("mov", ":r"), arm("", ":x"));
        }
        // A longer copy hides the cost of the jump.
        std::hint::cold_path();
        if len > PIECE {
            return copy_long(to, from, len);
        } else if len > 96 {
            return call_memmove(to, from, len);
        }
        match len {
            4..8 => ends!(to, from, len, 4, reg, x86("mov", ":e"), arm("", ":w")),
            65.. => halves(to, from, len),
            49.. => quarters(to, from, len),
            17.. => thirds!(
                to,
                from,
                len,
                16,
                x86("movups", xmm_reg),
                arm("", vreg, ":q")
            ),
            1..4 => thirds!(to, from, len, 1, x86("mov", reg_byte), arm("b", reg, ":w")),
            _ => {}
        }
    }
}

/// As [`copy`], to a value whose size is known. A small one is loaded word by word, so that it can
/// stay in registers.
///
/// # Safety
///
/// `from` must be readable for as many bytes as `to` has.
#[inline(always)]
pub(super) unsafe fn load(to: &mut [u8], from: *const u8) {
    const WORD: usize = size_of::<u64>();
    let len = to.len();
    // SAFETY: every word lies inside the range that the caller vouches for.
    unsafe {
        if !(WORD..=LINE).contains(&len) || cfg!(address_sanitizer) {
            return copy(to.as_mut_ptr(), from, len);
        }
        for index in 0..len.div_ceil(WORD) {
            let at = (index * WORD).min(len - WORD);
            let word: u64;
            #[cfg(target_arch = "x86_64")]
            asm!(
                "mov {}, [{}]", lateout(reg) word, in(reg) from.add(at),
                options(nostack, preserves_flags, readonly),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "ldr {}, [{}]", lateout(reg) word, in(reg) from.add(at),
                options(nostack, preserves_flags, readonly),
            );
            to[at..at + WORD].copy_from_slice(&word.to_ne_bytes());
        }
    }
}

/// Moves the first and the last 48 bytes, which covers any length of 48 to 96.
#[inline(always)]
unsafe fn halves(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: both halves lie inside the ranges that `copy`'s caller vouches for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            ".irp n, 0, 1, 2",
            "movups xmm\\n, [{from} + 16 * \\n]",
            "movups xmm1\\n, [{from} + {len} - 48 + 16 * \\n]",
            ".endr",
            ".irp n, 0, 1, 2",
            "movups [{to} + 16 * \\n], xmm\\n",
            "movups [{to} + {len} - 48 + 16 * \\n], xmm1\\n",
            ".endr",
            to = in(reg) to, from = in(reg) from, len = in(reg) len,
            out("xmm0") _, out("xmm1") _, out("xmm2") _,
            out("xmm10") _, out("xmm11") _, out("xmm12") _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ld1 {{v0.16b-v2.16b}}, [{from}]",
            "ld1 {{v3.16b-v5.16b}}, [{from_last}]",
            "st1 {{v0.16b-v2.16b}}, [{to}]",
            "st1 {{v3.16b-v5.16b}}, [{to_last}]",
            to = in(reg) to, to_last = in(reg) to.add(len - 48),
            from = in(reg) from, from_last = in(reg) from.add(len - 48),
            out("v0") _, out("v1") _, out("v2") _, out("v3") _, out("v4") _, out("v5") _,
            options(nostack, preserves_flags),
        );
    }
}

/// Moves the first and the last 32 bytes, which covers any length of 32 to 64.
#[inline(always)]
unsafe fn quarters(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: as in `halves`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "movups {a}, [{from}]",
            "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + {len} - 32]",
            "movups {d}, [{from} + {len} - 16]",
            "movups [{to}], {a}",
            "movups [{to} + 16], {b}",
            "movups [{to} + {len} - 32], {c}",
            "movups [{to} + {len} - 16], {d}",
            to = in(reg) to, from = in(reg) from, len = in(reg) len,
            a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        halves(to, from, len);
    }
}

/// Up to this length the C library copies with vector moves.
const PIECE: usize = 2048;
/// Past this length its string instruction is the faster, even for lines in another core's cache.
const LONG: usize = 8192;
/// From this length it is the faster way to write lines that another core has read, if it is quick at all.
const MIN_REPLACED: usize = 3072;
/// The processor first compares addresses by their remainders of this.
const ALIASING: usize = 4096;

/// On AMD's processors the string instruction is several times slower if the destination is a few bytes
/// further into its page than the source, as memory from `malloc` is.
#[inline(always)]
fn crawls(to: *mut u8, from: *const u8) -> bool {
    (1..LINE).contains(&(to.addr().wrapping_sub(from.addr()) % ALIASING))
}

/// As [`copy`] for ranges that do not overlap, but replaces whole lines without fetching them. If that
/// would be slower, it copies nothing and returns false.
///
/// # Safety
///
/// As [`copy`].
#[inline]
pub(super) unsafe fn replace_lines(to: *mut u8, from: *const u8, len: usize) -> bool {
    let pays = len >= MIN_REPLACED
        && !cfg!(address_sanitizer)
        && !crawls(to, from)
        && PROCESSOR.has_quick_strings;
    #[cfg(target_arch = "x86_64")]
    if pays {
        // SAFETY: it touches only the ranges that the caller vouches for. Later stores are ordered
        // after all of a string instruction's.
        unsafe {
            asm!(
                "rep movsb",
                inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
    }
    pays
}

#[inline(never)]
unsafe fn copy_long(to: *mut u8, from: *const u8, len: usize) {
    let overlaps = to.addr().abs_diff(from.addr()) < len;
    let piece = if (len > LONG && !crawls(to, from)) || overlaps {
        len
    } else {
        PIECE
    };
    for at in (0..len).step_by(piece) {
        // SAFETY: each piece lies inside the ranges that `copy`'s caller vouches for.
        unsafe { call_memmove(to.add(at), from.add(at), piece.min(len - at)) };
    }
}

/// As [`copy`] for ranges that do not overlap, but leaves the bytes in memory and not in a cache.
///
/// # Safety
///
/// As [`copy`].
pub(super) unsafe fn copy_past_caches(to: *mut u8, from: *const u8, len: usize) {
    let suitable = cfg!(target_arch = "x86_64") && !cfg!(address_sanitizer);
    let head = (to.addr().wrapping_neg() % LINE).min(len);
    let len = len - head;
    let lines = if suitable { len - len % LINE } else { 0 };
    // SAFETY: the loop covers the whole lines, whose stores are aligned, and `copy` both ends. The
    // fence orders the stores, which are otherwise exempt from x86's ordering. A prefetch never faults.
    unsafe {
        copy(to, from, head);
        let (to, from) = (to.add(head), from.add(head));
        #[cfg(target_arch = "x86_64")]
        if lines > 0 {
            asm!(
                "2:",
                "prefetcht0 [{from} + {at} + 1024]",
                ".irp part, 0, 16, 32, 48",
                "movdqu {bytes}, [{from} + {at} + \\part]",
                "movntdq [{to} + {at} + \\part], {bytes}",
                ".endr",
                "add {at}, 64",
                "cmp {at}, {lines}",
                "jb 2b",
                "sfence",
                to = in(reg) to, from = in(reg) from, lines = in(reg) lines,
                at = inout(reg) 0usize => _, bytes = out(xmm_reg) _,
                options(nostack),
            );
        }
        copy(to.add(lines), from.add(lines), len - lines);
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
