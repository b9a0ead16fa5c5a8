//! Several operations at once on borrowed memory.

use std::marker::PhantomData;

use tautline_transport::Transport;

use super::borrowed::finally;
use super::messages::{lend, lend_mut};
use super::worker::Worker;
use super::{Endpoint, Target, Ticket};
use crate::engine::{Lent, OpId};
use crate::{Error, Filter, Label, Message, Peer, Result};

/// Starts operations that all end before [`Endpoint::scope`] returns.
#[derive(Debug)]
pub struct Scope<'endpoint, 'memory, T: Transport> {
    endpoint: &'endpoint mut Endpoint<T>,
    /// Invariant, so that a shorter borrow cannot pass for it.
    memory: PhantomData<&'memory mut &'memory ()>,
}

impl<T: Transport> Endpoint<T> {
    /// Runs `work`, which may start operations on borrowed memory, and waits for all of them. No
    /// guard is involved, so nothing can be forgotten; on an error or a panic they are abandoned,
    /// and messages that [`Scope::wait`] has not reported can be received again.
    ///
    /// ```
    /// # let mut endpoint = tautline::Config::new().providers("shm").open()?;
    /// # let (left, right) = (endpoint.peer(&endpoint.address())?, endpoint.peer(&endpoint.address())?);
    /// let (outgoing, mut incoming) = (vec![7; 1 << 20], vec![0; 1 << 20]);
    /// endpoint.scope(|scope| {
    ///     scope.recv(tautline::Filter::tag(1).from_peer(left), &mut incoming);
    ///     scope.send(right, 1, &outgoing);
    ///     Ok(())
    /// })?;
    /// assert_eq!(incoming, outgoing);
    /// # Ok::<(), tautline::Error>(())
    /// ```
    ///
    /// The memory must outlive the call:
    ///
    /// ```compile_fail,E0597
    /// # let mut endpoint = tautline::Endpoint::open().unwrap();
    /// endpoint.scope(|scope| {
    ///     let mut local = [0; 8];
    ///     scope.recv(1, &mut local);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    ///
    /// That of `work`, or else the first among the operations that it did not wait for.
    #[inline]
    pub fn scope<'memory, R>(
        &mut self,
        work: impl FnOnce(&mut Scope<'_, 'memory, T>) -> Result<R>,
    ) -> Result<R> {
        let run = |endpoint: &mut Self| {
            let memory = PhantomData;
            let value = work(&mut Scope { endpoint, memory })?;
            endpoint.end_scoped().map(|()| value)
        };
        let undo = |endpoint: &mut Self| {
            if !endpoint.scoped.is_empty() {
                endpoint.undo_scoped();
            }
        };
        // Twice, because undoing may itself panic, in a log subscriber or a provider.
        finally(self, |this| finally(this, run, undo), undo)
    }

    /// No operation is collected before all have succeeded.
    #[inline(always)]
    fn end_scoped(&mut self) -> Result<()> {
        if self.scoped.is_empty() {
            return Ok(());
        }
        let (mut worker, scoped) = self.enter_with_scoped()?;
        for &id in &*scoped {
            worker.see_to_success(id)?;
        }
        for id in scoped.drain(..) {
            worker.engine.state.ops.release(id, |_| true);
        }
        Ok(())
    }

    /// The newest go first, or they would take the messages that older ones give back.
    #[cold]
    fn undo_scoped(&mut self) {
        if let Ok((mut worker, scoped)) = self.enter_with_scoped() {
            for &id in scoped.iter().rev() {
                if !worker.engine.state.ops.is_over(id) {
                    worker.engine.abandon(id, Error::Cancelled);
                }
            }
            for &id in &*scoped {
                worker.engine.state.take_back(id);
                worker.discard(id);
            }
        }
        self.scoped.clear();
    }
}

/// Names an operation of a [`Scope`]. There is no need to keep it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scoped(Started);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Started {
    Posted(Ticket),
    /// A send that went at once.
    Sent(Message),
}

impl<'memory, T: Transport> Scope<'_, 'memory, T> {
    #[inline(always)]
    fn start(&mut self, start: impl FnOnce(&mut Worker<T>) -> OpId) -> Scoped {
        let ticket = self.endpoint.post(start);
        self.endpoint.scoped.push(ticket.0);
        Scoped(Started::Posted(ticket))
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send(&mut self, to: Peer, label: impl Into<Label>, bytes: &'memory [u8]) -> Scoped {
        let label = label.into();
        if let Some(mut worker) = self.endpoint.try_enter()
            && worker.engine.send_at_once(to, label, bytes.into())
        {
            return Scoped(Started::Sent(label.describe(to, bytes.len())));
        }
        self.send_in_turn(to, label.behind_barrier(), bytes)
    }

    #[inline(never)]
    fn send_in_turn(&mut self, to: Peer, label: Label, bytes: &'memory [u8]) -> Scoped {
        // SAFETY: the scope ends it, and the borrow outlasts the scope.
        let lent = Lent::One(unsafe { lend(bytes) });
        self.start(|worker| worker.engine.post_send(to, label, lent))
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn recv(&mut self, filter: impl Into<Filter>, into: &'memory mut [u8]) -> Scoped {
        // SAFETY: as in `send`.
        let lent = Lent::One(unsafe { lend_mut(into) });
        self.start(
            #[inline(always)]
            |worker| worker.engine.post_receive(filter.into(), lent),
        )
    }

    /// Starts a put.
    pub fn put(&mut self, at: Target, bytes: &'memory [u8]) -> Scoped {
        // SAFETY: as in `send`.
        self.start(|worker| worker.start_put(at, None, Lent::One(unsafe { lend(bytes) })))
    }

    /// Starts a get.
    pub fn get(&mut self, at: Target, into: &'memory mut [u8]) -> Scoped {
        // SAFETY: as in `send`.
        self.start(|worker| worker.start_get(at, Lent::One(unsafe { lend_mut(into) })))
    }

    /// Waits for one operation.
    ///
    /// # Errors
    ///
    /// The operation's, or those of [`Endpoint::wait`].
    pub fn wait(&mut self, operation: Scoped) -> Result<Message> {
        match operation.0 {
            Started::Posted(ticket) => self.endpoint.wait(ticket)?.result,
            Started::Sent(message) => Ok(message),
        }
    }
}
