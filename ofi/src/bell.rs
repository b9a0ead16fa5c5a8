//! The wait object of a queue or a counter.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use tautline_abi::libfabric::*;
use tautline_transport::os::{Interest, Poller};

use crate::status::{self, Status};

/// A descriptor that is readable when it has been rung, or when an endpoint that it watches is.
pub struct Bell {
    poller: Poller,
    event: OwnedFd,
    is_signalled: AtomicBool,
}

impl Bell {
    /// The bell for a `wait_obj`, if that needs one.
    pub fn of_kind(kind: c_int) -> Status<Option<Arc<Self>>> {
        match kind {
            FI_WAIT_NONE => return Ok(None),
            FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD => {}
            _ => return Err(FI_ENOSYS),
        }
        let open = || -> std::io::Result<_> {
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let poller = Poller::new()?;
            poller.add(&event, 0, Interest::Read)?;
            Ok(Some(Arc::new(Self {
                poller,
                event,
                is_signalled: AtomicBool::new(false),
            })))
        };
        open().map_err(|error| status::of_os("creating a wait object", error))
    }

    pub fn watch(&self, fd: BorrowedFd<'_>) -> Status {
        let added = self.poller.add(fd, 0, Interest::Read);
        added.map_err(|error| status::of_os("filling a wait object", error))
    }

    pub fn ring(&self) {
        // It fails only if the count is already at its highest.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    pub fn hush(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }

    /// Ends the current blocking call, or else the next one.
    pub fn signal(&self) {
        self.is_signalled.store(true, SeqCst);
        self.ring();
    }

    pub fn take_signal(&self) -> bool {
        self.is_signalled.swap(false, SeqCst)
    }

    pub fn sleep(&self, limit: Duration) {
        self.poller.wait(limit).for_each(drop);
    }

    pub fn raw_fd(&self) -> RawFd {
        self.poller.as_fd().as_raw_fd()
    }
}
