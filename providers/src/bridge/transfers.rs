//! RMA reads and writes on the engine's buffers, where a NIC answers them.
//!
//! A key alone does not show that its MR is the one that was meant, so the peer's MR table is read too:
//! after each read, or, where closing an MR stops every access, before the first of each second.

use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline_abi::libfabric::{FI_EAGAIN, fi_addr_t};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::Arrivals;
use tautline_transport::os::coarse_now;
use tautline_transport::{OneSided, OpenError, RemoteKey, Started};
use zerocopy::little_endian::U64;

use super::domain::Domain;
use super::mr_table::{LEASE, LINE_SIZE, Powers, TRANSFER_TIMEOUT, line_of};
use super::offer::Offer;
use super::path::Path;
use super::port::{Completion, Post};
use super::side_port::{Pin, SidePort};

const MAX_TRANSFERS: usize = 64;
/// Up to this many bytes are copied through a slot, which spares their memory a registration.
const MAX_STAGED: usize = 4096;

/// What the engine asked for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub remote: RemoteKey,
    pub offset: u64,
    pub operation: OneSided<'static>,
    pub token: u64,
}

/// In all steps but `Move`, the MR table is read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// For a lease from this time on.
    Lease(Duration),
    Move,
    /// The data is here, and is good if its MR is still open.
    Confirm,
    /// The provider has failed it, perhaps because its MR is closed.
    Explain,
}

struct Transfer {
    request: Request,
    path: u64,
    peer: fi_addr_t,
    /// `None` if the bytes go through its slot.
    pin: Option<Pin>,
    step: Step,
    /// The first tick that found it.
    since: Option<Duration>,
}

/// Fields drop in the order that libfabric needs.
pub(super) struct Transfers {
    pub side: SidePort,
    pub powers: Powers,
    /// By slot.
    transfers: Slab<Transfer>,
    /// The slots whose next step the provider has yet to take.
    waiting: Vec<usize>,
    /// By path and MR number, when each lease ends.
    leases: HashMap<(u64, u32), Duration>,
    completions: Vec<Completion>,
    /// The paths and tokens of those that are over, until they are reported.
    ended: Vec<(u64, u64, Started)>,
}

impl Transfers {
    /// # Safety
    ///
    /// As [`SidePort::new`].
    pub unsafe fn new(offer: Offer, powers: Powers) -> Result<Self, OpenError> {
        Ok(Self {
            transfers: Slab::with_capacity(MAX_TRANSFERS),
            // SAFETY: the caller's promise.
            side: unsafe { SidePort::new(offer, MAX_TRANSFERS, MAX_STAGED + LINE_SIZE) }?,
            powers,
            waiting: Vec::new(),
            leases: HashMap::default(),
            completions: Vec::new(),
            ended: Vec::new(),
        })
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty() || !self.ended.is_empty()
    }

    /// Works on the memory of the endpoint that `path` leads to, and that has this `name`.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the transfer is reported, [`forget`](Self::forget) is called
    /// for its path, or this drops.
    pub unsafe fn start(
        &mut self,
        domain: &Domain,
        path: &Path,
        name: &[u8],
        request: Request,
    ) -> Started {
        let bytes = match request.operation {
            OneSided::Get(into) => into.as_source(),
            OneSided::Put(from) if self.powers.writes => from,
            _ => return Started::Unsupported,
        };
        if self.transfers.len() == MAX_TRANSFERS {
            return Started::Busy;
        }
        let is_staged = domain.needs_local() && bytes.len() <= MAX_STAGED;
        let prepared = self.side.open(domain).and_then(|opened| {
            let is_unused = |address| self.transfers.iter().all(|(_, it)| it.peer != address);
            let id = path.identity.id;
            let peer = (opened.known(name, id)).or_else(|| opened.enter(name, id, is_unused))?;
            match is_staged {
                true => Some((peer, None)),
                false => Some((peer, Some(opened.pin(domain, bytes)?))),
            }
        });
        let Some((peer, pin)) = prepared else {
            return Started::Unsupported;
        };
        let slot = self.transfers.insert(Transfer {
            request,
            path: path.number,
            peer,
            pin,
            step: Step::Move,
            since: None,
        });
        if let (OneSided::Put(from), true) = (request.operation, is_staged) {
            self.side.scratch(slot).copy_from(from);
        }
        self.post(slot);
        Started::Pending
    }

    pub fn poll<P>(&mut self, sink: &mut impl Arrivals<P>) -> bool {
        self.side.poll(&mut self.completions);
        let moved = !self.completions.is_empty() || !self.ended.is_empty();
        while let Some(Completion { context, outcome }) = self.completions.pop() {
            if self.transfers.contains(context) && !self.waiting.contains(&context) {
                self.advance(context, outcome.is_ok());
            }
        }
        for _ in 0..self.waiting.len() {
            let slot = self.waiting.remove(0);
            self.post(slot);
        }
        for (_, token, outcome) in self.ended.drain(..) {
            sink.finished(token, outcome);
        }
        moved
    }

