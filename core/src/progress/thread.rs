//! The thread that makes progress for endpoints whose programs are doing something else.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::thread::JoinHandleExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use tautline_transport::os::{Interest, Poller, spawn_with_signals_blocked};

use super::members;

const STOP: u64 = u64::MAX;
/// The shortest time slice that the kernel grants.
const SLICE: Duration = Duration::from_micros(100);

/// It ends when the last endpoint that it serves has gone.
pub(crate) struct ProgressThread {
    /// What it sleeps on. A token is a member's.
    pub poller: Arc<Poller>,
    stop: OwnedFd,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl ProgressThread {
    /// There is one for each network namespace, since a link may open sockets as it goes.
    pub(super) fn get() -> io::Result<Arc<Self>> {
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(1, |file| file.ino());
        let thread = members::lock().share(namespace, Self::start)?;
        thread.allow_callers_cpus();
        Ok(thread)
    }

    fn start() -> io::Result<Self> {
        let (poller, stop) = (Arc::new(Poller::new()?), eventfd(0, EventfdFlags::CLOEXEC)?);
        poller.add(&stop, STOP, Interest::Read)?;
        let watched = Arc::clone(&poller);
        let handle = spawn_with_signals_blocked("tautline", move || run(&watched))?;
        Ok(Self {
            poller,
            stop,
            handle: Mutex::new(Some(handle)),
        })
    }

    /// It runs where the threads that opened its endpoints may, and so keeps to a rank's cores.
    fn allow_callers_cpus(&self) {
        let Some(handle) = &*self.handle.lock().unwrap_or_else(PoisonError::into_inner) else {
            return;
        };
        let (thread, size) = (handle.as_pthread_t(), size_of::<libc::cpu_set_t>());
        // SAFETY: zeroes are an empty set, each call is given its size, and the thread is not joined.
        unsafe {
            let [mut ours, mut its] = std::mem::zeroed::<[libc::cpu_set_t; 2]>();
            if libc::sched_getaffinity(0, size, &mut ours) == 0
                && libc::pthread_getaffinity_np(thread, size, &mut its) == 0
            {
                let cpus =
                    (0..libc::CPU_SETSIZE as usize).filter(|cpu| libc::CPU_ISSET(*cpu, &ours));
                cpus.for_each(|cpu| libc::CPU_SET(cpu, &mut its));
                libc::pthread_setaffinity_np(thread, size, &its);
            }
        }
    }

    pub(super) fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
        let handle = self
            .handle
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        // A buffer's destructor or a log subscriber may have brought the thread itself here.
        if let Some(other) = handle.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = other.join();
        }
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(poller: &Poller) {
    ask_for_short_slices();
    loop {
        for token in poller.wait(Duration::MAX) {
            if token == STOP {
                return;
            }
            let member = members::lock().all.get(token as usize).cloned();
            if let Some(member) = member {
                // One endpoint's log subscriber or provider must not end the others' progress.
                let _ = catch_unwind(AssertUnwindSafe(|| member.visit(token)));
            }
        }
    }
}

/// Since Linux 6.12, that lets it run at once on a core where the program computes.
fn ask_for_short_slices() {
    // SAFETY: zeroes are a valid structure, and both calls are given its size.
    unsafe {
        let mut wish: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut wish,
            size_of_val(&wish),
            0,
        ) == 0
        {
            wish.sched_runtime = SLICE.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const wish, 0);
        }
    }
}
