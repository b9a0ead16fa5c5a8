//! The narrow interface between the engine and a provider.
//!
//! A [`Transport`] carries frames reliably and in order. Matching, flow control, rendezvous and
//! the emulation of one-sided operations are the engine's, so a provider only moves bytes.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_hw::shared::{Landing, Mapping, Payload};

use crate::{Access, Address, Exposure, Loss, OneSided, Remote, Spec, Started};

/// The engine's number for a peer. Numbers are small and dense, and one is used again only after
/// [`Transport::disconnect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerId(pub u32);

impl PeerId {
    /// The number as an index into a table of peers.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One unit of transfer. The receiver sees `head` and `body` joined as one payload.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// The engine's meaning for the frame. Only [`Frame::STREAM`] concerns a provider.
    pub kind: u8,
    /// A message's tag, or an operation's number.
    pub word: u64,
    /// The first part of the payload.
    pub head: &'a [u8],
    /// The rest of the payload.
    pub body: Payload<'a>,
}

impl Frame<'_> {
    /// The kind of the frames that carry the bulk of a long message. Their `word` is only a hint to
    /// the provider, which may deliver one in several pieces, or through [`Sink::landing`].
    pub const STREAM: u8 = 0;

    /// The hint that the receiver reads memory faster than it reads this processor's cache. Eager
    /// messages get it only from the size of the spec's `min_cold_frame` limit, if there is one.
    pub const PAST_CACHES: u64 = 1;

    /// The least that [`Route::max_frame`] may be, since the engine's own frames must fit.
    pub const MIN_CAPACITY: usize = 128;

    /// The length of the payload.
    #[inline(always)]
    pub fn payload_len(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// Copies the payload to the start of `to`, or as much of it as fits.
    #[inline(always)]
    pub fn copy_to(&self, to: Landing<'_>) {
        if !self.head.is_empty() {
            to.copy_from(self.head.into());
        }
        to.skip(self.head.len()).copy_from(self.body);
    }
}

/// A frame that has arrived, and is still in the link's memory.
#[derive(Clone, Copy, Debug)]
pub struct Received<'a> {
    /// As [`Frame::kind`].
    pub kind: u8,
    /// As [`Frame::word`].
    pub word: u64,
    /// The head and the body, joined.
    pub payload: Payload<'a>,
}

/// The link has no room now. It took nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Busy;

/// What carries the traffic to one peer, and the sizes that suit it.
#[derive(Clone, Debug)]
pub struct Route {
    /// The provider.
    pub spec: &'static Spec,
    /// The kernel's name for the device.
    pub device: String,
    /// How the provider works on this route, where it has a choice; otherwise empty.
    pub mode: &'static str,
    /// The longest payload of a frame that is not a stream frame.
    pub max_frame: usize,
    /// The longest payload of a stream frame.
    pub max_stream_frame: usize,
    /// The longest message worth sending before the receiver has asked for it.
    pub max_eager: usize,
    /// The longest single [`OneSided`] copy.
    pub max_copy: usize,
}

/// Whether the caller of [`Transport::arm`] may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm {
    /// Work is waiting, or the link cannot wake a sleeper.
    Ready,
    /// Sleep until a descriptor is readable, or for the given time at most.
    Sleep(Option<Duration>),
}

impl Arm {
    /// The answer for two links that are waited on together.
    #[must_use]
    pub fn and(self, other: Arm) -> Arm {
        match (self, other) {
            (Arm::Sleep(a), Arm::Sleep(b)) => Arm::Sleep(a.into_iter().chain(b).min()),
            _ => Arm::Ready,
        }
    }
}

/// Counts of what a link did beside carrying frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinkCounters {
    /// Packets sent again.
    pub retransmits: u64,
    /// Connections and packets refused as stray, corrupt, replayed or lacking the secret.
    pub rejected: u64,
    /// Times that a slower way was taken than the one preferred.
    pub fallbacks: u64,
}

/// Where a transport reports what has happened. A sink never calls back into the transport.
pub trait Sink {
    /// Numbers a peer that made contact and showed this endpoint's secret. `None` refuses it.
    ///
    /// The number may be that of a peer to which this transport is already connecting.
    fn admit(&mut self, address: &Address) -> Option<PeerId>;

    /// Delivers the next frame from a peer.
    fn frame(&mut self, from: PeerId, kind: u8, word: u64, payload: Payload<'_>);

    /// Takes some of a peer's next frames at less cost than [`Sink::frame`], and says how many.
    /// They are the first that `frames` gives. The rest must still be delivered.
    #[inline(always)]
    fn run<'a>(
        &mut self,
        _from: PeerId,
        _frames: impl Iterator<Item = Received<'a>> + Clone,
    ) -> usize {
        0
    }

    /// Whether the last frame gave the program all that it was waiting for. A transport may then end
    /// its poll early, which spares the next frame a copy and the reply a cache miss.
    #[inline(always)]
    fn is_sated(&self) -> bool {
        false
    }

    /// Where the next bytes of stream frames from a peer belong, for a transport that can put
    /// them there itself. `None` asks for them through [`Sink::frame`].
    fn landing(&mut self, from: PeerId) -> Option<Landing<'_>>;

    /// Reports that `len` bytes were written at the start of the last [`Sink::landing`].
    fn landed(&mut self, from: PeerId, len: usize);

    /// Ends an operation that was [`Started::Pending`], with any outcome but that and `Busy`.
    fn finished(&mut self, token: u64, outcome: Started);

    /// Reports that a peer is gone, after every frame that came from it. The engine answers with
    /// [`Transport::disconnect`].
    fn lost(&mut self, peer: PeerId, loss: Loss);

