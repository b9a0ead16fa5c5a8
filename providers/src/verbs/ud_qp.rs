//! The datagram queue pair on which strangers make contact.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tautline_transport::connection::Hello;
use tautline_transport::{Address, Identity};
use zerocopy::{FromBytes, IntoBytes};

use super::spec::{self, IfaceAddress};
use crate::rdma::abi::*;
use crate::rdma::{
    AddressHandle, Buffers, Channel, CompletionQueue, Nic, Port, QueuePair, queue_key,
};

/// How many hellos can wait in each direction. The first buffers receive, and the rest send.
const DEPTH: u16 = 128;
/// The routing header that precedes each datagram in its buffer.
const GRH: usize = 40;
/// How long the last hellos, or one of a burst, may wait for the NIC.
const TIMEOUT: Duration = Duration::from_millis(200);

/// The entry for reliable connections in an address.
pub(super) fn iface_address_in(address: &Address) -> Option<IfaceAddress> {
    IfaceAddress::read_from_bytes(address.iface_address(spec::SPEC.wire_id)?).ok()
}

pub(super) fn port_of(iface_address: &IfaceAddress) -> Port {
    Port {
        gid: *iface_address.gid(),
        lid: iface_address.lid(),
    }
}

/// Whether both are on InfiniBand, or both on RoCE with one version of IP.
pub(super) fn same_network(a: &IfaceAddress, b: &IfaceAddress) -> bool {
    let kind = |it: &IfaceAddress| {
        (
            it.lid() == 0,
            Ipv6Addr::from(*it.gid()).to_ipv4_mapped().is_some(),
        )
    };
    kind(a) == kind(b)
}

#[derive(Debug)]
pub(super) struct UdQp {
    pair: QueuePair,
    /// The ways of the hellos being sent, oldest first.
    sending: VecDeque<AddressHandle>,
    sent: u16,
    /// The buffers that hold unread arrivals, with their lengths.
    arrived: VecDeque<(u16, usize)>,
    buffers: Buffers,
    completions: Arc<CompletionQueue>,
    nic: Arc<Nic>,
}

impl UdQp {
    pub fn new(nic: &Arc<Nic>, channel: &Arc<Channel>, identity: Identity) -> io::Result<Self> {
        let completions = CompletionQueue::new(nic, 2 * usize::from(DEPTH), Some(channel))?;
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH.into(),
            max_recv_wr: DEPTH.into(),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut wanted = ibv_qp_init_attr {
            cap,
            qp_type: IBV_QPT_UD,
            ..Default::default()
        };
        let ud_qp = Self {
            // SAFETY: it has no shared receive queue.
            pair: unsafe { QueuePair::new(&completions, &mut wanted) }?,
            sending: VecDeque::new(),
            sent: 0,
            arrived: VecDeque::new(),
            buffers: Buffers::new(nic, 2 * usize::from(DEPTH), GRH + Hello::SIZE)?,
            completions,
            nic: nic.clone(),
        };
        ud_qp.pair.start_datagrams(queue_key(identity), None)?;
        (0..DEPTH).for_each(|buffer| ud_qp.post_buffer(buffer));
        Ok(ud_qp)
    }

    pub fn iface_address(&self) -> IfaceAddress {
        let Port { gid, lid } = self.nic.port;
        IfaceAddress::new()
            .with_gid(gid)
            .with_lid(lid)
            .with_ud_qp(self.pair.number())
    }

    /// Sends a hello, which may get lost.
    pub fn send(
        &mut self,
        to: &Address,
        iface_address: &IfaceAddress,
        hello: Hello,
    ) -> io::Result<()> {
        if !self.wait_until_sending(usize::from(DEPTH) - 1) {
            return Ok(());
        }
        let way = AddressHandle::new(&self.nic, port_of(iface_address))?;
        let buffer = DEPTH + self.sent % DEPTH;
        self.buffers.get(buffer).copy_from(hello.as_bytes().into());
        let mut piece = self.buffers.piece(buffer, Hello::SIZE).into();
        let mut request = ibv_send_wr {
            wr_id: buffer.into(),
            sg_list: &mut piece,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            target: way.raw() as u64,
            first: [iface_address.ud_qp(), queue_key(to.identity())],
            ..Default::default()
        };
        // SAFETY: the buffer and the way are kept until the request completes.
        unsafe { self.pair.post(&mut request) }?;
        self.sending.push_back(way);
        self.sent = self.sent.wrapping_add(1);
        Ok(())
    }

    /// The next arrival, which holds `None` if it is no hello.
    pub fn receive(&mut self) -> Option<Option<Hello>> {
        if self.arrived.is_empty() {
            self.poll();
        }
        let (buffer, len) = self.arrived.pop_front()?;
        let hello = self
            .buffers
            .get(buffer)
            .take(len)
            .as_source()
            .skip(GRH)
            .read();
        self.post_buffer(buffer);
        Some(hello.map(|(hello, _)| hello))
    }

    /// Asks for an event at the next arrival, and says whether it is safe to sleep.
    pub fn arm(&mut self) -> bool {
        let is_armed = self.completions.arm();
        while self.poll() {}
        is_armed && self.arrived.is_empty()
    }

    fn poll(&mut self) -> bool {
        let mut batch = [ibv_wc::default(); 4];
        let count = self.completions.poll(&mut batch);
        for entry in &batch[..count] {
            match u16::try_from(entry.wr_id) {
                Ok(buffer @ ..DEPTH) if entry.status == IBV_WC_SUCCESS => {
                    self.arrived.push_back((buffer, entry.byte_len as usize))
                }
                // Posting to a queue pair that has failed would only fail again.
                Ok(..DEPTH) if entry.status == IBV_WC_WR_FLUSH_ERR => {}
                Ok(buffer @ ..DEPTH) => self.arrived.push_back((buffer, 0)),
                _ => drop(self.sending.pop_front()),
            }
        }
        count > 0
    }

    fn wait_until_sending(&mut self, at_most: usize) -> bool {
        let began = Instant::now();
        while self.sending.len() > at_most && began.elapsed() < TIMEOUT {
            if !self.poll() {
                std::thread::yield_now();
            }
        }
        self.sending.len() <= at_most
    }

    fn post_buffer(&self, buffer: u16) {
        let mut piece = self.buffers.piece(buffer, GRH + Hello::SIZE).into();
        let mut request = ibv_recv_wr {
            wr_id: buffer.into(),
            sg_list: &mut piece,
            num_sge: 1,
            ..Default::default()
        };
        // SAFETY: the buffer outlives the queue pair, which has room for each.
        unsafe { (self.nic.data_path.post_recv)(self.pair.raw(), &mut request, &mut null_mut()) };
    }
}

impl Drop for UdQp {
    fn drop(&mut self) {
        self.wait_until_sending(0);
    }
}
