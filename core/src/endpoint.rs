//! The endpoint: its life, its peers and its figures.

#[cfg(feature = "tokio")]
mod asynchronous;
mod background;
mod borrowed;
mod closing;
mod completions;
mod deadlines;
mod descriptor;
#[cfg(feature = "cuda")]
mod gpu;
mod inquiry;
mod listening;
mod messages;
mod posting;
mod publishing;
mod raw;
mod scope;
mod server;
mod waiter;
mod waiting;
mod windows;
mod worker;

use crate::status::Publisher;
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use tautline_transport::gate::Entered;
use tautline_transport::os::{Clock, Poller, Timer};
use tautline_transport::{Address, Caps, Spec, Transport};

#[cfg(feature = "tokio")]
pub use self::asynchronous::AsyncEndpoint;
#[cfg(feature = "tokio")]
pub(crate) use self::asynchronous::{Dialling, Pacer, Turn};
use self::background::Shared;
pub use self::completions::Ticket;
pub use self::inquiry::Inquiry;
use self::listening::Server;
pub use self::messages::Claim;
pub use self::raw::RawBytes;
pub use self::scope::{Scope, Scoped};
pub(crate) use self::server::DEFAULT_TIMEOUT as DIAL_TIMEOUT;
use self::waiter::Waiter;
pub(crate) use self::waiter::{MAX_SPIN, POLLS_PER_LOOK, SLEEPS_PER_FULL_SPIN};
pub use self::windows::{Key, Target};
use self::worker::Worker;
use crate::counters::Counters;
use crate::engine::{Engine, OWN, OWN_ROUTE, OpId};
pub use crate::event::{Completion, Event};
use crate::progress::{Membership, Presence, Services};
use crate::select::Report;
use crate::{Auto, Config, Error, Peer, Progress, Result};

const PARTLY_SERVED: &str = "some windows are served by their owner";

const FORKED: Error = Error::Invalid(
    "this endpoint belongs to the process that opened it; a forked child must open its own",
);

type Inside<'a, T> = Entered<'a, ManuallyDrop<Worker<T>>>;

