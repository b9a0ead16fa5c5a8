//! Keeping forked children from holding a socket open after its process has been killed.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

const BITS: usize = u64::BITS as usize;
/// A bit for each descriptor below the kernel's usual ceiling.
static WITHHELD: [AtomicU64; (1 << 20) / BITS] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

fn bit(fd: BorrowedFd<'_>) -> Option<(usize, u64)> {
    let fd = fd.as_raw_fd() as usize;
    (fd / BITS < WITHHELD.len()).then(|| (fd / BITS, 1 << (fd % BITS)))
}

/// Children get a dead descriptor in its place. [`release`] must precede its closing.
pub(super) fn withhold(fd: BorrowedFd<'_>) {
    static ONCE: Once = Once::new();
    // SAFETY: the handler makes only calls that a forked child may, and glibc forgets it if this
    // library is unloaded.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if let Some((word, bit)) = bit(fd) {
        WORDS_IN_USE.fetch_max(word + 1, Relaxed);
        WITHHELD[word].fetch_or(bit, Relaxed);
    }
}

pub(super) fn release(fd: BorrowedFd<'_>) {
    if let Some((word, bit)) = bit(fd) {
        WITHHELD[word].fetch_and(!bit, Relaxed);
    }
}

extern "C" fn in_child() {
    // SAFETY: each number stays open, so that its owner's use or closing of it harms nothing else.
    unsafe {
        let dead = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for (word, bits) in WITHHELD[..WORDS_IN_USE.swap(0, Relaxed)].iter().enumerate() {
            let bits = bits.swap(0, Relaxed);
            for bit in (0..BITS).filter(|bit| bits >> bit & 1 == 1) {
                libc::dup3(dead, (word * BITS + bit) as libc::c_int, libc::O_CLOEXEC);
            }
        }
        libc::close(dead);
    }
}
