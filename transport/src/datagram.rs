//! The interface for links that lose or reorder packets.
//!
//! The engine wraps a [`Datagram`] in its reliability layer, which makes a
//! [`Transport`](crate::Transport) of it. Connections, secrets, ordering, retransmission and
//! congestion control are all that layer's.

use std::time::Duration;

use tautline_hw::shared::SourceBuf;

use crate::{Address, Bulk, Busy, Driver, Link, Loss, Memory, Rma, Route, Started, Wait};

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
    fn packet(&mut self, header: &Header, body: SourceBuf<'_>, origin: impl FnOnce() -> Option<P>);

    /// Reports that nobody is at the end of a path, after the packets that came from there.
    ///
    /// A report from the network must come with the `header` of the packet that it quotes, since
    /// it may be stale or forged. A report without one is believed. A late hello can revive a
    /// connection that was not open yet, so each later packet that fails must be reported too.
    fn bounced(&mut self, path: &P, header: Option<&Header>, loss: Loss);

    /// Counts a packet that the link dropped as corrupt or malformed.
    fn rejected(&mut self);

    /// Ends a one-sided operation, as [`Sink::finished`](crate::Sink::finished) does.
    fn finished(&mut self, token: u64, outcome: Started);
}

/// A link that carries single packets to many peers, in any order and perhaps not at all.
///
/// Calls never overlap, but may come from the progress thread. [`driver!`](crate::driver!) supplies
/// each supertrait but [`Driver`] whose capability the spec does not claim.
pub trait Datagram:
    Driver + Wait + Memory + Rma<<Self as Datagram>::Path> + Bulk + Send + 'static
{
    /// The `[link]` table of the spec. A `reliable` link repeats by itself whatever its device
    /// could not deliver, and is spared copies, retransmission and congestion control. A `checked`
    /// one is spared the checksum.
    const LINK: Link;

    /// What it takes to send to one peer. Equal paths lead to the same place.
    type Path: PartialEq + Send;

    /// Whether this link can serve the endpoint at `address`. Both ends must give one answer.
    fn reaches(&self, address: &Address) -> bool;

    /// Finds the way to an endpoint, without waiting. There may be several paths to one at a time.
    ///
    /// # Errors
    ///
    /// If the address is malformed, nothing leads there, or a resource has run out.
    fn resolve(&mut self, address: &Address) -> Result<Self::Path, Loss>;

    /// Gives up a path. Packets already sent should still leave.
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
    fn send(&mut self, to: &Self::Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy>;

    /// Pushes out what was sent.
    fn flush(&mut self) {}

    /// Delivers a bounded amount of what has arrived, and says whether anything moved.
    fn poll(&mut self, arrivals: &mut impl Arrivals<Self::Path>) -> bool;

    /// Does the slow work, every few milliseconds.
    fn tick(&mut self, _now: Duration, _arrivals: &mut impl Arrivals<Self::Path>) {}

    /// Brings a path in use up to date, a few times a second. Returns the longest body that now
    /// crosses it whole, if that is known. Longer ones, up to `max_frame`, must still get through.
    fn refresh(&mut self, _path: &mut Self::Path) -> Option<usize> {
        None
    }
}
