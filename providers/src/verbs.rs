//! InfiniBand and RoCE, over reliable connections.
//!
//! A UD queue pair carries the hellos that make a connection. Frames then travel on one queue pair
//! a peer, into buffers that all peers share. A NIC breaks a queue pair that makes a forbidden
//! access, so one-sided operations get one of their own, an RMA queue pair, which can be replaced.
//! Past a cap on connections, peers share the UD queue pair instead.
//!
//! [`Connected`] does all this over either kind of queues: libibverbs's here, and the NIC's own
//! rings in `mlx5-direct`.

mod completions;
mod connection;
mod handshake;
mod library_queues;
mod overflow;
mod own_receives;
mod pairs;
mod queues;
mod rma_qps;
pub mod spec;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
#[doc(hidden)]
pub use library_queues::{LibraryQueues, Sender};
#[doc(hidden)]
pub use pairs::End;
pub use pairs::PathInfo;
#[doc(hidden)]
pub use queues::{Completion, Failure, Queues, Request, Shared};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::connection::{Delivery, Manager};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Caps, Described, Driver, Frame, LinkCounters, Loss, Memory,
    Mr, OneSided, OpenError, PeerId, PeerMap, Plan, RemoteKey, Rma, Route, Setup, Sink, Spec,
    Started, Transport, Wait,
};

use self::connection::Connection;
use self::overflow::Overflow;
use self::pairs::Pairs;
pub use self::queues::{Purpose, WORD};
use self::spec::limits;
use crate::rdma::abi::*;
use crate::rdma::{Channel, MrTable, Nic};

const CHECK_INTERVAL: Duration = Duration::from_millis(limits::CHECK_INTERVAL_MS as u64);
/// How soon a sleeper looks again at a handshake or a retired queue pair.
const CHORE_INTERVAL: Duration = Duration::from_millis(20);

/// The `verbs` provider.
pub type Verbs = Connected<LibraryQueues>;

/// Reliable connections over the queues `Q`.
#[derive(Debug)]
pub struct Connected<Q: Queues> {
    // Queue pairs come first, so that they are destroyed before what they use.
    connections: PeerMap<Connection<Q>>,
    pairs: Pairs<Q>,
    /// Peers with frames that were sent with `more`.
    unrung: Vec<PeerId>,
    /// Peers that wait for room for a control frame, or to be reported lost.
    pending: Vec<PeerId>,
    /// Peers whose handshake may be under way. Only ticks go through them.
    greeting: HashSet<PeerId>,
    /// The peer whose turn it is to be probed, or the next after it.
    next_probed: u32,
    by_identity: HashMap<u64, PeerId>,
    manager: Manager,
    next_check: Duration,
    rejected: u64,
    max_connections: usize,
    /// This endpoint's address, once it has called a peer.
    own: Option<Address>,
    overflow: Overflow,
    mr_table: MrTable,
    channel: Arc<Channel>,
    nic: Arc<Nic>,
    setup: Setup,
}

impl<Q: Queues> Described for Connected<Q> {
    const SPEC: &'static Spec = Q::SPEC;
}

impl<Q: Queues> Driver for Connected<Q> {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let nic = Nic::open(&setup.device)?;
        let failed = |error: io::Error| {
            OpenError(nic.explain("making queues", &error, Shared::locked_bytes()))
        };
        let channel = Channel::new(&nic).map_err(failed)?;
        let shared = Shared::new(&nic, &channel).map_err(failed)?;
        Ok(Self {
            connections: PeerMap::default(),
            max_connections: (nic.settings.connections)
                .map_or(limits::MAX_CONNECTIONS, usize::from),
            own: None,
            overflow: Overflow::new(&nic, &channel, setup).map_err(failed)?,
            pairs: Pairs::new(Q::open(shared)?).map_err(failed)?,
            unrung: Vec::new(),
            pending: Vec::new(),
            greeting: HashSet::default(),
            next_probed: 0,
            by_identity: HashMap::default(),
            manager: Manager::new(setup, Delivery::Packets),
            next_check: Duration::ZERO,
            rejected: 0,
            mr_table: MrTable::new(&nic),
            channel,
            nic,
            setup: setup.clone(),
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.overflow.link.iface_address()
    }

    fn missing_caps(&self) -> Caps {
        match self.max_connections {
            0 => Caps::RMA,
            _ => Caps::NONE,
        }
    }
}

impl<Q: Queues> Connected<Q> {
    /// Notes that a peer is gone. It is reported after the frames that it sent.
    #[cold]
    fn lose(&mut self, peer: PeerId, loss: Loss) {
        if let Some(connection) = self.connections.get_mut(peer) {
            connection.state.fail(loss);
            connection.follow_state();
            self.mark_pending(peer);
        }
    }

    fn mark_pending(&mut self, peer: PeerId) {
        if let Some(connection) = self.connections.get_mut(peer)
            && !std::mem::replace(&mut connection.is_pending, true)
        {
            self.pending.push(peer);
        }
    }

