//! InfiniBand and RoCE over one datagram queue pair, for more peers than a NIC has connections.

tautline_transport::driver!(VerbsUd, builtin = "verbs-ud");

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::{Address, Arm, Busy, Driver, Link, Loss, OpenError, Route, Setup, Wait};
use zerocopy::{FromBytes, IntoBytes};

use self::spec::{SPEC, limits};
use crate::rdma::abi::{IBV_MTU_256, IBV_MTU_4096};
use crate::rdma::{AddressHandle, Channel, Datagrams, Nic, Port, Recipient, queue_key};
use crate::verbs::spec::IfaceAddress;

/// The most packets that one poll takes.
const BUDGET: usize = 32;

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
    channel: Arc<Channel>,
    nic: Arc<Nic>,
}

/// An address is that of `verbs`, and then the MTU as verbs numbers it.
fn parse(address: &Address) -> Option<(Port, u32, u8)> {
    let (&mtu, rest) = address.iface_address(SPEC.wire_id)?.split_last()?;
    let at = IfaceAddress::read_from_bytes(rest).ok()?;
    Some((at.port(), at.ud_qp(), mtu))
}

fn bytes_of(mtu: u32) -> usize {
    128 << mtu.clamp(IBV_MTU_256, IBV_MTU_4096)
}

impl Driver for VerbsUd {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let nic = Nic::open(&setup.device)?;
        let max_packet = bytes_of(nic.link.active_mtu);
        let failed =
            |error| OpenError(nic.explain("making queues", &error, 2 * limits::DEPTH * max_packet));
        let channel = Channel::new(&nic).map_err(failed)?;
        let datagrams = Datagrams::new(
            (&nic, &channel),
            setup.identity,
            limits::DEPTH as u16,
            max_packet,
        );
        Ok(Self {
            datagrams: datagrams.map_err(failed)?,
            ways: HashMap::default(),
            channel,
            nic,
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        let at = IfaceAddress::of(self.nic.port, self.datagrams.number());
        [at.as_bytes(), &[self.nic.link.active_mtu as u8]].concat()
    }
}

impl Datagram for VerbsUd {
    const LINK: Link = SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        parse(address).is_some_and(|(port, ..)| port.shares_network_with(self.nic.port))
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let (port, pair, mtu) =
            parse(address).ok_or_else(|| Loss::misbehaved("a malformed address"))?;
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
            max_packet: bytes_of(self.nic.link.active_mtu.min(mtu.into())),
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
        let _ = self.datagrams.send(&path.to, |buffer| {
            buffer.copy_from(header[..].into()) + buffer.skip(HEADER).copy_from(body)
        });
        Ok(())
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut deliver = |packet: SourceBuf<'_>| match packet.read::<Header>() {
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
        vec![self.channel.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        while self.channel.take_event().is_some() {}
        let had_room = self.datagrams.has_room();
        match self.datagrams.arm() && had_room == self.datagrams.has_room() {
            true => Arm::Sleep(None),
            false => Arm::Ready,
        }
    }
}