/// One thread's place on the network. It is [`Send`] but not [`Sync`], and shares no lock with
/// other endpoints.
///
/// Its traffic also moves between calls, unless [`Progress`] is manual. Dropping it does what
/// [`Endpoint::close`] does.
///
/// It belongs to the process that opened it. In a forked child every call fails, or does nothing if
/// it cannot fail.
pub struct Endpoint<T: Transport = Auto> {
    shared: Arc<Shared<T>>,
    /// `None` once it has closed.
    membership: Option<Membership>,
    poller: Arc<Poller>,
    address: Address,
    report: Report,
    scoped: Vec<OpId>,
    /// Calls through `&self` must not overlap either.
    not_sync: PhantomData<Cell<()>>,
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
    /// What the provider does by itself. The engine emulates the rest. For `rma` and `atomic` that also
    /// depends on the window's memory; see [`Endpoint::window_route`].
    pub native: Caps,
    /// The longest message that [`Endpoint::try_send`] takes.
    pub max_try_send: usize,
    /// The longest message that is normally sent before a receive has asked for it.
    pub max_eager: usize,
    /// How GPU memory travels, and why. Only [`Endpoint::device_route`] fills it in.
    #[cfg(feature = "cuda")]
    pub device_path: Option<crate::cuda::DevicePath>,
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
        let is_auto = config.chosen_progress()? == Progress::Auto && !clock.is_simulated();
        let failed = |error| Error::os("starting background progress", error);
        let timer = is_auto.then(Timer::new).transpose().map_err(failed)?;
        let services = Services::get(is_auto).map_err(failed)?;
        let fallback = report.fallback().map(|choice| choice.spec.name);
        let publisher = Publisher::new(!clock.is_simulated(), fallback);
        let mut worker = Worker {
            presence: Arc::new(Presence::new(timer)),
            waiter: Waiter::new(&link, config, clock, Arc::clone(&services.exit))?,
            engine: Engine::new(link, addresses, config.limits()),
            server: None,
            loan: None,
            unhurried_calls: 0,
            exit_began: None,
            publisher,
        };
        worker.publish_if_due(worker.waiter.clock.coarse());
        let poller = Arc::clone(&worker.waiter.poller);
        let thread = services.thread.as_ref();
        let shared = Arc::new(Shared::new(worker, thread.map(|it| Arc::clone(&it.poller))));
        let membership = Membership::new(Arc::clone(&shared) as _, services);
        let started = shared.start(membership.token);
        let endpoint = Self {
            shared,
            membership: Some(membership),
            poller,
            address: addresses[0],
            report,
            scoped: Vec::new(),
            not_sync: PhantomData,
        };
        started.map(|()| endpoint).map_err(failed)
    }

    /// The way to the worker, for as long as one call.
    #[inline(always)]
    fn enter(&mut self) -> Result<Inside<'_, T>> {
        match self.try_enter() {
            Some(worker) => Ok(worker),
            // `ok_or` would make and drop the error on every call.
            None => Err(FORKED),
        }
    }

    /// As [`Endpoint::enter`], with the operations of the current scope.
    #[inline(always)]
    fn enter_with_scoped(&mut self) -> Result<(Inside<'_, T>, &mut Vec<OpId>)> {
        // SAFETY: as in `try_enter`.
        match unsafe { self.shared.gate.enter() } {
            Some(worker) => Ok((worker, &mut self.scoped)),
            None => Err(FORKED),
        }
    }

    /// As [`Endpoint::enter`], for a call that cannot fail.
    #[inline(always)]
    fn try_enter(&mut self) -> Option<Inside<'_, T>> {
        // SAFETY: the guard borrows the gate's only owner.
        unsafe { self.shared.gate.enter() }
    }

    /// As [`Endpoint::enter`], for reading a figure.
    #[inline(always)]
    fn read<R>(&self, read: impl FnOnce(&Worker<T>) -> R) -> Option<R> {
        // SAFETY: the endpoint is not `Sync`, and no `read` runs the program's code.
        unsafe { self.shared.gate.enter() }.map(|worker| read(&worker))
    }

    /// Moves whatever can move, without waiting. True if anything did.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.try_enter().is_some_and(|mut worker| worker.progress())
    }

    /// Runs `work` with the progress thread kept out.
    #[cfg(feature = "conformance")]
    pub(crate) fn without_progress<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let _inside = self.enter();
        work()
    }

    /// An endpoint on a link that is open already, such as a simulated one. `address` must hold the
    /// link's identity and entry. The selection settings of `config` play no part, and a simulated
    /// `clock` means manual progress.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn over(link: T, address: Address, config: &Config, clock: Clock) -> Result<Self> {
        Self::new(link, &[address], Report::default(), config, clock)
    }

    /// What others need to reach this endpoint.
    pub fn address(&self) -> Address {
        self.address
    }

    /// What selection chose, and why.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The handle for the endpoint at an address, which may be this one. Nothing is connected
    /// until the handle is first used. The same address gives the same handle until that peer is
    /// gone and its messages have been received. Once it has gone, the handle from this call connects
    /// anew.
    ///
    /// # Errors
    ///
    /// [`Error::NoRoute`] if the two have no provider in common.
    pub fn peer(&mut self, address: &Address) -> Result<Peer> {
        let mut worker = self.enter()?;
        if !worker.engine.state.peers.is_connected_to(address) {
            worker.answer_calls();
        }
        worker.engine.add_peer(address, true)
    }

    /// A peer's address, unless the handle is stale.
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.read(|worker| worker.engine.state.peers.address(peer))?
    }

    /// What carries the traffic to a peer. It connects if that has not happened yet.
    ///
    /// # Errors
    ///
    /// [`Error::PeerGone`] if there is no route any more.
    pub fn route(&mut self, peer: Peer) -> Result<Route> {
        let ((max_try_send, max_eager), link) = {
            let engine = &mut self.enter()?.engine;
            let limits = engine.message_limits(peer)?;
            let mut link = (peer.id() != OWN).then(|| engine.link.route(peer.id()));
            if let Some(link) = link
                .as_mut()
                .filter(|link| link.mode.is_empty() && engine.has_served_windows(peer))
            {
                link.mode = PARTLY_SERVED;
            }
            (limits, link)
        };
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
            #[cfg(feature = "cuda")]
            device_path: None,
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
    pub(crate) fn link_route(&mut self, peer: Peer) -> Option<tautline_transport::Route> {
        let mut worker = self.enter().ok().filter(|_| peer.id() != OWN)?;
        worker.engine.connect(peer).ok()?;
        Some(worker.engine.link.route(peer.id()))
    }

    /// Traffic, retries and fallbacks so far.
    pub fn counters(&self) -> Counters {
        let counters = self.read(|worker| {
            let (mut counters, link) =
                (worker.engine.state.counters, worker.engine.link.counters());
            counters.retransmits = link.retransmits;
            counters.rejected = link.rejected + worker.server.as_ref().map_or(0, Server::rejected);
            counters.fallbacks += link.fallbacks;
            counters
        });
        counters.unwrap_or_default()
    }
}
