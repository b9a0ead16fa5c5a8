//! The narrow interface between the engine and a provider.

use std::time::Duration;

use crate::connection::Hello;
use crate::os::Socket;
use crate::{
    Address, Bulk, Busy, Frame, LinkCounters, Loss, Memory, PeerId, Rma, Route, Sink, Wait,
};

/// A link that carries frames to many peers, reliably and in order for each.
///
/// Matching, flow control, rendezvous and the emulation of one-sided operations are the engine's,
/// so a provider only moves bytes. [`driver!`](crate::driver!) supplies each supertrait whose
/// capability the spec does not claim. Calls never overlap, but may come from the progress thread. A
/// transport is never used or dropped in a forked child.
pub trait Transport: Wait + Memory + Rma + Bulk + Send + 'static {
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

    /// Forgets a peer and tells it so, if it can still hear.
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

    /// Delivers a bounded amount of what has arrived, and says whether anything moved.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Whether every frame accepted for a peer would still arrive if this process exited now.
    fn is_flushed(&mut self, peer: PeerId) -> bool;

    /// A shorter [`poll`](Self::poll), for a link whose frames lie in memory: it looks only at the
    /// peer that was heard last, `spins` more times if need be, while no other has anything
    /// waiting. False if it could not have waited.
    #[inline(always)]
    fn poll_hot(&mut self, _spins: u32, _sink: &mut impl Sink) -> bool {
        false
    }

    /// Pushes out the frames that were sent with `more`.
    fn flush(&mut self) {}

    /// Does the slow work: accepting, noticing exits, timers. It is called every few milliseconds
    /// while the endpoint polls, and after each sleep.
    fn tick(&mut self, _now: Duration, _sink: &mut impl Sink) {}

    /// Whether frames accepted for a peer cannot leave without more polling.
    #[inline(always)]
    fn has_backlog(&self, _peer: PeerId) -> bool {
        false
    }

    /// The port that a link of stream sockets listens on, at each of its device's
    /// [addresses](crate::Device::offered_addresses). Such a link must be able to hold several
    /// connections to one endpoint, each under a number of its own.
    fn listening_port(&self) -> Option<u16> {
        None
    }

    /// Takes a caller that came to the port of `Endpoint::listen`, and has sent
    /// `request`. It gives the socket back if it has no use for it.
    fn adopt(&mut self, socket: Socket, _request: &Hello) -> Option<Socket> {
        Some(socket)
    }

    /// Whether the peer's host has yet to acknowledge what was sent. It is asked only after a silence, and
    /// should be false if the peer is merely not reading.
    fn is_stuck(&mut self, peer: PeerId) -> bool {
        !self.is_flushed(peer)
    }

    /// Counts of retransmissions and refusals.
    fn counters(&self) -> LinkCounters {
        LinkCounters::default()
    }
}
