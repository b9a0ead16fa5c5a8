//! The socket, or for a while the two sockets, that join us to one peer.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use tautline_hw::shared::SourceBuf;
use tautline_transport::connection::{Hello, Manager, StateMachine};
use tautline_transport::os::{Interest, Poller, Socket};
use tautline_transport::{Address, Busy, Frame, Loss, LossKind, PeerId, Setup, Sink};
use zerocopy::IntoBytes;

use super::health::{BlackHoles, Info};
use super::queue_limit::QueueLimit;
use super::reader::{Fault, Reader};
use super::sockets;
use super::writer::{self, Writer};

/// A listener drops a caller that is slow with its hello, so a busy caller must be able to redial.
const DIALS: u32 = 3;

/// A socket whose request has been heard.
#[derive(Debug)]
pub(super) struct Arrival {
    pub socket: Socket,
    pub address: Address,
    pub request: Hello,
}

/// Who has data, and who has room again.
#[derive(Debug)]
pub(super) struct Watch {
    pub readable: Poller,
    /// Holds only the stalled sockets.
    pub writable: Poller,
    stalled: usize,
}

impl Watch {
    pub fn new(readable: Poller, writable: Poller) -> Self {
        Self {
            readable,
            writable,
            stalled: 0,
        }
    }

    #[inline]
    pub fn has_stalled(&self) -> bool {
        self.stalled > 0
    }
}

/// When both sides dial at once, the connection from the lower id is kept. The other one carries
/// the higher id's frames until it can be closed with none in flight.
#[derive(Debug)]
enum Spare {
    Reading(Socket),
    Writing(Socket),
}

#[derive(Debug)]
struct Dialling {
    to: SocketAddr,
    segment_size: Option<u32>,
    hello: Hello,
    dials: u32,
}

#[derive(Debug)]
pub(super) struct Connection {
    socket: Option<Socket>,
    spare: Option<Spare>,
    reader: Reader,
    writer: Writer,
    queue_limit: QueueLimit,
    /// Until the hello is out.
    dialling: Option<Dialling>,
    /// The socket is in `Watch::writable`, and takes no frames.
    stalled: bool,
    /// Whether the link's list of bursts has it.
    is_bursting: bool,
    pub state: StateMachine,
    pub is_local: bool,
    /// Later connections from the same peer, which wait for this one to end.
    pub successors: Vec<Arrival>,
}

impl Connection {
    pub fn new(state: StateMachine, is_local: bool) -> Self {
        Self {
            socket: None,
            spare: None,
            reader: Reader::default(),
            writer: Writer::default(),
            queue_limit: QueueLimit::default(),
            dialling: None,
            stalled: false,
            is_bursting: false,
            state,
            is_local,
            successors: Vec::new(),
        }
    }

    fn reading(&self) -> Option<&Socket> {
        let is_spare = matches!(self.spare, Some(Spare::Reading(_)));
        reading(&self.spare, &self.socket).filter(|_| is_spare || self.dialling.is_none())
    }

    fn writing(&self) -> Option<&Socket> {
        writing(&self.spare, &self.socket)
    }

    /// The address that its packets leave from.
    pub fn source(&self) -> Option<IpAddr> {
        sockets::ip_of(rustix::net::getsockname(self.writing()?).ok())
    }

