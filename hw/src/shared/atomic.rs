//! Atomic operations that may race with those of another width, which Rust's own may not.

use std::arch::asm;

/// Stores `new` if the value is `expected`, in sequential consistency, and gives what was there.
macro_rules! compare_swap {
    ($cell:ident, $expected:ident, $new:ident, x86($x86:literal), arm($arm:literal)) => {{
        let found: u64;
        #[cfg(target_arch = "x86_64")]
        asm!(
            concat!("lock cmpxchg [{cell}], {new", $x86, "}"),
            cell = in(reg) $cell, new = in(reg) $new, inout("rax") $expected => found,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2:",
            concat!("ldaxr {found", $arm, "}, [{cell}]"),
            concat!("cmp {found", $arm, "}, {expected", $arm, "}"),
            "b.ne 3f",
            concat!("stlxr {failed:w}, {new", $arm, "}, [{cell}]"),
            "cbnz {failed:w}, 2b",
            "3:",
            cell = in(reg) $cell, expected = in(reg) $expected, new = in(reg) $new,
            found = out(reg) found, failed = out(reg) _,
            options(nostack),
        );
        found
    }};
}

#[inline(always)]
fn outcome(operation: Atomic<u64>, value: u64) -> u64 {
    match operation {
        Atomic::Swap(new) => new,
        Atomic::Add(operand) => value.wrapping_add(operand),
        Atomic::And(operand) => value & operand,
        Atomic::Or(operand) => value | operand,
        Atomic::Xor(operand) => value ^ operand,
        Atomic::Min(operand) => value.min(operand),
        Atomic::Max(operand) => value.max(operand),
        Atomic::CompareSwap { expected, new } if expected == value => new,
        Atomic::Load | Atomic::CompareSwap { .. } => value,
    }
}

/// Gives the earlier value. `guess` saves a try if it is that value.
///
/// # Safety
///
/// `cell` must be writable for `width` bytes, and aligned to them.
#[inline(always)]
pub(super) unsafe fn apply(cell: *mut u8, operation: Atomic<u64>, width: Width, guess: u64) -> u64 {
    let mask = u64::MAX >> (u64::BITS - 8 * width as u32);
    let (operation, mut value) = (operation.map(|operand| operand & mask), guess & mask);
    loop {
        let new = outcome(operation, value);
        // SAFETY: the instructions touch only the bytes that the caller vouches for.
        let found = unsafe {
            match width {
                Width::Four => compare_swap!(cell, value, new, x86(":e"), arm(":w")),
                Width::Eight => compare_swap!(cell, value, new, x86(":r"), arm(":x")),
            }
        };
        if found == value {
            return value;
        }
        value = found;
    }
}

/// The size of an atomic operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// 32 bits.
    Four = 4,
    /// 64 bits.
    Eight = 8,
}

/// An atomic operation on an unsigned integer. Each yields the value from before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Atomic<T> {
    /// Changes nothing.
    Load,
    /// Replaces the value.
    Swap(T),
    /// Adds, wrapping round.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Keeps the smaller.
    Min(T),
    /// Keeps the larger.
    Max(T),
    /// Stores `new` if the value is `expected`.
    CompareSwap {
        /// The value to look for.
        expected: T,
        /// The value to store.
        new: T,
    },
}

impl<T> Atomic<T> {
    /// The same operation on operands of another type.
    #[inline(always)]
    pub fn map<U>(self, convert: impl Fn(T) -> U) -> Atomic<U> {
        match self {
            Atomic::Load => Atomic::Load,
            Atomic::Swap(value) => Atomic::Swap(convert(value)),
            Atomic::Add(value) => Atomic::Add(convert(value)),
            Atomic::And(value) => Atomic::And(convert(value)),
            Atomic::Or(value) => Atomic::Or(convert(value)),
            Atomic::Xor(value) => Atomic::Xor(convert(value)),
            Atomic::Min(value) => Atomic::Min(convert(value)),
            Atomic::Max(value) => Atomic::Max(convert(value)),
            Atomic::CompareSwap { expected, new } => Atomic::CompareSwap {
                expected: convert(expected),
                new: convert(new),
            },
        }
    }
}
