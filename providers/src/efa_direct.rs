//! AWS EFA, on the NIC's own rings.
//!
//! One SRD queue pair reaches every peer. The device delivers each packet once, in any order; the
//! engine orders them and cuts messages into packets.

#[doc(hidden)]
pub mod abi;
mod completions;
mod device;
mod paths;
mod rings;
mod rma_qp;

tautline_transport::driver!(EfaDirect, builtin = "efa-direct");

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

#[doc(hidden)]
pub use device::Efa;
#[doc(hidden)]
pub use paths::Path;
#[doc(hidden)]
pub use rings::Rings;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::os::fine_now;
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Caps, Described, Driver, Link, Loss, Memory, Mr, OneSided,
    OpenError, PeerId, Plan, RemoteKey, Rma, Route, Setup, Started, Wait,
};
use zerocopy::IntoBytes;

use self::abi::{EFADV_DEVICE_ATTR_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE};
use self::paths::{MIN_PACKET, Paths};
use self::rma_qp::RmaQp;
use self::spec::{IfaceAddress, Queue, Request, limits};
use crate::rdma::abi::{IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};
use crate::rdma::{Buffers, Channel, MrTable, queue_key, target_of, warn_of_frames};

/// A path may have one packet in flight for each this many requests that are free, so that
/// stalled peers leave some for the others.
const FREE_PER_HELD: usize = 4;
/// How long the last packets may wait for the device when the link closes.
const TIMEOUT: Duration = Duration::from_millis(200);
/// The owner of a request that is not in flight.
const NO_PATH: usize = usize::MAX;

/// A packet in flight, kept in case its receiver is not ready.
#[derive(Clone, Copy, Debug)]
struct Sent {
    request: Request,
    path: usize,
}

/// The `efa-direct` provider.
#[derive(Debug)]
pub struct EfaDirect {
    // The rings come first, so that the device has stopped before what it uses is freed.
    rings: Rings,
    rma_qp: Option<RmaQp>,
    /// By request id, which is also the index of its buffer in `outgoing`.
    sent: Box<[Sent; limits::SEND_DEPTH]>,
    free: Vec<u16>,
    /// The requests that found their receiver not ready, for the next tick.
    refused: Vec<u16>,
    /// The paths and tokens of operations that were stopped along with another path's.
    stopped: Vec<(usize, u64)>,
    paths: Paths,
    outgoing: Buffers,
    incoming: Buffers,
    /// Set while the RMA queue pair may be busy, or `stopped` hold anything.
    has_operations: bool,
    max_packet: usize,
    mr_table: MrTable,
    channel: Arc<Channel>,
    efa: Efa,
}

impl EfaDirect {
    fn attach(efa: Efa, setup: &Setup) -> io::Result<Self> {
        let channel = Channel::new(&efa.nic)?;
        let max_packet = limits::BUFFER_SIZE.min(efa.nic.link.max_msg_sz as usize);
        if max_packet < MIN_PACKET
            || usize::from(efa.features.inline_buf_size) < Request::INLINE.size
        {
            return Err(io::Error::other(
                "its packets or its inline sends are too short",
            ));
        }
        let qkey = queue_key(setup.identity);
        let mut link = Self {
            rings: Rings::new(
                &efa,
                limits::SEND_DEPTH,
                limits::RECEIVE_DEPTH,
                qkey,
                Some(&channel),
            )?,
            rma_qp: None,
            sent: Box::new(
                [Sent {
                    request: Request::new(),
                    path: NO_PATH,
                }; _],
            ),
            free: (0..limits::SEND_DEPTH as u16).collect(),
            refused: Vec::with_capacity(limits::SEND_DEPTH),
            stopped: Vec::new(),
            paths: Paths::default(),
            outgoing: Buffers::new(&efa.nic, limits::SEND_DEPTH, limits::BUFFER_SIZE)?,
            incoming: Buffers::new(&efa.nic, limits::RECEIVE_DEPTH, limits::BUFFER_SIZE)?,
            has_operations: false,
            max_packet,
            mr_table: MrTable::new(&efa.nic),
            channel,
            efa,
        };
        for id in 0..limits::RECEIVE_DEPTH as u16 {
            // SAFETY: the buffers outlive the rings, which have room for each.
            unsafe { link.rings.offer(id, link.incoming.piece(id, max_packet)) };
        }
        link.rings.give_back();
        link.open_rma_qp();
        Ok(link)
    }

