//! The hand-over between a value's owner and other threads.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::{
    AtomicBool, AtomicU8, Mutex, MutexGuard, has_heavy_fence, heavy_fence, light_fence, yield_now,
};

/// The owner comes and goes by its flag alone.
const FREE: u8 = 0;
/// The owner must take the mutex on its way in and out.
const CONTESTED: u8 = 1;
const CLOSED: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tenure {
    Owned,
    /// Somebody wants to know when the owner next leaves.
    Asked,
    /// The owner is outside, and will take the mutex before it enters.
    Lent,
}

#[derive(Clone, Copy)]
struct Terms {
    tenure: Tenure,
    /// Whether the owner may do without the mutex.
    is_biased: bool,
}

/// A value with one owner, which other threads may use while the owner does not.
#[repr(C)]
pub struct Gate<V> {
    is_inside: AtomicBool,
    state: AtomicU8,
    /// The owner waits for the mutex, which is not fair.
    is_recalled: AtomicBool,
    terms: Mutex<Terms>,
    on_leave: fn(&mut V) -> bool,
    value: UnsafeCell<V>,
}

// SAFETY: guards exclude each other, given what callers of `enter` promise.
unsafe impl<V: Send> Sync for Gate<V> {}

impl<V> Gate<V> {
    /// `on_leave` runs when the owner leaves, if it had taken the value back or had kept out a
    /// borrower. If it gives false, it runs on the next leaving too.
    pub fn new(value: V, on_leave: fn(&mut V) -> bool) -> Self {
        let (tenure, is_biased) = (Tenure::Lent, has_heavy_fence());
        Self {
            is_inside: AtomicBool::new(false),
            state: AtomicU8::new(CONTESTED),
            is_recalled: AtomicBool::new(false),
            terms: Mutex::new(Terms { tenure, is_biased }),
            on_leave,
            value: UnsafeCell::new(value),
        }
    }

    /// Enters as the owner. `None` if the gate is closed.
    ///
    /// # Safety
    ///
    /// No other [`Entered`] of this gate may exist, nor another thread be in this call.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Option<Entered<'_, V>> {
        self.is_inside.store(true, Relaxed);
        // Pairs with the heavy fence in `borrow`: one side or the other sees its partner's store.
        light_fence();
        let is_in = self.state.load(Relaxed) == FREE || self.take_back();
        is_in.then(|| Entered(self, PhantomData))
    }

    #[cold]
    #[inline(never)]
    fn take_back(&self) -> bool {
        self.is_inside.store(false, Release);
        self.is_recalled.store(true, Relaxed);
        let terms = self.terms();
        self.is_recalled.store(false, Relaxed);
        terms.is_some_and(|mut terms| {
            if terms.tenure == Tenure::Lent {
                terms.tenure = Tenure::Asked;
            }
            self.is_inside.store(true, Relaxed);
            true
        })
    }

    #[cold]
    #[inline(never)]
    fn leave_contested(&self) {
        let Some(mut terms) = self.terms().filter(|terms| terms.tenure != Tenure::Lent) else {
            return;
        };
        // SAFETY: the owner is here, and the mutex keeps the others out.
        if terms.tenure == Tenure::Asked && !(self.on_leave)(unsafe { &mut *self.value.get() }) {
            return;
        }
        terms.tenure = Tenure::Owned;
        if terms.is_biased {
            // It fails only if the gate has been closed.
            let _ = (self.state).compare_exchange(CONTESTED, FREE, Relaxed, Relaxed);
        }
    }

    /// It looks before it locks, since in a forked child the mutex may be held for good.
    fn terms(&self) -> Option<MutexGuard<'_, Terms>> {
        let lock = || self.terms.lock().unwrap_or_else(PoisonError::into_inner);
        (!self.is_closed()).then(lock).filter(|_| !self.is_closed())
    }

    fn borrow<'a>(
        &'a self,
        mut terms: MutexGuard<'a, Terms>,
    ) -> Result<Locked<'a, V>, MutexGuard<'a, Terms>> {
        if terms.tenure == Tenure::Owned
            && (self.state)
                .compare_exchange(FREE, CONTESTED, Relaxed, Relaxed)
                .is_ok()
        {
            terms.is_biased = heavy_fence();
        }
        // The load pairs with the owner's store on leaving.
        if terms.tenure == Tenure::Lent || !self.is_inside.load(Acquire) {
            terms.tenure = Tenure::Lent;
            return Ok(Locked {
                gate: self,
                _terms: terms,
                _value: PhantomData,
            });
        }
        terms.tenure = Tenure::Asked;
        Err(terms)
    }

    /// Enters from any thread, unless someone is inside or about to be.
    pub fn try_lock(&self) -> Option<Locked<'_, V>> {
        let is_open = || !self.is_closed() && !self.is_recalled();
        let terms = match is_open().then(|| self.terms.try_lock())? {
            Ok(terms) => terms,
            Err(std::sync::TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(std::sync::TryLockError::WouldBlock) => return None,
        };
        self.borrow(terms).ok().filter(|_| !self.is_closed())
    }

    /// As [`try_lock`](Self::try_lock), for a gate's only borrower. If it fails and the gate is
    /// open, the owner is certain to run `on_leave`.
    pub fn ask(&self) -> Option<Locked<'_, V>> {
        let terms = self.terms()?;
        let yields = terms.tenure == Tenure::Lent && self.is_recalled();
        (!yields).then(|| self.borrow(terms).ok())?
    }

    /// Enters from any thread, once the owner has left. `None` if the gate is closed.
    #[inline]
    pub fn lock(&self) -> Option<Locked<'_, V>> {
        let mut terms = self.terms()?;
        loop {
            terms = match self.borrow(terms) {
                Ok(locked) => return Some(locked),
                Err(terms) => terms,
            };
            yield_now();
        }
    }

    /// A hint of whether the owner is inside.
    pub fn seems_entered(&self) -> bool {
        self.is_inside.load(Relaxed)
    }

    /// Whether the owner is waiting to get back in.
    pub fn is_recalled(&self) -> bool {
        self.is_recalled.load(Relaxed)
    }

    /// Refuses every later entry. It takes no lock, so a forked child may call it.
    pub fn close(&self) {
        self.state.store(CLOSED, Release);
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.state.load(Acquire) == CLOSED
    }
}

/// The owner's access.
pub struct Entered<'a, V>(&'a Gate<V>, PhantomData<&'a mut V>);

impl<V> Drop for Entered<'_, V> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.is_inside.store(false, Release);
        // As in `enter`.
        light_fence();
        if self.0.state.load(Relaxed) != FREE {
            self.0.leave_contested();
        }
    }
}

impl<V> Deref for Entered<'_, V> {
    type Target = V;

    #[inline(always)]
    fn deref(&self) -> &V {
        // SAFETY: the owner's flag keeps the others out.
        unsafe { &*self.0.value.get() }
    }
}

impl<V> DerefMut for Entered<'_, V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut V {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

/// Another thread's access.
pub struct Locked<'a, V> {
    gate: &'a Gate<V>,
    _terms: MutexGuard<'a, Terms>,
    /// Only a value that is `Sync` may be shared through it.
    _value: PhantomData<&'a mut V>,
}

impl<V> Deref for Locked<'_, V> {
    type Target = V;

    #[inline(always)]
    fn deref(&self) -> &V {
        // SAFETY: the value is lent, so the mutex keeps out the owner too.
        unsafe { &*self.gate.value.get() }
    }
}

impl<V> DerefMut for Locked<'_, V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut V {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.gate.value.get() }
    }
}