    /// Reports that a limit of this process keeps new peers waiting, with the remedy.
    fn starved(&mut self, why: String);
}

/// A link that carries frames to many peers, reliably and in order for each.
///
/// Dropping a transport must stop all access to exposed memory. It is never dropped in a forked
/// child.
///
/// # Safety
///
/// The engine frees buffers on the strength of what a transport reports. An implementation must
/// keep no [`Payload`] or [`Landing`] past the call that lent it, except as
/// [`expose`](Self::expose) and [`one_sided`](Self::one_sided) allow.
pub unsafe trait Transport: Send {
    /// Whether this link can serve the endpoint at `address`. Both ends must give one answer.
    fn reaches(&self, address: &Address) -> bool;

    /// Begins to connect, without waiting. `own` is this endpoint's address, for the other side's
    /// [`Sink::admit`]. It is never called for a peer that this link has admitted.
    ///
    /// # Errors
    ///
    /// When the failure is certain at once. A peer that has exited may have left frames on their
    /// way here, so that is reported later, through [`Sink::lost`].
    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss>;

    /// Forgets a peer and tells it so, if it can still hear. On return no device touches the
    /// memory of an operation with that peer, and none of those operations is reported later.
    fn disconnect(&mut self, peer: PeerId);

    /// Describes the way to a peer, also one whose `connect` failed. The sizes must not change
    /// while it is connected.
    fn route(&self, peer: PeerId) -> Route;

    /// Copies a frame into the link. With `more`, it may wait there for [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// [`Busy`] if there is no room, or if the peer is gone and that is still to be reported.
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy>;

    /// Pushes out the frames that were sent with `more`.
    fn flush(&mut self);

    /// Delivers a bounded amount of what has arrived, and says whether anything moved.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// The peer whose frame is likely to come next, if no other has one waiting. A link that names
    /// one lets a waiting receive take its frame through [`offer`](Self::offer), with no `poll`.
    #[inline(always)]
    fn favourite(&mut self) -> Option<PeerId> {
        None
    }

    /// Shows the [`favourite`](Self::favourite)'s next frame to `take`. If that gives `None`, the
    /// frame stays for [`poll`](Self::poll).
    ///
    /// While no peer has a frame waiting, it may pause and look again, `patience` times.
    #[inline(always)]
    fn offer<R>(
        &mut self,
        _from: PeerId,
        _patience: u32,
        _take: impl Fn(Received<'_>) -> Option<R>,
    ) -> Option<R> {
        None
    }

    /// Does the slow work: accepting, noticing exits, timers. It is called every few milliseconds
    /// while the endpoint polls, and after each sleep. `now` comes from [`now`](Self::now).
    fn tick(&mut self, now: Duration, sink: &mut impl Sink);

    /// Descriptors, fixed for the link's life, of which one is readable when there is work after
    /// [`arm`](Self::arm).
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Prepares for a sleep that ends on an arrival, a loss, or room for a frame that met [`Busy`].
    fn arm(&mut self) -> Arm;

    /// Follows every [`arm`](Self::arm), when the sleep is over or did not happen.
    fn disarm(&mut self) {}

    /// Whether frames accepted for a peer cannot leave without more polling.
    #[inline(always)]
    fn has_backlog(&self, _peer: PeerId) -> bool {
        false
    }

    /// Whether every frame accepted for a peer would still arrive if this process exited now.
    fn is_settled(&mut self, peer: PeerId) -> bool;

    /// Counts of retransmissions and refusals.
    fn counters(&self) -> LinkCounters;

    /// A cheap monotonic clock that advances every few milliseconds. Simulations replace it.
    #[inline]
    fn now(&self) -> Duration {
        crate::os::coarse_now()
    }

    /// Supplies zeroed memory that peers can reach fast, if this link has a special kind.
    fn allocate(&mut self, _len: usize) -> Option<io::Result<Mapping>> {
        None
    }

    /// Announces library memory, so that a device can register it once for all its uses.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped until [`release`](Self::release) or the transport's drop.
    unsafe fn register(&mut self, _memory: Landing<'_>) {}

    /// Ends what [`allocate`](Self::allocate) and [`register`](Self::register) began.
    fn release(&mut self, _memory: Landing<'_>) {}

    /// Opens memory to one peer's [`one_sided`](Self::one_sided) operations. `None` leaves the
    /// engine to use frames.
    ///
    /// # Safety
    ///
    /// The memory must stay valid for `access` until [`conceal`](Self::conceal) or the
    /// transport's drop.
    unsafe fn expose(
        &mut self,
        _to: PeerId,
        _memory: Landing<'_>,
        _access: Access,
    ) -> Option<Exposure> {
        None
    }

    /// Closes exposed memory, possibly after the peer's `disconnect`. On return no peer can write
    /// to it, unless it came from [`allocate`](Self::allocate), and a peer that reads it learns of
    /// the refusal and stays connected.
    fn conceal(&mut self, _to: PeerId, _exposure: Exposure) {}

    /// Starts an operation `offset` bytes into memory that a peer exposed.
    ///
    /// # Safety
    ///
    /// If the answer is [`Started::Pending`], the operation's memory must stay valid until
    /// [`Sink::finished`] reports `token`, the peer's `disconnect`, or the transport's drop.
    unsafe fn one_sided(
        &mut self,
        _peer: PeerId,
        _remote: Remote,
        _offset: u64,
        _operation: OneSided<'_>,
        _token: u64,
    ) -> Started {
        Started::Unsupported
    }
}
