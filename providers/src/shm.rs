//! Shared memory between the processes of one user on one host.
//!
//! Each endpoint owns one anonymous memory file of a fixed layout, and is the only writer of the
//! lanes and the pool in it. A sender therefore needs nothing from its receiver to start, a peer
//! that stops or writes garbage holds up nobody else, and a killed process leaves nothing behind.
//! A Unix socket for each pair passes the files, carries wake-ups and reports the end. Each pair
//! also shares one slot, the baton, to answer each other in.

mod baton;
mod connections;
mod grants;
mod handshake;
mod heap;
mod inbound;
mod link;
mod outbound;
mod reach;
mod restraint;
mod segment;
mod stock;

/// What `specs/shm.toml` generates.
pub mod spec {
    tautline_hw::provider!(builtin = "shm");
}

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use slab::Slab;
use tautline_hw::ring::spsc;
use tautline_hw::shared::{Landing, Mapped, Mapping};
use tautline_transport::os::{Door, Interest, Poller};
use tautline_transport::{
    Access, Address, Arm, Busy, Described, Driver, Exposure, Frame, LinkCounters, Loss, OneSided,
    OpenError, PeerId, PeerMap, Received, Remote, Route, Setup, Sink, Spec, Started, Transport,
};

use self::connections::{Arrival, Token};
use self::grants::Grants;
use self::heap::Heap;
use self::inbound::Offered;
use self::link::Link;
use self::segment::{BELL_BITS, Segment};
use self::spec::{Slot, limits};
use self::stock::Stock;

/// Lanes stay hot while there are no more than this, however idle.
const ALWAYS_HOT: usize = 4;

/// The `shm` provider.
#[derive(Debug)]
pub struct Shm {
    segment: Mapped<Segment>,
    links: PeerMap<Link>,
    /// Peers whose lanes every poll looks at. The last to be heard from comes first.
    hot: Vec<PeerId>,
    /// Peers with frames that were sent with `more`.
    unflushed: Vec<PeerId>,
    /// Peers that have yet to be sent our hello.
    ungreeted: Vec<PeerId>,
    stock: Stock,
    /// Who has each place in the segment's tables. `None` is a disconnected peer.
    seats: Slab<Option<PeerId>>,
    /// Disconnected peers that may still be reading our memory.
    parting: Vec<Link>,
    arrivals: Vec<Arrival>,
    heap: Heap,
    grants: Grants,
    file: OwnedFd,
    door: Door,
    poller: Poller,
    setup: Setup,
    last_review: Duration,
    last_session: u32,
}

impl Described for Shm {
    const SPEC: &'static Spec = &spec::SPEC;
}

impl Driver for Shm {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let open = || -> io::Result<Self> {
            let file = segment::create_file()?;
            let door = Door::new(vec![handshake::bind(setup.identity.id)?])?;
            let poller = Poller::new()?;
            poller.add(&door, Token::Door.into(), Interest::Read)?;
            Ok(Self {
                segment: Mapped::new(&file)?,
                links: PeerMap::default(),
                hot: Vec::with_capacity(limits::HOT_LANES),
                unflushed: Vec::new(),
                ungreeted: Vec::new(),
                stock: Stock::new(),
                seats: Slab::new(),
                parting: Vec::new(),
                arrivals: Vec::new(),
                heap: Heap::new(),
                grants: Grants::new(),
                file,
                door,
                poller,
                setup: setup.clone(),
                last_review: Duration::ZERO,
                last_session: 0,
            })
        };
        open().map_err(|error| OpenError::os("creating the shared segment and its socket", error))
    }

    fn locator(&self) -> Vec<u8> {
        handshake::user_mark().to_vec()
    }
}

impl Shm {
    /// Whether a peer other than the first of the hot ones has something waiting.
    #[inline(always)]
    fn have_others_news(&self) -> bool {
        self.segment.bell.load(Relaxed) != 0 || (self.hot.len() > 1 && self.have_hot_others_news())
    }

