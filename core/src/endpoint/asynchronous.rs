//! An endpoint for tokio tasks.

use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Poll;

use tautline_transport::Transport;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use super::{Completion, Endpoint, Event, Ticket};
use crate::matching::{Envelope, Pattern};
use crate::{Auto, Buffer, Error, Filter, Label, Message, Peer, Result};

#[derive(Debug)]
struct Inner<T: Transport> {
    endpoint: Endpoint<T>,
    /// Receives whose futures were dropped after they had taken a message.
    orphans: Vec<Taken>,
}

/// A receive that has its message, whose bytes may still be on their way.
#[derive(Clone, Copy, Debug)]
struct Taken {
    arrival: u64,
    envelope: Envelope,
    ticket: Ticket,
}

impl<T: Transport> Inner<T> {
    /// Takes the oldest message that matches, from an orphan or from the endpoint.
    fn take(&mut self, filter: Filter, into: &mut Vec<u8>, limit: usize) -> Option<Result<Taken>> {
        let Self { endpoint, orphans } = self;
        let mut worker = match endpoint.enter() {
            Ok(worker) => worker,
            Err(error) => return Some(Err(error)),
        };
        let matching =
            (0..orphans.len()).filter(|&at| Pattern::from(filter).matches(orphans[at].envelope));
        if let Some(at) = matching.min_by_key(|&at| orphans[at].arrival) {
            let unexpected = worker.engine.look(filter, false).ok().flatten();
            if unexpected.is_none_or(|(_, id)| id.arrival > orphans[at].arrival) {
                return Some(Ok(orphans.swap_remove(at)));
            }
        }
        let found = worker.engine.look(filter, true).transpose()?;
        Some(found.map(|(message, id)| {
            into.resize(message.len.min(limit), 0);
            Taken {
                arrival: id.arrival,
                envelope: Envelope::new(message.peer.number, Label::new(filter.class, message.tag)),
                ticket: Ticket(
                    worker
                        .engine
                        .post_claimed(&id, crate::engine::Lent::Owned(std::mem::take(into).into())),
                ),
            }
        }))
    }
}

#[derive(Debug, Default)]
struct Signals {
    /// Tells waiting futures to look again.
    changed: Notify,
    /// Tells the driver that there is work, or that the endpoint has gone.
    kick: Notify,
}

#[derive(Debug)]
struct Shared<T: Transport> {
    inner: Mutex<Inner<T>>,
    signals: Arc<Signals>,
}

impl<T: Transport> Shared<T> {
    fn lock(&self) -> MutexGuard<'_, Inner<T>> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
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
        let idle = {
            let endpoint = &mut shared.lock().endpoint;
            !endpoint.progress() && endpoint.arm()
        };
        drop(shared);
        signals.changed.notify_waiters();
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
struct OnDrop<'a, T: Transport, F: FnOnce(&mut Inner<T>)>(&'a Shared<T>, Option<F>);

