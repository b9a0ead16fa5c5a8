//! InfiniBand and RoCE over one datagram queue pair, for more peers than a NIC has connections.
//!
//! `verbs` has one of these too, for its hellos and for the peers that get no connection.

tautline_transport::driver!(VerbsUd, builtin = "verbs-ud");

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use std::io;
use tautline_hw::shared::SourceBuf;
use tautline_transport::Identity;
use tautline_transport::connection::Hello;
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::{Address, Arm, Busy, Driver, Link, Loss, OpenError, Route, Setup, Wait};
use zerocopy::IntoBytes;

use self::spec::{SPEC, limits};
use crate::rdma::abi::{IBV_MTU_256, IBV_MTU_4096};
use crate::rdma::{AddressHandle, Channel, Datagrams, Nic, Port, Recipient, queue_key};
use crate::verbs::spec::IfaceAddress;

/// The most packets that one poll takes.
const BUDGET: usize = 32;
/// Starts a hello for a reliable connection, where a packet has its header. No header is these bytes.
const MARK: Header = *b"\x5c\xe1\xf7\x28verbs hello\x93\x0b\xd6\x4a\x71";

/// The way to one endpoint.
#[derive(Debug)]
pub struct Path {
    to: Recipient,
    max_packet: usize,
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.to, &other.to);
        Arc::ptr_eq(&ours.way, &theirs.way) && (ours.pair, ours.key) == (theirs.pair, theirs.key)
    }
}

/// The `verbs-ud` provider.
#[derive(Debug)]
pub struct VerbsUd {
    datagrams: Datagrams,
    /// All endpoints on one port share a handle.
    ways: HashMap<Port, Weak<AddressHandle>>,
    /// Whose entry of an address names it.
    wire_id: u8,
    mtu: u8,
    /// The hellos for reliable connections that the last poll found.
    pub(crate) hellos: Vec<Hello>,
    /// `None` if it is another link's, which then takes the events.
    channel: Option<Arc<Channel>>,
    nic: Arc<Nic>,
}

fn bytes_of(mtu: u8) -> usize {
    128 << u32::from(mtu).clamp(IBV_MTU_256, IBV_MTU_4096)
}

impl VerbsUd {
    /// A queue pair on which `depth` packets of up to `mtu` can wait in each direction.
    pub(crate) fn within(
        (nic, channel): (&Arc<Nic>, &Arc<Channel>),
        (identity, wire_id): (Identity, u8),
        depth: usize,
        mtu: u32,
    ) -> io::Result<Self> {
        let mtu = mtu.min(nic.link.active_mtu) as u8;
        Ok(Self {
            datagrams: Datagrams::new((nic, channel), identity, depth as u16, bytes_of(mtu))?,
            ways: HashMap::default(),
            wire_id,
            mtu,
            hellos: Vec::new(),
            channel: None,
            nic: nic.clone(),
        })
    }

    /// Sends a hello for a reliable connection, which may get lost.
    pub(crate) fn send_hello(&mut self, to: &Address, hello: Hello) -> Result<(), Loss> {
        let path = self.resolve(to)?;
        self.datagrams.wait_for_room();
        let sent = self.post(&path, &MARK, hello.as_bytes().into());
        sent.map_err(|error| Loss::os("posting to the NIC", error))
    }

    #[inline]
    fn post(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> io::Result<()> {
        self.datagrams.send(&path.to, |buffer| {
            buffer.copy_from(header[..].into()) + buffer.skip(HEADER).copy_from(body)
        })
    }
}

impl Driver for VerbsUd {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let nic = Nic::open(&setup.device)?;
        let need = 2 * limits::DEPTH * bytes_of(nic.link.active_mtu as u8);
        let failed = |error| OpenError(nic.explain("making queues", &error, need));
        let channel = Channel::new(&nic).map_err(failed)?;
        let name = (setup.identity, SPEC.wire_id);
        let link = Self::within((&nic, &channel), name, limits::DEPTH, IBV_MTU_4096);
        Ok(Self {
            channel: Some(channel),
            ..link.map_err(failed)?
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        let at = IfaceAddress::of(self.nic.port).with_ud_qp(self.datagrams.number());
        at.with_mtu(self.mtu).as_bytes().to_vec()
    }
}

impl Datagram for VerbsUd {
    const LINK: Link = SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        IfaceAddress::find(address, self.wire_id)
            .is_some_and(|at| at.port().shares_network_with(self.nic.port))
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let at = IfaceAddress::find(address, self.wire_id)
            .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        let (port, pair) = (at.port(), at.ud_qp());
        let way = match self.ways.get(&port).and_then(Weak::upgrade) {
            Some(way) => way,
            None => Arc::new(AddressHandle::new(&self.nic, port).map_err(|error| {
                Loss::os(
                    &format!("finding a route to it from {}", self.nic.name),
                    error,
                )
            })?),
        };
        if self.ways.len() == self.ways.capacity() {
            self.ways.retain(|_, other| other.strong_count() > 0);
        }
        self.ways.insert(port, Arc::downgrade(&way));
        let key = queue_key(address.identity());
        Ok(Path {
            to: Recipient { way, pair, key },
            max_packet: bytes_of(self.mtu.min(at.mtu())),
        })
    }

    fn route(&self, path: &Path) -> Route {
        Route {
            max_frame: path.max_packet - HEADER,
            ..Route::new(&SPEC, &self.nic.name)
        }
    }

    #[inline]
    fn send(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        if !self.datagrams.has_room() {
            return Err(Busy);
        }
        // A device that has failed shows as silence.
        let _ = self.post(path, header, body);
        Ok(())
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut deliver = |packet: SourceBuf<'_>| match packet.read::<Header>() {
            Some((MARK, body)) => match body.read() {
                Some((hello, _)) if self.channel.is_none() => self.hellos.push(hello),
                _ => arrivals.rejected(),
            },
            Some((header, body)) => arrivals.packet(&header, body, || None),
            None => arrivals.rejected(),
        };
        (0..BUDGET)
            .map_while(|_| self.datagrams.receive(&mut deliver))
            .count()
            > 0
    }
}

impl Wait for VerbsUd {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::from_iter(self.channel.as_deref().map(Channel::as_fd))
    }

    fn arm(&mut self) -> Arm {
        while self
            .channel
            .as_ref()
            .is_some_and(|it| it.take_event().is_some())
        {}
        let had_room = self.datagrams.has_room();
        match self.datagrams.arm() && had_room == self.datagrams.has_room() {
            true => Arm::Sleep(None),
            false => Arm::Ready,
        }
    }
}