    #[inline(always)]
    fn have_hot_others_news(&self) -> bool {
        std::hint::cold_path();
        let mut others = self.hot.iter().skip(1);
        others.any(|peer| self.links.get(*peer).is_some_and(Link::has_arrivals))
    }

    #[cold]
    fn answer_bell(&mut self, sink: &mut impl Sink) -> bool {
        let mut rung = self.segment.bell.swap(0, Acquire);
        let mut moved = false;
        while rung != 0 {
            let first = rung.trailing_zeros() as usize;
            rung &= rung - 1;
            for seat in (first..self.seats.capacity()).step_by(BELL_BITS) {
                if let Some(&Some(peer)) = self.seats.get(seat) {
                    moved |= self.drain_cold(peer, sink);
                }
            }
        }
        moved
    }

    fn drain_cold(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(link) = self.links.get_mut(peer) else {
            return false;
        };
        link.name_partner(&self.segment);
        if !link.drain(peer, &self.segment, sink) {
            return false;
        }
        if !self.hot.contains(&peer) {
            if self.hot.len() < limits::HOT_LANES {
                self.hot.push(peer);
                self.segment.set_cold(link.seat, false);
            } else if link.has_arrivals() {
                self.segment.ring(link.seat);
            }
        }
        true
    }

    /// Moves idle peers off the hot list and out of the wide lanes.
    fn review_lanes(&mut self) {
        let mut hot = self.hot.len();
        self.hot.retain(|&peer| {
            let Some(link) = self.links.get_mut(peer) else {
                return false;
            };
            let stays = link.read_since_last_asked() || hot <= ALWAYS_HOT;
            hot -= usize::from(!stays);
            self.segment.set_cold(link.seat, !stays);
            stays
        });
        if self.stock.take_want_of_lanes() {
            for (_, link) in self.links.iter_mut() {
                link.give_up_idle_lane(&self.segment, &mut self.stock);
            }
        }
    }