    /// Sends a frame that asks for a completion or does not fit inline.
    #[inline(never)]
    fn send_signalled(
        &mut self,
        to: PeerId,
        kind: u8,
        word: u64,
        head: &[u8],
        body: SourceBuf<'_>,
        more: bool,
    ) -> Result<(), Busy> {
        let connection = self.connections.get_mut(to).ok_or(Busy)?;
        let immediate = connection.label.with_kind(kind);
        let sent = connection.send(
            &mut self.pairs,
            immediate,
            Frame {
                kind,
                word,
                head,
                body,
            },
            more,
        )?;
        if more && !std::mem::replace(&mut connection.is_unrung, true) {
            self.unrung.push(to);
        }
        sent.map_err(|loss| {
            self.lose(to, loss);
            Busy
        })
    }

    /// Has the NIC find out whether a peer is alive and holds every frame sent so far.
    fn probe(&mut self, peer: PeerId) {
        if let Some(connection) = self.connections.get_mut(peer)
            && let Err(loss) = connection.probe(&mut self.pairs)
        {
            self.lose(peer, loss);
        }
    }

    #[cold]
    fn attend_to_pending(&mut self, now: Option<Duration>, sink: &mut impl Sink) -> bool {
        let mut moved = self.read_datagrams(now, sink);
        for peer in std::mem::take(&mut self.pending) {
            self.send_controls(peer);
            let Some(connection) = self.connections.get_mut(peer) else {
                continue;
            };
            connection.is_pending = false;
            if connection.state.has_report() {
                self.drain(sink);
                if let Some(connection) = self.connections.get_mut(peer)
                    && let Some(loss) = connection.state.report()
                {
                    connection.is_ignored = true;
                    sink.lost(peer, loss);
                }
                moved = true;
            } else if !connection.state.is_over() && connection.owes_control() {
                self.mark_pending(peer);
            }
        }
        moved
    }

    fn peers(&mut self) -> Vec<PeerId> {
        self.connections.iter_mut().map(|(peer, _)| peer).collect()
    }

    /// A peer's NIC answers a probe by itself, and ours fails the connection if it does not. Peers
    /// take turns, so that many cause no more traffic than a few.
    fn probe_in_turn(&mut self) {
        let open = self.connections.iter_mut().filter(|(_, it)| it.is_open());
        let due = open
            .map(|(peer, _)| peer)
            .filter(|peer| peer.0 >= self.next_probed);
        let due = Vec::from_iter(due.take(limits::PROBES_PER_CHECK));
        self.next_probed = due
            .get(limits::PROBES_PER_CHECK - 1)
            .map_or(0, |last| last.0 + 1);
        due.into_iter().for_each(|peer| self.probe(peer));
    }

