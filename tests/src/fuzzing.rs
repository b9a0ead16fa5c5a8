//! Seeds, and damage that leaves most of a valid input as it was.

use std::ops::Range;

use fastrand::Rng;

/// The seeds to play: `usual`, or those that `TAUTLINE_SEEDS` names.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    std::env::var("TAUTLINE_SEEDS").map_or(usual, |text| {
        let (start, end) = text
            .split_once("..")
            .expect("TAUTLINE_SEEDS is like 0..100");
        start.trim().parse().unwrap()..end.trim().parse().unwrap()
    })
}

/// A wrong number that a careless check might pass: one near the right one, or near a power of two.
pub fn mangle_number(rng: &mut Rng, right: u64) -> u64 {
    let near = match rng.u8(..8) {
        0 => return rng.u64(..),
        1 => return right ^ 1 << rng.u32(..64),
        2 => return right.wrapping_add_signed(rng.i64(-50_000..50_000)),
        3 | 4 => right,
        5 => 0,
        _ => 1 << rng.u32(..64),
    };
    near.wrapping_add_signed(rng.i64(-2..=2))
}

/// Changes a little-endian field, most often an early one, or cuts, extends or repeats the bytes.
pub fn mangle(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let reach = rng.choice([24, 64, usize::MAX]).unwrap();
    let at = rng.usize(..=bytes.len().min(reach));
    match rng.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes.resize(bytes.len() + rng.usize(1..40), rng.u8(..2)),
        2 => bytes.extend_from_within(..at),
        _ => {
            let width = 1 << rng.u32(..4);
            let at = if rng.bool() { at } else { at / width * width };
            let (end, mut number) = (bytes.len().min(at + width), [0; 8]);
            number[..end - at].copy_from_slice(&bytes[at..end]);
            let wrong = mangle_number(rng, u64::from_le_bytes(number));
            bytes[at..end].copy_from_slice(&wrong.to_le_bytes()[..end - at]);
        }
    }
}
