//! A libfabric endpoint as a datagram link.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::{Arrivals, Datagram, Header};
use tautline_transport::{
    Access, Address, Arm, Bulk, Busy, Caps, Driver, Link, Loss, LossKind, Memory, Mr, OneSided,
    PeerId, Plan, RemoteKey, Rma, Route, Setup, Spec, Started, Wait,
};

use super::bounce::{BounceBuffers, Outcome, Sent};
use super::domain::Domain;
use super::door::{Answer, Callee, Door, Place};
use super::note::{MARK, Note};
use super::path::Path;
use super::port::Completion;
use super::signals::{BlockedSigpipe, Sigpipe};
use super::transfers::Request;
use super::way::Way;

/// A sleep always ends by itself, since several providers make progress only when polled, whatever
/// their descriptor says. Naps grow from the first length to the second while nothing happens.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];
/// How long dropping the link waits for its last packets to leave.
const LINGER: Duration = Duration::from_millis(250);

pub(super) fn is_over_ip(spec: &Spec) -> bool {
    spec.select.fabrics.iter().any(|fabric| fabric.is_netdev())
}

/// A provider of libfabric's. Fields drop in the order that libfabric needs.
pub struct Libfabric<R> {
    pub(super) way: Way,
    pub(super) bounce: BounceBuffers,
    pub(super) domain: Domain,
    pub(super) door: Door,
    pub(super) route: Route,
    pub(super) name: Vec<u8>,
    pub(super) setup: Setup,
    pub(super) chores: Chores,
    pub(super) sigpipe: Sigpipe,
    /// Set as the link drops, since closing an endpoint writes to its peers.
    pub(super) closing: Option<BlockedSigpipe>,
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
    paths: u64,
}

// SAFETY: under FI_THREAD_DOMAIN any one thread at a time may use a domain's objects, and the
// link shares its domain, and everything that it counts references to, with nothing.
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
        // A lost note would stall a message for good, so it is believed without a packet to quote.
        let header = (sent.header != MARK).then_some(sent.header);
        let path = Path::naming(sent.to, sent.identity);
        self.chores
            .failures
            .push((path, header, Loss::new(kind, why)));
    }

    /// Sends a packet or a note that will have a completion.
    #[inline(never)]
    fn transmit_tracked(
        &mut self,
        path: &Path,
        header: &Header,
        body: SourceBuf<'_>,
    ) -> Result<(), Busy> {
        let (to, identity, header) = (path.to, path.identity, *header);
        let sent = Sent {
            to,
            identity,
            header,
        };
        if self.bounce.is_stranger(path) {
            match self.door.knock(Callee {
                identity,
                place: path.door,
                serial: 0,
            }) {
                Answer::Enter => {}
                Answer::NotYet => return Err(Busy),
                Answer::Gone => {
                    self.chores
                        .failures
                        .push((path.clone(), None, Loss::exited()));
                    return Ok(());
                }
            }
        }
        match self
            .bounce
            .send(&self.domain, sent, body, path.is_tested.get())
        {
            Ok(()) => path.is_tested.set(false),
            Err(FI_EAGAIN) => return Err(Busy),
            Err(error) => self.failed(sent, error),
        }
        self.chores.is_unflushed = true;
        Ok(())
    }

    /// Moves long messages on, and says whether anything happened.
    #[inline(never)]
    fn poll_way(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let moved = match &mut self.way {
            Way::Packets => false,
            Way::Rma(transfers, _) => transfers.poll(arrivals),
            Way::Tagged(bodies) => bodies.poll(&self.domain, &mut self.door, arrivals),
        };
        self.send_notes();
        moved
    }

    fn send_notes(&mut self) {
        let Way::Tagged(bodies) = &mut self.way else {
            return;
        };
        bodies.send_notes(|path, mut note| {
            note.from = self.setup.identity.id.into();
            let (to, identity, body) = (path.to, path.identity, note.trimmed().into());
            let sent = Sent {
                to,
                identity,
                header: MARK,
            };
            let injected = self.bounce.inject(path, &MARK, body);
            injected
                .unwrap_or_else(|| self.bounce.send(&self.domain, sent, body, false))
                .is_ok()
        });
    }
}

