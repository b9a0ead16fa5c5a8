//! The protocols of a ring between two processes, with one writer and one reader.
//!
//! The first word of a slot carries the spec's ownership stamp. Only the writer ever stores to a
//! slot, and the reader reports its progress in a word of its own. The functions are generic over
//! the word so that a model checker can run this very code.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::{FromZeros, IntoBytes};

use crate::Stamped;

/// A 64-bit atomic.
pub trait Word {
    /// As [`AtomicU64::load`].
    fn load(&self, order: Ordering) -> u64;
    /// As [`AtomicU64::store`].
    fn store(&self, value: u64, order: Ordering);
    /// As [`AtomicU64::swap`].
    fn swap(&self, value: u64, order: Ordering) -> u64;
    /// As [`fence`].
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }
    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
    #[inline(always)]
    fn fence(order: Ordering) {
        fence(order);
    }
}

const WORD: usize = size_of::<u64>();

/// Stores the first `N` words of `entry` as number `index` of a ring of `slots`. The rest of the
/// slot, and anything that it points to, must have been written before.
#[inline(always)]
pub fn publish<R: Stamped, W: Word, const N: usize>(
    head: &[W; N],
    entry: R::Entry,
    index: u64,
    slots: u32,
) {
    const { assert!(R::STAMP.offset + R::STAMP.size <= WORD) };
    let entry = R::stamp(entry, index, slots);
    let (words, _) = entry.as_bytes().as_chunks::<WORD>();
    for at in 1..N {
        head[at].store(u64::from_ne_bytes(words[at]), Relaxed);
    }
    // Pairs with the acquire in `peek`.
    head[0].store(u64::from_ne_bytes(words[0]), Release);
}

/// A private copy of the first `N` words of entry number `index`, once it is published.
#[inline(always)]
pub fn peek<R: Stamped, W: Word, const N: usize>(
    head: &[W; N],
    index: u64,
    slots: u32,
) -> Option<R::Entry> {
    let mut entry = R::Entry::new_zeroed();
    // Pairs with the release in `publish`.
    let first = head[0].load(Acquire);
    entry.as_mut_bytes()[..WORD].copy_from_slice(&first.to_ne_bytes());
    if !R::is_ready(&entry, index, slots) {
        return None;
    }
    let (words, _) = entry.as_mut_bytes().as_chunks_mut::<WORD>();
    for at in 1..N {
        words[at] = head[at].load(Relaxed).to_ne_bytes();
    }
    Some(entry)
}

/// Tells the writer that the first `count` entries have been read and may be overwritten.
#[inline(always)]
pub fn report_consumed<W: Word>(progress: &W, count: u64) {
    // Pairs with the acquire in `consumed`.
    progress.store(count, Release);
}

/// The count last given to [`report_consumed`].
#[inline(always)]
pub fn consumed<W: Word>(progress: &W) -> u64 {
    progress.load(Acquire)
}

/// Declares that the reader is about to sleep. It must then look at its rings once more.
pub fn announce_sleep<W: Word>(asleep: &W) {
    asleep.store(1, Relaxed);
    // Pairs with the fence in `must_wake`: one side or the other sees its partner's store.
    W::fence(SeqCst);
}

/// Withdraws [`announce_sleep`].
pub fn announce_awake<W: Word>(asleep: &W) {
    asleep.store(0, Relaxed);
}

/// After publishing: whether it falls to this writer to wake the reader.
#[inline(always)]
pub fn must_wake<W: Word>(asleep: &W) -> bool {
    W::fence(SeqCst);
    asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
}