    /// Without an RMA queue pair, the engine uses frames.
    fn open_rma_qp(&mut self) {
        if self.remote_rights() != 0 {
            let need = limits::RMA_QP_DEPTH * limits::MAX_STAGED;
            let rma_qp = RmaQp::new(&self.efa, &self.channel);
            let nic = &self.efa.nic;
            let warn = |error: &_| warn_of_frames(&nic.explain("making a queue pair", error, need));
            self.rma_qp = rma_qp.inspect_err(warn).ok();
        }
    }

    /// The rights that the device's generation lets peers use.
    fn remote_rights(&self) -> i32 {
        let right = |capability, right| if self.efa.has(capability) { right } else { 0 };
        right(EFADV_DEVICE_ATTR_CAPS_RDMA_READ, IBV_ACCESS_REMOTE_READ)
            | right(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE)
    }
}

/// Fills in a request whose packet is too long to go inline.
#[inline(never)]
fn stage(
    request: &mut Request,
    to: &Path,
    id: u16,
    outgoing: &Buffers,
    header: &Header,
    body: SourceBuf<'_>,
) {
    let buffer = outgoing.get(id);
    buffer.copy_from(header[..].into());
    buffer.skip(HEADER).copy_from(body);
    *request = to
        .blank
        .with_id(id)
        .sending(outgoing.piece(id, HEADER + body.len()));
}

impl Drop for EfaDirect {
    fn drop(&mut self) {
        // Destroying the queue pair would discard the goodbyes that are still in it.
        self.rings.ring();
        let (began, mut in_flight) = (
            fine_now(),
            limits::SEND_DEPTH - self.free.len() - self.refused.len(),
        );
        while in_flight > 0 && fine_now() < began + TIMEOUT {
            match self.rings.take() {
                Some(completion) => in_flight -= usize::from(completion.queue() == Queue::SEND),
                None => std::thread::yield_now(),
            }
        }
    }
}

impl Datagram for EfaDirect {
    const LINK: Link = spec::SPEC.link;

    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(spec::SPEC.wire_id).is_some()
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        self.paths.resolve(&self.efa, address, self.max_packet)
    }

    fn forget(&mut self, path: Path) {
        self.rings.ring();
        if let Some(rma_qp) = self.rma_qp.take_if(|rma_qp| rma_qp.serves(&path)) {
            self.stopped.extend(rma_qp.stop());
            self.open_rma_qp();
        }
        self.stopped.retain(|(index, _)| *index != path.index);
        self.paths.forget(path.index);
    }

    fn route(&self, path: &Path) -> Route {
        Route {
            mode: match (
                self.efa.has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
                self.efa.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
            ) {
                (_, true) => "",
                (true, false) => "no RDMA write",
                (false, false) => "no RDMA",
            },
            max_frame: path.max_packet - HEADER,
            max_copy: self.efa.features.max_rdma_size as usize,
            reaches_gpu: self.efa.has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ)
                && self.efa.nic.takes_dma_bufs(),
            ..Route::new(Self::SPEC, &self.efa.nic.name)
        }
    }

    #[inline(always)]
    fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let state = self.paths.states.get_mut(to.index).ok_or(Busy)?;
        if state.in_flight * FREE_PER_HELD >= self.free.len() {
            return Err(Busy);
        }
        let id = self.free.pop().ok_or(Busy)?;
        state.in_flight += 1;
        // The request is built where it is kept, which spares copies of it.
        let Sent { request, path } = &mut self.sent[usize::from(id) % limits::SEND_DEPTH];
        let len = HEADER + body.len();
        *path = to.index;
        if body.len() <= Request::INLINE.size - HEADER {
            *request = to.blank.with_id(id).sending_inline(len);
            let (start, rest) = request.inline_mut().split_at_mut(HEADER);
            start.copy_from_slice(header);
            DestBuf::from(rest).copy_from(body);
        } else {
            stage(request, to, id, &self.outgoing, header, body);
        }
        // SAFETY: its buffer is its own until it completes, and there is an id for each slot.
        unsafe { self.rings.post(*request) };
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.rings.ring();
    }

    #[inline(always)]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let moved = self.take_completions(arrivals);
        if self.has_operations {
            return self.poll_operations(arrivals) | moved;
        }
        moved
    }

    fn tick(&mut self, now: Duration, _arrivals: &mut impl Arrivals<Path>) {
        self.repeat_refused();
        self.mr_table.tidy(now);
    }
}

