//! A lock that costs the data path nothing when the program serializes that path itself.
//!
//! Under `FI_THREAD_DOMAIN` transfers never overlap each other, but control calls such as
//! `fi_mr_reg` may still come from any thread. A transfer then only raises a flag, and the rare
//! control call pays for the fence on both sides with `membarrier`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard};

use rustix::thread::{MembarrierCommand, membarrier};
use tautline_ofi_abi::FI_EOTHER;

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

// SAFETY: guards exclude each other, given what callers of `transfer` promise.
unsafe impl<T: Send> Sync for Gate<T> {}

pub struct Guard<'a, T> {
    gate: &'a Gate<T>,
    lock: Option<MutexGuard<'a, ()>>,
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
    /// If the gate was told that transfers are serial, no other guard from this call may exist.
    #[inline(always)]
    pub unsafe fn transfer(&self) -> Status<Guard<'_, T>> {
        if !self.is_contested.load(Relaxed) {
            self.is_entered.store(true, Relaxed);
            // `control`'s membarrier makes this a full fence.
            compiler_fence(SeqCst);
            // Pairs with the release in a locked guard's drop.
            if !self.is_contested.load(Acquire) {
                return Ok(Guard {
                    gate: self,
                    lock: None,
                });
            }
            self.is_entered.store(false, Release);
        }
        self.lock()
    }

    #[inline(never)]
    fn lock(&self) -> Status<Guard<'_, T>> {
        let lock = self.mutex.lock().map_err(|_| FI_EOTHER)?;
        ensure(!self.is_broken.load(Relaxed), FI_EOTHER)?;
        Ok(Guard {
            gate: self,
            lock: Some(lock),
        })
    }

    /// Enters from any thread at any time.
    pub fn control(&self) -> Status<Guard<'_, T>> {
        let guard = self.lock()?;
        if self.is_biased {
            self.is_contested.store(true, SeqCst);
            membarrier(MembarrierCommand::PrivateExpedited).map_err(|_| FI_EOTHER)?;
            // Pairs with the release in an unlocked guard's drop.
            while self.is_entered.load(Acquire) {
                std::thread::yield_now();
            }
        }
        Ok(guard)
    }

    /// Refuses every later entry.
    #[cold]
    pub fn mark_broken(&self) {
        let _lock = self.mutex.lock();
        self.is_broken.store(true, Relaxed);
        self.is_contested.store(true, SeqCst);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.lock {
            None => self.gate.is_entered.store(false, Release),
            Some(_) if self.gate.is_biased => self.gate.is_contested.store(false, Release),
            Some(_) => {}
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.gate.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.gate.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn control_calls_and_transfers_lose_no_update() {
        let (gate, is_done) = (Gate::new(0u64, true), AtomicBool::new(false));
        let add = |mut guard: Guard<'_, u64>| {
            let before = *guard;
            (0..50).for_each(|_| std::hint::spin_loop());
            *black_box(&mut *guard) = before + 1;
        };
        let transfers = std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..300).for_each(|_| add(gate.control().unwrap()));
                is_done.store(true, Release);
            });
            let rounds = std::iter::repeat(()).take_while(|()| !is_done.load(Acquire));
            // SAFETY: only this thread makes transfers.
            rounds
                .map(|()| add(unsafe { gate.transfer() }.unwrap()))
                .count()
        });
        assert_eq!(*gate.control().unwrap(), 300 + transfers as u64);
    }

    #[test]
    fn a_broken_gate_stays_shut() {
        let gate = Gate::new((), true);
        gate.mark_broken();
        // SAFETY: there is one thread.
        assert!(gate.control().is_err() && unsafe { gate.transfer() }.is_err());
    }
}
