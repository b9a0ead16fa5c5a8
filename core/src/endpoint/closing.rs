//! Flushing, and ending connections and the endpoint itself.

use std::mem::ManuallyDrop;
use std::time::Duration;

use tautline_transport::Transport;

use super::Endpoint;
use super::waiting::Awaiting;
use super::worker::Worker;
use crate::engine::Engine;
use crate::{Backlog, Error, Peer, Result, Stall};

/// How long a drop waits for peers while a panic unwinds.
const LINGER_IN_PANIC: Duration = Duration::from_millis(200);

/// How long closing waits for a peer to receive, and how often it looks.
const PATIENCE: Duration = Duration::from_secs(8);
const ROUND: Duration = Duration::from_millis(250);

impl<T: Transport> Endpoint<T> {
    /// Waits until every send and one-sided operation for a peer is complete and nothing would be
    /// lost if this process exited.
    ///
    /// # Errors
    ///
    /// The first failure of a [detached](Endpoint::detach) operation with that peer since its last
    /// flush, [`Error::PeerGone`] if the peer went before it had everything, [`Error::Deadlock`] or
    /// [`Error::TimedOut`].
    pub fn flush(&mut self, peer: Peer) -> Result<()> {
        let mut worker = self.enter()?;
        let flushed = worker.flush(peer);
        worker.engine.state.unreported.take(Some(peer)).and(flushed)
    }

    /// [`Endpoint::flush`] for every peer.
    ///
    /// # Errors
    ///
    /// The first error among them. The other peers are flushed all the same.
    pub fn flush_all(&mut self) -> Result<()> {
        self.enter()?.flush_all()
    }

    /// Flushes a peer and ends the connection. The peer sees this endpoint go. Its messages that
    /// have arrived can still be received, and its address can be added again.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::flush`]. The connection ends either way.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        let flushed = self.flush(peer);
        self.abort(peer);
        flushed
    }

    /// As [`Endpoint::disconnect`], at once. What is under way with the peer fails, and what was sent
    /// to it may be lost.
    pub fn abort(&mut self, peer: Peer) {
        if let Ok(mut worker) = self.enter() {
            worker.answer_calls();
            let why = "this endpoint ended the connection; add its address again";
            worker.engine.disconnect(peer, why);
        }
    }

    /// Stops receiving, flushes every peer and closes. Messages that a peer does not receive hold
    /// this up for the timeout, or else for 8 seconds. To wait longer, [flush](Endpoint::flush) first.
    ///
    /// # Errors
    ///
    /// [`Error::Undelivered`], or as [`Endpoint::flush_all`]: something that was sent may not have
    /// arrived.
    pub fn close(mut self) -> Result<()> {
        let timeout = self.enter()?.waiter.timeout;
        self.shut_down(timeout.unwrap_or(PATIENCE))
    }

    fn shut_down(&mut self, patience: Duration) -> Result<()> {
        /// Frees the worker, also if a log subscriber or a provider panics.
        struct Last<'a, T: Transport>(&'a mut Endpoint<T>);

        impl<T: Transport> Drop for Last<'_, T> {
            fn drop(&mut self) {
                let (gate, membership) = (&self.0.shared.gate, self.0.membership.take());
                let worker = gate.lock().map(|mut worker| {
                    gate.close();
                    // SAFETY: the gate is closed, so this is the worker's last use.
                    unsafe { ManuallyDrop::take(&mut worker) }
                });
                membership
                    .into_iter()
                    .for_each(crate::progress::Membership::leave);
                drop(worker);
            }
        }

        // In a forked child the sockets and devices are the parent's, and are left as they are.
        self.enter()?;
        self.shared.retire();
        Last(self).0.enter()?.linger(patience)
    }
}

impl<T: Transport> Drop for Endpoint<T> {
    fn drop(&mut self) {
        if !self.shared.gate.is_closed()
            && let Err(error) = self.shut_down(PATIENCE)
        {
            tracing::warn!("an endpoint was dropped with messages undelivered: {error}");
        }
    }
}

impl<T: Transport> Worker<T> {
    fn flush(&mut self, peer: Peer) -> Result<()> {
        let mut flushed = Ok(false);
        let done = |engine: &mut Engine<T>| {
            flushed = engine.is_flushed(peer);
            !matches!(flushed, Ok(false))
        };
        self.block(done, |_| Awaiting::Receiver(peer, true))?;
        flushed.map(drop)
    }

    fn flush_all(&mut self) -> Result<()> {
        let peers = &self.engine.state.peers;
        let all = Vec::from_iter(peers.connected().iter().map(|id| peers.handle(*id)));
        let flush = |worker: &mut Self| {
            let results = all.iter().map(|peer| worker.flush(*peer));
            results.fold(Ok(()), Result::and)
        };
        let flushed = self.within(self.waiter.timeout.unwrap_or(Duration::MAX), flush);
        let state = &mut self.engine.state;
        state
            .unreported
            .take(None)
            .and(state.check_uncollected())
            .and(flushed)
    }

    fn linger(&mut self, patience: Duration) -> Result<()> {
        self.server = None;
        // The sender of a message that was just received may be asking whether it arrived.
        self.engine.turn();
        self.engine.begin_closing();
        let limit = match std::thread::panicking() {
            true => LINGER_IN_PANIC,
            false => self.waiter.timeout.unwrap_or(self.waiter.silence),
        };
        let (began, mut left) = (self.waiter.clock.coarse(), Vec::new());
        let flushed = self.within(limit, |worker| {
            let peers = &worker.engine.state.peers;
            let mut all = Vec::from_iter(peers.connected().iter().map(|id| peers.handle(*id)));
            let mut is_over = |engine: &mut Engine<T>| {
                while all
                    .pop_if(|peer| !matches!(engine.is_flushed(*peer), Ok(false)))
                    .is_some()
                {}
                all.is_empty()
            };
            while worker
                .within(ROUND, |worker| worker.block_politely(&mut is_over))
                .is_err()
            {
                let is_late = worker.time_left() == Some(Duration::ZERO);
                let now = worker.waiter.clock.coarse();
                let before = now.checked_sub(patience).filter(|before| *before >= began);
                let before = before.or(is_late.then_some(now));
                let sends = before.map_or(Vec::new(), |before| {
                    worker.engine.state.stalled_sends(before)
                });
                left.extend(worker.engine.state.describe_sends(&sends));
                if is_late {
                    return Err(Error::TimedOut(Stall::Unanswered));
                }
                sends.into_iter().for_each(|send| worker.discard(send));
            }
            worker.flush_all()
        });
        let left = Vec::from_iter(left.iter().map(Backlog::to_string)).join(". ");
        match flushed {
            _ if left.is_empty() => flushed,
            Err(Error::TimedOut(Stall::Unanswered)) if limit <= patience => {
                tracing::warn!("{}", Error::Undelivered(left.into()));
                flushed
            }
            _ => Err(Error::Undelivered(left.into())),
        }
    }
}
