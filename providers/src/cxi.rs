//! Slingshot, on the command and event queues of a Cassini NIC.
//!
//! Packets go to one portal, whose buffers take them end to end; tags are matched in the engine.
//! The NIC and the site's retry handler repair loss, and credits keep the buffers from running out.
//! Where credits cannot, as with more peers than they are sized for, the target's NIC turns a packet
//! away and it is sent again.

mod commands;
mod events;
mod flows;
mod inbox;
mod job;
mod library;
mod memory;
mod nic;
mod outbox;
mod path;
mod reports;
mod target;

#[doc(hidden)]
pub use library::c_conditions;

use self::library::unusable;
use self::path::NO_FLOW;
pub use self::path::Path;

tautline_transport::driver!(Cxi, builtin = "cxi-direct");

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Driver, Link, Loss, LossKind, Mr, OneSided, OpenError,
    PeerId, Plan, RemoteKey, Rma, Route, Setup, Started, Wait,
};
use zerocopy::{FromBytes, IntoBytes};

use self::commands::CommandQueue;
use self::events::EventQueue;
use self::flows::{Flows, Place};
use self::inbox::Inbox;
use self::memory::Memory;
use self::nic::{Nic, PortalIndex};
use self::outbox::Outbox;
use self::spec::{EventType, IfaceAddress, Note, Purpose, SPEC, limits};

/// How long a closing endpoint waits for its last packets to be taken.
const LINGER: Duration = Duration::from_secs(1);

/// The `cxi-direct` provider.
pub struct Cxi {
    events: EventQueue,
    outbox: Outbox,
    inbox: Inbox,
    flows: Flows,
    target: CommandQueue,
    memory: Memory,
    /// The peers that wait for an answer about credit, each with the stamp that it asked about.
    owed: VecDeque<(Place, u16)>,
    /// Why nothing can be relied on any more.
    failure: Option<String>,
    incarnation: u32,
    interrupts: OwnedFd,
    // Last, because it owns what the others point into.
    nic: Nic,
}

impl fmt::Debug for Cxi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cxi").field(&self.nic.name()).finish()
    }
}

impl Datagram for Cxi {
    const LINK: Link = SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(SPEC.wire_id).is_some()
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let other = (address.iface_address(SPEC.wire_id))
            .and_then(|bytes| IfaceAddress::read_from_bytes(bytes).ok())
            .ok_or_else(|| Loss::misbehaved("a malformed address"))?;
        let (theirs, ours) = (other.vni(), self.nic.iface_address().vni());
        if theirs != ours {
            let why = format!(
                "it is on VNI {theirs} and this endpoint on VNI {ours}; run both in one job step, \
                 or put a VNI that they share first in SLINGSHOT_VNIS"
            );
            return Err(Loss::new(LossKind::Unreachable, why));
        }
        if let Some(failure) = &self.failure {
            return Err(Loss::new(LossKind::Unreachable, failure));
        }
        let place = Place {
            nid: other.nid(),
            pid: other.pid(),
            incarnation: address.identity().id as u32,
        };
        let flow = self.flows.open(place);
        Ok(Path { place, flow })
    }

    fn forget(&mut self, path: Path) {
        self.outbox.flush();
        self.memory.quiesce(path.flow);
        self.flows.close(path.flow);
    }

    fn route(&self, _path: &Path) -> Route {
        Route {
            max_frame: limits::MAX_PACKET - HEADER,
            ..Route::new(&SPEC, self.nic.name())
        }
    }

    #[inline(always)]
    fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let note = self.note(Purpose::PACKET);
        let Some(flow) = self.flows.get(to.flow) else {
            return send_to_stranger(&mut self.outbox, to.place, note, header, body);
        };
        let ticket = flow.quote(HEADER + body.len()).ok_or(Busy)?;
        let note = match ticket.wants_answer {
            true => note.with_purpose(Purpose::PACKET_WANTING_CREDIT),
            false => note,
        };
        let note = note.with_stamp(ticket.stamp);
        self.outbox.send((to.place, to.flow), note, header, body)?;
        flow.spend(ticket);
        flow.slots += 1;
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) {
        self.outbox.flush();
    }

    #[inline(always)]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut handled = 0;
        while handled < limits::EVENT_BATCH
            && let Some(report) = self.events.pop()
        {
            self.handle(report, arrivals);
            handled += 1;
        }
        if !self.owed.is_empty() {
            self.answer();
        }
        (self.memory.is_busy() && self.report_operations(arrivals)) || handled > 0
    }

    fn tick(&mut self, now: Duration, arrivals: &mut impl Arrivals<Path>) {
        self.report_operations(arrivals);
        if self.failure.is_some() {
        } else if self.events.has_overflowed() || self.memory.has_overflowed() {
            self.fail(format!(
                "an event queue of {} overflowed, so messages were lost; read the endpoint more \
                 often, or have fewer than {} peers send at once",
                self.nic.name(),
                limits::CREDITED_PEERS
            ));
        } else if self.memory.is_abandoned {
            self.fail(target::SILENT.into());
        }
        self.memory.tidy(now);
        self.inbox.offer_again(&mut self.target);
        self.outbox.resend();
        while let Some((place, loss)) = self.flows.take_loss() {
            let flow = NO_FLOW;
            arrivals.bounced(&Path { place, flow }, None, loss);
        }
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        // While packets go out, their acknowledgements show whether the peer has exited.
        let flow = self.flows.get(path.flow)?;
        if std::mem::take(&mut flow.is_stuck)
            && flow.slots <= limits::PEER_SEND_SLOTS + inbox::ANSWERS
            && self.outbox.probe(path.place, path.flow).is_ok()
        {
            flow.slots += 1;
        }
        None
    }
}

