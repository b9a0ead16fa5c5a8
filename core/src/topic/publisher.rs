//! Lending buffers, and publishing what has been built in them.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use tautline_hw::shared::Mapped;
use tautline_transport::memory::Domain;
use tautline_transport::os::memory_file;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::bell::{Bell, Handover};
use super::outlet::{NAP, Outlet};
use super::pool::Pool;
use super::reader::Queue;
use super::registrar::Registrar;
use super::ring::Ring;
use super::roster::Roster;
use super::settings::Topic;
use super::terms::{LINE, Slow};
use super::waiting::{Waiter, Waiting};
use crate::{Error, Result, SharedBuffer};

const TOO_LONG: Error =
    Error::Invalid("the message is longer than the topic's max_len; raise that");

/// The longest sleep, in case a wake-up has been spoilt.
const CHECK: Duration = Duration::from_millis(100);

/// The one writer of a [`Topic`].
///
/// Subscribers come and go without its help. Dropping it ends the topic, and they still get what
/// is queued for them.
pub struct Publisher {
    queue: Arc<Queue>,
    roster: Arc<Roster>,
    pool: Pool,
    head: u64,
    /// It must ask the roster before it publishes this message.
    limit: u64,
    handover: Option<Handover>,
    /// The way to the subscribers that dial.
    outlet: Option<Outlet>,
    waiter: Waiter,
    topic: Topic,
    registrar: Registrar,
}

impl Topic {
    /// Creates the topic.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a name or a setting that is out of range, or [`Error::System`] if it
    /// has a publisher on this host already.
    pub fn publisher(&self) -> Result<Publisher> {
        let (name, shape) = (self.name()?, self.shape.checked()?);
        let open = || -> io::Result<_> {
            let (ring, ring_file) = Ring::create(shape)?;
            let bell_file = memory_file(size_of::<Bell>() as u64)?;
            let queue = Arc::new(Queue {
                ring,
                bell: Mapped::new(&bell_file)?,
            });
            let roster = Arc::new(Roster::new(Arc::clone(&queue)));
            Ok(Publisher {
                registrar: Registrar::start(name, Arc::clone(&roster), [ring_file, bell_file])?,
                queue,
                roster,
                pool: Pool::new(shape),
                head: 0,
                limit: if shape.slow == Slow::Wait {
                    0
                } else {
                    u64::MAX
                },
                handover: None,
                outlet: None,
                waiter: Waiter::new(&self.config),
                topic: self.clone(),
            })
        };
        open().map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => Error::System(
                format!("topic {name:?} has a publisher on this host; end it, or use another name")
                    .into(),
            ),
            _ => Error::os(&format!("creating topic {name:?}"), error),
        })
    }
}

