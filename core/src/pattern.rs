//! Test data in which a wrong, stale or misplaced byte shows.
//!
//! It is cut from one block of noise, so that making and comparing it cost what a copy does.

use std::sync::LazyLock;

/// A prime, so that no frame, page or chunk size is a multiple of it.
const PERIOD: usize = 65_521;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.repeat(2)
});

fn period(seed: u64) -> &'static [u8] {
    &NOISE[(seed.wrapping_mul(257) % PERIOD as u64) as usize..][..PERIOD]
}

/// Writes the pattern that `seed` names.
pub fn fill(bytes: &mut [u8], seed: u64) {
    for chunk in bytes.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period(seed)[..chunk.len()]);
    }
}

/// Describes the first byte that differs from the pattern.
pub fn compare(bytes: &[u8], seed: u64) -> Result<(), String> {
    let wanted = period(seed);
    if bytes.chunks(PERIOD).all(|chunk| wanted.starts_with(chunk)) {
        return Ok(());
    }
    let mut pairs = bytes.iter().zip(wanted.iter().cycle()).enumerate();
    let wrong = pairs.find(|(_, (found, wanted))| found != wanted);
    wrong.map_or(Ok(()), |(at, (found, wanted))| {
        let len = bytes.len();
        Err(format!(
            "byte {at} of {len} is {found:#04x}, and should be {wanted:#04x}"
        ))
    })
}
