//! A libfabric endpoint as a datagram link.

use std::cell::Cell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Caps, Driver, Identity, Link, Loss, LossKind, Memory, Mr,
    OneSided, PeerId, RemoteKey, Rma, Route, Setup, Spec, Started, Wait,
};

use super::bounce::{BounceBuffers, Destination, Outcome, Sent};
use super::domain::Domain;
use super::liveness_socket::LivenessSocket;
use super::mr_table::MrTable;
use super::port::Completion;
use super::reader::{Reader, Request};

/// A sleep always ends by itself, since several providers make progress only when polled, whatever
/// their descriptor says. Naps grow from the first length to the second while nothing happens.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];
/// How long dropping the link waits for its last packets to leave.
const LINGER: Duration = Duration::from_millis(250);

pub(super) fn is_over_ip(spec: &Spec) -> bool {
    spec.select.fabrics.iter().any(|fabric| fabric.is_netdev())
}

/// The way to an endpoint.
#[derive(Debug)]
pub struct Path {
    to: Destination,
    identity: Identity,
    /// Whether the provider must follow the next packet through, so that it fails if the peer is
    /// gone.
    is_tested: Cell<bool>,
}

impl Path {
    fn new(to: Destination, identity: Identity) -> Self {
        Self {
            to,
            identity,
            is_tested: Cell::new(false),
        }
    }
}

impl PartialEq for Path {
    fn eq(&self, other: &Self) -> bool {
        self.identity.id == other.identity.id
    }
}

/// A provider of libfabric's. Fields drop in the order that libfabric needs.
pub struct Libfabric<R> {
    pub(super) rma: Option<(Reader, MrTable)>,
    pub(super) bounce: BounceBuffers,
    pub(super) domain: Domain,
    pub(super) liveness_socket: LivenessSocket,
    pub(super) route: Route,
    pub(super) name: Vec<u8>,
    pub(super) setup: Setup,
    pub(super) chores: Chores,
    pub(super) reads: PhantomData<fn() -> R>,
}

/// What is left from one call to the next.
#[derive(Default)]
pub(super) struct Chores {
    completions: Vec<Completion>,
    /// Paths that have failed, each with the packet that showed it.
    failures: Vec<(Path, Option<Header>, Loss)>,
    is_unflushed: bool,
    nap: Duration,
}

// SAFETY: under FI_THREAD_DOMAIN any one thread at a time may use a domain's objects, and the
// link shares its domain with nothing.
unsafe impl<R> Send for Libfabric<R> {}

impl<R> Libfabric<R> {
    #[cold]
    fn failed(&mut self, sent: Sent, error: c_int) {
        let kind = match error {
            FI_ETIMEDOUT | FI_EHOSTUNREACH | FI_ENETUNREACH | FI_EHOSTDOWN => LossKind::Unreachable,
            FI_ENOMEM => LossKind::Limit,
            _ => LossKind::Exited,
        };
        let why = format!(
            "libfabric could not send to it: {}",
            self.domain.library().describe(error)
        );
        let path = Path::new(sent.to, sent.identity);
        self.chores
            .failures
            .push((path, Some(sent.header), Loss::new(kind, why)));
    }
}

impl<R> Drop for Libfabric<R> {
    fn drop(&mut self) {
        let deadline = Instant::now() + LINGER;
        while self.bounce.is_sending() && Instant::now() < deadline {
            self.bounce.poll(&mut self.chores.completions);
            for completion in self.chores.completions.drain(..) {
                if let Outcome::Received { buffer, .. } = self.bounce.settle(completion) {
                    self.bounce.recycle(buffer);
                }
            }
            std::thread::yield_now();
        }
    }
}

