//! A lock that costs the data path nothing when the program serializes that path itself.
//!
//! Under `FI_THREAD_DOMAIN` transfers never overlap each other, but control calls such as
//! `fi_mr_reg` may still come from any thread. A transfer then only raises a flag, and the rare
//! control call pays for the fence on both sides with `membarrier`.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard};

use rustix::thread::{MembarrierCommand, membarrier};
use tautline_abi::libfabric::FI_EOTHER;

use crate::status::{Status, ensure};

pub struct Gate<T> {
    /// Transfers must take the mutex.
    is_contested: AtomicBool,
    /// A transfer is inside without the mutex.
    is_entered: AtomicBool,
    is_biased: bool,
    /// A panic has left the value in an unknown state.
    is_broken: AtomicBool,
    mutex: Mutex<()>,
    value: UnsafeCell<T>,
}

// SAFETY: entries exclude each other, given what callers of `transfer` promise.
unsafe impl<T: Send> Sync for Gate<T> {}

/// Lowers a flag when an entry ends, also by a panic.
struct Lower<'a>(&'a AtomicBool);

impl Drop for Lower<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl<T> Gate<T> {
    pub fn new(value: T, transfers_are_serial: bool) -> Self {
        let is_biased =
            transfers_are_serial && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Self {
            is_contested: AtomicBool::new(!is_biased),
            is_entered: AtomicBool::new(false),
            is_biased,
            is_broken: AtomicBool::new(false),
            mutex: Mutex::new(()),
            value: UnsafeCell::new(value),
        }
    }

    /// # Safety
    ///
    /// If the gate was told that transfers are serial, no other such call may be under way.
    #[inline(always)]
    pub unsafe fn transfer<R>(&self, work: impl FnOnce(&mut T) -> Status<R>) -> Status<R> {
        // These stay where they are: moving a guard would cost a stall on every call.
        let mut lock = None;
        let _entered;
        if self.try_enter() {
            _entered = Lower(&self.is_entered);
        } else {
            self.lock_into(&mut lock)?;
        }
        // SAFETY: the flag or the mutex keeps everyone else out.
        work(unsafe { &mut *self.value.get() })
    }

    /// As [`Gate::transfer`], but false at once if that would take the mutex.
    ///
    /// # Safety
    ///
    /// As for [`Gate::transfer`].
    #[inline(always)]
    pub unsafe fn try_transfer(&self, work: impl FnOnce(&mut T) -> bool) -> bool {
        self.try_enter() && {
            let _entered = Lower(&self.is_entered);
            // SAFETY: the flag keeps everyone else out.
            work(unsafe { &mut *self.value.get() })
        }
    }

    #[inline(always)]
    fn try_enter(&self) -> bool {
        if self.is_contested.load(Relaxed) {
            return false;
        }
        self.is_entered.store(true, Relaxed);
        // `control`'s membarrier makes this a full fence.
        compiler_fence(SeqCst);
        // Pairs with the lowering of this flag.
        let is_free = !self.is_contested.load(Acquire);
        if !is_free {
            self.is_entered.store(false, Release);
        }
        is_free
    }

    #[inline(never)]
    fn lock_into<'a>(&'a self, lock: &mut Option<MutexGuard<'a, ()>>) -> Status {
        *lock = Some(self.mutex.lock().map_err(|_| FI_EOTHER)?);
        ensure(!self.is_broken.load(Relaxed), FI_EOTHER)
    }

    /// Enters from any thread at any time.
    pub fn control<R>(&self, work: impl FnOnce(&mut T) -> Status<R>) -> Status<R> {
        let mut lock = None;
        let _contested;
        self.lock_into(&mut lock)?;
        if self.is_biased {
            self.is_contested.store(true, SeqCst);
            _contested = Lower(&self.is_contested);
            membarrier(MembarrierCommand::PrivateExpedited).map_err(|_| FI_EOTHER)?;
            // Pairs with the lowering of this flag.
            while self.is_entered.load(Acquire) {
                std::thread::yield_now();
            }
        }
        // SAFETY: the mutex keeps out all but a transfer that has entered, and there is none.
        work(unsafe { &mut *self.value.get() })
    }

    /// Refuses every later entry.
    #[cold]
    pub fn mark_broken(&self) {
        let _lock = self.mutex.lock();
        self.is_broken.store(true, Relaxed);
        self.is_contested.store(true, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn control_calls_and_transfers_lose_no_update() {
        let (gate, is_done) = (Gate::new(0, true), AtomicBool::new(false));
        let add = |value: &mut usize| {
            let before = *value;
            (0..50).for_each(|_| std::hint::spin_loop());
            *black_box(value) = before + 1;
            Ok(before)
        };
        let mut transfers = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!((0..300).all(|_| gate.control(add).is_ok()));
                is_done.store(true, Release);
            });
            while !is_done.load(Acquire) {
                // SAFETY: only this thread makes transfers.
                unsafe { gate.transfer(add) }.unwrap();
                transfers += 1;
            }
        });
        assert_eq!(gate.control(add), Ok(300 + transfers));
    }

    #[test]
    fn a_broken_gate_stays_shut() {
        let gate = Gate::new((), true);
        gate.mark_broken();
        assert_eq!(gate.control(|()| Ok(())), Err(FI_EOTHER));
        // SAFETY: there is one thread.
        assert_eq!(unsafe { gate.transfer(|()| Ok(())) }, Err(FI_EOTHER));
    }
}
