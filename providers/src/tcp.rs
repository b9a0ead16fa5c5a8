//! Kernel TCP sockets.
//!
//! A pair of endpoints shares one connection, made when either first needs it. The caller sends
//! right after its hello, without waiting for an answer.

mod connection;
mod connections;
mod health;
mod merging;
mod queue_limit;
mod reader;
mod sockets;
mod writer;

tautline_transport::driver!(Tcp, builtin = "tcp");

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tautline_transport::connection::{Delivery, Hello, Manager};
use tautline_transport::os::{Interest, Listener, Poller, Socket};
use tautline_transport::{
    Address, Arm, Busy, Described, Driver, Frame, LinkCounters, Loss, OpenError, PeerId, PeerMap,
    Route, Setup, Sink, Transport, Wait, ip,
};

use self::connection::{Arrival, Connection, Watch};
use self::health::BlackHoles;
use self::spec::limits;

/// The listener's token among the peers' numbers.
const LISTENER: u64 = u64::MAX;
/// With several peers, every so many polls ask the kernel who has data. The others go straight to
/// the peer that spoke last, which saves a system call when it is the one.
const ASK_EVERY: u32 = 4;

/// The `tcp` provider.
#[derive(Debug)]
pub struct Tcp {
    connections: PeerMap<Connection>,
    recent: PeerId,
    /// The last thing to happen was that bulk arrived. A read that finds nothing takes the socket's
    /// lock from under the next packet, so it then pays to ask the kernel first.
    expects_bulk: bool,
    polls: u32,
    manager: Manager,
    /// Peers with frames that were sent with `more`.
    unflushed: Vec<PeerId>,
    /// Peers with a burst to end or to acknowledge.
    bursting: Vec<PeerId>,
    /// Peers that are gone, which is yet to be reported.
    ended: Vec<PeerId>,
    /// Peers that may have two sockets.
    moving: Vec<PeerId>,
    arrivals: Vec<Arrival>,
    scratch: Box<[u8]>,
    watch: Watch,
    listener: Listener,
    port: u16,
    congestion_control: Option<String>,
    holes: BlackHoles,
    setup: Setup,
}

impl Driver for Tcp {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let congestion_control = sockets::usual_congestion_control();
        let (listener, port) = sockets::listen(setup)?;
        let watch = || -> io::Result<Watch> {
            let readable = Poller::new()?;
            readable.add(&listener, LISTENER, Interest::Read)?;
            Ok(Watch::new(readable, Poller::new()?))
        };
        Ok(Self {
            connections: PeerMap::default(),
            recent: PeerId(0),
            expects_bulk: false,
            polls: 0,
            manager: Manager::new(setup, Delivery::Stream),
            unflushed: Vec::new(),
            bursting: Vec::new(),
            ended: Vec::new(),
            moving: Vec::new(),
            arrivals: Vec::new(),
            scratch: vec![0; limits::READ_SIZE].into(),
            watch: watch().map_err(|error| OpenError::os("creating a poll set", error))?,
            listener,
            port,
            congestion_control,
            holes: BlackHoles::default(),
            setup: setup.clone(),
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        ip::pack(
            &self.setup.device.offered_addresses(),
            self.port,
            Address::MAX_IFACE_ADDRESS,
        )
    }
}

impl Tcp {
    #[inline]
    fn read(&mut self, peer: PeerId, sink: &mut impl Sink) -> bool {
        let Some(connection) = self.connections.get_mut(peer) else {
            return false;
        };
        let moved = connection.read(
            peer,
            &mut self.scratch,
            &self.manager,
            &mut self.watch,
            sink,
        );
        if moved {
            (self.recent, self.expects_bulk) = (peer, connection.has_brought_bulk());
            connection.note_burst(peer, &mut self.bursting);
        }
        connection.note_end(peer, &mut self.ended);
        moved
    }

    fn tend_bursts(&mut self, are_over: bool) {
        self.bursting.retain(|peer| {
            self.connections
                .get_mut(*peer)
                .is_some_and(|it| it.tend_burst(are_over))
        });
    }

    fn read_ready(&mut self, sink: &mut impl Sink) -> bool {
        let mut moved = false;
        for token in self.watch.readable.wait(Duration::ZERO) {
            match token {
                LISTENER => self.answer_listener(sink),
                peer => moved |= self.read(PeerId(peer as u32), sink),
            }
        }
        moved
    }

