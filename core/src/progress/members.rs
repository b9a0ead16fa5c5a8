//! The list of the process's endpoints, which a forked child disowns.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};

use slab::Slab;

/// An endpoint, whatever its link.
pub(crate) trait Member: Send + Sync {
    /// Runs on the progress thread when one of the endpoint's descriptors is ready.
    fn visit(&self, token: u64);

    /// Whether nothing that was reported as sent would be lost if the process ended now. With
    /// `pushes`, it makes progress first. `None` if a call is under way that has not said.
    fn is_settled(&self, pushes: bool) -> Option<bool>;

    /// Makes every later call fail. It takes no lock.
    fn disown(&self);
}

pub(super) struct Members {
    pub all: Slab<Arc<dyn Member>>,
    /// What they share, each under a key of its own.
    shared: Vec<(u64, Weak<dyn Any + Send + Sync>)>,
}

impl Members {
    const NONE: Self = Self {
        all: Slab::new(),
        shared: Vec::new(),
    };

    /// All that is shared and still in use. Dropping one of them may take the lock.
    pub fn shared(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        self.shared
            .iter()
            .filter_map(|(_, one)| one.upgrade())
            .collect()
    }

    /// What has this key, which is made if nobody holds it.
    pub fn share<S: Any + Send + Sync>(
        &mut self,
        key: u64,
        make: impl FnOnce() -> io::Result<S>,
    ) -> io::Result<Arc<S>> {
        self.shared.retain(|(_, one)| one.strong_count() > 0);
        let mut known = self.shared.iter().filter(|(other, _)| *other == key);
        if let Some(known) = known.find_map(|(_, one)| one.upgrade()?.downcast().ok()) {
            return Ok(known);
        }
        let new = Arc::new(make()?);
        self.shared.push((key, Arc::<S>::downgrade(&new)));
        Ok(new)
    }
}

static MEMBERS: Mutex<Members> = Mutex::new(Members::NONE);

pub(super) fn lock() -> MutexGuard<'static, Members> {
    MEMBERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn watch_forks() {
    type Held = Cell<Option<std::mem::ManuallyDrop<MutexGuard<'static, Members>>>>;
    // Without a destructor, it is there in every part of a thread's life.
    thread_local!(static HELD: Held = const { Cell::new(None) });

    fn held() -> Option<MutexGuard<'static, Members>> {
        HELD.take().map(std::mem::ManuallyDrop::into_inner)
    }

    extern "C" fn before() {
        HELD.set(Some(std::mem::ManuallyDrop::new(lock())));
    }

    extern "C" fn in_parent() {
        drop(held());
    }

    // The sockets and the devices are the parent's, so nothing of them may be dropped.
    extern "C" fn in_child() {
        if let Some(mut members) = held() {
            members.all.iter().for_each(|(_, member)| member.disown());
            std::mem::forget(std::mem::replace(&mut *members, Members::NONE));
        }
    }

    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the child's handler only stores flags, and glibc forgets all three if this library
        // is unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}