impl Driver for EfaDirect {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let efa = Efa::open(&setup.device)?;
        let (nic, need) = (
            efa.nic.clone(),
            (limits::SEND_DEPTH + limits::RECEIVE_DEPTH) * limits::BUFFER_SIZE,
        );
        Self::attach(efa, setup)
            .map_err(|error| OpenError(nic.explain("making queues", &error, need)))
    }

    fn iface_address(&self) -> Vec<u8> {
        let iface_address = IfaceAddress::new()
            .with_gid(self.efa.nic.port.gid)
            .with_queue_pair(self.rings.number());
        iface_address
            .with_max_packet(self.max_packet as u16)
            .as_bytes()
            .to_vec()
    }

    fn missing_caps(&self) -> Caps {
        let unless = |has, caps| if has { Caps::NONE } else { caps };
        let can_write = self.efa.has(EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE);
        unless(self.rings.raises_events(), Caps::WAIT_FD) | unless(can_write, Caps::RMA)
    }
}

impl Wait for EfaDirect {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.channel.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        self.rings.ring();
        let mut all = [
            Some(&mut self.rings),
            self.rma_qp.as_mut().map(|rma_qp| &mut rma_qp.rings),
        ];
        while let Some(queue) = self.channel.take_event() {
            all.iter_mut()
                .flatten()
                .for_each(|rings| rings.note_event(queue));
        }
        let (mut is_ready, mut must_nap) = (!self.stopped.is_empty(), !self.refused.is_empty());
        for rings in all.into_iter().flatten() {
            if rings.raises_events() {
                rings.arm();
            } else {
                must_nap = true;
            }
            is_ready |= rings.is_ready();
        }
        if is_ready {
            Arm::Ready
        } else if must_nap {
            Arm::nap(Self::SPEC)
        } else {
            Arm::Sleep(None)
        }
    }
}

// SAFETY: `deregister_mr` deregisters all but an idle source, which the NIC only reads.
unsafe impl Memory for EfaDirect {
    unsafe fn register_mr(
        &mut self,
        _to: PeerId,
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        // SAFETY: the caller makes the same promise.
        unsafe {
            self.mr_table
                .register_mr(memory, access, self.remote_rights())
        }
    }

    unsafe fn register_source(&mut self, _to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        let can_read = self.efa.has(EFADV_DEVICE_ATTR_CAPS_RDMA_READ);
        can_read.then(|| self.mr_table.register_source(memory.as_source()))?
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        self.mr_table.deregister_mr(&mr, is_idle);
    }
}

// SAFETY: only the RMA queue pair touches the application's memory, and `forget` destroys it if it
// must.
unsafe impl Rma<Path> for EfaDirect {
    unsafe fn one_sided(
        &mut self,
        path: &Path,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let right = match operation {
            OneSided::Get(_) => IBV_ACCESS_REMOTE_READ,
            OneSided::Put(_) => IBV_ACCESS_REMOTE_WRITE,
            OneSided::Atomic(..) => 0,
        };
        // The two devices may be of different generations.
        if remote.key & (right & self.remote_rights()) as u64 == 0
            || operation.needs().0 > self.efa.features.max_rdma_size as usize
        {
            return Started::Unsupported;
        }
        let target = match target_of(remote, offset, operation) {
            Ok(target) => target,
            Err(outcome) => return outcome,
        };
        let Some(rma_qp) = &mut self.rma_qp else {
            return Started::Unsupported;
        };
        self.has_operations = true;
        // SAFETY: the caller makes the same promise.
        unsafe { rma_qp.start(path, target, operation, token, &mut self.mr_table) }
    }
}

impl Bulk for EfaDirect {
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
