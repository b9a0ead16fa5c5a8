//! The interface for links that lose or reorder packets.
//!
//! The engine wraps a [`Datagram`] in its reliability layer, which makes a
//! [`Transport`](crate::Transport) of it. Connections, secrets, ordering, retransmission and
//! congestion control are all that layer's.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_hw::shared::{Landing, Payload};

use crate::{
    Access, Address, Arm, Busy, Caps, Exposure, Link, Loss, OneSided, OpenError, PeerId, Remote,
    Route, Setup, Started,
};

/// The length of a packet's header, which includes the engine's kind and tag.
pub const HEADER: usize = 20;

/// The start of every packet. It means nothing to a provider.
pub type Header = [u8; HEADER];

/// The longest body that every link must carry.
pub const MIN_BODY: usize = 128;

/// Where a datagram link reports what has happened. `P` is its [`Datagram::Path`].
pub trait Arrivals<P> {
    /// Delivers a packet, whose `body` has exactly the length that was sent.
    ///
    /// `origin` gives the way back, if that can be had without taking a resource. It is called
    /// only to turn a stranger away, and its result is dropped without [`Datagram::forget`].
    fn packet(&mut self, header: &Header, body: Payload<'_>, origin: impl FnOnce() -> Option<P>);

    /// Reports that nobody is at the end of a path, after the packets that came from there.
    ///
    /// A report from the network must come with the `header` of the packet that it quotes, since
    /// it may be stale or forged. A report without one is believed.
    fn bounced(&mut self, path: &P, header: Option<&Header>, loss: Loss);

    /// Counts a packet that the link dropped as corrupt or malformed.
    fn rejected(&mut self);

    /// Ends a one-sided operation, as [`Sink::finished`](crate::Sink::finished) does.
    fn finished(&mut self, token: u64, outcome: Started);
}

/// A link that carries single packets to many peers, in any order and perhaps not at all.
///
/// While the application is away from its endpoint, a second thread polls and sends for it. Calls
/// never overlap.
///
/// # Safety
///
/// As for [`Transport`](crate::Transport): an implementation must keep no [`Payload`] or
/// [`Landing`] past the call that lent it, except as [`expose`](Self::expose) and
/// [`one_sided`](Self::one_sided) allow, and dropping it must stop all access to that memory.
pub unsafe trait Datagram: Send + Sized + 'static {
    /// The `[link]` table of the spec. A `reliable` link repeats by itself whatever its device
    /// could not deliver, and is spared copies, retransmission and congestion control. A `checked`
    /// one is spared the checksum.
    const LINK: Link;

    /// What it takes to send to one peer. Equal paths lead to the same place.
    type Path: PartialEq + Send;

    /// Attaches to the device.
    ///
    /// # Errors
    ///
    /// When the device, a library, a privilege or a resource is missing.
    fn open(setup: &Setup) -> Result<Self, OpenError>;

    /// This link's entry in the endpoint's address; see [`Address::MAX_LOCATOR`].
    fn locator(&self) -> Vec<u8>;

    /// The capabilities that the spec claims but this device or library turns out to lack.
    fn lacks(&self) -> Option<Caps> {
        None
    }

    /// Whether this link can serve the endpoint at `address`. Both ends must give one answer.
    fn reaches(&self, address: &Address) -> bool;

    /// Finds the way to an endpoint, without waiting. There may be several paths to one at a time.
    ///
    /// # Errors
    ///
    /// If the address is malformed, nothing leads there, or a resource has run out.
    fn resolve(&mut self, address: &Address) -> Result<Self::Path, Loss>;

    /// Gives up a path. Packets already sent should still leave. On return no device touches the
    /// memory of a one-sided operation on it, and none of those is reported later.
    fn forget(&mut self, _path: Self::Path) {}

    /// Describes a path. `max_frame` is the longest body of a packet, at least [`MIN_BODY`] and no
    /// more than the peer can receive. A longer stream frame is cut into packets, so
    /// `max_stream_frame` is how much to send in one batch.
    fn route(&self, path: &Self::Path) -> Route;

    /// Copies a packet into the link, where it may wait for [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// [`Busy`] if there is no room until the next [`poll`](Self::poll).
    fn send(&mut self, to: &Self::Path, header: &Header, body: Payload<'_>) -> Result<(), Busy>;

    /// Pushes out what was sent.
    fn flush(&mut self);

    /// Delivers a bounded amount of what has arrived, and says whether anything moved.
    fn poll(&mut self, arrivals: &mut impl Arrivals<Self::Path>) -> bool;

    /// Does the slow work, every few milliseconds.
    fn tick(&mut self, _now: Duration, _arrivals: &mut impl Arrivals<Self::Path>) {}

    /// Brings a path in use up to date, a few times a second. Returns the longest body that now
    /// crosses it whole, if that is known. Longer ones, up to `max_frame`, must still get through.
    fn refresh(&mut self, _path: &mut Self::Path) -> Option<usize> {
        None
    }

    /// Descriptors, fixed for the link's life, of which one is readable when there is work after
    /// [`arm`](Self::arm).
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>>;

    /// Prepares for a sleep that ends on an arrival. Polls and sends may come before the `disarm`.
    fn arm(&mut self) -> Arm;

    /// Follows every [`arm`](Self::arm), when the sleep is over or did not happen.
    fn disarm(&mut self) {}

    /// A monotonic clock, fine enough to time a round trip. Simulations replace it.
    #[inline]
    fn now(&self) -> Duration {
        crate::os::fine_now()
    }

    /// See [`Transport::register`](crate::Transport::register).
    ///
    /// # Safety
    ///
    /// The memory must stay mapped until [`release`](Self::release) or the link's drop.
    unsafe fn register(&mut self, _memory: Landing<'_>) {}

    /// Ends what [`register`](Self::register) began.
    fn release(&mut self, _memory: Landing<'_>) {}

    /// See [`Transport::expose`](crate::Transport::expose).
    ///
    /// # Safety
    ///
    /// The memory must stay valid for `access` until [`conceal`](Self::conceal) or the link's drop.
    unsafe fn expose(
        &mut self,
        _to: PeerId,
        _memory: Landing<'_>,
        _access: Access,
    ) -> Option<Exposure> {
        None
    }

    /// See [`Transport::conceal`](crate::Transport::conceal).
    fn conceal(&mut self, _to: PeerId, _exposure: Exposure) {}

    /// See [`Transport::one_sided`](crate::Transport::one_sided). It is called only once the peer
    /// has resolved a path back.
    ///
    /// # Safety
    ///
    /// If the answer is [`Started::Pending`], the operation's memory must stay valid until
    /// [`Arrivals::finished`] reports `token`, the path is forgotten, or the link is dropped.
    unsafe fn one_sided(
        &mut self,
        _path: &Self::Path,
        _remote: Remote,
        _offset: u64,
        _operation: OneSided<'_>,
        _token: u64,
    ) -> Started {
        Started::Unsupported
    }
}
