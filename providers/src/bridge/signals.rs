//! Keeping the application's signal handlers from libfabric.

use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, PoisonError};

/// Runs `work`, and then undoes what it did to the handlers of the signals that end a process.
///
/// PSM's libraries install handlers when they are loaded, and libfabric's `shm` does so with its
/// first endpoint. They turn a crash or an interrupt into a plain exit.
pub(super) fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGQUIT, SIGSEGV, SIGTERM};
    // Otherwise one thread could save, and later restore, what another is about to undo.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let signals = [
        SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGQUIT, SIGSEGV, SIGTERM,
    ];
    let saved = signals.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: this only reads the disposition of a valid signal.
        unsafe { libc::sigaction(signal, null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let result = work();
    for (signal, action) in saved {
        // SAFETY: the action is one that the process had before.
        unsafe { libc::sigaction(signal, action.as_ptr(), null_mut()) };
    }
    result
}
