//! A subscription to a publisher on this host.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use tautline_hw::shared::Mapped;
use tautline_transport::os::{Socket, coarse_now};

use super::enrolment::Enrolment;
use super::handshake;
use super::reader::{Queue, Reader, Taken};
use super::ring::Ring;
use super::terms::Terms;
use super::waiting::{Waiter, Waiting, joining_time};
use crate::progress::Services;
use crate::{Config, End, Error, Result};

/// How often an idle subscriber checks that its publisher lives.
const CHECK: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(10);
/// A publisher that had no descriptor for a caller looks again only when another comes.
const ANSWER: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Local {
    pub reader: Reader,
    pub waiter: Waiter,
    /// A forked child shares the cursor, and must not move it.
    enrolment: Enrolment,
    socket: Socket,
    next_check: Duration,
    is_lost: bool,
}

/// Waits for a topic to have a publisher, and for that to answer.
fn call(name: &str, patience: Duration) -> Result<(Socket, Terms, Vec<OwnedFd>)> {
    let began = Instant::now();
    loop {
        let heard = handshake::dial(name).and_then(|socket| {
            let time = patience
                .saturating_sub(began.elapsed())
                .clamp(CHECK, ANSWER);
            let _ = poll(
                &mut [PollFd::new(&socket, PollFlags::IN)],
                time.try_into().ok().as_ref(),
            );
            handshake::hear(&socket).map(|(terms, files)| (socket, terms, files))
        });
        let why = match heard {
            Ok(answer) => return Ok(answer),
            Err(Errno::AGAIN | Errno::INTR) => {
                "has a publisher that does not answer; check that it is not stopped, and its `ulimit -n`"
            }
            Err(Errno::CONNRESET | Errno::CONNREFUSED) => {
                "has no publisher of this user on this host; check the name, or dial its host"
            }
            Err(errno) => return Err(Error::os("subscribing", errno)),
        };
        if began.elapsed() >= patience {
            return Err(Error::Dial(format!("topic {name:?} {why}").into()));
        }
        std::thread::sleep(RETRY);
    }
}

impl Local {
    /// The subscription, and its first message.
    pub fn join(name: &str, config: &Config) -> Result<(Self, u64)> {
        let (socket, terms, files) = call(name, joining_time(config))?;
        let (shape, first) = terms.accept(name)?;
        let [ring, bell, cursor] = &files[..] else {
            return Err(Error::Ended(End::Misbehaved));
        };
        let map = || -> io::Result<_> {
            let queue = Queue {
                ring: Ring::open(shape, ring)?,
                bell: Mapped::new(bell)?,
            };
            Ok(Reader::new(
                Arc::new(queue),
                Arc::new(Mapped::new(cursor)?),
                first,
            ))
        };
        let services = Services::get(false).map_err(|error| Error::os("subscribing", error))?;
        let local = Self {
            enrolment: Enrolment::new(services, || {}),
            reader: map().map_err(|error| Error::os("mapping a topic", error))?,
            waiter: Waiter::new(config),
            socket,
            next_check: Duration::ZERO,
            is_lost: false,
        };
        Ok((local, first))
    }

    #[inline(always)]
    pub fn try_take(&mut self) -> Result<Option<Taken>> {
        self.enrolment.check()?;
        let taken = match self.reader.take() {
            Ok(None) => self.check_publisher().map(|()| None),
            taken => taken,
        };
        taken.map_err(Error::Ended)
    }

    /// Lets go of the message that was taken last.
    #[inline(always)]
    pub fn release(&mut self) {
        if !self.enrolment.is_forked() {
            self.reader.release();
        }
    }

    /// Fails if no more will come.
    #[inline]
    fn check_publisher(&mut self) -> Result<(), End> {
        let now = coarse_now();
        if now >= self.next_check {
            self.next_check = now + CHECK / 2;
            self.is_lost = self.socket.has_hung_up();
        }
        let end = match self.reader.queue.ring.is_closed() {
            true => End::Closed,
            false if self.is_lost => End::Lost,
            false => return Ok(()),
        };
        if self.reader.has_news() {
            Ok(())
        } else {
            Err(end)
        }
    }

    #[inline(always)]
    pub fn take(&mut self) -> Result<Taken> {
        let mut waiting = Waiting::default();
        self.enrolment.check()?;
        self.reader.release();
        loop {
            if self.waiter.spin(|| self.reader.has_news())
                && let Some(taken) = self.reader.take().map_err(Error::Ended)?
            {
                self.waiter.finish(&waiting);
                return Ok(taken);
            }
            self.pause(&mut waiting)?;
        }
    }

    #[cold]
    fn pause(&mut self, waiting: &mut Waiting) -> Result<()> {
        self.check_publisher().map_err(Error::Ended)?;
        if let Some(left) = self.waiter.pause(waiting)? {
            self.reader.sleep(left.min(CHECK));
        }
        Ok(())
    }
}
