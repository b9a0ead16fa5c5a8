//! An endpoint for tokio tasks.

mod tasks;
#[cfg(all(test, feature = "shm"))]
mod tests;

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::{Poll, Waker};

use tautline_transport::Transport;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use self::tasks::{Found, Tasks};
use super::{Completion, Endpoint, Event, Ticket};
use crate::{Auto, Buffer, Error, Filter, Label, Message, Peer, Result};

#[derive(Debug, Default)]
struct Signals {
    /// Tells the futures that wait for events to look again.
    events: Notify,
    /// Tells the driver that there is work, or that the endpoint has gone.
    kick: Notify,
}

#[derive(Debug)]
struct Shared<T: Transport> {
    /// It only lets tasks take turns as the endpoint's one owner.
    tasks: Mutex<Tasks<T>>,
    signals: Arc<Signals>,
}

impl<T: Transport> Shared<T> {
    fn visit<R>(&self, work: impl FnOnce(&mut Tasks<T>) -> R) -> R {
        let tasks = &mut *self.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        let result = work(tasks);
        tasks.wake();
        if tasks.endpoint.has_events() {
            self.signals.events.notify_waiters();
        }
        result
    }

    /// As [`Shared::visit`], for work that the driver may have to follow up.
    fn call<R>(&self, work: impl FnOnce(&mut Tasks<T>) -> R) -> R {
        let result = self.visit(work);
        self.signals.kick.notify_one();
        result
    }
}

impl<T: Transport> Drop for Shared<T> {
    fn drop(&mut self) {
        self.signals.kick.notify_one();
    }
}

/// An endpoint that many tasks share, with a task of its own that makes progress. Clones are
/// handles to the same endpoint. Every future is cancel-safe; use tokio's timers for deadlines.
///
/// It takes a lock for each call. Dropping the last handle blocks as dropping an [`Endpoint`] does,
/// so [`flush`](Self::flush) first.
///
/// ```
/// use tautline::{AsyncEndpoint, Config};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> tautline::Result<()> {
/// let config = Config::new().providers("shm");
/// let (mut here, there) = (config.open()?, config.open()?);
/// let peer = here.peer(&there.address())?;
/// let (here, there) = (AsyncEndpoint::new(here)?, AsyncEndpoint::new(there)?);
///
/// here.send(peer, 7, b"hello").await?;
/// let mut bytes = Vec::new();
/// there.recv(7, &mut bytes, 1 << 20).await?;
/// assert_eq!(bytes, b"hello");
/// here.flush(peer).await
/// # }
/// ```
#[derive(Debug)]
pub struct AsyncEndpoint<T: Transport = Auto>(Arc<Shared<T>>);

impl<T: Transport> Clone for AsyncEndpoint<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

async fn drive<T: Transport>(shared: Weak<Shared<T>>, signals: Arc<Signals>, fd: AsyncFd<OwnedFd>) {
    while let Some(shared) = shared.upgrade() {
        let idle = shared.visit(|tasks| {
            let idle = !tasks.endpoint.progress() && tasks.endpoint.arm();
            if !idle {
                tasks.strays.drain(..).for_each(Waker::wake);
            }
            idle
        });
        drop(shared);
        if !idle {
            tokio::task::yield_now().await;
            continue;
        }
        // Readiness is reported on edges, and a descriptor that is still readable has no new one.
        if tautline_transport::os::is_readable(fd.get_ref()) {
            tokio::task::yield_now().await;
            continue;
        }
        let mut kicked = pin!(signals.kick.notified());
        let woken = std::future::poll_fn(|context| match fd.poll_read_ready(context) {
            Poll::Ready(ready) => Poll::Ready(ready.map(|mut ready| ready.clear_ready())),
            Poll::Pending => kicked.as_mut().poll(context).map(Ok),
        });
        // It fails only when the runtime is shutting down.
        if woken.await.is_err() {
            return;
        }
    }
}

/// Decides what becomes of an operation whose future is dropped.
struct OnDrop<'a, T: Transport, F: FnOnce(&mut Tasks<T>)>(&'a Shared<T>, Option<F>);

impl<T: Transport, F: FnOnce(&mut Tasks<T>)> Drop for OnDrop<'_, T, F> {
    fn drop(&mut self) {
        if let Some(tidy) = self.1.take() {
            self.0.call(tidy);
        }
    }
}