impl<R: 'static> Datagram for Libfabric<R>
where
    Self: Driver,
{
    const LINK: Link = Link {
        reliable: true,
        ordered: false,
        checked: true,
    };

    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        let Setup { spec, identity, .. } = &self.setup;
        let is_near = address.identity().host == identity.host;
        address.iface_address(spec.wire_id).is_some()
            && (is_near || spec.caps.contains(Caps::REMOTE_COMM))
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        // Some providers block, or end the process, on the address of an endpoint that is gone.
        let is_there = self.liveness_socket.sees(address.identity());
        if is_there == Some(false) {
            return Err(Loss::exited());
        }
        let name = address
            .iface_address(self.setup.spec.wire_id)
            .unwrap_or_default();
        if is_there.is_none() && is_over_ip(self.setup.spec) && is_loopback(name) {
            let why = "it is on another host or in another network namespace, and libfabric \
                       listens only on loopback there; give it a device with TAUTLINE_DEVICE";
            return Err(Loss::new(LossKind::Unreachable, why));
        }
        let why = "libfabric does not accept its address; FI_LOG_LEVEL=warn shows why";
        let to = self
            .bounce
            .resolve(name)
            .ok_or_else(|| Loss::new(LossKind::Unreachable, why))?;
        Ok(Path::new(to, address.identity()))
    }

    fn forget(&mut self, path: Path) {
        if let Some((reader, _)) = &mut self.rma {
            reader.forget(path.identity.id);
        }
        self.chores.failures.retain(|(other, ..)| *other != path);
        self.bounce.release(path.to);
    }

    fn route(&self, _path: &Path) -> Route {
        self.route.clone()
    }

    #[inline]
    fn send(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let sent = Sent {
            to: path.to,
            identity: path.identity,
            header: *header,
        };
        match self
            .bounce
            .send(&self.domain, sent, body, path.is_tested.get())
        {
            Ok(()) => path.is_tested.set(false),
            Err(FI_EAGAIN) => return Err(Busy),
            Err(error) => self.failed(sent, error),
        }
        (self.chores.nap, self.chores.is_unflushed) = (Duration::ZERO, true);
        Ok(())
    }

    /// Some providers only queue a send until they are next polled.
    #[inline]
    fn flush(&mut self) {
        if std::mem::take(&mut self.chores.is_unflushed) {
            self.bounce.poll(&mut self.chores.completions);
        }
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let mut completions = std::mem::take(&mut self.chores.completions);
        self.bounce.poll(&mut completions);
        let mut moved = !completions.is_empty();
        for completion in completions.drain(..) {
            match self.bounce.settle(completion) {
                Outcome::Received { buffer, len } => {
                    match self.bounce.message(buffer, len).read::<Header>() {
                        Some((header, body)) => arrivals.packet(&header, body, || None),
                        None if len > 0 => arrivals.rejected(),
                        None => {}
                    }
                    self.bounce.recycle(buffer);
                }
                Outcome::Failed(sent, error) => self.failed(sent, error),
                Outcome::Nothing => {}
            }
        }
        self.chores.completions = completions;
        while let Some((path, header, loss)) = self.chores.failures.pop() {
            arrivals.bounced(&path, header.as_ref(), loss);
        }
        if let Some((reader, _)) = self.rma.as_mut().filter(|(reader, _)| reader.is_busy()) {
            moved |= reader.poll(&self.domain, arrivals);
        }
        if moved {
            self.chores.nap = Duration::ZERO;
        }
        moved
    }

    fn tick(&mut self, now: Duration, arrivals: &mut impl Arrivals<Path>) {
        self.bounce.tidy(now);
        if let Some((reader, _)) = &mut self.rma {
            reader.tick(now, arrivals);
        }
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        match self.liveness_socket.sees(path.identity) {
            Some(true) => {}
            Some(false) => {
                self.chores
                    .failures
                    .push((Path::new(path.to, path.identity), None, Loss::exited()))
            }
            None => path.is_tested.set(true),
        }
        None
    }
}

impl<R> Wait for Libfabric<R> {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.bounce.port.wait_fd().into_iter().collect()
    }

    fn arm(&mut self) -> Arm {
        let chores = &mut self.chores;
        if !chores.completions.is_empty()
            || !chores.failures.is_empty()
            || self.bounce.port.has_work(&self.domain)
        {
            return Arm::Ready;
        }
        chores.nap = (chores.nap + chores.nap / 4).clamp(NAPS[0], NAPS[1]);
        // The reader's endpoint has no descriptor, and moves its data only when polled.
        let is_reading = self
            .rma
            .as_ref()
            .is_some_and(|(reader, _)| reader.is_busy());
        Arm::Sleep(Some(if is_reading { NAPS[0] } else { chores.nap }))
    }
}

// SAFETY: memory is never opened for writing, and only where a NIC answers the reads. A reader
// checks the MR table afterwards.
unsafe impl<R> Memory for Libfabric<R> {
    unsafe fn register_mr(&mut self, _: PeerId, memory: DestBuf<'_>, access: Access) -> Option<Mr> {
        let (_, mr_table) = self.rma.as_mut().filter(|_| access == Access::Read)?;
        // SAFETY: the caller keeps the memory until `deregister_mr` or the drop.
        unsafe { mr_table.open(&self.domain, &self.bounce.port, memory) }
    }

    fn deregister_mr(&mut self, mr: Mr, _is_idle: bool) {
        if let Some((_, mr_table)) = &mut self.rma {
            mr_table.close(&mr);
        }
    }
}

// SAFETY: a read's memory is given up only after its completion or after closing its endpoint.
unsafe impl<R> Rma<Path> for Libfabric<R> {
    unsafe fn one_sided(
        &mut self,
        path: &Path,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let (OneSided::Get(into), Some((reader, _))) = (operation, &mut self.rma) else {
            return Started::Unsupported;
        };
        // SAFETY: the caller keeps the memory for as long as the reader needs it.
        unsafe {
            reader.start(Request {
                peer: path.identity.id,
                name: self.bounce.name(path.to).to_vec(),
                remote,
                offset,
                into: DestBuf::from_raw(into.as_ptr(), into.len()),
                token,
            })
        }
    }
}

impl<R> Bulk for Libfabric<R> {}

/// Whether a `sockaddr` without its trailing zeros is a loopback address.
fn is_loopback(name: &[u8]) -> bool {
    let family = name.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes));
    match family.map(c_int::from) {
        Some(libc::AF_INET) => name.get(4) == Some(&127),
        Some(libc::AF_INET6) => name.get(8..24) == Some(&1u128.to_be_bytes()),
        _ => false,
    }
}
