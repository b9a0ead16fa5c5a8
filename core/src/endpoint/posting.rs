//! Starting operations on buffers that the endpoint takes over.
//!
//! Posting never waits and never fails: whatever goes wrong is in the completion, with the buffer.

#![forbid(unsafe_code)]

use tautline_transport::{Atomic, Transport};

use super::worker::Worker;
use super::{Claim, Endpoint, Target, Ticket};
use crate::engine::{Lent, OpId, Task};
use crate::{Buffer, Filter, Integer, Label, Peer, Piece};

impl<T: Transport> Endpoint<T> {
    /// In a forked child the ticket names nothing, and waiting for it says why.
    #[inline(always)]
    pub(super) fn post(&mut self, start: impl FnOnce(&mut Worker<T>) -> OpId) -> Ticket {
        Ticket(match self.try_enter() {
            Some(mut worker) => start(&mut worker),
            None => OpId::default(),
        })
    }

    /// Starts to send all of a buffer. Sends to one peer keep their order, however they were made.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        to: Peer,
        label: impl Into<Label>,
        buffer: impl Into<Buffer>,
    ) -> Ticket {
        let (label, lent) = (label.into(), Lent::Owned(buffer.into()));
        self.post(
            #[inline(always)]
            |worker| worker.engine.post_send(to, label, lent),
        )
    }

    /// Posts a receive. A message takes the oldest posted receive that matches it.
    ///
    /// ```
    /// # let open = || tautline::Config::new().providers("shm").open();
    /// # let (mut here, mut there) = (open()?, open()?);
    /// # let peer = here.peer(&there.address())?;
    /// let ticket = there.post_recv(7, vec![0; 64]);
    /// here.send(peer, 7, b"hello")?;
    ///
    /// let done = there.wait(ticket)?;
    /// let len = done.result?.len;
    /// assert_eq!(&done.buffer.into_vec()[..len], b"hello");
    /// # Ok::<(), tautline::Error>(())
    /// ```
    #[inline(always)]
    pub fn post_recv(&mut self, filter: impl Into<Filter>, buffer: impl Into<Buffer>) -> Ticket {
        let (filter, lent) = (filter.into(), Lent::Owned(buffer.into()));
        self.post(
            #[inline(always)]
            |worker| worker.engine.post_receive(filter, lent),
        )
    }

    /// Starts to receive a claimed message.
    pub fn post_claimed(&mut self, claim: Claim, buffer: impl Into<Buffer>) -> Ticket {
        self.post(|worker| {
            worker
                .engine
                .post_claimed(&claim.id, None, Lent::Owned(buffer.into()))
        })
    }

    /// Starts a [`put`](Endpoint::put).
    pub fn post_put(&mut self, at: Target, buffer: impl Into<Buffer>) -> Ticket {
        self.post(|worker| worker.start_put(at, None, Lent::Owned(buffer.into())))
    }

    /// Starts a [`put_notify`](Endpoint::put_notify).
    pub fn post_put_notify(
        &mut self,
        at: Target,
        buffer: impl Into<Buffer>,
        label: impl Into<Label>,
    ) -> Ticket {
        self.post(|worker| worker.start_put(at, Some(label.into()), Lent::Owned(buffer.into())))
    }

    /// Starts a [`get`](Endpoint::get) that fills the whole buffer.
    pub fn post_get(&mut self, at: Target, buffer: impl Into<Buffer>) -> Ticket {
        self.post(|worker| worker.start_get(at, Lent::Owned(buffer.into())))
    }

    /// Starts a [`put_pieces`](Endpoint::put_pieces).
    pub fn post_put_pieces(
        &mut self,
        at: Target,
        buffer: impl Into<Buffer>,
        pieces: impl IntoIterator<Item = Piece>,
        notify: Option<Label>,
    ) -> Ticket {
        self.post(|worker| {
            worker.start_pieces(Task::Put, at, Lent::Owned(buffer.into()), pieces, notify)
        })
    }

    /// Starts a [`get_pieces`](Endpoint::get_pieces).
    pub fn post_get_pieces(
        &mut self,
        at: Target,
        buffer: impl Into<Buffer>,
        pieces: impl IntoIterator<Item = Piece>,
        notify: Option<Label>,
    ) -> Ticket {
        self.post(|worker| {
            worker.start_pieces(Task::Get, at, Lent::Owned(buffer.into()), pieces, notify)
        })
    }

    /// Starts an [`atomic`](Endpoint::atomic), whose result is
    /// [`Completion::fetched`](super::Completion::fetched).
    #[inline]
    pub fn post_atomic<I: Integer>(&mut self, at: Target, operation: Atomic<I>) -> Ticket {
        self.post(
            #[inline(always)]
            |worker| worker.start_atomic(at, operation),
        )
    }
}