    #[cold]
    fn write_ready(&mut self) -> bool {
        let ready = self.watch.writable.wait(Duration::ZERO);
        let moved = ready.len() > 0;
        for peer in ready.map(|token| PeerId(token as u32)) {
            if let Some(connection) = self.connections.get_mut(peer) {
                connection.resume(peer, &self.setup, &mut self.watch);
                connection.note_end(peer, &mut self.ended);
            }
        }
        moved
    }
}

impl Transport for Tcp {
    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(spec::SPEC.wire_id).is_some()
    }

    fn connect(&mut self, peer: PeerId, address: &Address, own: &Address) -> Result<(), Loss> {
        self.dial(peer, address, own)
    }

    fn disconnect(&mut self, peer: PeerId) {
        self.ended.retain(|other| *other != peer);
        if let Some(mut connection) = self.connections.remove(peer) {
            connection.unwatch(&mut self.watch);
            self.arrivals.append(&mut connection.successors);
        }
    }

    fn route(&self, peer: PeerId) -> Route {
        let (connection, best) = (self.connections.get(peer), &self.setup.device);
        let local = connection.is_some_and(|connection| connection.is_local);
        let device = match connection.filter(|_| !local).and_then(Connection::source) {
            // An address that is newer than the endpoint stands for its device.
            Some(source) => best
                .holding(source)
                .map_or_else(|| source.to_string(), |it| ip::carrier(it, false)),
            None => ip::carrier(best, local),
        };
        let mut route = Route::new(Self::SPEC, device);
        if !local {
            route.max_eager = limits::MAX_REMOTE_EAGER;
            route.max_stream_frame = limits::MAX_REMOTE_STREAM_FRAME;
        }
        route
    }

    #[inline]
    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, more: bool) -> Result<(), Busy> {
        let connection = self.connections.get_mut(to).ok_or(Busy)?;
        self.expects_bulk = false;
        if connection.send(to, frame, more, &mut self.watch)? {
            self.unflushed.push(to);
        }
        connection.note_burst(to, &mut self.bursting);
        connection.note_end(to, &mut self.ended);
        Ok(())
    }

    #[inline]
    fn flush(&mut self) {
        while let Some(peer) = self.unflushed.pop() {
            if let Some(connection) = self.connections.get_mut(peer) {
                connection.flush(peer, &mut self.watch);
                connection.note_burst(peer, &mut self.bursting);
                connection.note_end(peer, &mut self.ended);
            }
        }
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        if !self.bursting.is_empty() {
            self.tend_bursts(false);
        }
        self.polls = self.polls.wrapping_add(1);
        let sole = self.connections.len() == 1 && self.connections.get(self.recent).is_some();
        let is_likely = sole || !self.polls.is_multiple_of(ASK_EVERY);
        let mut moved = if is_likely && !self.expects_bulk {
            self.read(self.recent, sink)
        } else {
            self.read_ready(sink)
        };
        if self.watch.has_stalled() {
            moved |= self.write_ready();
        }
        if !self.ended.is_empty() {
            self.report_ended(sink);
        }
        moved
    }

    fn tick(&mut self, _now: Duration, sink: &mut impl Sink) {
        self.read_ready(sink);
        if self.watch.has_stalled() {
            self.write_ready();
        }
        if self.listener.retry_after().is_some() || !self.arrivals.is_empty() {
            self.answer_listener(sink);
        }
        self.moving.retain(|peer| {
            let connection = self.connections.get_mut(*peer);
            connection.is_some_and(|connection| connection.keep_moving(&mut self.watch))
        });
        self.report_ended(sink);
    }

    #[inline]
    fn has_backlog(&self, peer: PeerId) -> bool {
        self.watch.has_stalled()
            && self
                .connections
                .get(peer)
                .is_some_and(Connection::is_stalled)
    }

    fn is_flushed(&mut self, peer: PeerId) -> bool {
        self.connections
            .get(peer)
            .is_none_or(Connection::is_flushed)
    }

    fn listening_port(&self) -> Option<u16> {
        Some(self.port)
    }

    fn adopt(&mut self, socket: Socket, request: &Hello) -> Option<Socket> {
        self.take_over(socket, request)
    }

    fn is_stuck(&mut self, peer: PeerId) -> bool {
        self.connections.get(peer).is_some_and(|connection| {
            connection.is_stuck(&mut self.holes, self.setup.clock.coarse())
        })
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters {
            rejected: self.listener.rejected(),
            ..LinkCounters::default()
        }
    }
}

impl Wait for Tcp {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.watch.readable.as_fd(), self.watch.writable.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        self.tend_bursts(true);
        if !self.arrivals.is_empty() || !self.ended.is_empty() {
            return Arm::Ready;
        }
        Arm::Sleep(self.listener.retry_after())
    }
}
