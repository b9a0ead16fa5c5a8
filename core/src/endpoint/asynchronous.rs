//! An endpoint for tokio tasks.

mod dialling;
mod pacer;
mod tasks;
#[cfg(all(test, feature = "shm"))]
mod tests;

use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Waker;

use tautline_transport::Transport;
use tokio::net::ToSocketAddrs;
use tokio::sync::Notify;

pub(crate) use self::dialling::Dialling;
pub(crate) use self::pacer::{Pacer, Turn};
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
        let (result, kicks) = self.visit(|tasks| {
            tasks.was_called = true;
            (work(tasks), std::mem::take(&mut tasks.is_driver_asleep))
        });
        if kicks {
            self.signals.kick.notify_one();
        }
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

async fn drive<T: Transport>(shared: Weak<Shared<T>>, signals: Arc<Signals>, mut pacer: Pacer) {
    let turn = |tasks: &mut Tasks<T>| {
        let progressed = tasks.endpoint.progress();
        let worked = std::mem::take(&mut tasks.was_called);
        if progressed || worked {
            tasks.strays.drain(..).for_each(Waker::wake);
        }
        Turn {
            progressed,
            worked,
            woke: progressed,
            sent: 0,
        }
    };
    let arm = |tasks: &mut Tasks<T>| {
        let is_idle = tasks.endpoint.arm();
        if !is_idle {
            tasks.strays.drain(..).for_each(Waker::wake);
        }
        tasks.is_driver_asleep = is_idle;
        is_idle
    };
    while let Some(turn) = shared.upgrade().map(|shared| shared.visit(turn)) {
        let mut kicked = pin!(signals.kick.notified());
        let arm = || shared.upgrade().is_some_and(|shared| shared.visit(arm));
        pacer
            .rest(turn, arm, |context| kicked.as_mut().poll(context))
            .await;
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
    /// Takes over an endpoint. Its task [waits](crate::Config::wait) as a blocking call would, and
    /// gives way to other tasks while it polls. With [`Wait::Spin`](crate::Wait::Spin) it never sleeps.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has its I/O driver enabled.
    pub fn new(mut endpoint: Endpoint<T>) -> Result<Self> {
        let pacer = Pacer::new(&mut endpoint)?;
        let signals = Arc::<Signals>::default();
        let shared = Arc::new(Shared {
            tasks: Mutex::new(Tasks::new(endpoint)),
            signals: Arc::clone(&signals),
        });
        tokio::spawn(drive(Arc::downgrade(&shared), signals, pacer));
        Ok(Self(shared))
    }

    /// As [`Endpoint::dial`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::dial`].
    pub async fn dial(&self, server: impl ToSocketAddrs, token: Option<&str>) -> Result<Peer> {
        let dialling = self.with(|endpoint| Dialling::new(endpoint));
        let address = dialling.ask(server, token).await?;
        let peer = self.with(|endpoint| Dialling::greet(endpoint, &address))?;
        while !self.with(|endpoint| dialling.has_answered(endpoint, peer))? {
            tokio::time::sleep(super::waiting::POLITE_PAUSE).await;
        }
        Ok(peer)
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
        match ticket {
            Some(ticket) => self.finish_send(ticket).await,
            None => Ok(()),
        }
    }

    /// As [`AsyncEndpoint::send`], which copies a long message. This takes it as it is, such as from a
    /// `Vec`, a `Bytes` or an `Arc<[u8]>`.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`].
    pub async fn send_owned(
        &self,
        to: Peer,
        label: impl Into<Label>,
        buffer: impl Into<Buffer>,
    ) -> Result<()> {
        let ticket = self.with(|endpoint| endpoint.post_send(to, label, buffer));
        self.finish_send(ticket).await
    }

    async fn finish_send(&self, ticket: Ticket) -> Result<()> {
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
        self.with(|endpoint| endpoint.enter()?.engine.state.unreported.take(Some(peer)))
            .and(flushed)
    }
}