    pub fn is_stuck(&self, holes: &mut BlackHoles, now: Duration) -> bool {
        let Some(socket) = self.writing().filter(|_| self.dialling.is_none()) else {
            return true;
        };
        let info = Info::of(socket);
        if info.is_stuck()
            && let Some(to) = sockets::ip_of(rustix::net::getpeername(socket).ok().flatten())
        {
            holes.examine(to, &info, writer::unacknowledged(socket).unwrap_or(0), now);
        }
        info.is_stuck()
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub fn is_flushed(&self) -> bool {
        let acknowledged = || self.writing().is_none_or(writer::is_acknowledged);
        self.writer.is_empty() && (self.dialling.is_some() || acknowledged())
    }

    #[cold]
    fn fail(&mut self, errno: Errno) {
        self.state.fail(match errno {
            Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED if self.is_local => Loss::exited(),
            // From another host, only an orderly end is sure to be the peer's own.
            Errno::PIPE => Loss::exited(),
            Errno::CONNRESET => Loss::new(
                LossKind::Unreachable,
                "the connection was reset, by a firewall or by the end of its process",
            ),
            Errno::CONNREFUSED => Loss::new(
                LossKind::Refused,
                "nothing answers on its port; its process has ended, or a firewall rejects the port (see TAUTLINE_PORTS)",
            ),
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH => Loss::new(
                LossKind::Unreachable,
                format!("{errno}; check the route, the firewall and TAUTLINE_DEVICE on both hosts"),
            ),
            _ => Loss::os("using its socket", errno),
        });
    }

    fn set_stalled(&mut self, stalled: bool, peer: PeerId, watch: &mut Watch) {
        let Some(socket) = self.writing().filter(|_| stalled != self.stalled) else {
            return;
        };
        if !stalled {
            watch.writable.remove(socket);
            watch.stalled -= 1;
        } else if let Err(error) = watch.writable.add(socket, peer.0.into(), Interest::Write) {
            self.state.fail(Loss::os("watching its socket", error));
            return;
        } else {
            watch.stalled += 1;
        }
        self.stalled = stalled;
    }

    fn watch_reading(&mut self, peer: PeerId, watch: &Watch) {
        if let Some(socket) = self.reading()
            && let Err(error) = watch.readable.add(socket, peer.0.into(), Interest::Read)
        {
            self.state.fail(Loss::os("watching its socket", error));
        }
    }

    pub fn unwatch(&mut self, watch: &mut Watch) {
        self.set_stalled(false, PeerId(0), watch);
        if let Some(socket) = self.reading() {
            watch.readable.remove(socket);
        }
    }

    /// Prepares a call, which `resume` makes.
    pub fn dial(&mut self, to: SocketAddr, segment_size: Option<u32>, manager: &Manager) {
        let hello = self.state.take_hello(manager);
        self.dialling = hello.map(|hello| Dialling {
            to,
            segment_size,
            hello,
            dials: DIALS,
        });
    }

    /// Goes on with what stalled.
    pub fn resume(&mut self, peer: PeerId, setup: &Setup, watch: &mut Watch) {
        if self.dialling.is_none() {
            return self.write(peer, SourceBuf::EMPTY, watch);
        }
        self.set_stalled(false, peer, watch);
        match self.greet(setup) {
            Ok(true) => {
                self.dialling = None;
                self.watch_reading(peer, watch);
            }
            Ok(false) => self.set_stalled(true, peer, watch),
            Err(errno) => self.fail(errno),
        }
    }

    /// Whether the hello went out. It always fits a new socket whole.
    fn greet(&mut self, setup: &Setup) -> Result<bool, Errno> {
        let Some(dialling) = &mut self.dialling else {
            return Ok(true);
        };
        loop {
            let socket = match self.socket.take() {
                Some(socket) => socket,
                None => sockets::dial(dialling.to, dialling.segment_size, setup)?,
            };
            let said = socket
                .receive(&mut [0])
                .and_then(|_| socket.send(dialling.hello.as_bytes()));
            match said {
                Ok(len) => {
                    self.socket = Some(socket);
                    return Ok(len > 0);
                }
                Err(Errno::PIPE | Errno::CONNRESET) if dialling.dials > 1 => dialling.dials -= 1,
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Takes a connection that the peer made. `ours_wins` settles a tie.
    pub fn answer(
        &mut self,
        peer: PeerId,
        theirs: Socket,
        ours_wins: bool,
        manager: &Manager,
        watch: &mut Watch,
    ) {
        self.unwatch(watch);
        let greeted = self.dialling.take().is_none();
        (self.socket, self.spare) = match self.socket.take().filter(|_| greeted) {
            None => {
                self.state.heard();
                (Some(theirs), None)
            }
            Some(ours) if ours_wins => (Some(ours), Some(Spare::Reading(theirs))),
            Some(ours) => (Some(theirs), Some(Spare::Writing(ours))),
        };
        if let Some(accept) = self.state.take_hello(manager) {
            self.writer.queue_hello(&accept);
        }
        self.watch_reading(peer, watch);
        self.flush(peer, watch);
    }

    /// Closes the spare connection once the peer knows of it and holds all its bytes. True if that is
    /// still to come.
    pub fn keep_moving(&mut self, watch: &mut Watch) -> bool {
        let is_moving = !self.state.is_over() && matches!(self.spare, Some(Spare::Writing(_)));
        let is_done = is_moving && self.state.is_open() && self.is_flushed();
        if is_done {
            self.set_stalled(false, PeerId(0), watch);
            self.spare = None;
            self.writer.merging = Default::default();
        }
        is_moving && !is_done
    }

    /// Follows a read or a write, after which a burst may need [`Connection::tend_burst`].
    #[inline]
    pub fn note_burst(&mut self, peer: PeerId, bursting: &mut Vec<PeerId>) {
        if !self.is_bursting
            && (self.writer.merging.is_holding() || self.reader.acknowledging.is_owed())
        {
            self.is_bursting = true;
            bursting.push(peer);
        }
    }

    /// Acknowledges the peer's burst, and ends ours if it `is_over` or has paused. True if it goes on.
    pub fn tend_burst(&mut self, is_over: bool) -> bool {
        if let Some(socket) = reading(&self.spare, &self.socket) {
            self.reader.acknowledging.settle(socket, is_over);
        }
        let (merging, socket) = (&mut self.writer.merging, writing(&self.spare, &self.socket));
        if let Some(socket) =
            socket.filter(|_| merging.is_holding() && (is_over || merging.has_paused()))
        {
            merging.release(socket);
        }
        self.is_bursting =
            (merging.is_holding() || self.reader.acknowledging.is_owed()) && socket.is_some();
        self.is_bursting
    }

    /// Follows whatever may have failed, so that idle connections need never be looked at.
    #[inline]
    pub fn note_end(&self, peer: PeerId, ended: &mut Vec<PeerId>) {
        if self.state.has_report() && !ended.contains(&peer) {
            ended.push(peer);
        }
    }

    /// True if the frame begins a batch, which `flush` must follow.
    #[inline]
    pub fn send(
        &mut self,
        peer: PeerId,
        frame: Frame<'_>,
        more: bool,
        watch: &mut Watch,
    ) -> Result<bool, Busy> {
        if self.stalled || self.state.is_over() {
            return Err(Busy);
        }
        if frame.kind == Frame::STREAM
            && !self.is_local
            && let Some(socket) = writing(&self.spare, &self.socket)
        {
            self.queue_limit
                .follow(socket, frame.body.len(), Frame::hint(frame.word).1);
        }
        let first = self.writer.is_empty();
        let body = self.writer.queue(frame);
        if more && body.is_empty() && !self.writer.is_batch_full() {
            return Ok(first);
        }
        self.write(peer, body, watch);
        Ok(false)
    }

    #[inline]
    pub fn flush(&mut self, peer: PeerId, watch: &mut Watch) {
        if !self.stalled && !self.writer.is_empty() {
            self.write(peer, SourceBuf::EMPTY, watch);
        }
    }

    #[inline]
    fn write(&mut self, peer: PeerId, body: SourceBuf<'_>, watch: &mut Watch) {
        let Some(socket) = writing(&self.spare, &self.socket) else {
            return;
        };
        let written = self.writer.write(socket, body);
        if self.spare.is_none() && self.writer.is_empty() && !self.writer.merging.is_holding() {
            self.reader.acknowledging.forget();
        }
        match written {
            Ok(()) if self.stalled != self.writer.is_empty() => {}
            Ok(()) => self.set_stalled(!self.stalled, peer, watch),
            Err(errno) => self.fail(errno),
        }
    }

    #[inline]
    pub fn read(
        &mut self,
        peer: PeerId,
        scratch: &mut [u8],
        manager: &Manager,
        watch: &mut Watch,
        sink: &mut impl Sink,
    ) -> bool {
        let socket = match (&self.spare, &self.socket, &self.dialling) {
            (Some(Spare::Reading(socket)), ..) | (_, Some(socket), None) => socket,
            _ => return false,
        };
        let read = self.reader.read(socket, peer, scratch, sink);
        if let Some(answer) = self.reader.answer.take() {
            self.state.receive(manager, &answer);
        }
        match read {
            Ok(moved) => {
                self.writer.merging.has_read |= moved;
                moved
            }
            Err(fault) => self.stop_reading(fault, peer, watch),
        }
    }

    #[inline]
    pub fn has_brought_bulk(&self) -> bool {
        self.reader.is_after_stream()
    }

    /// True if there is another socket to go on with.
    #[cold]
    fn stop_reading(&mut self, fault: Fault, peer: PeerId, watch: &mut Watch) -> bool {
        let loss = match fault {
            Fault::Socket(Errno::PIPE) if self.reader.is_between_frames() => {
                let Some(Spare::Reading(spare)) = &self.spare else {
                    self.fail(Errno::PIPE);
                    return false;
                };
                watch.readable.remove(spare);
                self.spare = None;
                self.watch_reading(peer, watch);
                return true;
            }
            Fault::Socket(errno) => {
                self.fail(errno);
                return false;
            }
            Fault::Garbage => Loss::misbehaved("garbage on its socket"),
        };
        self.unwatch(watch);
        (self.socket, self.spare) = (None, None);
        self.state.fail(loss);
        false
    }
}

fn reading<'a>(spare: &'a Option<Spare>, socket: &'a Option<Socket>) -> Option<&'a Socket> {
    match spare {
        Some(Spare::Reading(spare)) => Some(spare),
        _ => socket.as_ref(),
    }
}

#[inline]
fn writing<'a>(spare: &'a Option<Spare>, socket: &'a Option<Socket>) -> Option<&'a Socket> {
    match spare {
        Some(Spare::Writing(spare)) => Some(spare),
        _ => socket.as_ref(),
    }
}
