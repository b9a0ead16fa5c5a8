//! Several links under one engine: shared memory nearby, and the networks beyond.

mod dialling;
mod health;
mod inbox;
mod intake;
mod lane;
mod links;
mod log;
mod multipath;
mod network;
mod one_sided;
mod path;
mod sending;
mod session;
mod sides;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;
mod wire;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use tautline_hw::shared::DestBuf;
use tautline_transport::connection::Hello;
use tautline_transport::os::{Clock, Socket};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Frame, LinkCounters, Loss, Memory, Mr, OneSided, PeerId,
    Plan, Registry, RemoteKey, Rma, Route, Sink, Started, Transport, Wait,
};

pub use self::links::Member;
pub use self::multipath::Multipath;
pub(crate) use self::path::places;
use self::sides::{Routed, Side, Sides};
use crate::Builtin;

/// Waiting for the near link's hot peer counts as this many rounds.
const ROUNDS_PER_WAIT: u32 = 8;

/// The link of an endpoint whose providers were chosen at run time.
#[derive(Debug)]
pub struct Auto<R: Registry = Builtin> {
    near: Option<R::Local>,
    far: Multipath<R>,
    sides: Sides,
    /// Peers on this host that the near link could not connect to.
    fallbacks: u64,
}

/// Runs `$body` on the link that serves a peer.
macro_rules! serving {
    (& $($mut:ident)? ($auto:ident), $peer:expr, $link:ident => $body:expr) => {
        match (&$($mut)? $auto.near, &$($mut)? $auto.far) {
            (Some($link), _) if $auto.sides.is_near($peer) => $body,
            (_, $link) => $body,
        }
    };
}

impl<R: Registry> Auto<R> {
    pub(crate) fn new(members: Vec<Member<R>>, own: Address, silence: Duration) -> Self {
        let (mut near, mut far) = (None, Vec::new());
        for member in members {
            match member.link.into_local() {
                Ok(local) => near = Some(local),
                Err(link) => far.push(Member { link, ..member }),
            }
        }
        Self {
            near,
            far: Multipath::new(far, own, silence, Clock::default()),
            sides: Sides::default(),
            fallbacks: 0,
        }
    }
}

impl<R: Registry> Transport for Auto<R> {
    fn reaches(&self, address: &Address) -> bool {
        self.near.as_ref().is_some_and(|near| near.reaches(address)) || self.far.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        if let Some(near) = self
            .near
            .as_mut()
            .filter(|near| near.reaches(address) || !self.far.reaches(address))
        {
            self.sides.assign(peer, Side::Near);
            let loss = match near.connect(peer, address, own) {
                Err(loss) if self.far.reaches(address) => loss,
                outcome => return outcome,
            };
            near.disconnect(peer);
            self.sides.release(peer);
            self.fallbacks += 1;
            if self.fallbacks == 1 {
                let id = address.identity().id;
                tracing::warn!(
                    "the network serves peer {id:016x}, as shared memory cannot: {}",
                    loss.detail
                );
            }
        }
        self.sides.assign(peer, Side::Far);
        self.far.connect(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        if self.sides.release(peer) {
            serving!(&mut (self), peer, link => link.disconnect(peer));
        }
    }

    fn route(&self, peer: PeerId) -> Route {
        serving!(&(self), peer, link => link.route(peer))
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        match &mut self.near {
            Some(near) if self.sides.is_near(to) => near.try_send(to, frame, more),
            _ => self.far.try_send(to, frame.behind_barrier(), more),
        }
    }

    fn flush(&mut self) {
        self.near.iter_mut().for_each(Transport::flush);
        self.far.flush();
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (sides, side) = (&mut self.sides, Side::Near);
        let moved = self
            .near
            .as_mut()
            .is_some_and(|near| near.poll(&mut Routed { sink, sides, side }));
        self.far.poll_beside(
            sides.near_peers,
            &mut Routed {
                sink,
                sides,
                side: Side::Far,
            },
        ) | moved
    }

    /// A frame from a peer that is connected admits nobody, so the sink needs no wrapper.
    #[inline(always)]
    fn poll_hot(&mut self, spins: u32, sink: &mut impl Sink) -> bool {
        match &mut self.near {
            Some(near) if self.far.rest(ROUNDS_PER_WAIT) => near.poll_hot(spins, sink),
            _ => false,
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
                    side: Side::Near,
                },
            );
        }
        self.far.tick(
            now,
            &mut Routed {
                sink,
                sides,
                side: Side::Far,
            },
        );
    }

    #[inline(always)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        serving!(&(self), peer, link => link.has_backlog(peer))
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        serving!(&mut (self), peer, link => link.is_flushed(peer))
    }

    fn adopt(&mut self, socket: Socket, request: &Hello) -> Option<Socket> {
        self.far.adopt(socket, request)
    }

    fn counters(&self) -> LinkCounters {
        let own = LinkCounters {
            fallbacks: self.fallbacks,
            ..LinkCounters::default()
        };
        own + self.far.counters()
            + self
                .near
                .as_ref()
                .map(Transport::counters)
                .unwrap_or_default()
    }
}

impl<R: Registry> Bulk for Auto<R> {
    fn is_better_offered(&mut self, to: PeerId, len: usize) -> bool {
        serving!(&mut (self), to, link => link.is_better_offered(to, len))
    }

    fn plan(
        &mut self,
        from: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        serving!(&mut (self), from, link => link.plan(from, source, into, len))
    }
}

// SAFETY: a registration goes back to the link that made it, which keeps the trait's promises. The
// near link's are those with link 0.
unsafe impl<R: Registry> Memory for Auto<R> {
    unsafe fn register_mr(
        &mut self,
        to: PeerId,
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        unsafe { serving!(&mut (self), to, link => link.register_mr(to, memory, access)) }
    }

    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        // SAFETY: passed on from the caller.
        unsafe { serving!(&mut (self), to, link => link.register_source(to, memory)) }
    }

    fn share(&mut self, to: PeerId, mr: &Mr) -> bool {
        self.sides.is_near(to) == (mr.link == 0)
            && serving!(&mut (self), to, link => link.share(to, mr))
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        match &mut self.near {
            Some(near) if mr.link == 0 => near.deregister_mr(mr, is_idle),
            _ => self.far.deregister_mr(mr, is_idle),
        }
    }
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
                Some(near) if self.sides.is_near(*to) => {
                    near.one_sided(to, remote, offset, operation, token)
                }
                _ => {
                    std::hint::cold_path();
                    let (to, remote) = (std::hint::black_box(*to), remote.behind_barrier());
                    (self.far).one_sided(&to, remote, offset, operation.behind_barrier(), token)
                }
            }
        }
    }
}

impl<R: Registry> Wait for Auto<R> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.near
            .iter()
            .flat_map(Wait::wait_fds)
            .chain(self.far.wait_fds())
            .collect()
    }

    fn arm(&mut self) -> Arm {
        self.near
            .as_mut()
            .map_or(Arm::Sleep(None), Wait::arm)
            .and(self.far.arm())
    }

    fn disarm(&mut self) {
        self.near.iter_mut().for_each(Wait::disarm);
        self.far.disarm();
    }
}
