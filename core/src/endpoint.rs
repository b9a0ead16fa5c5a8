//! The endpoint: its life, its peers and its figures.

#[cfg(feature = "tokio")]
mod asynchronous;
mod borrowed;
mod completions;
mod deadlines;
mod descriptor;
mod listening;
mod messages;
mod posting;
mod raw;
mod scope;
mod server;
mod waiter;
mod waiting;
mod windows;

use std::mem::ManuallyDrop;
use std::time::Duration;

use tautline_transport::os::Clock;
use tautline_transport::{Address, Caps, Spec, Transport};

#[cfg(feature = "tokio")]
pub use self::asynchronous::AsyncEndpoint;
pub use self::completions::Ticket;
use self::listening::Server;
pub use self::messages::Claim;
pub use self::raw::RawBytes;
pub use self::scope::{Scope, Scoped};
use self::waiter::Waiter;
pub use self::windows::{Key, Target};
use crate::counters::Counters;
use crate::engine::{Engine, OWN, OWN_ROUTE, OpId};
pub use crate::event::{Completion, Event};
use crate::select::Report;
use crate::{Auto, Config, Error, Peer, Result, Stall};

/// How long a drop waits for peers while a panic unwinds.
const LINGER_IN_PANIC: Duration = Duration::from_millis(200);

/// One thread's place on the network. It is [`Send`] but not [`Sync`], and shares no lock with
/// other endpoints.
///
/// Matching, long messages and emulated one-sided operations move only during calls on the
/// endpoint. Dropping it does what [`Endpoint::close`] does.
///
/// It belongs to the process that opened it. A forked child may drop it, and must not use it.
pub struct Endpoint<T: Transport = Auto> {
    engine: ManuallyDrop<Engine<T>>,
    waiter: Waiter,
    server: Option<Server>,
    report: Report,
    scoped: Vec<OpId>,
    process: u32,
    closed: bool,
}

/// What carries the traffic to one peer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The provider's name, or `self` for the endpoint itself.
    pub provider: &'static str,
    /// The kernel's name for the device.
    pub device: String,
    /// How the provider works on this route, where it has a choice; otherwise empty.
    pub mode: &'static str,
    /// What the provider does by itself. The engine emulates the rest.
    pub native: Caps,
    /// The longest message that [`Endpoint::try_send`] takes.
    pub max_try_send: usize,
    /// The longest message that is normally sent before a receive has asked for it.
    pub max_eager: usize,
}

impl Endpoint {
    /// Opens an endpoint with the default [`Config`].
    ///
    /// # Errors
    ///
    /// As [`Config::open`].
    pub fn open() -> Result<Self> {
        Config::new().open()
    }
}

impl<T: Transport> Endpoint<T> {
    pub(crate) fn new(
        link: T,
        addresses: &[Address],
        report: Report,
        config: &Config,
        clock: Clock,
    ) -> Result<Self> {
        Ok(Self {
            waiter: Waiter::new(&link, config, clock)?,
            engine: ManuallyDrop::new(Engine::new(link, addresses, config.unexpected_limit)),
            server: None,
            report,
            scoped: Vec::new(),
            process: std::process::id(),
            closed: false,
        })
    }