/// Turning a stranger away costs no credit, since it has none to give back.
#[cold]
fn send_to_stranger(
    outbox: &mut Outbox,
    to: Place,
    note: Note,
    header: &Header,
    body: SourceBuf<'_>,
) -> Result<(), Busy> {
    outbox.send((to, NO_FLOW), note, header, body)
}

impl Drop for Cxi {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        self.outbox.resend();
        while !self.outbox.is_empty() && self.failure.is_none() && Instant::now() < deadline {
            match self.events.pop() {
                Some(report) if report.kind == EventType::ACKNOWLEDGEMENT => {
                    self.acknowledged(&report);
                }
                Some(_) => {}
                None => {
                    std::thread::sleep(Duration::from_micros(limits::NAP_US as u64));
                    self.outbox.resend();
                }
            }
        }
    }
}

impl Driver for Cxi {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let incarnation = setup.identity.id as u32;
        let mut nic = Nic::open(&setup.device.name)?;
        let mut events = nic.event_queue(inbox::CAPACITY, limits::SEND_SLOTS + inbox::BUFFERS)?;
        let outbox = Outbox::new(&mut nic, &events)?;
        let mut target = nic.command_queue(false, &events)?;
        let portal = nic.portal(PortalIndex::Packets, &events)?;
        let mut inbox = Inbox::new(&mut nic, &portal, incarnation)?;
        if !(0..inbox::BUFFERS).all(|buffer| inbox.post(buffer, &mut target)) {
            return Err(unusable("it is too short"));
        }
        target::enable(&portal, &mut target, &mut events)?;
        Ok(Self {
            memory: Memory::new(&mut nic, &mut target, incarnation)?,
            events,
            outbox,
            inbox,
            flows: Flows::new(),
            target,
            owed: VecDeque::with_capacity(limits::EVENT_BATCH),
            failure: None,
            incarnation,
            interrupts: (nic.interrupts())
                .map_err(|error| OpenError::os("watching for interrupts", error))?,
            nic,
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        self.nic.iface_address().as_bytes().to_vec()
    }
}

impl Wait for Cxi {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.interrupts.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        self.outbox.flush();
        self.nic.clear_interrupt();
        if self.events.arm() || self.memory.arm() {
            Arm::Ready
        } else if self.outbox.is_empty()
            && self.owed.is_empty()
            && !self.flows.has_losses()
            && !self.inbox.has_declined()
        {
            Arm::Sleep(None)
        } else {
            Arm::nap(&SPEC)
        }
    }

    fn disarm(&mut self) {
        self.events.disarm();
        self.memory.events.disarm();
    }
}

// SAFETY: the NIC reaches lent memory only while it is pinned, and `deregister_mr` waits for it or
// unpins, but for an idle source, which the NIC only reads.
unsafe impl tautline_transport::Memory for Cxi {
    unsafe fn register_mr(&mut self, _: PeerId, memory: DestBuf<'_>, access: Access) -> Option<Mr> {
        // SAFETY: the caller makes the same promise.
        unsafe { (self.memory).register_mr((&self.nic, &mut self.target), memory, access) }
    }

    unsafe fn register_source(&mut self, to: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        self.memory.find(&self.nic, memory.as_source())?;
        // SAFETY: the caller makes the same promise.
        unsafe { self.register_mr(to, memory, Access::Read) }
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        (self.memory).deregister_mr((&self.nic, &mut self.target), &mr, is_idle);
    }
}

// SAFETY: `forget` waits for the NIC or unpins the memory, and so does the drop of `memory`.
unsafe impl Rma<Path> for Cxi {
    unsafe fn one_sided(
        &mut self,
        path: &Path,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let (queues, place) = ((&self.nic, &mut self.outbox), (remote.key, offset));
        // SAFETY: the caller makes the same promise.
        unsafe { self.memory.start(queues, path, place, operation, token) }
    }
}

impl Bulk for Cxi {
    fn plan(
        &mut self,
        _: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        let can_pin = |into: SourceBuf<'_>| self.memory.find(&self.nic, into).is_some();
        Plan::pull_or_stream(source, into, len, can_pin)
    }
}