impl<T: Transport, F: FnOnce(&mut Inner<T>)> Drop for OnDrop<'_, T, F> {
    fn drop(&mut self) {
        if let Some(tidy) = self.1.take() {
            tidy(&mut self.0.lock());
            self.0.signals.kick.notify_one();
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
        let (signals, orphans) = (Arc::<Signals>::default(), Vec::new());
        let inner = Mutex::new(Inner { endpoint, orphans });
        let shared = Arc::new(Shared {
            inner,
            signals: Arc::clone(&signals),
        });
        tokio::spawn(drive(Arc::downgrade(&shared), signals, fd));
        Ok(Self(shared))
    }

    /// Lends the endpoint for calls that do not block, such as posting an operation.
    pub fn with<R>(&self, call: impl FnOnce(&mut Endpoint<T>) -> R) -> R {
        let result = call(&mut self.0.lock().endpoint);
        self.0.signals.kick.notify_one();
        result
    }

    /// Only the driver makes progress, so a look never uses up another future's wake-up.
    async fn until<R>(&self, mut look: impl FnMut(&mut Inner<T>) -> Option<R>) -> R {
        self.0.signals.kick.notify_one();
        loop {
            let changed = self.0.signals.changed.notified();
            if let Some(found) = look(&mut self.0.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits for a posted operation. If the future is dropped, the ticket stays good.
    pub async fn wait(&self, ticket: Ticket) -> Completion {
        self.until(|inner| inner.endpoint.enter().ok()?.redeem(ticket))
            .await
    }

    async fn wait_or(&self, ticket: Ticket, dropped: impl FnOnce(&mut Inner<T>)) -> Completion {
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
        let give_up = |inner: &mut Inner<T>| {
            inner.endpoint.cancel(ticket);
            inner.endpoint.detach(ticket);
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
        let taken = self.until(|inner| inner.take(filter, into, limit)).await?;
        let completion = self
            .wait_or(taken.ticket, |inner| inner.orphans.push(taken))
            .await;
        if let Buffer::Vec(bytes) = completion.buffer {
            *into = bytes;
        }
        // An orphan's limit may have been higher.
        into.truncate(limit);
        match completion.result {
            Ok(message) | Err(Error::Truncated { message, .. }) if message.len > into.len() => {
                let capacity = into.len();
                Err(Error::Truncated { message, capacity })
            }
            result => result,
        }
    }

    /// As [`Endpoint::next_event`].
    pub async fn next_event(&self) -> Event {
        self.until(|inner| inner.endpoint.take_event()).await
    }

    /// As [`Endpoint::flush`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::flush`].
    pub async fn flush(&self, peer: Peer) -> Result<()> {
        // Nothing announces that the kernel's queue has run empty.
        while !self.with(|endpoint| endpoint.enter()?.engine.is_flushed(peer))? {
            tokio::time::sleep(super::waiting::POLITE_PAUSE).await;
        }
        self.with(|endpoint| endpoint.enter()?.engine.state.take_unreported(Some(peer)))
    }
}

#[cfg(all(test, feature = "shm"))]
mod tests {
    use std::task::{Context, Waker};
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;
    use crate::Config;

    const HANG: Duration = Duration::from_secs(60);

    fn pair() -> (AsyncEndpoint, Peer, AsyncEndpoint) {
        // The timeout spares a drop the wait for messages that a test has left unreceived.
        let config = Config::new().providers("shm").timeout(Duration::ZERO);
        let open = || config.open().unwrap();
        let (mut here, there) = (open(), open());
        let peer = here.peer(&there.address()).unwrap();
        (
            AsyncEndpoint::new(here).unwrap(),
            peer,
            AsyncEndpoint::new(there).unwrap(),
        )
    }

    #[tokio::test]
    async fn receives_dropped_at_every_step_lose_and_reorder_nothing() {
        let (here, peer, there) = pair();
        let message = |number: usize| vec![number as u8; [9, 20_000, 3 << 20][number % 3]];
        let sender = tokio::spawn(async move {
            for number in 0..30 {
                here.send(peer, 1, &message(number)).await.unwrap();
            }
            here
        });
        let (mut next, mut drops, mut bytes) = (0, 0, Vec::new());
        let receive_all = async {
            while next < 30 {
                tokio::select! {
                    biased;
                    got = there.recv(1, &mut bytes, usize::MAX) => {
                        assert_eq!(got.unwrap().len, bytes.len());
                        assert!(bytes == message(next), "message {next}");
                        next += 1;
                    }
                    () = tokio::task::yield_now() => drops += 1,
                }
            }
        };
        timeout(HANG, receive_all).await.unwrap();
        assert!(drops >= 10, "only {drops} receives were dropped");
        timeout(HANG, sender).await.unwrap().unwrap();
    }

    /// Two receives that have each taken a long message, which is still on its way.
    async fn half_done<'a>(
        (here, peer, there): &'a (AsyncEndpoint, Peer, AsyncEndpoint),
        buffers: &'a mut [Vec<u8>; 2],
    ) -> [impl Future + use<'a>; 2] {
        for tag in [1, 2] {
            let _ = here.with(|here| here.post_send(*peer, tag, vec![tag as u8; 3 << 20]));
        }
        while there.with(|there| there.try_probe(2)).unwrap().is_none() {
            tokio::task::yield_now().await;
        }
        let [older, newer] = buffers;
        [(1, older), (2, newer)].map(|(tag, into)| {
            let mut receive = Box::pin(there.recv(tag, into, usize::MAX));
            let mut context = Context::from_waker(Waker::noop());
            assert!(receive.as_mut().poll(&mut context).is_pending());
            receive
        })
    }

    #[tokio::test]
    async fn receives_dropped_newest_first_keep_the_order_of_their_messages() {
        let (pair, mut buffers) = (pair(), Default::default());
        let [older, newer] = timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap();
        drop((newer, older));
        for tag in [1, 2] {
            let receive = pair.2.recv(Filter::ANY_TAG, &mut buffers[0], usize::MAX);
            assert_eq!(timeout(HANG, receive).await.unwrap().unwrap().tag, tag);
        }
    }

    #[tokio::test]
    async fn a_message_from_a_dropped_receive_does_not_overtake_an_older_one() {
        let (pair, mut buffers) = (pair(), Default::default());
        pair.0.send(pair.1, 0, b"oldest").await.unwrap();
        drop(timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap());
        let receive = pair.2.recv(Filter::ANY_TAG, &mut buffers[0], usize::MAX);
        assert_eq!(timeout(HANG, receive).await.unwrap().unwrap().tag, 0);
    }

    #[tokio::test]
    async fn a_message_from_a_dropped_receive_keeps_to_the_next_one_s_limit() {
        let (pair, mut buffers) = (pair(), Default::default());
        drop(timeout(HANG, half_done(&pair, &mut buffers)).await.unwrap());
        for tag in [1, 2] {
            let result = timeout(HANG, pair.2.recv(tag, &mut buffers[0], 5)).await;
            let cut = result.unwrap().unwrap_err();
            assert!(matches!(cut, Error::Truncated { capacity: 5, .. }), "{cut}");
            assert_eq!(buffers[0], [tag as u8; 5]);
        }
    }

    #[tokio::test]
    async fn a_dropped_send_is_recalled_and_later_ones_arrive() {
        let (here, peer, there) = pair();
        let long = vec![1; 1 << 20];
        assert!(
            timeout(Duration::from_millis(20), here.send(peer, 1, &long))
                .await
                .is_err()
        );
        timeout(HANG, here.flush(peer)).await.unwrap().unwrap();
        here.send(peer, 1, b"short").await.unwrap();
        let mut bytes = Vec::new();
        timeout(HANG, there.recv(1, &mut bytes, 99))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(bytes, b"short");
    }

    #[tokio::test]
    async fn a_waiting_receive_learns_that_its_peer_has_gone() {
        let (here, peer, there) = pair();
        let waiting = tokio::spawn(async move {
            here.recv(Filter::tag(1).from_peer(peer), &mut Vec::new(), 0)
                .await
        });
        assert!(matches!(
            timeout(HANG, there.next_event()).await,
            Ok(Event::Arrived(_))
        ));
        drop(there);
        let result = timeout(HANG, waiting).await.unwrap().unwrap();
        assert!(matches!(result, Err(Error::PeerGone(_))), "{result:?}");
    }
}
