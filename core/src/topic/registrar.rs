//! Admitting the host's subscribers, and noticing their end. The progress thread does it, so that it
//! neither delays the publisher nor waits for it.
//!
//! A process may have hundreds of topics, so each keeps only its socket and its two files.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tautline_transport::os::{Interest, Poller, Socket};

use super::enrolment::Enrolment;
use super::handshake;
use super::roster::{Roster, Seat};
use super::terms::{Refusal, Terms};
use crate::locking::lock;
use crate::progress::Services;

/// A flood of callers must not keep the progress thread from its other work.
const CALLERS_AT_ONCE: usize = 256;

struct Desk {
    roster: Arc<Roster>,
    /// The ring's and the bell's.
    files: [OwnedFd; 2],
    listener: Socket,
    subscribers: Vec<(Socket, Seat)>,
    /// The progress thread's, and this topic's token there.
    poller: Arc<Poller>,
    token: u64,
}

impl Desk {
    fn serve(&mut self) {
        self.see_off();
        for _ in 0..CALLERS_AT_ONCE {
            // If descriptors have run out, the caller's next try wakes the thread again.
            let Ok(socket) = self.listener.accept() else {
                return;
            };
            if socket.has_hung_up() || socket.process_of_same_user().is_err() {
                continue;
            }
            match self.welcome(&socket) {
                Ok(seat) => self.subscribers.push((socket.withheld(), seat)),
                Err(why) => {
                    self.poller.remove(&socket);
                    let _ = handshake::say(&socket, &Terms::refusing(why), &[]);
                }
            }
        }
        // Watching it afresh reports the callers that are left.
        self.poller
            .change(&self.listener, self.token, Interest::Arrival);
    }

    /// A subscriber says nothing, so a socket that is ready has ended. Until then it may hold a message.
    fn see_off(&mut self) {
        let sockets = self.subscribers.iter().map(|(socket, _)| socket);
        let mut sockets = Vec::from_iter(sockets.map(|it| PollFd::new(it, PollFlags::IN)));
        let _ = poll(&mut sockets, Some(&Timespec::default()));
        let ended = Vec::from_iter(sockets.iter().map(|it| !it.revents().is_empty()));
        let mut ended = ended.into_iter();
        for (socket, _) in self
            .subscribers
            .extract_if(.., |_| ended.next() == Some(true))
        {
            self.poller.remove(&socket);
        }
    }

    fn welcome(&self, socket: &Socket) -> Result<Seat, Refusal> {
        let (seat, cursor) = self.roster.admit()?;
        let terms = Terms::new(self.roster.queue.ring.shape, seat.first);
        let files = [&self.files[0], &self.files[1], &cursor].map(AsFd::as_fd);
        let added = self.poller.add(socket, self.token, Interest::Read);
        let said = added.and_then(|()| Ok(handshake::say(socket, &terms, &files)?));
        said.map(|()| seat).map_err(|_| Refusal::Short)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let subscribers = self.subscribers.iter().map(|(socket, _)| socket);
        for socket in subscribers.chain([&self.listener]) {
            self.poller.remove(socket);
        }
    }
}

/// Holds a topic's name until it is dropped.
pub(super) struct Registrar {
    desk: Arc<Mutex<Option<Desk>>>,
    pub enrolment: Enrolment,
}

impl Registrar {
    pub fn start(name: &str, roster: Arc<Roster>, files: [OwnedFd; 2]) -> io::Result<Self> {
        let (listener, services) = (handshake::listen(name)?, Services::get(true)?);
        let thread = services.thread.as_ref().expect("a thread was asked for");
        let (poller, desk) = (Arc::clone(&thread.poller), Arc::new(Mutex::new(None)));
        let served = Arc::clone(&desk);
        let enrolment = Enrolment::new(services, move || {
            lock(&served).iter_mut().for_each(Desk::serve);
        });
        let mut place = lock(&desk);
        poller.add(&listener, enrolment.token, Interest::Arrival)?;
        *place = Some(Desk {
            roster,
            files,
            listener,
            subscribers: Vec::new(),
            poller,
            token: enrolment.token,
        });
        drop(place);
        Ok(Self { desk, enrolment })
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        match self.enrolment.is_forked() {
            // The poller and the seats are the parent's.
            true => std::mem::forget(Arc::clone(&self.desk)),
            false => *lock(&self.desk) = None,
        }
    }
}
