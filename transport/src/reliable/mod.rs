//! Reliable, ordered frames over a link that loses or reorders packets.

mod protocol;
mod retransmit_thread;
mod shared;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

use rustix::event::{EventfdFlags, eventfd};

use self::protocol::{ConnectionTable, NEVER};
use self::shared::{Shared, State};
use crate::datagram::Datagram;
use crate::os::FineClock;
use crate::{
    Address, Arm, Busy, Described, Driver, Frame, LinkCounters, Loss, OneSided, OpenError, PeerId,
    RemoteKey, Route, Setup, Sink, Spec, Started, Transport,
};

/// How soon to look again at a peer whose end is about to be reported.
const REPORT_PAUSE: Duration = Duration::from_millis(1);
/// The same for a reliable link that is full, which it stays for as long as a peer is stopped.
const STALL_PAUSE: Duration = Duration::from_millis(1);

/// A [`Transport`] made of a [`Datagram`] link.
///
/// It adds connections, ordering and flow control. Unless the link's spec promises them, it also
/// adds retransmission, congestion control and a checksum. One thread stands in for the
/// application when that has not polled for a while.
pub struct Reliable<D: Datagram> {
    shared: Arc<Shared<D>>,
    /// Copies of the link's descriptors, which could not be lent from inside the lock.
    fds: Vec<OwnedFd>,
    retransmit_thread: Option<JoinHandle<()>>,
    /// The peer of the last send, if that left no backlog. Only another send can make one.
    cleared: Option<PeerId>,
}

impl<D: Datagram> Reliable<D> {
    /// Wraps a simulated link. It starts no thread, opens no descriptor, and takes all its time
    /// from the setup's clock. Also returns one step of the thread's work, for the caller to run.
    pub fn simulated(link: D, setup: &Setup) -> (Self, impl Fn() + use<D>) {
        let reliable = Self::around(link, setup, None);
        let shared = Arc::downgrade(&reliable.shared);
        let mind = move || {
            if let Some(shared) = shared.upgrade() {
                shared.poll_for_application();
            }
        };
        (reliable, mind)
    }

    fn around(link: D, setup: &Setup, bell: Option<OwnedFd>) -> Self {
        let state = State {
            link,
            clock: FineClock::new(setup.clock.is_simulated()),
            source: setup.clock.clone(),
            table: ConnectionTable::new(setup),
            is_armed: false,
            was_minded: false,
            has_rung: false,
        };
        Self {
            shared: Arc::new(Shared {
                state: Mutex::new(state),
                is_attended: AtomicBool::new(false),
                is_closing: AtomicBool::new(false),
                bell,
            }),
            fds: Vec::new(),
            retransmit_thread: None,
            cleared: None,
        }
    }

    fn start(link: D, setup: &Setup) -> io::Result<Self> {
        let fds = link.wait_fds().into_iter();
        let fds = fds.map(|fd| fd.try_clone_to_owned());
        let fds = fds.collect::<io::Result<_>>()?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mut reliable = Self::around(link, setup, Some(bell));
        reliable.fds = fds;
        reliable.retransmit_thread = Some(retransmit_thread::spawn(reliable.shared.clone())?);
        Ok(reliable)
    }
}

impl<D: Datagram> fmt::Debug for Reliable<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reliable").finish_non_exhaustive()
    }
}

impl<D: Datagram + Described> Described for Reliable<D> {
    const SPEC: &'static Spec = D::SPEC;
}

impl<D: Datagram> Driver for Reliable<D> {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        Self::start(D::open(setup)?, setup)
            .map_err(|error| OpenError::os("starting the retransmission thread", error))
    }

    crate::forward!(Driver, {.shared.lock().link});
}

impl<D: Datagram> Drop for Reliable<D> {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Relaxed);
        if let Some(retransmit_thread) = self.retransmit_thread.take() {
            retransmit_thread.thread().unpark();
            let _ = retransmit_thread.join();
        }
        let State { link, table, .. } = &mut *self.shared.lock();
        table.disconnect_all(link);
    }
}

impl<D: Datagram> Transport for Reliable<D> {
    fn reaches(&self, address: &Address) -> bool {
        self.shared.lock().link.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        let state = &mut *self.shared.lock();
        let now = state.now();
        state
            .table
            .connect(&mut state.link, peer, (address, own), now)
    }

