//! The datagram queue pair on which strangers make contact.

use std::io;
use std::sync::Arc;

use tautline_transport::connection::Hello;
use tautline_transport::{Address, Identity};
use zerocopy::{FromBytes, IntoBytes};

use super::spec::{self, IfaceAddress};
use crate::rdma::{AddressHandle, Channel, Datagrams, Nic, Port, Recipient, queue_key};

/// How many hellos can wait in each direction.
const DEPTH: u16 = 128;

/// The entry for reliable connections in an address.
pub(super) fn iface_address_in(address: &Address) -> Option<IfaceAddress> {
    IfaceAddress::read_from_bytes(address.iface_address(spec::SPEC.wire_id)?).ok()
}

impl IfaceAddress {
    pub(crate) fn of(Port { gid, lid }: Port, ud_qp: u32) -> Self {
        Self::new().with_gid(gid).with_lid(lid).with_ud_qp(ud_qp)
    }

    pub(crate) fn port(&self) -> Port {
        Port {
            gid: *self.gid(),
            lid: self.lid(),
        }
    }
}

#[derive(Debug)]
pub(super) struct UdQp {
    datagrams: Datagrams,
    nic: Arc<Nic>,
}

impl UdQp {
    pub fn new(nic: &Arc<Nic>, channel: &Arc<Channel>, identity: Identity) -> io::Result<Self> {
        Ok(Self {
            datagrams: Datagrams::new((nic, channel), identity, DEPTH, Hello::SIZE)?,
            nic: nic.clone(),
        })
    }

    pub fn iface_address(&self) -> IfaceAddress {
        IfaceAddress::of(self.nic.port, self.datagrams.number())
    }

    /// Sends a hello, which may get lost.
    pub fn send(
        &mut self,
        to: &Address,
        iface_address: &IfaceAddress,
        hello: Hello,
    ) -> io::Result<()> {
        self.datagrams.wait_for_room();
        let to = Recipient {
            way: Arc::new(AddressHandle::new(&self.nic, iface_address.port())?),
            pair: iface_address.ud_qp(),
            key: queue_key(to.identity()),
        };
        self.datagrams
            .send(&to, |buffer| buffer.copy_from(hello.as_bytes().into()))
    }

    /// The next arrival, which holds `None` if it is no hello.
    pub fn receive(&mut self) -> Option<Option<Hello>> {
        self.datagrams
            .receive(|bytes| bytes.read().map(|(hello, _)| hello))
    }

    /// Asks for an event at the next arrival, and says whether it is safe to sleep.
    pub fn arm(&mut self) -> bool {
        self.datagrams.arm()
    }
}
