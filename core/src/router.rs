//! Several links under one engine: shared memory nearby, and a network or two beyond.

mod paths;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_hw::shared::DestBuf;
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Caps, Frame, LinkCounters, Loss, LossKind, Memory, Mr,
    OneSided, PeerId, Plan, Registry, RemoteKey, Rma, Route, Sink, Started, Transport, Wait,
};

use self::paths::{NEAR, Routed, Sides};
use crate::Builtin;

/// A link that polls by system call sits out one more round for each so many empty polls,
const EMPTY_POLLS_PER_REST: u32 = 16;
/// up to this many rounds, while another link has peers to serve.
const MAX_REST: u32 = 512;

/// Waiting for the near link's hot peer counts as this many rounds.
const ROUNDS_PER_WAIT: u32 = 8;

#[derive(Debug)]
struct Far<R> {
    link: R,
    /// Whether a poll costs a system call. It is known once there is a peer.
    costly: bool,
    empty_polls: u32,
    rest: u32,
}

/// The link of an endpoint whose providers were chosen at run time.
#[derive(Debug)]
pub struct Auto<R: Registry = Builtin> {
    near: Option<R::Local>,
    /// The network provider, then the one for peers that lack it. Their sides are 1 and 2.
    far: Vec<Far<R>>,
    sides: Sides,
    fallbacks: u64,
}

/// Runs `$body` on the link that serves a peer, or gives `$otherwise`.
macro_rules! serving {
    ($auto:ident, $peer:expr, $link:ident => $body:expr, $otherwise:expr) => {
        serving!($auto.near.as_mut(), $auto.far.get_mut, $auto.sides.of($peer), $link => $body, $otherwise)
    };
    (&$auto:ident, $peer:expr, $link:ident => $body:expr, $otherwise:expr) => {
        serving!($auto.near.as_ref(), $auto.far.get, $auto.sides.of($peer), $link => $body, $otherwise)
    };
    ($near:expr, $auto:ident.far.$get:ident, $side:expr, $link:ident => $body:expr, $otherwise:expr) => {
        match ($side, $near) {
            (NEAR, Some($link)) => $body,
            (side, _) => match $auto.far.$get(usize::from(side).wrapping_sub(1)) {
                Some(Far { link: $link, .. }) => $body,
                None => $otherwise,
            },
        }
    };
}

/// Runs `$body` on every link.
macro_rules! every {
    ($near:expr, $far:expr, $link:ident => $body:expr) => {{
        if let Some($link) = $near {
            $body;
        }
        for Far { link: $link, .. } in $far {
            $body;
        }
    }};
}

impl<R: Registry> Auto<R> {
    pub(crate) fn new(links: Vec<R>) -> Self {
        let mut auto = Self {
            near: None,
            far: Vec::new(),
            sides: Sides::default(),
            fallbacks: 0,
        };
        for link in links {
            match link.into_local() {
                Ok(local) => auto.near = Some(local),
                Err(link) => auto.far.push(Far {
                    link,
                    costly: true,
                    empty_polls: 0,
                    rest: 0,
                }),
            }
        }
        auto
    }

    /// Both ends try their links in the same order, so they agree.
    fn side_for(&self, address: &Address) -> Option<u8> {
        if self.near.as_ref().is_some_and(|near| near.reaches(address)) {
            return Some(NEAR);
        }
        (1..)
            .zip(&self.far)
            .find_map(|(side, far)| far.link.reaches(address).then_some(side))
    }

