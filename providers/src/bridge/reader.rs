//! RMA reads straight into the engine's buffers.
//!
//! Only closing an endpoint stops its operations, and some providers answer a stale key by
//! dropping the connection. Reads therefore have an endpoint of their own, which carries no frames
//! and can be closed at any time.

use std::time::Duration;

use foldhash::HashMap;
use tautline_abi::libfabric::{FI_EAGAIN, FI_READ, fi_addr_t, fi_context2};
use tautline_hw::shared::{DestBuf, Mapping};
use tautline_transport::datagram::Arrivals;
use tautline_transport::{OpenError, RemoteKey, Started};
use zerocopy::little_endian::U64;

use super::domain::{Domain, Local};
use super::mr_table::{LINE_SIZE, line_of};
use super::offer::Offer;
use super::port::{Completion, Port, Post};
use super::signals::keeping_signal_handlers;

const MAX_READS: usize = 16;
/// Each read has a context, and room for a line of the peer's MR table.
const STRIDE: usize = 2 * size_of::<fi_context2>();
/// After this long, a read is left to frames, which need nothing of the provider but messages.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the engine asked for.
pub(super) struct Request {
    /// The id in the peer's address.
    pub peer: u64,
    pub name: Vec<u8>,
    pub remote: RemoteKey,
    pub offset: u64,
    pub into: DestBuf<'static>,
    pub token: u64,
}

struct Read {
    request: Request,
    /// The data is here, and the MR table is to say whether it is good.
    is_confirming: bool,
    /// While it is with the provider.
    posted: Option<Local>,
    since: Option<Duration>,
}

/// Fields drop in the order that libfabric needs.
pub(super) struct Reader {
    reads: [Option<Read>; MAX_READS],
    port: Option<Port>,
    offer: Offer,
    scratch: Mapping,
    addresses: HashMap<u64, fi_addr_t>,
    completions: Vec<Completion>,
    pending: usize,
    is_broken: bool,
}

impl Reader {
    /// # Safety
    ///
    /// Every later call must pass the domain that `offer` is for, which must outlive the result.
    pub unsafe fn new(offer: Offer) -> Result<Self, OpenError> {
        Ok(Self {
            reads: Default::default(),
            port: None,
            offer,
            scratch: super::bounce::map(MAX_READS * STRIDE)?,
            addresses: HashMap::default(),
            completions: Vec::new(),
            pending: 0,
            is_broken: false,
        })
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.pending > 0
    }

    /// # Safety
    ///
    /// The memory must stay valid until the read is reported, [`forget`](Self::forget) is called
    /// for its peer, or the reader drops.
    pub unsafe fn start(&mut self, request: Request) -> Started {
        if self.is_broken {
            return Started::Unsupported;
        }
        let Some(room) = self.reads.iter_mut().find(|read| read.is_none()) else {
            return Started::Busy;
        };
        *room = Some(Read {
            request,
            is_confirming: false,
            posted: None,
            since: None,
        });
        self.pending += 1;
        Started::Pending
    }

    pub fn poll<P>(&mut self, domain: &Domain, sink: &mut impl Arrivals<P>) -> bool {
        for index in 0..MAX_READS {
            if self.post(domain, index).is_none() {
                self.finish(index, Started::Unsupported, sink);
            }
        }
        if let Some(port) = &mut self.port {
            port.poll(&mut self.completions);
        }
        let moved = !self.completions.is_empty();
        while let Some(Completion { context, outcome }) = self.completions.pop() {
            let index = context.wrapping_sub(self.scratch.view().as_ptr().addr()) / STRIDE;
            let Some(Some(read)) = self.reads.get_mut(index) else {
                continue;
            };
            read.posted = None;
            let line = line(&self.scratch, index).as_source().read::<U64>();
            let is_open = line.is_some_and(|(line, _)| line == read.request.remote.index as u64);
            match outcome {
                Err(_) => self.finish(index, Started::Unsupported, sink),
                Ok(_) if !read.is_confirming => read.is_confirming = true,
                Ok(_) if is_open => self.finish(index, Started::Done(0), sink),
                Ok(_) => self.finish(index, Started::Refused, sink),
            }
        }
        moved
    }