    /// Follows a step that the provider has ended.
    fn advance(&mut self, slot: usize, has_worked: bool) {
        let transfer = &mut self.transfers[slot];
        let number = transfer.request.remote.index;
        let line = self.side.scratch(slot).skip(MAX_STAGED).as_source();
        let is_open = (line.read::<U64>()).is_some_and(|(line, _)| line == u64::from(number));
        transfer.step = match (transfer.step, has_worked) {
            (Step::Move, true) if self.powers.closes_at_once => {
                return self.end(slot, Started::Done(0));
            }
            (Step::Move, true) => Step::Confirm,
            (Step::Move, false) => Step::Explain,
            (_, false) => return self.end(slot, Started::Unsupported),
            _ if !is_open => return self.end(slot, Started::Refused),
            (Step::Lease(from), _) => {
                self.leases.insert((transfer.path, number), from + LEASE);
                Step::Move
            }
            (Step::Confirm, _) => return self.end(slot, Started::Done(0)),
            (Step::Explain, _) => return self.end(slot, Started::Unsupported),
        };
        self.waiting.push(slot);
    }

    /// Hands a transfer's next step to the provider.
    fn post(&mut self, slot: usize) {
        let (transfer, context) = (&mut self.transfers[slot], self.side.context(slot));
        let Request {
            remote,
            offset,
            operation,
            ..
        } = transfer.request;
        if transfer.step == Step::Move && self.powers.closes_at_once {
            let (now, lease) = (
                coarse_now(),
                self.leases.get(&(transfer.path, remote.index)),
            );
            if lease.is_none_or(|end| now >= *end) {
                transfer.step = Step::Lease(now);
            }
        }
        let scratch = self.side.scratch(slot);
        let Some(opened) = &self.side.opened else {
            return;
        };
        let staged = scratch.take(operation.needs().0);
        let data = (remote.address.wrapping_add(offset), remote.key);
        let (operation, pin, place) = match (transfer.step, &transfer.pin, operation) {
            (Step::Move, Some(pin), _) => (operation, Some(pin), data),
            (Step::Move, None, OneSided::Put(_)) => (OneSided::Put(staged.as_source()), None, data),
            (Step::Move, None, _) => (OneSided::Get(staged), None, data),
            _ => {
                let [base, key] = remote.extra;
                let address = base.wrapping_add(line_of(remote.index) as u64);
                let line = scratch.skip(MAX_STAGED).take(LINE_SIZE);
                (OneSided::Get(line), None, (address, key))
            }
        };
        let post = Post {
            bytes: operation,
            descriptor: pin.map_or(opened.slots.descriptor(), Pin::descriptor),
            context,
        };
        // SAFETY: the memory is kept as `start` demands, since a transfer that is given up ends only
        // after the port has been closed.
        match unsafe { opened.port.transfer(post, transfer.peer, place) } {
            Ok(()) => {}
            Err(FI_EAGAIN) => self.waiting.push(slot),
            Err(_) => self.end(slot, Started::Unsupported),
        }
    }

    fn end(&mut self, slot: usize, outcome: Started) {
        let Transfer {
            request, path, pin, ..
        } = self.transfers.remove(slot);
        match (outcome, request.operation, pin) {
            (Started::Done(_), OneSided::Get(into), None) => {
                into.copy_from(self.side.scratch(slot).as_source());
            }
            (Started::Done(_), ..) => {}
            _ => _ = self.leases.remove(&(path, request.remote.index)),
        }
        self.ended.push((path, request.token, outcome));
    }

    /// Gives up if a transfer has taken too long.
    pub fn tick(&mut self, domain: &Domain, now: Duration) {
        let is_late = |it: &mut Transfer| now > *it.since.get_or_insert(now) + TRANSFER_TIMEOUT;
        if self.transfers.iter_mut().any(|(_, it)| is_late(it)) {
            self.close();
        }
        self.leases.retain(|_, end| now < *end);
        self.side.tick(domain, now, self.transfers.is_empty());
    }

    /// Ends a path's transfers without reporting them.
    pub fn forget(&mut self, path: &Path) {
        if self.transfers.iter().any(|(_, it)| it.path == path.number) {
            self.close();
        }
        self.ended.retain(|(number, ..)| *number != path.number);
    }

    /// Leaves every transfer to frames.
    #[cold]
    fn close(&mut self) {
        self.side.close();
        self.waiting.clear();
        self.completions.clear();
        let stopped = self.transfers.drain();
        self.ended
            .extend(stopped.map(|it| (it.path, it.request.token, Started::Unsupported)));
    }
}

impl Request {
    /// # Safety
    ///
    /// The operation's memory must stay valid for as long as the request is used.
    pub unsafe fn new(remote: RemoteKey, offset: u64, operation: OneSided<'_>, token: u64) -> Self {
        // SAFETY: the caller's promise.
        let operation = unsafe {
            match operation {
                OneSided::Get(into) => OneSided::Get(DestBuf::from_raw(into.as_ptr(), into.len())),
                OneSided::Put(from) => {
                    OneSided::Put(SourceBuf::from_raw(from.as_ptr(), from.len()))
                }
                OneSided::Atomic(atomic, width) => OneSided::Atomic(atomic, width),
            }
        };
        Self {
            remote,
            offset,
            operation,
            token,
        }
    }
}