    #[cold]
    fn greet_new(&mut self) {
        while let Some(peer) = self.sides.new.pop() {
            let side = usize::from(self.sides.of(peer));
            let Some(far) = self.far.get_mut(side - 1) else {
                continue;
            };
            let spec = far.link.route(peer).spec;
            (far.costly, far.empty_polls, far.rest) =
                (!spec.caps.contains(Caps::KERNEL_BYPASS), 0, 0);
            if side > 1 {
                self.fallbacks += 1;
                if self.fallbacks == 1 {
                    tracing::warn!(
                        "a peer lacks this endpoint's network provider, so {} serves it",
                        spec.name
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn poll_far(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for (side, far) in (1..).zip(&mut self.far) {
            if far.rest > 0 {
                far.rest -= 1;
                continue;
            }
            let (own, all) = (
                self.sides.peers[usize::from(side)],
                self.sides.peers.iter().sum(),
            );
            if own == 0 {
                far.rest = u32::MAX;
            } else if far.link.poll(&mut Routed {
                sink,
                sides: &mut self.sides,
                side,
            }) {
                (moved, far.empty_polls) = (true, 0);
            } else if far.costly && own < all {
                far.empty_polls = far.empty_polls.saturating_add(1);
                far.rest = (far.empty_polls / EMPTY_POLLS_PER_REST).min(MAX_REST);
            }
        }
        moved
    }

    #[inline(never)]
    fn send_far(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let far = self
            .far
            .get_mut(usize::from(self.sides.of(to)).wrapping_sub(1))
            .ok_or(Busy)?;
        // An answer is likely.
        (far.empty_polls, far.rest) = (0, 0);
        far.link.try_send(to, frame, more)
    }
}

impl<R: Registry> Transport for Auto<R> {
    fn reaches(&self, address: &Address) -> bool {
        self.side_for(address).is_some()
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        let unreachable = || Loss::new(LossKind::Unreachable, "no provider in common");
        let side = self.side_for(address).ok_or_else(unreachable)?;
        self.sides.assign(peer, side);
        let result = serving!(self, peer, link => link.connect(peer, address, own), Ok(()));
        self.greet_new();
        result
    }

    fn disconnect(&mut self, peer: PeerId) {
        if self.sides.release(peer) {
            serving!(self, peer, link => link.disconnect(peer), ());
        }
    }

    fn route(&self, peer: PeerId) -> Route {
        serving!(&self, peer, link => link.route(peer), unreachable!("only connected peers have routes"))
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        match &mut self.near {
            Some(near) if self.sides.of(to) == NEAR => near.try_send(to, frame, more),
            _ => self.send_far(to, frame, more),
        }
    }

    fn flush(&mut self) {
        every!(&mut self.near, &mut self.far, link => link.flush());
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (sides, side) = (&mut self.sides, NEAR);
        let moved = self
            .near
            .as_mut()
            .is_some_and(|near| near.poll(&mut Routed { sink, sides, side }));
        self.poll_far(sink) | moved
    }

    /// A frame from a peer that is connected admits nobody, so the sink needs no wrapper.
    #[inline(always)]
    fn poll_hot(&mut self, spins: u32, sink: &mut impl Sink) {
        for far in &mut self.far {
            let Some(rest) = far.rest.checked_sub(ROUNDS_PER_WAIT) else {
                return;
            };
            far.rest = rest;
        }
        if let Some(near) = &mut self.near {
            near.poll_hot(spins, sink);
        }
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        let sides = &mut self.sides;
        if let Some(near) = &mut self.near {
            near.tick(
                now,
                &mut Routed {
                    sink,
                    sides,
                    side: NEAR,
                },
            );
        }
        for (side, far) in (1..).zip(&mut self.far) {
            let mut sink = Routed { sink, sides, side };
            far.link.tick(now, &mut sink);
            if far.link.poll(&mut sink) {
                (far.empty_polls, far.rest) = (0, 0);
            }
        }
        self.greet_new();
    }

    #[inline(always)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        serving!(&self, peer, link => link.has_backlog(peer), false)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        serving!(self, peer, link => link.is_flushed(peer), true)
    }

    fn counters(&self) -> LinkCounters {
        let fallbacks = self.fallbacks;
        let mut total = LinkCounters {
            fallbacks,
            ..LinkCounters::default()
        };
        every!(&self.near, &self.far, link => {
            let counters = link.counters();
            total.retransmits += counters.retransmits;
            total.rejected += counters.rejected;
            total.fallbacks += counters.fallbacks;
        });
        total
    }
}

impl<R: Registry> Bulk for Auto<R> {
    fn plan(
        &mut self,
        from: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        serving!(self, from, link => link.plan(from, source, into, len), Plan::default())
    }
}

// SAFETY: a registration goes back to the link that made it, which keeps the trait's promises.
unsafe impl<R: Registry> Memory for Auto<R> {
    unsafe fn register_mr(
        &mut self,
        to: PeerId,
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        let mr = unsafe { serving!(self, to, link => link.register_mr(to, memory, access), None) }?;
        Some(Mr {
            link: self.sides.of(to),
            ..mr
        })
    }

    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        let mr = unsafe { serving!(self, to, link => link.register_source(to, memory), None) }?;
        Some(Mr {
            link: self.sides.of(to),
            ..mr
        })
    }

    fn share(&mut self, to: PeerId, mr: &Mr) -> bool {
        self.sides.of(to) == mr.link && serving!(self, to, link => link.share(to, mr), false)
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        serving!(self.near.as_mut(), self.far.get_mut, mr.link, link => link.deregister_mr(mr, is_idle), ());
    }
}

/// Keeps the far links' code out of the near link's path.
#[inline(never)]
fn apart<R>(work: impl FnOnce() -> R) -> R {
    work()
}

// SAFETY: each peer's calls go to the one link that serves it, which keeps the trait's promises.
unsafe impl<R: Registry> Rma for Auto<R> {
    #[inline(always)]
    unsafe fn one_sided(
        &mut self,
        to: &PeerId,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        // SAFETY: passed on from the caller.
        unsafe {
            match &mut self.near {
                Some(near) if self.sides.of(*to) == NEAR => {
                    near.one_sided(to, remote, offset, operation, token)
                }
                _ => apart(
                    move || serving!(self, *to, link => link.one_sided(to, remote, offset, operation, token), Started::Refused),
                ),
            }
        }
    }
}

impl<R: Registry> Wait for Auto<R> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        let mut fds = Vec::new();
        every!(&self.near, &self.far, link => fds.extend(link.wait_fds()));
        fds
    }

    fn arm(&mut self) -> Arm {
        let mut arm = Arm::Sleep(None);
        every!(&mut self.near, &mut self.far, link => arm = arm.and(link.arm()));
        arm
    }

    fn disarm(&mut self) {
        every!(&mut self.near, &mut self.far, link => link.disarm());
    }
}
