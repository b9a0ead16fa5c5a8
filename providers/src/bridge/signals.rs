//! Keeping libfabric from changing how the application meets signals.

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
    // Threads that libfabric starts inherit the mask.
    let blocked = BlockedSigpipe::new();
    let result = work();
    drop(blocked);
    for (signal, action) in saved {
        // SAFETY: the action is one that the process had before.
        unsafe { libc::sigaction(signal, action.as_ptr(), null_mut()) };
    }
    result
}

/// Whether calls into a provider must be kept from raising `SIGPIPE`.
#[derive(Clone, Copy)]
pub(super) struct Sigpipe {
    is_raised: bool,
    is_harmful: bool,
}

impl Sigpipe {
    /// `is_raised` says that the provider writes to sockets without `MSG_NOSIGNAL`.
    pub fn new(is_raised: bool) -> Self {
        let mut new = Self {
            is_raised,
            is_harmful: false,
        };
        new.refresh();
        new
    }

    /// Looks at whether the process ignores the signal, as Rust and Python do. Blocking it takes
    /// three system calls, which those are spared.
    pub fn refresh(&mut self) {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: this only reads the disposition of a valid signal, and zeros are an action too.
        self.is_harmful = self.is_raised
            && unsafe {
                libc::sigaction(libc::SIGPIPE, null(), action.as_mut_ptr());
                action.assume_init().sa_sigaction != libc::SIG_IGN
            };
    }

    /// Keep the result for as long as this thread calls the provider.
    #[inline]
    pub fn block(self) -> Option<BlockedSigpipe> {
        self.is_harmful.then(BlockedSigpipe::new)?
    }
}

/// While it lives, a write to a broken socket on this thread only fails.
pub(super) struct BlockedSigpipe(());

impl BlockedSigpipe {
    /// `None` if the signal is blocked already.
    #[cold]
    fn new() -> Option<Self> {
        let mut before = MaybeUninit::uninit();
        // SAFETY: the first call fills `before`, and changes only this thread's mask.
        let was_blocked = unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &only_sigpipe(), before.as_mut_ptr());
            libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 1
        };
        (!was_blocked).then(|| Self(()))
    }
}

impl Drop for BlockedSigpipe {
    #[cold]
    fn drop(&mut self) {
        // SAFETY: zeros are a time. The calls take a pending signal, and undo `new`.
        unsafe {
            libc::sigtimedwait(&only_sigpipe(), null_mut(), &std::mem::zeroed());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_sigpipe(), null_mut());
        }
    }
}

fn only_sigpipe() -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call fills the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
        set.assume_init()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Write;

    use super::*;

    thread_local!(static RAISED: Cell<u32> = const { Cell::new(0) });

    extern "C" fn count(_: libc::c_int) {
        RAISED.set(RAISED.get() + 1);
    }

    #[test]
    fn a_write_to_a_dead_peer_raises_no_signal_and_the_programs_own_still_does() {
        let mut sigpipe = Sigpipe::new(true);
        assert!(sigpipe.block().is_none(), "Rust ignores the signal");
        // SAFETY: the handler only counts, so other tests' writes fail as before.
        unsafe { libc::signal(libc::SIGPIPE, count as *const () as libc::sighandler_t) };
        sigpipe.refresh();
        let (_, mut broken) = std::io::pipe().unwrap();
        {
            let _blocked = sigpipe.block();
            drop(sigpipe.block());
            assert!(broken.write(&[0]).is_err());
        }
        assert_eq!(RAISED.get(), 0);
        assert!(broken.write(&[0]).is_err());
        assert_eq!(RAISED.get(), 1);
    }
}
