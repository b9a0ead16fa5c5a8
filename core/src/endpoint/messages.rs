//! Sending from and receiving into borrowed memory.

use std::io::{IoSlice, IoSliceMut};

use tautline_hw::shared::SourceBuf;
use tautline_transport::Transport;

use super::Endpoint;
use super::borrowed::finally;
use super::waiting::Awaiting;
use super::worker::Worker;
use crate::engine::{Engine, Lent, OWN, Reporting, UnexpectedId, View};
use crate::{Buffer, Error, Filter, Label, Level, Message, Peer, Result};

/// A message that has been set aside for [`Endpoint::recv_claimed`]. No other receive matches it,
/// and it counts against its sender's credit until it is received.
#[derive(Debug)]
#[must_use = "receive it, into an empty buffer if it is not wanted"]
pub struct Claim {
    pub(super) id: UnexpectedId,
    /// What was claimed.
    pub message: Message,
}

/// # Safety
///
/// The operation must be seen through before the borrow ends.
#[inline(always)]
pub(super) unsafe fn lend(bytes: &[u8]) -> View {
    // SAFETY: passed on to the caller. Such a view goes only to sends and puts.
    unsafe { View::new(bytes.as_ptr(), bytes.len()) }
}

/// # Safety
///
/// As [`lend`].
#[inline(always)]
pub(super) unsafe fn lend_mut(bytes: &mut [u8]) -> View {
    // SAFETY: passed on to the caller.
    unsafe { View::new(bytes.as_mut_ptr(), bytes.len()) }
}

impl<T: Transport> Endpoint<T> {
    /// Sends a message, and returns when `bytes` may be used again or at the label's [`Level`].
    ///
    /// Up to [`Route::max_eager`](crate::Route::max_eager) bytes this needs no receive, as long as
    /// the peer has room for unexpected messages. A longer message waits for its receive, unless the
    /// peer is itself waiting to send and so takes it early.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`], [`Error::Deadlock`] or [`Error::TimedOut`].
    #[inline(always)]
    pub fn send(&mut self, to: Peer, label: impl Into<Label>, bytes: &[u8]) -> Result<()> {
        let (label, mut worker) = (label.into(), self.enter()?);
        if !worker.engine.send_at_once(to, label, bytes.into()) {
            // SAFETY: `send_lent` sees it through.
            return worker.send_lent(
                to,
                label.behind_barrier(),
                Lent::One(unsafe { lend(bytes) }),
            );
        }
        if worker.engine.link.has_backlog(to.id()) {
            return worker.clear_backlog(to);
        }
        Ok(())
    }

