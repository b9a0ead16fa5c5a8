//! Shared memory between the processes of one user on one host.
//!
//! Each endpoint owns one anonymous memory file of a fixed layout, and puts its frames in the
//! FIFOs and the pool there. A sender therefore needs nothing from its receiver to start, a peer
//! that stops or writes garbage holds up nobody else, and a killed process leaves nothing behind.
//! A Unix socket for each pair passes the files, carries wake-ups and reports the end. Each pair
//! also shares one slot, the reply slot, to answer each other in.

mod backoff;
mod chooser;
mod connection;
mod connections;
mod folder;
mod free_list;
mod grants;
mod handshake;
mod inbound;
mod outbound;
mod private_blocks;
mod reach;
mod reply_slot;
mod segment;
mod token;

tautline_transport::driver!(Shm, builtin = "shm");

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use slab::Slab;
use tautline_hw::ring::spsc;
use tautline_hw::shared::{DestBuf, Mapped};
use tautline_transport::connection::{Delivery, Manager};
use tautline_transport::memory::Domain;
use tautline_transport::os::{Interest, Listener, Poller};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Described, Driver, Frame, LinkCounters, Loss, Memory, Mr,
    OneSided, OpenError, PeerId, PeerMap, Plan, RemoteKey, Rma, Route, Setup, Sink, Started,
    Transport, Wait,
};

use self::chooser::Method;
use self::connection::Connection;
use self::folder::Folder;
use self::free_list::FreeList;
use self::grants::Grants;
use self::handshake::Arrival;
use self::segment::{BELL_BITS, Segment};
use self::spec::{Slot, limits};
use self::token::Token;

/// FIFOs stay hot while there are no more than this, however idle.
const ALWAYS_HOT: usize = 4;

/// The two halves of a message meet on a multiple of this.
const PAGE: usize = 4096;

/// Peers of an endpoint that spins skip the fence before they look whether it sleeps. One may miss
/// the announcement, and its frame shows long before this has passed.
const UNFENCED_RACE: Duration = Duration::from_micros(100);

/// The `shm` provider.
#[derive(Debug)]
pub struct Shm {
    segment: Mapped<Segment>,
    peers: PeerMap<Connection>,
    /// Peers whose FIFOs every poll looks at. The last to be heard from comes first.
    hot: Vec<PeerId>,
    /// Peers with frames that were sent with `more`.
    unflushed: Vec<PeerId>,
    /// Peers that have yet to be sent our hello.
    ungreeted: Vec<PeerId>,
    free_list: FreeList,
    /// Who has each place in the segment's tables. `None` is a disconnected peer.
    peer_indexes: Slab<Option<PeerId>>,
    /// Disconnected peers that may still be reading our memory.
    parting: Vec<Connection>,
    arrivals: Vec<Arrival>,
    manager: Manager,
    /// The file of the process's library memory.
    heap: BorrowedFd<'static>,
    grants: Grants,
    file: OwnedFd,
    listener: Listener,
    folder: Option<Folder>,
    poller: Poller,
    setup: Setup,
    last_review: Duration,
    /// When peers were last told that this endpoint sleeps, if it spins otherwise.
    announced_at: Instant,
}

impl Driver for Shm {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let open = || -> io::Result<Self> {
            let file = tautline_transport::os::memory_file(reply_slot::end_of_reply_slots())?;
            let (folder, socket) = Folder::join(setup.identity.id)?.unzip();
            let listener = Listener::new(
                [handshake::bind(setup.identity.id, None)?]
                    .into_iter()
                    .chain(socket)
                    .collect(),
            )?;
            let poller = Poller::new()?;
            poller.add(&listener, Token::Listener.into(), Interest::Read)?;
            Ok(Self {
                segment: Mapped::new(&file)?,
                peers: PeerMap::default(),
                hot: Vec::with_capacity(limits::HOT_FIFOS),
                unflushed: Vec::new(),
                ungreeted: Vec::new(),
                free_list: FreeList::new(),
                peer_indexes: Slab::new(),
                parting: Vec::new(),
                arrivals: Vec::new(),
                manager: Manager::new(setup, Delivery::Stream),
                heap: Domain::get().file()?,
                grants: Grants::new(),
                file,
                listener,
                folder,
                poller,
                setup: setup.clone(),
                last_review: Duration::ZERO,
                announced_at: Instant::now(),
            })
        };
        open().map_err(|error| OpenError::os("creating the shared segment and its socket", error))
    }

    fn iface_address(&self) -> Vec<u8> {
        handshake::user_mark().to_vec()
    }
}

impl Shm {
    /// Whether a hot peer other than the first has something waiting.
    #[inline(always)]
    fn have_hot_others_news(&self) -> bool {
        std::hint::cold_path();
        let mut others = self.hot.iter().skip(1);
        others.any(|peer| self.peers.get(*peer).is_some_and(Connection::has_arrivals))
    }

