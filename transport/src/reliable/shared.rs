//! What the application and the retransmit thread share.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::protocol::{Away, ConnectionTable, Nanos};
use crate::datagram::Datagram;
use crate::os::FineClock;

pub(super) struct Shared<D: Datagram> {
    pub(super) state: Mutex<State<D>>,
    /// Set by every poll, and cleared by the retransmit thread.
    pub(super) is_attended: AtomicBool,
    pub(super) is_closing: AtomicBool,
    /// Wakes an application whose packets the retransmit thread took while it slept.
    pub(super) bell: Option<OwnedFd>,
}

pub(super) struct State<D: Datagram> {
    pub(super) link: D,
    pub(super) table: ConnectionTable<D>,
    pub(super) clock: FineClock,
    pub(super) source: crate::os::Clock,
    pub(super) is_armed: bool,
    /// Whether the retransmit thread has taken packets since the last poll.
    pub(super) was_minded: bool,
    pub(super) has_rung: bool,
}

impl<D: Datagram> State<D> {
    #[inline(always)]
    pub(super) fn now(&mut self) -> Nanos {
        self.clock.now(|| self.source.fine().as_nanos() as Nanos)
    }
}

impl<D: Datagram> Shared<D> {
    /// A panic under the lock comes from the engine's sink, which runs between whole steps.
    #[inline(always)]
    pub(super) fn lock(&self) -> MutexGuard<'_, State<D>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn poll_for_application(&self) -> bool {
        let state = &mut *self.lock();
        let now = state.now();
        let State { link, table, .. } = state;
        link.tick(Duration::from_nanos(now), &mut table.intake(Away, now));
        let moved = link.poll(&mut table.intake(Away, now));
        table.advance(link, now);
        table.keep_up(link, now);
        table.prepare_to_rest(link, now);
        state.was_minded |= moved || table.has_reports();
        if let Some(bell) = &self.bell
            && state.was_minded
            && state.is_armed
        {
            state.has_rung |= rustix::io::write(bell, &1u64.to_ne_bytes()).is_ok();
        }
        moved
    }
}