    /// Sends a frame if the room already secured is enough.
    #[inline(always)]
    fn push(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> bool {
        let Some(link) = self.links.get_mut(to) else {
            return false;
        };
        let fitted = link.push(&self.segment, frame);
        if fitted {
            link.sent(to, more, &mut self.unflushed);
        }
        fitted
    }

    /// Apart from `try_send`, which then makes no call until a short frame is out.
    #[inline(never)]
    fn send_slowly(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        while !self.push(to, frame, more) {
            self.make_room(to, frame.payload_len())?;
        }
        Ok(())
    }

    #[cold]
    fn make_room(&mut self, to: PeerId, len: usize) -> Result<(), Busy> {
        if self.stock.is_low() {
            for (_, link) in self.links.iter_mut() {
                link.reclaim(&mut self.stock);
            }
        }
        let link = self.links.get_mut(to).ok_or(Busy)?;
        link.make_room(len, &self.segment, &mut self.stock);
        link.outbound.blocked = !link.outbound.has_room(len);
        if link.outbound.blocked {
            Err(Busy)
        } else {
            Ok(())
        }
    }
}

// SAFETY: frames are copied before `try_send` returns, and one-sided operations finish in the call.
// Peers only read private memory, through the kernel, and check afterwards that it was still open.
unsafe impl Transport for Shm {
    fn reaches(&self, address: &Address) -> bool {
        address.identity().host == self.setup.identity.host
            && address.locator(spec::SPEC.wire_id) == Some(&handshake::user_mark())
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.dial(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.part_from(peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        let direct = self.links.get(peer).is_none_or(Link::may_read_directly);
        Route {
            spec: &spec::SPEC,
            device: self.setup.device.name.clone(),
            mode: if direct {
                ""
            } else {
                "without cross-memory attach"
            },
            max_frame: limits::MAX_FRAME,
            max_stream_frame: limits::MAX_STREAM_FRAME,
            max_eager: limits::MAX_EAGER,
            max_copy: limits::MAX_COPY,
        }
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        if frame.payload_len() <= Slot::PAYLOAD.size && self.push(to, frame, more) {
            return Ok(());
        }
        std::hint::cold_path();
        self.send_slowly(
            to,
            Frame {
                word: std::hint::black_box(frame.word),
                ..frame
            },
            more,
        )
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(peer) = self.unflushed.pop() {
            if let Some(link) = self.links.get_mut(peer) {
                link.flush();
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for at in 0..self.hot.len() {
            let peer = self.hot[at];
            let Some(link) = self.links.get_mut(peer) else {
                continue;
            };
            if at == 0 {
                link.give_time();
            }
            if link.drain(peer, &self.segment, sink) {
                self.hot.swap(0, at);
                moved = true;
            }
        }
        if self.segment.bell.load(Relaxed) != 0 {
            moved |= self.answer_bell(sink);
        }
        moved
    }

    #[inline(always)]
    fn favourite(&mut self) -> Option<PeerId> {
        self.hot
            .first()
            .copied()
            .filter(|_| !self.have_others_news())
    }

    #[inline(always)]
    fn offer<R>(
        &mut self,
        from: PeerId,
        mut patience: u32,
        take: impl Fn(Received<'_>) -> Option<R>,
    ) -> Option<R> {
        loop {
            let link = self.links.get_mut(from)?;
            match link.offer(&self.segment, &take) {
                Offered::Taken(taken) => return Some(taken),
                Offered::Left => return None,
                Offered::Nothing => link.outbound.prepare(&self.segment),
            }
            patience = patience.checked_sub(1)?;
            if self.have_others_news() {
                return None;
            }
            std::hint::spin_loop();
        }
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        self.tend_connections(now, sink);
        if now != self.last_review {
            self.last_review = now;
            self.review_lanes();
        }
        // The bell is only a hint: a writer can miss the moment at which its lane went cold.
        for (_, link) in self.links.iter_mut() {
            if self.segment.is_cold(link.seat) && link.has_arrivals() {
                self.segment.ring(link.seat);
            }
        }
    }

    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.poller.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        if !self.setup.sleeps || !self.arrivals.is_empty() {
            return Arm::Ready;
        }
        spsc::announce_sleep(&*self.segment.asleep);
        let mut arm = Arm::Sleep(self.door.retry_after());
        for (_, link) in self.links.iter_mut() {
            arm = arm.and(link.arm(&self.segment, &self.stock));
        }
        arm
    }

    fn disarm(&mut self) {
        spsc::announce_awake(&*self.segment.asleep);
    }

    #[inline(always)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        !self.ungreeted.is_empty() && self.ungreeted.contains(&peer)
    }

    fn is_settled(&mut self, peer: PeerId) -> bool {
        !self.has_backlog(peer)
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters {
            rejected: self.door.rejected(),
            ..LinkCounters::default()
        }
    }

    fn allocate(&mut self, len: usize) -> Option<io::Result<Mapping>> {
        Some(self.heap.allocate(self.file.as_fd(), len))
    }

    fn release(&mut self, memory: Landing<'_>) {
        self.heap.release(self.file.as_fd(), memory);
    }

    unsafe fn expose(
        &mut self,
        _to: PeerId,
        memory: Landing<'_>,
        access: Access,
    ) -> Option<Exposure> {
        self.grants.open(&self.segment, &self.heap, memory, access)
    }

    fn conceal(&mut self, _to: PeerId, exposure: Exposure) {
        self.grants.close(&self.segment, &exposure);
    }

    #[inline]
    unsafe fn one_sided(
        &mut self,
        peer: PeerId,
        remote: Remote,
        offset: u64,
        operation: OneSided<'_>,
        _token: u64,
    ) -> Started {
        match self.links.get_mut(peer) {
            Some(link) => link.one_sided(remote, offset, operation),
            None => Started::Refused,
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.grants.close_all(&self.segment);
    }
}
