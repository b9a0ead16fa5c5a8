//! Surviving a bug of `psm3`'s.
//!
//! When a send fails at once, `psm3_mq_isend2` writes a field of its request before it returns the
//! error. Nothing has set the pointer to that request, a variable of its caller's, so the write goes
//! wherever the stack's old contents point. We make them point at memory that nobody reads.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;

/// Longer than a request.
static DECOY: [AtomicU64; 512] = [const { AtomicU64::new(0) }; _];
/// The words of stack that hold the frames between ours and the faulty function's.
const DEPTH: usize = 128;

/// Call it just before the send, from the same function.
#[inline(never)]
pub(super) fn lay_decoy() {
    black_box(&mut [DECOY.as_ptr(); DEPTH]);
}
