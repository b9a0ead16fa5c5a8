//! Receiving a topic's messages, and reading them where they lie.

use std::marker::PhantomData;
use std::net::ToSocketAddrs;
use std::ops::Deref;
use std::time::Duration;

use tautline_hw::shared::{DestBuf, SourceBuf};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::local::Local;
use super::reader::Taken;
use super::remote::Remote;
use super::settings::Topic;
use crate::{Error, Result};

/// Marks a subscriber whose samples are read by copying parts of them, whatever the publisher does.
#[derive(Debug)]
pub enum Untrusted {}

/// Marks a subscriber whose samples are plain references; see [`Subscriber::trust`].
#[derive(Debug)]
pub enum Trusted {}

#[derive(Debug)]
enum Source {
    Local(Local),
    Remote(Box<Remote>),
}

/// One reader of a [`Topic`]. Dropping it leaves the topic. In a forked child its calls fail.
#[derive(Debug)]
pub struct Subscriber<Trust = Untrusted> {
    source: Source,
    /// The sequence number after the last sample's.
    expected: u64,
    trust: PhantomData<Trust>,
}

impl Topic {
    /// Subscribes on this host. It waits for a publisher until the timeout, or for 30 seconds if there
    /// is none. After the publisher restarts, subscribe again.
    ///
    /// # Errors
    ///
    /// [`Error::Dial`] if there is no publisher or the topic is full.
    pub fn subscriber(&self) -> Result<Subscriber> {
        let (local, first) = Local::join(self.name()?, &self.config)?;
        Ok(Subscriber::new(Source::Local(local), first))
    }

    /// Subscribes to a publisher that [listens](super::Publisher::listen), over the best provider that
    /// the two have in common. If that is `shm`, it is the same as [`Topic::subscriber`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::dial`](crate::Endpoint::dial). [`Error::Dial`] also if the topic is not offered
    /// there, or is full.
    pub fn dial(&self, server: impl ToSocketAddrs, token: Option<&str>) -> Result<Subscriber> {
        match Remote::join(self.name()?, &self.config, server, token)? {
            Some((remote, first)) => Ok(Subscriber::new(Source::Remote(Box::new(remote)), first)),
            None => self.subscriber(),
        }
    }
}

impl Subscriber {
    /// Makes samples dereference to `[u8]`, and [to plain types](Sample::view).
    ///
    /// # Safety
    ///
    /// No other process may write to a message that this subscriber holds. A publisher that is slow,
    /// stopped or killed never does, and neither can another subscriber. Only one with a stray write
    /// of its own could, or an `shm` peer of this process if the subscriber has dialled.
    pub unsafe fn trust(self) -> Subscriber<Trusted> {
        Subscriber::new(self.source, self.expected)
    }
}

impl<Trust> Subscriber<Trust> {
    fn new(source: Source, expected: u64) -> Self {
        Self {
            source,
            expected,
            trust: PhantomData,
        }
    }

    /// Waits for the next message.
    ///
    /// # Errors
    ///
    /// [`Error::Ended`] after the last one, or [`Error::TimedOut`], which loses nothing.
    #[inline(always)]
    pub fn recv(&mut self) -> Result<Sample<'_, Trust>> {
        let taken = match &mut self.source {
            Source::Local(local) => local.take(),
            Source::Remote(remote) => remote.take(),
        }?;
        Ok(self.sample(taken))
    }

    /// The next message, if it has come.
    ///
    /// # Errors
    ///
    /// [`Error::Ended`] after the last one.
    #[inline(always)]
    pub fn try_recv(&mut self) -> Result<Option<Sample<'_, Trust>>> {
        let taken = match &mut self.source {
            Source::Local(local) => local.try_take(),
            Source::Remote(remote) => remote.try_take().map_err(Error::Ended),
        };
        Ok(taken?.map(|taken| self.sample(taken)))
    }

    #[inline(always)]
    fn sample(&mut self, taken: Taken) -> Sample<'_, Trust> {
        let missed = taken.sequence - std::mem::replace(&mut self.expected, taken.sequence + 1);
        Sample {
            subscriber: self,
            taken,
            missed,
        }
    }

    /// Sets how long [`Subscriber::recv`] may wait. `None` is for ever.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        match &mut self.source {
            Source::Local(local) => local.waiter.timeout = timeout,
            Source::Remote(remote) => remote.endpoint.set_timeout(timeout),
        }
    }
}

/// A message, where it lies. It stays as it is until this is dropped, however far the publisher gets.
#[derive(Debug)]
pub struct Sample<'a, Trust = Untrusted> {
    subscriber: &'a mut Subscriber<Trust>,
    taken: Taken,
    missed: u64,
}

impl<Trust> Sample<'_, Trust> {
    #[inline(always)]
    fn bytes(&self) -> SourceBuf<'_> {
        let all = match &self.subscriber.source {
            Source::Local(local) => local.reader.queue.ring.buffers(),
            Source::Remote(remote) => remote.buffer.view(),
        };
        all.as_source().skip(self.taken.offset).take(self.taken.len)
    }

    /// How many messages the publisher had published before this one.
    #[inline]
    pub fn sequence(&self) -> u64 {
        self.taken.sequence
    }

    /// How many messages this subscriber lost just before this one, for being slow.
    #[inline]
    pub fn missed(&self) -> u64 {
        self.missed
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.taken.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.taken.len == 0
    }

    /// Copies bytes from `offset` on, as many as there are and fit, and says how many.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> usize {
        DestBuf::from(into).copy_from(self.bytes().skip(offset))
    }
}

impl Sample<'_> {
    /// The value of a plain type at `offset`, unless the message ends before it does.
    #[inline(always)]
    pub fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> Option<T> {
        let (value, _) = self.bytes().range(offset, size_of::<T>())?.read()?;
        Some(value)
    }

    /// A copy of all the bytes.
    #[must_use]
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.bytes().append_to(&mut bytes);
        bytes
    }
}

impl Sample<'_, Trusted> {
    /// The message as a value or a slice of a plain type, unless its length does not suit that.
    #[inline(always)]
    pub fn view<T: FromBytes + KnownLayout + Immutable + ?Sized>(&self) -> Option<&T> {
        T::ref_from_bytes(self).ok()
    }
}

impl Deref for Sample<'_, Trusted> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        let bytes = self.bytes();
        // SAFETY: the subscriber keeps them mapped, and lets no message in while it is borrowed. Whoever
        // called `trust` vouches for other processes.
        unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) }
    }
}

impl<Trust> Drop for Sample<'_, Trust> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Source::Local(local) = &mut self.subscriber.source {
            local.release();
        }
    }
}