impl Publisher {
    /// Lends a buffer of `len` bytes, which starts on a cache line. It may hold an earlier message.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] past the topic's `max_len`. Under [`Slow::Wait`], [`Error::TimedOut`].
    #[inline(always)]
    pub fn loan(&mut self, len: usize) -> Result<Loan<'_>> {
        self.registrar.enrolment.check()?;
        if self.head >= self.limit {
            self.await_room()?;
        }
        let buffer = self.pool.next(self.head, &self.roster);
        let bytes = self.queue.ring.buffer(buffer, len);
        let Some(start) = bytes.and_then(|bytes| NonNull::new(bytes.as_ptr())) else {
            return Err(TOO_LONG);
        };
        Ok(Loan {
            value: NonNull::slice_from_raw_parts(start, len),
            buffer,
            publisher: self,
        })
    }

    /// Lends a buffer as a value of a plain type.
    ///
    /// # Errors
    ///
    /// As [`Publisher::loan`].
    #[inline(always)]
    pub fn loan_as<T: FromBytes + IntoBytes>(&mut self) -> Result<Loan<'_, T>> {
        const { assert!(align_of::<T>() <= LINE, "buffers are aligned to 64 bytes") };
        let Loan {
            publisher,
            buffer,
            value,
        } = self.loan(size_of::<T>())?;
        Ok(Loan {
            publisher,
            buffer,
            value: value.cast(),
        })
    }

    /// Publishes a copy of some bytes, a string or a value of a plain type.
    ///
    /// # Errors
    ///
    /// As [`Publisher::loan`].
    #[inline(always)]
    pub fn publish<T: IntoBytes + Immutable + ?Sized>(&mut self, message: &T) -> Result<()> {
        let mut loan = self.loan(size_of_val(message))?;
        loan.copy_from_slice(message.as_bytes());
        loan.commit();
        Ok(())
    }

    #[inline(always)]
    fn commit(&mut self, buffer: usize, len: usize) {
        if self.registrar.enrolment.is_forked() {
            return;
        }
        let Queue { ring, bell } = &*self.queue;
        ring.write(self.head, buffer, len);
        bell.ring(ring.header(), &mut self.handover);
        self.head += 1;
        self.pool.advance();
        // Subscribers have had the next buffer's lines, which takes a while to undo.
        if let Some(next) = self.pool.peek().and_then(|next| ring.buffer(next, len)) {
            next.prefetch_range(0, len.min(4 * LINE));
            next.skip(len.saturating_sub(1)).prefetch();
        }
        if let Some(outlet) = &self.outlet {
            outlet.forward();
        }
    }

    #[cold]
    fn await_room(&mut self) -> Result<()> {
        let mut waiting = Waiting::default();
        let mut has_room = || {
            self.outlet.iter().for_each(Outlet::serve);
            self.limit = self.roster.limit();
            self.head < self.limit
        };
        while !self.waiter.spin(&mut has_room) {
            if let Some(left) = self.waiter.pause(&mut waiting)? {
                let longest = if self.outlet.is_some() { NAP } else { CHECK };
                let Queue { ring, bell } = &*self.queue;
                bell.await_room(ring.header(), left.min(longest), &mut has_room);
            }
        }
        self.waiter.finish(&waiting);
        Ok(())
    }

    /// Lets subscribers [dial](Topic::dial) this topic, and returns the address that was bound. The
    /// publishers of one process may share an address. The token is as for
    /// [`Endpoint::listen`](crate::Endpoint::listen).
    ///
    /// # Errors
    ///
    /// As [`Config::open`](crate::Config::open) and [`Endpoint::listen`](crate::Endpoint::listen).
    pub fn listen(&mut self, at: impl ToSocketAddrs, token: Option<&str>) -> Result<SocketAddr> {
        self.registrar.enrolment.check()?;
        if self.outlet.is_some() {
            return Err(Error::Invalid("this publisher is listening already"));
        }
        let (ring, queue) = (&self.queue.ring, Arc::clone(&self.queue));
        // The buffers after these are for subscribers that stall, and not worth pinning.
        let usual = ring.offset_of(ring.shape.depth + 2 * ring.shape.batch());
        // SAFETY: the queue keeps the pages, and outlives their entry. A relay only reads them, and only
        // a message that its reader holds, which is not lent meanwhile.
        let buffers = unsafe {
            let entry = Domain::get().add(ring.buffers().take(usual));
            SharedBuffer::new(
                ring.buffers().as_ptr(),
                ring.buffers().len(),
                (entry, queue),
            )
        };
        let roster = Arc::clone(&self.roster);
        let outlet = Outlet::open(&self.topic, roster, buffers, at, token)?;
        Ok(self.outlet.insert(outlet).local_addr())
    }

    /// How many subscribers there are.
    pub fn subscribers(&self) -> usize {
        if self.registrar.enrolment.is_forked() {
            return 0;
        }
        self.outlet.iter().for_each(Outlet::serve);
        self.roster.count()
    }

    /// Waits until there are at least so many subscribers.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], or [`Error::Invalid`] if the topic does not allow so many.
    pub fn wait_for_subscribers(&mut self, count: usize) -> Result<()> {
        if count > self.topic.shape.max_subscribers {
            return Err(Error::Invalid(
                "that is more than the topic's max_subscribers",
            ));
        }
        let mut waiting = Waiting::default();
        while self.subscribers() < count {
            self.waiter.pause(&mut waiting)?;
            std::thread::sleep(10 * NAP);
        }
        Ok(())
    }

    /// Sets how long each call may wait. `None` is for ever, and zero is not at all.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.waiter.timeout = timeout;
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if self.registrar.enrolment.is_forked() {
            return std::mem::forget(self.outlet.take());
        }
        let Queue { ring, bell } = &*self.queue;
        ring.close();
        bell.wake_all(ring.header());
        if let Some(outlet) = self.outlet.take() {
            outlet.close(&self.topic);
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Publisher");
        fields
            .field("topic", &self.topic)
            .field("published", &self.head)
            .finish()
    }
}

/// A buffer to build a message in. Nobody else can write to it. Dropping it publishes nothing.
#[derive(Debug)]
#[must_use = "commit it"]
pub struct Loan<'a, T: ?Sized = [u8]> {
    publisher: &'a mut Publisher,
    buffer: usize,
    value: NonNull<T>,
}

// SAFETY: it is a `&mut Publisher` and a `&mut T` in all but name.
unsafe impl<T: Send + ?Sized> Send for Loan<'_, T> {}

impl<T: ?Sized> Loan<'_, T> {
    /// Publishes the message. It never waits.
    #[inline(always)]
    pub fn commit(self) {
        let len = size_of_val(&*self);
        self.publisher.commit(self.buffer, len);
    }
}

impl Loan<'_> {
    /// Shortens the message, if it turned out not to need all that was lent.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.value = NonNull::slice_from_raw_parts(self.value.cast(), len.min(self.value.len()));
    }
}

impl<T: ?Sized> Deref for Loan<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the bytes are mapped, aligned and valid for a plain type whatever they hold. The seal
        // keeps other processes from writing them, and no reader of this one holds the buffer.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Loan<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and the loan borrows the publisher.
        unsafe { self.value.as_mut() }
    }
}
