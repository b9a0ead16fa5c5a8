//! The few kernel services that the engine and several providers share.

mod clock;
mod heirs;
mod listener;
mod memory_file;
pub mod netlink;
mod poller;
mod socket;
mod switch;
mod thread;
mod timer;

use std::io;
use std::os::fd::AsFd;

pub(crate) use clock::FineClock;
pub use clock::{Clock, coarse_now, fine_now};
pub use listener::{Listener, Verdict};
pub use memory_file::{grow_memory_file, memory_file};
pub use poller::{Interest, Poller};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
pub use socket::Socket;
pub use switch::{is_turned_off, parse_switch};
pub use thread::spawn_with_signals_blocked;
pub use timer::Timer;

/// Whether reading a descriptor would give something now, if only an error.
pub fn is_readable(fd: impl AsFd) -> bool {
    let mut watched = [PollFd::new(&fd, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

/// Has the C library's allocator give its free pages back, which it does by itself only at the top
/// of a heap.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and moves nothing.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Whether an error means that descriptors, memory or ports ran out.
pub fn is_limit(error: &io::Error) -> bool {
    remedy(error).is_some()
}

/// Says what was being done and what went wrong, and names the limit if one was reached.
#[cold]
pub fn explain(doing: &str, error: &io::Error) -> String {
    match remedy(error) {
        Some(remedy) => format!("{doing}: {error}; {remedy}"),
        None => format!("{doing}: {error}"),
    }
}

fn remedy(error: &io::Error) -> Option<String> {
    let limit = |resource| {
        let current = getrlimit(resource).current;
        current.map_or("unlimited".into(), |value| value.to_string())
    };
    Some(match Errno::from_io_error(error)? {
        Errno::MFILE | Errno::TOOMANYREFS => format!(
            "the limit on open files is {}; raise it with `ulimit -n`",
            limit(Resource::Nofile)
        ),
        Errno::NFILE => "the host is out of open files; raise the sysctl fs.file-max".into(),
        Errno::NOMEM | Errno::NOBUFS => format!(
            "memory or address space (limit: {}) ran out; see `ulimit -v` and the container's limit",
            limit(Resource::As)
        ),
        Errno::FBIG => format!(
            "the limit on file size is {} bytes; raise it with `ulimit -f`",
            limit(Resource::Fsize)
        ),
        _ => return None,
    })
}
