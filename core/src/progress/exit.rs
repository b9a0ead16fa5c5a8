//! Seeing sends through when the process exits with endpoints open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use tautline_transport::os::spawn_with_signals_blocked;

use super::members::{self, Member};
use super::thread::ProgressThread;

const PAUSE: Duration = Duration::from_micros(500);
/// How long a call that is under way has to answer. A signal handler that exits may have cut it off.
const PATIENCE: Duration = Duration::from_secs(1);

/// Tells threads that are inside calls that the process is exiting.
#[derive(Debug)]
pub(crate) struct ExitSignal {
    is_raised: AtomicBool,
    event: OwnedFd,
}

impl ExitSignal {
    pub(super) fn get() -> io::Result<Arc<Self>> {
        static ONCE: Once = Once::new();
        // SAFETY: the handler does not unwind, and glibc runs it before this library is unloaded.
        ONCE.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        members::lock().share(0, || {
            Ok(Self {
                is_raised: AtomicBool::new(false),
                event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            })
        })
    }

    pub fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed)
    }

    fn set(&self, is_raised: bool) {
        self.is_raised.store(is_raised, Relaxed);
        let _ = match is_raised {
            true => rustix::io::write(self, &1u64.to_ne_bytes()),
            false => rustix::io::read(self, &mut [0; 8]),
        };
    }
}

impl AsFd for ExitSignal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// The endpoints stay usable, as later handlers may close them.
extern "C" fn at_exit() {
    let _ = catch_unwind(|| {
        let (all, shared) = {
            let members = members::lock();
            let all = members.all.iter().map(|(_, member)| Arc::clone(member));
            (Vec::from_iter(all), members.shared())
        };
        // The program is about to free what posted receives and windows point at.
        let threads = shared.iter().filter_map(|one| one.downcast_ref());
        threads.for_each(ProgressThread::stop);
        if let Some(signal) = shared
            .iter()
            .find_map(|one| one.downcast_ref::<ExitSignal>())
            && !all
                .iter()
                .all(|member| member.is_settled(false) == Some(true))
        {
            signal.set(true);
            // This thread's own variables are gone, and a log subscriber needs some.
            let _ =
                spawn_with_signals_blocked("tautline", move || settle(&all)).map(|it| it.join());
            signal.set(false);
        }
    });
}

/// All of them move until the last is done, since they may be each other's peers.
fn settle(members: &[Arc<dyn Member>]) {
    let mut answered = vec![Instant::now(); members.len()];
    let is_settled = |member: &Arc<dyn Member>, answered: &mut Instant| {
        let answer = catch_unwind(AssertUnwindSafe(|| member.is_settled(true)))
            .ok()
            .flatten();
        answer
            .inspect(|_| *answered = Instant::now())
            .unwrap_or_else(|| answered.elapsed() > PATIENCE)
    };
    while !members
        .iter()
        .zip(&mut answered)
        .fold(true, |all, (member, at)| is_settled(member, at) && all)
    {
        std::thread::sleep(PAUSE);
    }
}
