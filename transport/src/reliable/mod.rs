//! Reliable, ordered frames over a link that loses or reorders packets.

mod protocol;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use self::protocol::{ConnectionTable, NEVER, Nanos};
use crate::datagram::Datagram;
use crate::os::{Clock, FineClock};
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
/// adds retransmission, congestion control and a checksum.
pub struct Reliable<D: Datagram> {
    link: D,
    table: ConnectionTable<D>,
    clock: FineClock,
    source: Clock,
    /// Whether the link can wake a sleeper.
    has_fds: bool,
    /// The peer of the last send, if that left no backlog. Only another send can make one.
    cleared: Option<PeerId>,
}

impl<D: Datagram> Reliable<D> {
    /// Wraps a link that is open already, such as a simulated one.
    pub fn over(link: D, setup: &Setup) -> Self {
        Self {
            has_fds: !link.wait_fds().is_empty(),
            link,
            table: ConnectionTable::new(setup),
            clock: FineClock::new(setup.clock.is_simulated()),
            source: setup.clock.clone(),
            cleared: None,
        }
    }

    /// The link, for a provider that has other uses for it too.
    pub fn link_mut(&mut self) -> &mut D {
        &mut self.link
    }

    #[inline(always)]
    fn now(&mut self) -> Nanos {
        self.clock.now(|| self.source.fine().as_nanos() as Nanos)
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
        Ok(Self::over(D::open(setup)?, setup))
    }

    crate::forward!(Driver, {.link});
}

impl<D: Datagram> Drop for Reliable<D> {
    fn drop(&mut self) {
        self.table.disconnect_all(&mut self.link);
    }
}

impl<D: Datagram> Transport for Reliable<D> {
    fn reaches(&self, address: &Address) -> bool {
        self.link.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        let now = self.now();
        self.table
            .connect(&mut self.link, peer, (address, own), now)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.table.disconnect(&mut self.link, peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        self.table.route(&self.link, peer)
    }

    #[inline]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let now = || self.clock.now(|| self.source.fine().as_nanos() as Nanos);
        let outcome = self.table.send(&mut self.link, to, frame, now);
        if !more {
            self.link.flush();
        }
        self.cleared = (outcome == Ok(true)).then_some(to);
        outcome.map(drop)
    }

    #[inline]
    fn flush(&mut self) {
        self.link.flush();
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let now = self.now();
        let Self { link, table, .. } = self;
        let mut moved = link.poll(&mut table.intake(sink, now));
        if table.is_active(now, moved) {
            table.advance(link, now);
            if table.has_reports() {
                moved |= table.report(link, sink, now, !moved);
            }
        }
        moved
    }

    fn tick(&mut self, coarse: Duration, sink: &mut impl Sink) {
        let now = self.now();
        self.link.tick(coarse, &mut self.table.intake(sink, now));
        self.table.keep_up(&mut self.link, now);
        self.poll(sink);
    }

    #[inline]
    fn has_backlog(&self, peer: PeerId) -> bool {
        self.cleared != Some(peer) && self.table.has_backlog(peer)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.table.is_flushed(peer)
    }

    fn counters(&self) -> LinkCounters {
        self.table.counters()
    }
}

impl<D: Datagram + crate::RemoteAtomics> crate::RemoteAtomics for Reliable<D> {}

impl<D: Datagram> crate::Bulk for Reliable<D> {
    crate::forward!(Bulk, {.link});
}

// SAFETY: the link keeps the promise, and is dropped with this.
unsafe impl<D: Datagram> crate::Memory for Reliable<D> {
    crate::forward!(Memory, {.link});
}

impl<D: Datagram> crate::Wait for Reliable<D> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.link.wait_fds()
    }

    fn arm(&mut self) -> Arm {
        let now = self.now();
        let due = self.table.prepare_to_rest(&mut self.link, now);
        // A nap would outlast most operations.
        let own = if !self.has_fds && self.table.has_operations() {
            Arm::Ready
        } else if self.table.has_reports() {
            Arm::Sleep(Some(REPORT_PAUSE))
        } else {
            let least = STALL_PAUSE * D::LINK.reliable.into();
            let left = Duration::from_nanos(due.saturating_sub(now));
            Arm::Sleep((due != NEVER).then_some(left.max(least)))
        };
        own.and(self.link.arm())
    }

    fn disarm(&mut self) {
        self.link.disarm();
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
        let Some(path) = self.table.start_operation(peer, token) else {
            return Started::Busy;
        };
        // SAFETY: the caller makes the same promise.
        let started = unsafe { self.link.one_sided(path, remote, offset, operation, token) };
        if started != Started::Pending {
            self.table.end_operation(token);
        }
        started
    }
}