    #[cold]
    fn answer_bell(&mut self, sink: &mut impl Sink) -> bool {
        let mut rung = self.segment.bell.swap(0, Acquire);
        let mut moved = false;
        while rung != 0 {
            let first = rung.trailing_zeros() as usize;
            rung &= rung - 1;
            for peer_index in (first..self.peer_indexes.capacity()).step_by(BELL_BITS) {
                if let Some(&Some(peer)) = self.peer_indexes.get(peer_index) {
                    moved |= self.drain_cold(peer, sink);
                }
            }
        }
        moved
    }

    fn drain_cold(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(connection) = self.peers.get_mut(peer) else {
            return false;
        };
        connection.name_partner(&self.segment);
        if !connection.drain(peer, &self.segment, sink) {
            return false;
        }
        if !self.hot.contains(&peer) {
            if self.hot.len() < limits::HOT_FIFOS {
                self.hot.push(peer);
                self.segment.set_cold(connection.peer_index, false);
            } else if connection.has_arrivals() {
                self.segment.ring(connection.peer_index);
            }
        }
        true
    }

    /// Moves idle peers off the hot list and out of the wide FIFOs.
    fn review_fifos(&mut self) {
        let mut hot = self.hot.len();
        self.hot.retain(|&peer| {
            let Some(connection) = self.peers.get_mut(peer) else {
                return false;
            };
            let stays = connection.read_since_last_asked() || hot <= ALWAYS_HOT;
            hot -= usize::from(!stays);
            self.segment.set_cold(connection.peer_index, !stays);
            stays
        });
        if self.free_list.take_want_of_fifos() {
            for (_, connection) in self.peers.iter_mut() {
                connection.give_up_idle_fifo(&self.segment, &mut self.free_list, &self.manager);
            }
        }
    }