    fn disconnect(&mut self, peer: PeerId) {
        let State { link, table, .. } = &mut *self.shared.lock();
        table.disconnect(link, peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        let State { link, table, .. } = &*self.shared.lock();
        table.route(link, peer)
    }

    #[inline]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let state = &mut *self.shared.lock();
        let now = state.now();
        let outcome = state.table.send(&mut state.link, to, frame, now);
        if !more {
            state.link.flush();
        }
        self.cleared = (outcome == Ok(true)).then_some(to);
        outcome.map(drop)
    }

    #[inline]
    fn flush(&mut self) {
        self.shared.lock().link.flush();
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.shared.is_attended.store(true, Relaxed);
        let state = &mut *self.shared.lock();
        let now = state.now();
        let State { link, table, .. } = state;
        let mut moved = link.poll(&mut table.intake(&mut *sink, now));
        if table.is_active(now, moved) {
            table.advance(link, now);
            if table.has_reports() {
                moved |= table.report(link, sink, now, !moved);
            }
        }
        moved | std::mem::take(&mut state.was_minded)
    }

    fn tick(&mut self, coarse: Duration, sink: &mut impl Sink) {
        {
            let state = &mut *self.shared.lock();
            let now = state.now();
            let State { link, table, .. } = state;
            link.tick(coarse, &mut table.intake(&mut *sink, now));
            table.keep_up(link, now);
        }
        self.poll(sink);
    }

    #[inline]
    fn has_backlog(&self, peer: PeerId) -> bool {
        self.cleared != Some(peer) && self.shared.lock().table.has_backlog(peer)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.shared.lock().table.is_flushed(peer)
    }

    fn counters(&self) -> LinkCounters {
        self.shared.lock().table.counters()
    }
}

impl<D: Datagram + crate::RemoteAtomics> crate::RemoteAtomics for Reliable<D> {}

impl<D: Datagram> crate::Bulk for Reliable<D> {
    crate::forward!(Bulk, {.shared.lock().link});
}

// SAFETY: the link keeps the promise, and is dropped with this once the thread has ended.
unsafe impl<D: Datagram> crate::Memory for Reliable<D> {
    crate::forward!(Memory, {.shared.lock().link});
}

impl<D: Datagram> crate::Wait for Reliable<D> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        let fds = self.fds.iter().chain(&self.shared.bell);
        fds.map(AsFd::as_fd).collect()
    }

    fn arm(&mut self) -> Arm {
        let state = &mut *self.shared.lock();
        let now = state.now();
        state.is_armed = true;
        let due = state.table.prepare_to_rest(&mut state.link, now);
        // A nap would outlast most operations.
        let is_awaiting = self.fds.is_empty() && state.table.has_operations();
        let own = if state.was_minded || is_awaiting {
            Arm::Ready
        } else if state.table.has_reports() {
            Arm::Sleep(Some(REPORT_PAUSE))
        } else {
            let least = STALL_PAUSE * D::LINK.reliable.into();
            let left = Duration::from_nanos(due.saturating_sub(now));
            Arm::Sleep((due != NEVER).then_some(left.max(least)))
        };
        own.and(state.link.arm())
    }

    fn disarm(&mut self) {
        self.shared.is_attended.store(true, Relaxed);
        let state = &mut *self.shared.lock();
        state.is_armed = false;
        state.link.disarm();
        if let Some(bell) = &self.shared.bell
            && std::mem::take(&mut state.has_rung)
        {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    }
}

// SAFETY: as for `Memory`, and `disconnect` forgets the path.
unsafe impl<D: Datagram> crate::Rma for Reliable<D> {
    unsafe fn one_sided(
        &mut self,
        &peer: &PeerId,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let State { link, table, .. } = &mut *self.shared.lock();
        let Some(path) = table.start_operation(peer, token) else {
            return Started::Busy;
        };
        // SAFETY: the caller makes the same promise.
        let started = unsafe { link.one_sided(path, remote, offset, operation, token) };
        if started != Started::Pending {
            table.end_operation(token);
        }
        started
    }
}