    /// Repeats hellos, and ends the handshakes that meet only silence.
    fn press_handshakes(&mut self, now: Duration) {
        for peer in Vec::from_iter(self.greeting.iter().copied()) {
            self.greet(peer, now);
            let Some(connection) = self.connections.get_mut(peer) else {
                continue;
            };
            connection.state.watch(&self.manager, now, CHECK_INTERVAL);
            connection.follow_state();
            if connection.state.is_over() || connection.is_open() && !connection.state.owes_hello()
            {
                self.greeting.remove(&peer);
                self.mark_pending(peer);
            }
        }
    }
}

impl<Q: Queues> Drop for Connected<Q> {
    fn drop(&mut self) {
        for peer in self.peers() {
            self.disconnect(peer);
        }
    }
}

impl<Q: Queues> Transport for Connected<Q> {
    fn reaches(&self, address: &Address) -> bool {
        self.overflow.link.reaches(address)
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.own = Some(*own);
        if self.has_connection_left() {
            let state = self.manager.connect(address, own);
            if self.add(peer, address, state).is_ok() {
                self.greet(peer, self.setup.clock.coarse());
                return Ok(());
            }
        }
        self.overflow.connect(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.flush();
        self.hang_up(peer);
        self.overflow.disconnect(peer);
    }

    fn route(&self, peer: PeerId) -> Route {
        Route {
            spec: Q::SPEC,
            mode: if self.overflow.has(peer) {
                "datagrams"
            } else {
                ""
            },
            max_frame: limits::BUFFER_SIZE - WORD,
            max_stream_frame: limits::BUFFER_SIZE - WORD,
            max_copy: (self.nic.link.max_msg_sz as usize).min(limits::MAX_COPY),
            reaches_gpu: self.nic.takes_dma_bufs() && !self.overflow.has(peer),
            ..Route::new(&spec::SPEC, &self.nic.name)
        }
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let Some(connection) = self.connections.get_mut(to) else {
            return self.overflow.send(to, frame.behind_barrier());
        };
        let messages = &mut connection.messages;
        if messages.unsignalled == 0 || frame.payload_len() > messages.max_inline_payload {
            return self.send_signalled(to, frame.kind, frame.word, frame.head, frame.body, more);
        }
        messages.unsignalled -= 1;
        let immediate = zerocopy::transmute!(connection.label.with_kind(frame.kind));
        // SAFETY: the sender is this queue's, the frame fits inline, and `unsignalled` counted room.
        let posted = unsafe {
            self.pairs
                .queues
                .send_inline(&mut messages.sender, immediate, frame, false, more)
        };
        if more && !std::mem::replace(&mut connection.is_unrung, true) {
            self.unrung.push(to);
        }
        posted.map_err(|error| {
            self.lose(to, pairs::refused_post(error));
            Busy
        })
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(peer) = self.unrung.pop() {
            if let Some(connection) = self.connections.get_mut(peer) {
                connection.is_unrung = false;
                self.pairs.queues.ring(&mut connection.messages.sender);
            }
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let moved = self.pairs.queues.is_ready() && self.take_completions(sink) > 0;
        if !self.overflow.is_due() && self.pending.is_empty() && self.greeting.is_empty() {
            moved
        } else {
            self.attend_to_pending(None, sink) | moved
        }
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink) {
        self.press_handshakes(now);
        self.attend_to_pending(Some(now), sink);
        if now >= self.next_check {
            self.next_check = now + CHECK_INTERVAL;
            self.probe_in_turn();
            self.mr_table.tidy(now);
        }
        if self.pairs.has_retired_since(now) {
            self.drain(sink);
            self.pairs.destroy_retired(now);
        }
    }

    #[inline(always)]
    fn has_backlog(&self, peer: PeerId) -> bool {
        self.overflow.has(peer) && self.overflow.link.has_backlog(peer)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        if self.overflow.has(peer) {
            return self.overflow.link.is_flushed(peer);
        }
        self.flush();
        let is_flushed = self
            .connections
            .get(peer)
            .is_none_or(Connection::is_flushed);
        if !is_flushed {
            self.probe(peer);
        }
        is_flushed
    }

    fn counters(&self) -> LinkCounters {
        let own = LinkCounters {
            rejected: self.rejected,
            ..LinkCounters::default()
        };
        own + self.overflow.link.counters()
    }
}

impl<Q: Queues> Wait for Connected<Q> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        while let Some(queue) = self.channel.take_event() {
            if queue == self.pairs.queues.shared().completions.raw() {
                self.pairs.queues.note_event();
            }
        }
        // A queue announces only what arrives after it is armed, so each is looked at afterwards.
        let is_quiet = self.pairs.queues.arm() && !self.pairs.queues.is_ready();
        let datagrams = self.overflow.link.arm();
        if datagrams == Arm::Ready {
            self.overflow.rouse();
        }
        let has_ended = |peer: &PeerId| {
            self.connections
                .get(*peer)
                .is_some_and(|it| it.state.has_report())
        };
        datagrams.and(if !is_quiet || self.pending.iter().any(has_ended) {
            Arm::Ready
        } else if !self.pending.is_empty() || !self.greeting.is_empty() || self.pairs.has_retired()
        {
            Arm::Sleep(Some(CHORE_INTERVAL))
        } else {
            let until_check = self
                .next_check
                .saturating_sub(self.setup.clock.coarse())
                .max(CHORE_INTERVAL);
            Arm::Sleep((!self.connections.is_empty()).then_some(until_check))
        })
    }
}

// SAFETY: `deregister_mr` deregisters all but an idle source, which the NIC only reads.
unsafe impl<Q: Queues> Memory for Connected<Q> {
    unsafe fn register_mr(
        &mut self,
        to: PeerId,
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        self.invite(to)?;
        // Most NICs' atomics are atomic only with each other, and the engine uses the processor's.
        let atomics = if self.nic.limits.atomic_cap == IBV_ATOMIC_GLOB {
            IBV_ACCESS_REMOTE_ATOMIC
        } else {
            0
        };
        // SAFETY: the caller makes the same promise.
        unsafe {
            self.mr_table.register_mr(
                memory,
                access,
                IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            )
        }
    }

    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        self.invite(to)?;
        self.mr_table.register_source(memory.as_source())
    }

    fn share(&mut self, to: PeerId, _mr: &Mr) -> bool {
        self.invite(to).is_some()
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        self.mr_table.deregister_mr(&mr, is_idle);
    }
}

// SAFETY: only RMA queue pairs touch the application's memory, and `disconnect` resets them.
unsafe impl<Q: Queues> Rma for Connected<Q> {
    unsafe fn one_sided(
        &mut self,
        &peer: &PeerId,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        // SAFETY: the caller makes the same promise.
        unsafe { self.start(peer, remote, offset, operation, token) }
    }
}

impl<Q: Queues> Bulk for Connected<Q> {
    fn plan(
        &mut self,
        _: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        self.mr_table.plan(source, into, len)
    }
}