    /// As [`Endpoint::send`], with the pieces joined into one message.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::send`].
    pub fn send_vectored(
        &mut self,
        to: Peer,
        label: impl Into<Label>,
        pieces: &[IoSlice<'_>],
    ) -> Result<()> {
        // SAFETY: `send_lent` sees it through.
        let mut views = pieces.iter().map(|piece| unsafe { lend(piece) });
        let label = label.into();
        self.enter()?.send_lent(to, label, Lent::Pieces(&mut views))
    }

    /// Sends a short message if that is possible right now. It copies the bytes and never waits.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if there is no room or credit, [`Error::TooLong`] past
    /// [`Route::max_try_send`](crate::Route::max_try_send), or [`Error::PeerGone`].
    #[inline(always)]
    pub fn try_send(&mut self, to: Peer, label: impl Into<Label>, bytes: &[u8]) -> Result<()> {
        let (label, mut worker) = (label.into(), self.enter()?);
        if worker.engine.send_at_once(to, label, bytes.into()) {
            return Ok(());
        }
        worker.retry_send(to, label.behind_barrier(), bytes.into())
    }

    /// Lets the sends in `sends` share system calls and doorbells. They leave when it ends, when
    /// enough have gathered, or when a call inside it waits or polls.
    pub fn batch<R>(&mut self, sends: impl FnOnce(&mut Self) -> R) -> R {
        let begin = |engine: &mut Engine<T>| std::mem::replace(&mut engine.batching, true);
        let is_inner = self
            .enter()
            .is_ok_and(|mut worker| begin(&mut worker.engine));
        finally(self, sends, |endpoint| {
            if let (false, Ok(mut worker)) = (is_inner, endpoint.enter()) {
                worker.engine.batching = false;
                worker.engine.link.flush();
            }
        })
    }

    /// Receives the oldest message that matches. Messages from one peer match in the order sent. A
    /// receive from any source passes over a message whose sender stalls or dies.
    ///
    /// # Errors
    ///
    /// - [`Error::Truncated`] if `into` is too short.
    /// - [`Error::PeerGone`] if the filter's peer goes. A receive from any source gives it once when
    ///   the last peer has gone, unless this endpoint [listens](Endpoint::listen).
    /// - [`Error::TimedOut`], which loses no message. A transfer that is still moving runs on.
    /// - [`Error::System`] while a limit keeps new peers out.
    #[inline(always)]
    pub fn recv(&mut self, filter: impl Into<Filter>, into: &mut [u8]) -> Result<Message> {
        let filter = filter.into();
        // SAFETY: it is seen through before this returns.
        self.enter()?
            .recv(filter, Lent::One(unsafe { lend_mut(into) }))
    }

    /// As [`Endpoint::recv`], filling the pieces in turn.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::recv`].
    pub fn recv_vectored(
        &mut self,
        filter: impl Into<Filter>,
        pieces: &mut [IoSliceMut<'_>],
    ) -> Result<Message> {
        // SAFETY: it is seen through before this returns.
        let mut views = pieces.iter_mut().map(|piece| unsafe { lend_mut(piece) });
        let filter = filter.into();
        self.enter()?.recv(filter, Lent::Pieces(&mut views))
    }

    /// Receives a message if one has begun to arrive. It waits only for the rest of a long one, and
    /// only while that keeps coming.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::recv`].
    #[inline(always)]
    pub fn try_recv(
        &mut self,
        filter: impl Into<Filter>,
        into: &mut [u8],
    ) -> Result<Option<Message>> {
        let (filter, mut worker) = (filter.into(), self.enter()?);
        // SAFETY: it is seen through before this returns.
        let into = Lent::One(unsafe { lend_mut(into) });
        let id = worker.engine.post_receive(filter, into);
        worker.see_through_if_matched(id)
    }

    /// Describes the message that a receive would take, if one has begun to arrive.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`] if there is none and the filter's peer has gone.
    pub fn try_probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Message>> {
        let filter = filter.into();
        Ok(self
            .enter()?
            .try_look(filter, false)?
            .map(|claim| claim.message))
    }

    /// Waits for a message and describes it, without receiving it.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::recv`].
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Message> {
        let filter = filter.into();
        Ok(self.enter()?.look(filter, false)?.message)
    }

    /// As [`Endpoint::try_probe`], and sets the message aside.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::try_probe`].
    pub fn try_claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Claim>> {
        let filter = filter.into();
        self.enter()?.try_look(filter, true)
    }

    /// As [`Endpoint::probe`], and sets the message aside.
    ///
    /// ```
    /// # let open = || tautline::Config::new().providers("shm").open();
    /// # let (mut here, mut there) = (open()?, open()?);
    /// # let peer = here.peer(&there.address())?;
    /// # here.send(peer, 7, b"of unknown length")?;
    /// let claim = there.claim(7)?;
    /// let mut bytes = vec![0; claim.message.len];
    /// there.recv_claimed(claim, &mut bytes)?;
    /// assert_eq!(bytes, b"of unknown length");
    /// # Ok::<(), tautline::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`Endpoint::recv`].
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Claim> {
        let filter = filter.into();
        self.enter()?.look(filter, true)
    }

    /// Receives a claimed message. If the deadline passes, it can be matched again.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::recv`], or [`Error::Withdrawn`].
    pub fn recv_claimed(&mut self, claim: Claim, into: &mut [u8]) -> Result<Message> {
        let mut worker = self.enter()?;
        // SAFETY: it is seen through before this returns.
        let id = worker
            .engine
            .post_claimed(&claim.id, None, Lent::One(unsafe { lend_mut(into) }));
        worker.see_through(id)
    }

    /// Drops a claimed message unread. Its send completes as usual.
    pub fn discard_claimed(&mut self, claim: Claim) {
        let ticket = self.post_claimed(claim, Buffer::Empty);
        self.detach(ticket);
    }
}

impl<T: Transport> Worker<T> {
    #[inline(always)]
    fn recv(&mut self, filter: Filter, into: Lent<'_>) -> Result<Message> {
        let id = self.engine.post_receive(filter, into);
        self.see_through(id)
    }

    #[inline(never)]
    fn send_lent(&mut self, to: Peer, label: Label, lent: Lent<'_>) -> Result<()> {
        if to.id() == OWN {
            return self.send_to_self(to, label, lent);
        }
        let id = self.engine.start_send(to, label, lent, true);
        self.see_through(id)?;
        self.clear_backlog(to)
    }

    /// Nobody could post the receive while this call waits, so the message is copied instead.
    #[cold]
    fn send_to_self(&mut self, to: Peer, label: Label, lent: Lent<'_>) -> Result<()> {
        let level = if label.level == Level::Matched {
            Level::Matched
        } else {
            Level::Local
        };
        let id = self.engine.post_send(to, label.until(level), lent);
        self.guarding(id, |worker| while worker.engine.serve() {});
        if level == Level::Local && !self.engine.state.ops.is_over(id) {
            self.engine.state.ops.copy_out(id);
            self.engine.state.redirect(id, Reporting::Nobody, 0);
            return Ok(());
        }
        if !self.engine.state.ops.is_over(id) {
            self.discard(id);
            return Err(Error::Invalid(
                "a send to this endpoint itself can be matched only by a receive posted before it",
            ));
        }
        self.see_through(id).map(drop)
    }

    /// A send that has returned must not depend on the program polling again.
    #[inline(never)]
    fn clear_backlog(&mut self, to: Peer) -> Result<()> {
        if self.engine.batching || !self.engine.link.has_backlog(to.id()) {
            return Ok(());
        }
        // The link has the message, so it is sent even if the deadline comes first.
        let wait = |worker: &mut Self| {
            worker.block(
                |engine| !engine.yield_to_backlog(to, true),
                |_| Awaiting::Condition,
            )
        };
        let _ = finally(self, wait, |worker| {
            _ = worker.engine.yield_to_backlog(to, false)
        });
        self.engine.is_flushed(to).map(drop)
    }

    #[cold]
    fn retry_send(&mut self, to: Peer, label: Label, bytes: SourceBuf<'_>) -> Result<()> {
        self.engine.connect(to)?;
        self.progress();
        self.engine.send_or_refuse(to, label, bytes)
    }

    fn try_look(&mut self, filter: Filter, claim: bool) -> Result<Option<Claim>> {
        let mut found = self.engine.look(filter, claim)?;
        if found.is_none() {
            self.progress();
            found = self.engine.look(filter, claim)?;
        }
        Ok(found.map(|(message, id)| Claim { id, message }))
    }

    fn look(&mut self, filter: Filter, claim: bool) -> Result<Claim> {
        let mut found = None;
        let done = |engine: &mut Engine<T>| {
            found = found
                .take()
                .or_else(|| engine.look(filter, claim).transpose());
            found.is_some()
        };
        self.block(done, |_| Awaiting::Message(filter.source))?;
        let (message, id) = found.unwrap_or(Err(Error::Cancelled))?;
        Ok(Claim { id, message })
    }
}
