//! Admitting the host's subscribers, and noticing their end. The progress thread does it, so that it
//! neither delays the publisher nor waits for it.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;
use tautline_transport::os::{Interest, Listener, Poller, Socket, Timer, Verdict, coarse_now};

use super::handshake;
use super::roster::{Roster, Seat};
use super::terms::{Refusal, Terms};
use crate::progress::{Member, Membership, Services};

/// The token of whatever is not a subscriber's socket.
const OWN: u64 = u64::MAX;

struct Desk {
    roster: Arc<Roster>,
    /// The ring's and the bell's.
    files: [OwnedFd; 2],
    listener: Listener,
    retry: Timer,
    poller: Poller,
    subscribers: Slab<(Socket, Seat)>,
}

impl Desk {
    fn serve(&mut self) {
        for token in self.poller.wait(Duration::ZERO) {
            // A subscriber says nothing, so this is its end. It may still hold a message until then.
            if let Some((socket, _)) = self.subscribers.try_remove(token as usize) {
                self.poller.remove(&socket);
            }
        }
        let (callers, _) = self.listener.answer(coarse_now(), |socket, _| {
            socket
                .process_of_same_user()
                .map_or(Verdict::Reject, |_| Verdict::Accept(()))
        });
        for (socket, ()) in callers {
            match self.welcome(&socket) {
                Ok(seat) => _ = self.subscribers.insert((socket.withheld(), seat)),
                Err(why) => {
                    self.poller.remove(&socket);
                    let _ = handshake::say(&socket, &Terms::refusing(why), &[]);
                }
            }
        }
        self.retry.set(self.listener.retry_after());
    }

    fn welcome(&self, socket: &Socket) -> Result<Seat, Refusal> {
        let (seat, cursor) = self.roster.admit()?;
        let terms = Terms::new(self.roster.queue.ring.shape, seat.first);
        let files = [&self.files[0], &self.files[1], &cursor].map(AsFd::as_fd);
        let token = self.subscribers.vacant_key() as u64;
        let added = self.poller.add(socket, token, Interest::Read);
        let said = added.and_then(|()| Ok(handshake::say(socket, &terms, &files)?));
        said.map(|()| seat).map_err(|_| Refusal::Short)
    }
}

struct Shared {
    desk: Mutex<Option<Desk>>,
    is_forked: AtomicBool,
}

impl Shared {
    fn desk(&self) -> MutexGuard<'_, Option<Desk>> {
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Member for Shared {
    fn visit(&self, _: u64) {
        self.desk().iter_mut().for_each(Desk::serve);
    }

    fn is_settled(&self, _: bool) -> Option<bool> {
        Some(true)
    }

    fn disown(&self) {
        self.is_forked.store(true, Relaxed);
    }
}

/// Holds a topic's name until it is dropped.
pub(super) struct Registrar {
    shared: Arc<Shared>,
    membership: Option<Membership>,
    /// The progress thread's.
    poller: Option<Arc<Poller>>,
}

impl Registrar {
    pub fn start(name: &str, roster: Arc<Roster>, files: [OwnedFd; 2]) -> io::Result<Self> {
        let listener = Listener::new(vec![handshake::bind(name)?])?;
        let (poller, retry, services) = (Poller::new()?, Timer::new()?, Services::get(true)?);
        poller.add(&listener, OWN, Interest::Read)?;
        poller.add(&retry, OWN, Interest::Read)?;
        let shared = Arc::new(Shared {
            desk: Mutex::new(None),
            is_forked: AtomicBool::new(false),
        });
        let thread = services.thread.as_ref().map(|it| Arc::clone(&it.poller));
        let membership = Membership::new(Arc::clone(&shared) as _, services);
        let token = membership.token;
        let registrar = Self {
            shared,
            membership: Some(membership),
            poller: thread,
        };
        let mut desk = registrar.shared.desk();
        if let Some(thread) = &registrar.poller {
            thread.add(&poller, token, Interest::Read)?;
        }
        let subscribers = Slab::new();
        *desk = Some(Desk {
            roster,
            files,
            listener,
            retry,
            poller,
            subscribers,
        });
        drop(desk);
        Ok(registrar)
    }

    /// Whether this process is a forked child of the publisher's.
    #[inline(always)]
    pub fn is_forked(&self) -> bool {
        self.shared.is_forked.load(Relaxed)
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        if let (Some(desk), Some(thread)) = (self.shared.desk().take(), &self.poller) {
            thread.remove(&desk.poller);
        }
        self.membership
            .take()
            .into_iter()
            .for_each(Membership::leave);
    }
}