impl<R> Drop for Libfabric<R> {
    fn drop(&mut self) {
        self.closing = self.sigpipe.block();
        let deadline = Instant::now() + LINGER;
        while self.bounce.is_sending() && Instant::now() < deadline {
            self.bounce.recycle();
            self.bounce.port.poll(&mut self.chores.completions);
            for completion in self.chores.completions.drain(..) {
                self.bounce.settle(completion);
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
        let _blocked = self.sigpipe.block();
        // Some providers block, or end the process, on the address of an endpoint that is gone.
        let is_there = self.door.sees(address.identity());
        if is_there == Some(false) {
            return Err(Loss::exited());
        }
        let name = address
            .iface_address(self.setup.spec.wire_id)
            .unwrap_or_default();
        let (door, name): (&Place, _) = match self.door.place {
            Some(_) => {
                (name.split_first_chunk()).ok_or_else(|| Loss::misbehaved("a malformed address"))?
            }
            None => (&[0; _], name),
        };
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
        self.chores.paths += 1;
        let path = Path {
            door: *door,
            number: self.chores.paths,
            ..Path::naming(to, address.identity())
        };
        if let Way::Tagged(bodies) = &mut self.way {
            // Only a peer on this host can copy out of a sender that has closed its port.
            bodies.meet(&path, is_there.is_some() && !is_over_ip(self.setup.spec));
        }
        Ok(path)
    }

    fn forget(&mut self, path: Path) {
        let _blocked = self.sigpipe.block();
        self.way.forget(&path);
        // Behind a goodbye that was injected goes an empty note, whose completion a drop waits for.
        if self.bounce.has_injected(path.to) && self.door.sees(path.identity) != Some(false) {
            let _ = self.transmit_tracked(&path, &MARK, SourceBuf::EMPTY);
        }
        self.chores.failures.retain(|(other, ..)| *other != path);
        self.bounce.addresses.release(path.to);
    }

    fn route(&self, _path: &Path) -> Route {
        self.route.clone()
    }

    #[inline]
    fn send(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        let _blocked = self.sigpipe.block();
        self.chores.nap = Duration::ZERO;
        let injected = (!path.is_tested.get()).then(|| self.bounce.inject(path, header, body));
        match injected.flatten() {
            Some(Ok(())) => Ok(()),
            Some(Err(FI_EAGAIN)) => Err(Busy),
            _ => self.transmit_tracked(path, header, body),
        }
    }

    /// Some providers only queue a send until they are next polled.
    #[inline]
    fn flush(&mut self) {
        if std::mem::take(&mut self.chores.is_unflushed) {
            let _blocked = self.sigpipe.block();
            self.bounce.port.poll(&mut self.chores.completions);
        }
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let _blocked = self.sigpipe.block();
        let mut completions = std::mem::take(&mut self.chores.completions);
        self.bounce.recycle();
        self.bounce.port.poll(&mut completions);
        let mut moved = !completions.is_empty();
        for completion in completions.drain(..) {
            match self.bounce.settle(completion) {
                Outcome::Received(message) => match message.read::<Header>() {
                    Some((MARK, body)) => {
                        if let Way::Tagged(bodies) = &mut self.way
                            && !body.is_empty()
                            && !bodies.hear(Note::read(body))
                        {
                            arrivals.rejected();
                        }
                    }
                    Some((header, body)) => arrivals.packet(&header, body, || None),
                    None if !message.is_empty() => arrivals.rejected(),
                    None => {}
                },
                Outcome::Failed(sent, error) => self.failed(sent, error),
                Outcome::Nothing => {}
            }
        }
        self.chores.completions = completions;
        while let Some((path, header, loss)) = self.chores.failures.pop() {
            arrivals.bounced(&path, header.as_ref(), loss);
        }
        if self.way.is_busy() {
            moved |= self.poll_way(arrivals);
        }
        if moved {
            self.chores.nap = Duration::ZERO;
        }
        moved
    }

    fn tick(&mut self, now: Duration, arrivals: &mut impl Arrivals<Path>) {
        self.sigpipe.refresh();
        let _blocked = self.sigpipe.block();
        self.bounce.tidy(now);
        self.bounce.port.log_errors(&self.domain);
        self.way.tick(&self.domain, now);
        // A provider has work of its own on an idle endpoint too, such as acknowledging.
        self.poll_way(arrivals);
        let side_port = self.way.side_port().and_then(|side| side.opened.as_ref());
        self.door.tick(now, side_port.map(|opened| opened.serial));
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        match self.door.sees(path.identity) {
            Some(true) => {}
            Some(false) => self
                .chores
                .failures
                .push((path.clone(), None, Loss::exited())),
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
        let _blocked = self.sigpipe.block();
        self.bounce.recycle();
        let chores = &mut self.chores;
        if !chores.completions.is_empty()
            || !chores.failures.is_empty()
            || self.bounce.port.has_work(&self.domain)
        {
            return Arm::Ready;
        }
        chores.nap = (chores.nap + chores.nap / 4).clamp(NAPS[0], NAPS[1]);
        // The side port has no descriptor, and moves its data only when polled.
        Arm::Sleep(Some(if self.way.is_busy() {
            NAPS[0]
        } else {
            chores.nap
        }))
    }
}

// SAFETY: memory is opened only where a NIC answers, and for writing only where closing its MR ends
// every access. A body's source is withdrawn by closing its endpoint.
unsafe impl<R> Memory for Libfabric<R> {
    unsafe fn register_mr(&mut self, _: PeerId, memory: DestBuf<'_>, access: Access) -> Option<Mr> {
        let Way::Rma(_, mr_table) = &mut self.way else {
            return None;
        };
        // SAFETY: the caller keeps the memory until `deregister_mr` or the drop.
        unsafe {
            mr_table.open(
                (&self.domain, &self.bounce.port),
                memory.as_source(),
                access,
            )
        }
    }

    unsafe fn register_source(&mut self, _: PeerId, memory: DestBuf<'_>) -> Option<Mr> {
        let memory = memory.as_source();
        match &mut self.way {
            Way::Packets => None,
            Way::Rma(_, mr_table) => {
                mr_table.open_source((&self.domain, &self.bounce.port), memory)
            }
            // SAFETY: as above.
            Way::Tagged(bodies) => unsafe { bodies.offer(&self.domain, memory) },
        }
    }

    fn deregister_mr(&mut self, mr: Mr, is_idle: bool) {
        let _blocked = self.sigpipe.block();
        match &mut self.way {
            Way::Packets => {}
            Way::Rma(_, mr_table) => mr_table.close(&mr, is_idle),
            Way::Tagged(bodies) => bodies.withdraw(&mr, is_idle),
        }
    }
}

// SAFETY: an operation's memory is given up only after its completion or after closing its endpoint.
unsafe impl<R> Rma<Path> for Libfabric<R> {
    unsafe fn one_sided(
        &mut self,
        path: &Path,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let _blocked = self.sigpipe.block();
        // The two ends may have devices of different generations, and only an MR table has a place.
        let is_for_rma = remote.extra != [0; 2];
        // SAFETY: the caller keeps the memory for as long as either of them needs it.
        let started = unsafe {
            let request = Request::new(remote, offset, operation, token);
            match (&mut self.way, is_for_rma) {
                (Way::Rma(transfers, _), true) => transfers.start(
                    &self.domain,
                    path,
                    &self.bounce.addresses[path.to].name,
                    request,
                ),
                (Way::Tagged(bodies), false) => bodies.start(&self.domain, path, request),
                _ => Started::Unsupported,
            }
        };
        self.send_notes();
        started
    }
}

impl<R> Bulk for Libfabric<R> {
    fn plan(
        &mut self,
        _: PeerId,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        // Asking for each piece of a buffer would cost more than copying it.
        let is_scattered = into.is_none() && matches!(self.way, Way::Tagged(_));
        Plan::pull_or_stream(source.filter(|_| !is_scattered), into, len, |into| {
            let opened = self
                .way
                .side_port()
                .and_then(|side| side.open(&self.domain));
            opened.is_some_and(|opened| opened.pin(&self.domain, into).is_some())
        })
    }
}

/// Whether a `sockaddr` without its trailing zeros is a loopback address.
fn is_loopback(name: &[u8]) -> bool {
    let family = name.first_chunk().map(|bytes| u16::from_ne_bytes(*bytes));
    match family.map(c_int::from) {
        Some(libc::AF_INET) => name.get(4) == Some(&127),
        Some(libc::AF_INET6) => name.get(8..24) == Some(&1u128.to_be_bytes()),
        _ => false,
    }
}