    /// An endpoint on a link that is open already, such as a simulated one. `address` must hold the
    /// link's identity and entry. The selection settings of `config` play no part.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn over(link: T, address: Address, config: &Config) -> Result<Self> {
        Self::over_with_clock(link, address, config, Clock::default())
    }

    /// As [`Endpoint::over`], with the time taken from `clock`.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn over_with_clock(
        link: T,
        address: Address,
        config: &Config,
        clock: Clock,
    ) -> Result<Self> {
        Self::new(link, &[address], Report::default(), config, clock)
    }

    /// What others need to reach this endpoint.
    pub fn address(&self) -> Address {
        self.engine.state.peers.own_address()
    }

    /// What selection chose, and why.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The handle for the endpoint at an address, which may be this one. Nothing is connected
    /// until the handle is first used. The same address gives the same handle until that peer is
    /// gone and its messages have been received.
    ///
    /// # Errors
    ///
    /// [`Error::NoRoute`] if the two have no provider in common.
    pub fn peer(&mut self, address: &Address) -> Result<Peer> {
        self.engine.add_peer(address, true)
    }

    /// A peer's address, unless the handle is stale.
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.engine.state.peers.address(peer)
    }

    /// What carries the traffic to a peer. It connects if that has not happened yet.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`] if there is no route any more.
    pub fn route(&mut self, peer: Peer) -> Result<Route> {
        let (max_try_send, max_eager) = self.engine.message_limits(peer)?;
        let link = (peer.id() != OWN).then(|| self.engine.link.route(peer.id()));
        let (provider, device, mode, native) = match link {
            Some(route) => (
                route.spec.name,
                route.device,
                route.mode,
                self.native_caps(route.spec),
            ),
            None => (OWN_ROUTE, "memory".into(), "", Caps::NONE),
        };
        Ok(Route {
            provider,
            device,
            mode,
            native,
            max_try_send,
            max_eager,
        })
    }

    /// Opening a provider may have found less than its spec claims.
    fn native_caps(&self, spec: &Spec) -> Caps {
        let mut candidates = self.report.candidates().iter();
        let found = candidates.find(|candidate| candidate.spec.name == spec.name);
        found.map_or(spec.caps, |found| found.native)
    }

    /// The link's own account of the way to a peer that [`Endpoint::route`] has described.
    #[cfg(feature = "conformance")]
    pub(crate) fn link_route(&self, peer: Peer) -> Option<tautline_transport::Route> {
        (peer.id() != OWN).then(|| self.engine.link.route(peer.id()))
    }

    /// Traffic, retries and fallbacks so far.
    pub fn counters(&self) -> Counters {
        let (mut counters, link) = (self.engine.state.counters, self.engine.link.counters());
        counters.retransmits = link.retransmits;
        counters.rejected = link.rejected + self.server.as_ref().map_or(0, Server::rejected);
        counters.fallbacks += link.fallbacks;
        counters
    }

    /// Waits until every send and one-sided operation for a peer is complete and nothing would be
    /// lost if this process exited.
    ///
    /// # Errors
    ///
    /// The first failure of a [detached](Endpoint::detach) operation with that peer since its last
    /// flush, [`Error::PeerGone`] if the peer went before it had everything, or
    /// [`Error::TimedOut`].
    pub fn flush(&mut self, peer: Peer) -> Result<()> {
        let flushed = self.flush_quietly(peer);
        self.engine.state.take_unreported(Some(peer)).and(flushed)
    }

    fn flush_quietly(&mut self, peer: Peer) -> Result<()> {
        let mut flushed = Ok(false);
        self.block_politely(Some(peer), |engine| {
            flushed = engine.is_flushed(peer);
            !matches!(flushed, Ok(false))
        })?;
        flushed.map(drop)
    }

    /// [`Endpoint::flush`] for every peer.
    ///
    /// # Errors
    ///
    /// The first error among them. The other peers are flushed all the same.
    pub fn flush_all(&mut self) -> Result<()> {
        let peers = &self.engine.state.peers;
        let all: Vec<Peer> = peers
            .connected()
            .iter()
            .map(|id| peers.handle(*id))
            .collect();
        let flush = |endpoint: &mut Self| {
            let results = all.iter().map(|peer| endpoint.flush_quietly(*peer));
            results.fold(Ok(()), Result::and)
        };
        let flushed = match self.waiter.timeout {
            Some(timeout) => self.within(timeout, flush),
            None => flush(self),
        };
        self.engine.state.take_unreported(None).and(flushed)
    }

    /// Flushes a peer and ends the connection. The peer sees this endpoint go. Its messages that
    /// have arrived can still be received, and its address can be added again.
    ///
    /// # Errors
    ///
    /// As [`Endpoint::flush`]. The connection ends either way.
    pub fn disconnect(&mut self, peer: Peer) -> Result<()> {
        let flushed = self.flush(peer);
        self.engine.disconnect(
            peer,
            "this endpoint ended the connection; add its address again",
        );
        flushed
    }

    /// Stops receiving, flushes every peer and closes. A long message that its peer neither
    /// receives nor declines holds this up for the timeout, or else for
    /// [`Config::unreachable_after`].
    ///
    /// # Errors
    ///
    /// As [`Endpoint::flush_all`]: something that was sent may not have arrived.
    pub fn close(mut self) -> Result<()> {
        self.linger()
    }

    fn linger(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.closed, true) || self.process != std::process::id() {
            return Ok(());
        }
        self.server = None;
        // The sender of a message that was just received may be asking whether it arrived.
        self.engine.turn();
        self.engine.begin_closing();
        let limit = match std::thread::panicking() {
            true => LINGER_IN_PANIC,
            false => self.waiter.timeout.unwrap_or(self.waiter.silence),
        };
        match self.within(limit, Self::flush_all) {
            Err(Error::TimedOut(_)) => Err(Error::TimedOut(Stall::Unanswered)),
            result => result,
        }
    }
}

impl<T: Transport> Drop for Endpoint<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The sockets and the devices are the parent's, and closing them would end its
            // connections.
            return std::mem::forget(self.server.take());
        }
        if let Err(error) = self.linger() {
            tracing::warn!("an endpoint was dropped with messages undelivered: {error}");
        }
        // SAFETY: this is the engine's last use.
        unsafe { ManuallyDrop::drop(&mut self.engine) };
    }
}
