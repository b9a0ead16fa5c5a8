//! RMA reads straight into the engine's buffers, where a NIC answers them.

use std::time::Duration;

use slab::Slab;
use tautline_abi::libfabric::{FI_EAGAIN, fi_addr_t};
use tautline_hw::shared::DestBuf;
use tautline_transport::datagram::Arrivals;
use tautline_transport::{OpenError, RemoteKey, Started};
use zerocopy::little_endian::U64;

use super::domain::Domain;
use super::mr_table::{LINE_SIZE, line_of};
use super::offer::Offer;
use super::path::Path;
use super::port::{Completion, Post};
use super::side_port::{Pin, SidePort};

const MAX_READS: usize = 32;
/// After this long, a read is left to frames, which need nothing of the provider but messages.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the engine asked for.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub remote: RemoteKey,
    pub offset: u64,
    pub into: DestBuf<'static>,
    pub token: u64,
}

struct Read {
    request: Request,
    path: u64,
    from: fi_addr_t,
    pin: Pin,
    /// The data is here, and the MR table is to say whether it is good.
    is_confirming: bool,
    is_posted: bool,
    since: Option<Duration>,
}

/// Fields drop in the order that libfabric needs.
pub(super) struct Reader {
    pub side: SidePort,
    /// By slot.
    reads: Slab<Read>,
    completions: Vec<Completion>,
    /// The paths and tokens of reads that are over, until they are reported.
    ended: Vec<(u64, u64, Started)>,
}

impl Reader {
    /// # Safety
    ///
    /// As [`SidePort::new`].
    pub unsafe fn new(offer: Offer) -> Result<Self, OpenError> {
        Ok(Self {
            reads: Slab::with_capacity(MAX_READS),
            // SAFETY: the caller's promise.
            side: unsafe { SidePort::new(offer, MAX_READS) }?,
            completions: Vec::new(),
            ended: Vec::new(),
        })
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.reads.is_empty() || !self.ended.is_empty()
    }

    /// Reads from the endpoint that `path` leads to, and that has this `name`.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the read is reported, [`forget`](Self::forget) is called
    /// for its path, or the reader drops.
    pub unsafe fn start(
        &mut self,
        domain: &Domain,
        path: &Path,
        name: &[u8],
        request: Request,
    ) -> Started {
        if self.reads.len() == MAX_READS {
            return Started::Busy;
        }
        let prepared = self.side.open(domain).and_then(|opened| {
            let is_unused = |address| self.reads.iter().all(|(_, read)| read.from != address);
            let id = path.identity.id;
            let from = (opened.known(name, id)).or_else(|| opened.enter(name, id, is_unused))?;
            Some((from, opened.pin(domain, request.into.as_source())?))
        });
        let Some((from, pin)) = prepared else {
            return Started::Unsupported;
        };
        let slot = self.reads.insert(Read {
            request,
            path: path.number,
            from,
            pin,
            is_confirming: false,
            is_posted: false,
            since: None,
        });
        self.post(slot);
        Started::Pending
    }

    pub fn poll<P>(&mut self, sink: &mut impl Arrivals<P>) -> bool {
        self.side.poll(&mut self.completions);
        let moved = !self.completions.is_empty() || !self.ended.is_empty();
        while let Some(Completion {
            context: slot,
            outcome,
        }) = self.completions.pop()
        {
            let Some(read) = self.reads.get_mut(slot) else {
                continue;
            };
            read.is_posted = false;
            let line = self.side.scratch(slot).as_source().read::<U64>();
            let is_open = line.is_some_and(|(line, _)| line == read.request.remote.index as u64);
            match outcome {
                Err(_) => self.end(slot, Started::Unsupported),
                Ok(_) if !read.is_confirming => read.is_confirming = true,
                Ok(_) if is_open => self.end(slot, Started::Done(0)),
                Ok(_) => self.end(slot, Started::Refused),
            }
        }
        (0..MAX_READS).for_each(|slot| self.post(slot));
        for (_, token, outcome) in self.ended.drain(..) {
            sink.finished(token, outcome);
        }
        moved
    }

    /// Hands a read's next step to the provider, if it is due.
    fn post(&mut self, slot: usize) {
        let Some(read) = self.reads.get_mut(slot).filter(|read| !read.is_posted) else {
            return;
        };
        let (context, line) = (self.side.context(slot), self.side.scratch(slot).as_ptr());
        let (Some(opened), Request { remote, .. }) = (&mut self.side.opened, read.request) else {
            return;
        };
        let (bytes, descriptor, place) = if read.is_confirming {
            let [base, key] = remote.extra;
            let address = base.wrapping_add(line_of(remote.index) as u64);
            // SAFETY: the scratch is this read's, and longer than a line.
            let line = unsafe { DestBuf::from_raw(line, LINE_SIZE) };
            (line, opened.slots.descriptor(), (address, key))
        } else {
            let address = remote.address.wrapping_add(read.request.offset);
            (
                read.request.into,
                read.pin.descriptor(),
                (address, remote.key),
            )
        };
        let post = Post {
            bytes,
            descriptor,
            context,
        };
        // SAFETY: the memory is kept as `start` demands, since a read that is given up ends only
        // after the port has been closed.
        match unsafe { opened.port.read(post, read.from, place) } {
            Ok(()) => read.is_posted = true,
            Err(FI_EAGAIN) => {}
            Err(_) => self.end(slot, Started::Unsupported),
        }
    }

    fn end(&mut self, slot: usize, outcome: Started) {
        let read = self.reads.remove(slot);
        self.ended.push((read.path, read.request.token, outcome));
    }

    /// Gives up if a read has taken too long.
    pub fn tick(&mut self, domain: &Domain, now: Duration) {
        let is_late = |read: &mut Read| now > *read.since.get_or_insert(now) + TIMEOUT;
        if self.reads.iter_mut().any(|(_, read)| is_late(read)) {
            self.close();
        }
        self.side.tick(domain, now, self.reads.is_empty());
    }

    /// Ends a path's reads without reporting them.
    pub fn forget(&mut self, path: &Path) {
        if self.reads.iter().any(|(_, read)| read.path == path.number) {
            self.close();
        }
        self.ended.retain(|(number, ..)| *number != path.number);
    }

    /// Leaves every read to frames.
    #[cold]
    fn close(&mut self) {
        self.side.close();
        let stopped = self.reads.drain();
        self.ended
            .extend(stopped.map(|read| (read.path, read.request.token, Started::Unsupported)));
    }
}
