//! A provider over Unix datagram sockets, which the kernel keeps reliable and in order.

/// What `acme.toml` generates.
pub mod spec {
    tautline_hw::provider!(path = "acme.toml");
}

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use spec::limits::MAX_FRAME;
use spec::{Header, SPEC};
use tautline_transport::{
    Address, Arm, Busy, Described, Driver, Frame, LinkCounters, Loss, OpenError, PeerId, PeerMap,
    Route, Setup, Sink, Spec, Transport,
};
use zerocopy::{FromBytes, IntoBytes};

/// More than the kernel queues for one socket.
const POLL_BUDGET: usize = 1024;

/// The `acme` provider.
pub struct Acme {
    socket: UnixDatagram,
    peers: PeerMap<Address>,
    own: Address,
    packet: Vec<u8>,
    was_busy: bool,
    rejected: u64,
    setup: Setup,
}

fn name(address: &Address) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("acme-{:x}", address.identity().id))
}

impl Described for Acme {
    const SPEC: &'static Spec = &SPEC;
}

impl Driver for Acme {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let own = Address::new(setup.identity).with_link(SPEC.wire_id, &[]);
        let own = own.expect("an empty locator fits");
        let socket = name(&own).and_then(|name| UnixDatagram::bind_addr(&name));
        let socket = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        Ok(Self {
            socket: socket.map_err(|error| OpenError::os("binding a socket", error))?,
            peers: PeerMap::default(),
            own,
            packet: vec![0; Header::SIZE + MAX_FRAME],
            was_busy: false,
            rejected: 0,
            setup: setup.clone(),
        })
    }

    fn locator(&self) -> Vec<u8> {
        Vec::new()
    }
}

impl Acme {
    /// Sends the header and the first `len` bytes after it in `packet`.
    fn transmit(&mut self, to: &Address, header: Header, len: usize) -> io::Result<usize> {
        let header = header
            .with_secret(to.identity().secret)
            .with_sender(self.own.to_bytes());
        self.packet[..Header::SIZE].copy_from_slice(header.as_bytes());
        self.socket
            .send_to_addr(&self.packet[..Header::SIZE + len], &name(to)?)
    }

    /// `None` if the packet is no peer's.
    fn deliver(&mut self, len: usize, sink: &mut impl Sink) -> Option<()> {
        let (header, payload) = Header::read_from_prefix(&self.packet[..len]).ok()?;
        let sender = Address::from_bytes(header.sender()).ok();
        let sender = sender.filter(|_| header.secret() == self.setup.identity.secret)?;
        let peer = sink.admit(&sender)?;
        if self.peers.get(peer).is_none() {
            self.peers.insert(peer, sender);
        }
        if header.farewell() {
            sink.lost(peer, Loss::exited());
        } else {
            sink.frame(peer, header.kind(), header.word(), payload.into());
        }
        Some(())
    }
}

// SAFETY: frames are copied during the calls that lend them, and no memory is exposed.
unsafe impl Transport for Acme {
    fn reaches(&self, address: &Address) -> bool {
        address.identity().host == self.setup.identity.host
            && address.locator(SPEC.wire_id).is_some()
    }

    fn connect(&mut self, peer: PeerId, address: &Address, _own: &Address) -> Result<(), Loss> {
        self.peers.insert(peer, *address);
        Ok(())
    }

    fn disconnect(&mut self, peer: PeerId) {
        if let Some(address) = self.peers.remove(peer) {
            let _ = self.transmit(&address, Header::new().with_farewell(true), 0);
        }
    }

    fn route(&self, _peer: PeerId) -> Route {
        Route {
            spec: &SPEC,
            device: self.setup.device.name.clone(),
            mode: "",
            max_frame: MAX_FRAME,
            max_stream_frame: MAX_FRAME,
            max_eager: 2 * MAX_FRAME,
            max_copy: 0,
        }
    }

    fn try_send(&mut self, to: PeerId, frame: Frame<'_>, _more: bool) -> Result<(), Busy> {
        let address = *self.peers.get(to).ok_or(Busy)?;
        frame.copy_to((&mut self.packet[Header::SIZE..]).into());
        let header = Header::new().with_kind(frame.kind).with_word(frame.word);
        let sent = self.transmit(&address, header, frame.payload_len());
        self.was_busy |= sent.is_err();
        sent.map(drop).map_err(|_| Busy)
    }

    fn flush(&mut self) {}

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        for count in 0..POLL_BUDGET {
            let Ok(len) = self.socket.recv(&mut self.packet) else {
                return count > 0;
            };
            self.rejected += u64::from(self.deliver(len, sink).is_none());
        }
        true
    }

    fn tick(&mut self, _now: Duration, sink: &mut impl Sink) {
        let has_exited = |address: &Address| {
            let knock =
                UnixDatagram::unbound().and_then(|probe| probe.connect_addr(&name(address)?));
            knock.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        let exited = self
            .peers
            .iter_mut()
            .filter(|(_, address)| has_exited(address));
        let exited: Vec<PeerId> = exited.map(|(peer, _)| peer).collect();
        self.poll(sink);
        for peer in exited {
            sink.lost(peer, Loss::exited());
        }
    }

    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    /// Nothing announces room in a peer's queue, or a peer's exit.
    fn arm(&mut self) -> Arm {
        let millis = if std::mem::take(&mut self.was_busy) {
            1
        } else {
            100
        };
        Arm::Sleep(Some(Duration::from_millis(millis)))
    }

    fn is_settled(&mut self, _peer: PeerId) -> bool {
        true
    }

    fn counters(&self) -> LinkCounters {
        LinkCounters {
            rejected: self.rejected,
            ..LinkCounters::default()
        }
    }
}