    /// Hands a read's next step to the provider, if it is due. `None` if that cannot be done.
    fn post(&mut self, domain: &Domain, index: usize) -> Option<()> {
        let Some(read @ Read { posted: None, .. }) = &mut self.reads[index] else {
            return Some(());
        };
        if self.port.is_none() && !self.is_broken {
            // SAFETY: see `new`.
            let port =
                keeping_signal_handlers(|| unsafe { Port::open(domain, self.offer.info, false) });
            let warn = |why: &OpenError| tracing::warn!(%why, "long messages are sent without RMA");
            self.port = port.inspect_err(warn).ok();
            self.is_broken = self.port.is_none();
        }
        let (port, request) = (self.port.as_mut()?, &read.request);
        let known = self.addresses.get(&request.peer).copied();
        let from = known.or_else(|| port.insert(&request.name))?;
        self.addresses.insert(request.peer, from);
        let (bytes, base, offset, key) = if read.is_confirming {
            let [base, key] = request.remote.extra;
            let offset = line_of(request.remote.index) as u64;
            (line(&self.scratch, index), base, offset, key)
        } else {
            let RemoteKey { address, key, .. } = request.remote;
            (request.into, address, request.offset, key)
        };
        // SAFETY: the memory is kept as `start` demands, since a read that is given up ends only
        // after `cancel_all` has closed the port.
        let local = unsafe { domain.register_local(&port.endpoint, bytes, FI_READ) }.ok()?;
        let post = Post {
            bytes,
            local: &local,
            context: self.scratch.view().skip(index * STRIDE).as_ptr().cast(),
        };
        // SAFETY: as above.
        match unsafe { port.read(post, from, (base.wrapping_add(offset), key)) } {
            Ok(()) => read.posted = Some(local),
            Err(FI_EAGAIN) => {}
            Err(_) => return None,
        }
        Some(())
    }

    fn finish<P>(&mut self, index: usize, outcome: Started, sink: &mut impl Arrivals<P>) {
        if let Some(read) = self.reads[index].take() {
            self.pending -= 1;
            sink.finished(read.request.token, outcome);
        }
    }

    /// Gives up the reads that have taken too long.
    pub fn tick<P>(&mut self, now: Duration, sink: &mut impl Arrivals<P>) {
        for index in 0..MAX_READS {
            if let Some(read) = &mut self.reads[index]
                && now > *read.since.get_or_insert(now) + TIMEOUT
            {
                if read.posted.is_some() {
                    self.cancel_all();
                }
                self.finish(index, Started::Unsupported, sink);
            }
        }
    }

    /// Ends a peer's reads without reporting them.
    pub fn forget(&mut self, peer: u64) {
        let mut reads = self.reads.iter().flatten();
        if reads.any(|read| read.request.peer == peer && read.posted.is_some()) {
            self.cancel_all();
        }
        for read in &mut self.reads {
            self.pending -= usize::from(read.take_if(|read| read.request.peer == peer).is_some());
        }
        if let (Some(address), Some(port)) = (self.addresses.remove(&peer), &mut self.port) {
            // SAFETY: it came from this port, and its reads are over.
            unsafe { port.remove(address) };
        }
    }

    /// Closes the endpoint. The steps that were under way are taken again on a new one.
    #[cold]
    fn cancel_all(&mut self) {
        for read in self.reads.iter_mut().flatten() {
            read.posted = None;
        }
        self.port = None;
        self.addresses.clear();
    }
}

fn line(scratch: &Mapping, index: usize) -> DestBuf<'_> {
    let offset = index * STRIDE + size_of::<fi_context2>();
    scratch.view().skip(offset).take(LINE_SIZE)
}