impl<T: Transport + 'static> AsyncEndpoint<T> {
    /// Takes over an endpoint. [`Endpoint::dial`] blocks, so call that first.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::wait_fd`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has its I/O driver enabled.
    pub fn new(mut endpoint: Endpoint<T>) -> Result<Self> {
        let fd = endpoint.wait_fd()?.try_clone_to_owned();
        // SAFETY: an owned descriptor stays open and the same for as long as its owner.
        let fd = fd
            .and_then(|fd| Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?));
        let fd = fd.map_err(|error| Error::os("registering with the runtime", error))?;
        let signals = Arc::<Signals>::default();
        let shared = Arc::new(Shared {
            tasks: Mutex::new(Tasks::new(endpoint)),
            signals: Arc::clone(&signals),
        });
        tokio::spawn(drive(Arc::downgrade(&shared), signals, fd));
        Ok(Self(shared))
    }

    /// Lends the endpoint for calls that do not block, such as posting an operation.
    pub fn with<R>(&self, call: impl FnOnce(&mut Endpoint<T>) -> R) -> R {
        self.0.call(|tasks| call(&mut tasks.endpoint))
    }

    /// Waits for a posted operation. If the future is dropped, the ticket stays good.
    pub async fn wait(&self, ticket: Ticket) -> Completion {
        std::future::poll_fn(|context| self.0.visit(|tasks| tasks.poll(ticket, context))).await
    }

    async fn wait_or(&self, ticket: Ticket, dropped: impl FnOnce(&mut Tasks<T>)) -> Completion {
        let mut guard = OnDrop(&self.0, Some(dropped));
        let completion = self.wait(ticket).await;
        guard.1 = None;
        completion
    }

    /// As [`Endpoint::send`]. If the future is dropped, the message arrives whole or not at all.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`].
    pub async fn send(&self, to: Peer, label: impl Into<Label>, bytes: &[u8]) -> Result<()> {
        let label = label.into();
        let ticket = self.with(|endpoint| {
            let sent = endpoint
                .enter()
                .is_ok_and(|mut worker| worker.engine.send_at_once(to, label, bytes.into()));
            (!sent).then(|| endpoint.post_send(to, label, bytes.to_vec()))
        });
        let Some(ticket) = ticket else {
            return Ok(());
        };
        let give_up = |tasks: &mut Tasks<T>| {
            tasks.forget(ticket);
            tasks.endpoint.cancel(ticket);
            tasks.endpoint.detach(ticket);
        };
        self.wait_or(ticket, give_up).await.result.map(drop)
    }

    /// Receives the oldest message that matches, and makes `into` its bytes, `limit` of them at
    /// most. If the future is dropped, `into` may be emptied, and the next receive that matches
    /// gets the message, cut to the lower of the two limits.
    ///
    /// # Errors
    ///
    /// [`Error::Truncated`] past the limit, or [`Error::PeerGone`] if the filter's peer goes.
    pub async fn recv(
        &self,
        filter: impl Into<Filter>,
        into: &mut Vec<u8>,
        limit: usize,
    ) -> Result<Message> {
        let filter = filter.into();
        let mut woken_by = None;
        let result = loop {
            let found = self.0.call(|tasks| {
                let found = tasks.take(filter, into, limit);
                woken_by
                    .take()
                    .into_iter()
                    .for_each(|message| tasks.pass_on(filter, message));
                found
            });
            match found? {
                Found::Watching(ticket) => {
                    let unwatch = |tasks: &mut Tasks<T>| tasks.unwatch(filter, ticket);
                    woken_by = Some(self.wait_or(ticket, unwatch).await.result?);
                }
                Found::Taken(taken) => {
                    let completion = self
                        .wait_or(taken.ticket, |tasks| tasks.orphan(taken))
                        .await;
                    if let Buffer::Vec(bytes) = completion.buffer {
                        *into = bytes;
                    }
                    match completion.result {
                        Err(Error::TimedOut(_) | Error::Withdrawn | Error::PeerGone(_))
                            if taken.gives_way() || filter.source == Peer::ANY => {}
                        result => break result,
                    }
                }
            }
        };
        // An orphan's limit may have been higher.
        into.truncate(limit);
        match result {
            Ok(message) | Err(Error::Truncated { message, .. }) if message.len > into.len() => {
                let capacity = into.len();
                Err(Error::Truncated { message, capacity })
            }
            result => result,
        }
    }

    /// As [`Endpoint::next_event`].
    pub async fn next_event(&self) -> Event {
        loop {
            let news = self.0.signals.events.notified();
            if let Some(event) = self.0.visit(|tasks| tasks.endpoint.take_event()) {
                return event;
            }
            news.await;
        }
    }

    /// As [`Endpoint::flush`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::flush`].
    pub async fn flush(&self, peer: Peer) -> Result<()> {
        let flushed = loop {
            match self.with(|endpoint| endpoint.enter()?.engine.is_flushed(peer)) {
                // Nothing announces that the kernel's queue has run empty.
                Ok(false) => tokio::time::sleep(super::waiting::POLITE_PAUSE).await,
                flushed => break flushed.map(drop),
            }
        };
        self.with(|endpoint| endpoint.enter()?.engine.state.take_unreported(Some(peer)))
            .and(flushed)
    }
}