    /// Sends a frame if the room already secured is enough.
    #[inline(always)]
    fn push(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> bool {
        let Some(connection) = self.peers.get_mut(to) else {
            return false;
        };
        let fitted = connection.push(&self.segment, frame);
        if fitted {
            connection.sent(to, more, &mut self.unflushed, &self.manager);
        }
        fitted
    }

    /// Apart from `try_send`, which then makes no call until a short frame is out.
    #[inline(never)]
    fn send_slowly(&mut self, to: PeerId, mut frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let (len, mut trial) = (frame.payload_len(), None);
        if let (Frame::STREAM, (0, left)) = (frame.kind, Frame::hint(frame.word)) {
            let outbound = &mut self.peers.get_mut(to).ok_or(Busy)?.outbound;
            // An eager message is a stream of one frame, and is timed by itself.
            let is_alone =
                !std::mem::replace(&mut outbound.is_in_stream, left > len) && left == len;
            frame.word = 0;
            if is_alone && len >= limits::MIN_COLD_FRAME {
                let method = outbound.chooser.choose(len);
                (frame.word, trial) = (
                    Frame::stream_word(method.hint(), 0),
                    Some((method, Instant::now())),
                );
            }
        }
        while !self.push(to, frame, more) {
            self.make_room(to, len)?;
        }
        if let Some(((method, began), connection)) = trial.zip(self.peers.get_mut(to)) {
            connection
                .outbound
                .chooser
                .record(method, len, began.elapsed());
        }
        Ok(())
    }

    #[cold]
    fn make_room(&mut self, to: PeerId, len: usize) -> Result<(), Busy> {
        if self.free_list.is_low() {
            for (_, connection) in self.peers.iter_mut() {
                connection.reclaim(&mut self.free_list);
            }
        }
        let connection = self.peers.get_mut(to).ok_or(Busy)?;
        connection.make_room(len, &self.segment, &mut self.free_list);
        connection.outbound.blocked = !connection.outbound.has_room(len);
        if connection.outbound.blocked {
            Err(Busy)
        } else {
            Ok(())
        }
    }
}

impl Transport for Shm {
    fn reaches(&self, address: &Address) -> bool {
        let identity = address.identity();
        address.iface_address(spec::SPEC.wire_id) == Some(&handshake::user_mark())
            && (identity.host == self.setup.identity.host
                || self.folder.as_ref().is_some_and(|it| it.has(identity.id)))
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.dial(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.part_from(peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        let direct = self
            .peers
            .get(peer)
            .is_none_or(Connection::may_read_directly);
        Route {
            mode: if direct {
                ""
            } else {
                "without cross-memory attach"
            },
            has_late_writes: true,
            ..Route::new(Self::SPEC, &self.setup.device.name)
        }
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        if frame.payload_len() <= Slot::PAYLOAD.size && self.push(to, frame, more) {
            return Ok(());
        }
        std::hint::cold_path();
        self.send_slowly(to, frame.behind_barrier(), more)
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(peer) = self.unflushed.pop() {
            if let Some(connection) = self.peers.get_mut(peer) {
                connection.flush(&self.manager);
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for at in 0..self.hot.len() {
            let peer = self.hot[at];
            let Some(connection) = self.peers.get_mut(peer) else {
                continue;
            };
            if at == 0 {
                connection.give_time();
            }
            if connection.drain(peer, &self.segment, sink) {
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
    fn poll_hot(&mut self, mut spins: u32, sink: &mut impl Sink) -> bool {
        let Some(&peer) = self.hot.first() else {
            return false;
        };
        let is_alone = self.hot.len() == 1;
        if !is_alone {
            // A full poll gives the others their turn.
            spins = 0;
            if self.have_hot_others_news() {
                return false;
            }
        }
        let (segment, Some(connection)) = (&self.segment, self.peers.get_mut(peer)) else {
            return false;
        };
        let may_wait = || {
            spins = spins.saturating_sub(1);
            spins > 0 && segment.bell.load(Relaxed) == 0
        };
        if segment.bell.load(Relaxed) == 0 {
            connection.read_next(peer, segment, may_wait, sink);
        }
        is_alone
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        self.tend_connections(now, sink);
        if now != self.last_review {
            self.last_review = now;
            self.review_fifos();
        }
        // The bell is only a hint: a writer can miss the moment at which its FIFO went cold.
        for (_, connection) in self.peers.iter_mut() {
            if self.segment.is_cold(connection.peer_index) && connection.has_arrivals() {
                self.segment.ring(connection.peer_index);
            }
        }
    }

    #[inline(always)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        !self.ungreeted.is_empty() && self.ungreeted.contains(&peer)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        !self.has_backlog(peer) && self.peers.get(peer).is_none_or(Connection::is_flushed)
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters {
            rejected: self.listener.rejected(),
            ..LinkCounters::default()
        }
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        self.grants.close_all(&self.segment);
    }
}

impl Wait for Shm {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.poller.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        if !self.arrivals.is_empty() {
            return Arm::Ready;
        }
        let is_announced = self.segment.asleep.load(Relaxed) != 0;
        let mut arm = Arm::Sleep(self.listener.retry_after());
        if self.setup.sleeps {
            spsc::announce_sleep(&*self.segment.asleep);
        } else if !is_announced {
            spsc::announce_sleep(&*self.segment.asleep);
            self.announced_at = Instant::now();
            arm = arm.and(Arm::Sleep(Some(UNFENCED_RACE)));
        } else {
            arm = arm.and(Arm::Sleep(
                UNFENCED_RACE.checked_sub(self.announced_at.elapsed()),
            ));
        }
        for (_, connection) in self.peers.iter_mut() {
            arm = arm.and(connection.arm(&self.segment, &self.free_list, &self.manager));
        }
        arm
    }

    fn disarm(&mut self) {
        // Otherwise each sleep would have to be announced afresh, and none could be long.
        if self.setup.sleeps {
            spsc::announce_awake(&*self.segment.asleep);
        }
    }
}

// SAFETY: peers only read private memory, through the kernel, and check afterwards that it was
// still open. Library memory that they may be writing is quarantined.
unsafe impl Memory for Shm {
    unsafe fn register_mr(&mut self, _: PeerId, memory: DestBuf<'_>, access: Access) -> Option<Mr> {
        self.grants.open(&self.segment, memory, access)
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        self.grants.close(&self.segment, &mr, is_idle);
    }
}

// SAFETY: each operation ends in the call.
unsafe impl Rma for Shm {
    #[inline(always)]
    unsafe fn one_sided(
        &mut self,
        to: &PeerId,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        _token: u64,
    ) -> Started {
        match self.peers.get_mut(*to) {
            Some(connection) => connection.one_sided(remote, offset, operation),
            None => Started::Refused,
        }
    }
}

impl tautline_transport::RemoteAtomics for Shm {}

impl Bulk for Shm {
    fn is_better_offered(&mut self, to: PeerId, len: usize) -> bool {
        let connection = self.peers.get_mut(to);
        len > limits::MAX_STREAM_FRAME
            && connection.is_some_and(|it| {
                it.may_read_directly() && !it.takes_stream(len, &mut self.free_list)
            })
    }

    /// Each side copies what it can map, and half if both can. Between private buffers the way is
    /// the one that has been fastest.
    fn plan(
        &mut self,
        from: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        let push =
            len >= Plan::MIN_PUSH && into.and_then(|into| self.grants.mappable(into)).is_some();
        let far = self
            .peers
            .get_mut(from)
            .and_then(|connection| connection.far.as_mut());
        let (pull, hint) = match (source.map(grants::is_mappable), push, far) {
            (Some(true), true, _) => (len / 2 / PAGE * PAGE, 0),
            (Some(true), false, _) => (len, 0),
            (Some(false), false, Some(far)) => {
                let timing = &mut far.inbound.timing;
                if !far.reach.may_read_directly() {
                    timing.chooser.rule_out_kernel();
                }
                match timing.choose(len) {
                    Method::Kernel => (len, 0),
                    method => (0, method.hint()),
                }
            }
            _ => (0, 0),
        };
        Plan { pull, push, hint }
    }
}
