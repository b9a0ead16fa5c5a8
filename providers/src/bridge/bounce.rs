//! Messages through libfabric: the buffers, and the addresses that sends keep alive.

use std::ffi::c_int;
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::datagram::{HEADER, Header};
use tautline_transport::{Identity, OpenError};

use super::domain::{Domain, Local};
use super::port::{Completion, Port, Post};

const RECEIVES: usize = 64;
/// The most sends that one peer has under way.
const WINDOW: usize = 64;
/// Past this many sends, only a peer with none under way gets another. So peers that have
/// stopped, or whose sends a provider never completes, cannot hold up the rest.
const SHARED_SENDS: usize = 4 * WINDOW;
const MAX_BUFFERS: usize = 1 << 16;

/// What a packet takes in a socket beside its body: our header, the provider's, and its receipt.
const PACKET_COST: usize = 128;
/// Removing an address cuts the provider's connection to it, which a goodbye may still be on.
const KEEP_ADDRESS: Duration = Duration::from_secs(2);

/// A peer's place in the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Destination(usize);

struct Entry {
    name: Vec<u8>,
    address: fi_addr_t,
    users: usize,
    sends: usize,
    /// What has been sent since none was under way, as `max_burst` counts it.
    burst: usize,
    unused_since: Option<Duration>,
}

/// A packet, without its body.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub to: Destination,
    pub identity: Identity,
    pub header: Header,
}

struct Buffer {
    local: Local,
    memory: Mapping,
    /// The send that is under way.
    sending: Option<Sent>,
}

/// What a completion meant.
pub(super) enum Outcome {
    /// A message lies in this buffer, which [`BounceBuffers::recycle`] must get back.
    Received {
        buffer: usize,
        len: usize,
    },
    Failed(Sent, c_int),
    Nothing,
}

pub(super) struct BounceBuffers {
    pub port: Port,
    /// The first `receives` are for receiving. Each has the context with its index.
    buffers: Vec<Buffer>,
    contexts: Mapping,
    receives: usize,
    unposted: Vec<usize>,
    free: Vec<usize>,
    buffer_size: usize,
    /// Unless it is 0, a peer is sent about this many bytes and then nothing until it has read them.
    max_burst: usize,
    sends: usize,
    entries: Slab<Entry>,
    by_name: HashMap<Vec<u8>, Destination>,
}

impl Drop for BounceBuffers {
    fn drop(&mut self) {
        // Regions close before their endpoint, and the memory goes after it.
        for buffer in &mut self.buffers {
            buffer.local = Local::default();
        }
    }
}

impl BounceBuffers {
    /// # Safety
    ///
    /// `port` must belong to `domain`, which every later call must pass, and which must outlive
    /// the result.
    pub unsafe fn new(
        domain: &Domain,
        port: Port,
        max_frame: usize,
        max_burst: usize,
    ) -> Result<Self, OpenError> {
        let mut bounce = Self {
            port,
            buffers: Vec::new(),
            contexts: map(MAX_BUFFERS * size_of::<fi_context2>())?,
            receives: RECEIVES.min(domain.max_receives.max(1)),
            unposted: Vec::new(),
            free: Vec::new(),
            buffer_size: HEADER + max_frame,
            max_burst,
            sends: 0,
            entries: Slab::new(),
            by_name: HashMap::default(),
        };
        for _ in 0..bounce.receives {
            let buffer = bounce.add_buffer(domain, FI_RECV)?;
            let status = bounce.post_receive(buffer).err().unwrap_or(0);
            domain.library().check("fi_recv", status)?;
        }
        // A send that finds no memory can then always wait for an earlier one.
        let first = bounce.add_buffer(domain, FI_SEND)?;
        bounce.free.push(first);
        Ok(bounce)
    }

    #[cold]
    fn add_buffer(&mut self, domain: &Domain, access: u64) -> Result<usize, OpenError> {
        let memory = map(self.buffer_size)?;
        // SAFETY: see `drop` and `new`.
        let local = unsafe { domain.register_local(&self.port.endpoint, memory.view(), access) }?;
        self.buffers.push(Buffer {
            local,
            memory,
            sending: None,
        });
        Ok(self.buffers.len() - 1)
    }

    #[inline]
    fn context(&self, buffer: usize) -> Void {
        let contexts = self.contexts.view();
        let context = contexts.skip(buffer * size_of::<fi_context2>());
        context.as_ptr().cast()
    }

    #[inline]
    fn post_receive(&mut self, buffer: usize) -> Result<(), c_int> {
        let post = Post {
            bytes: self.buffers[buffer].memory.view(),
            local: &self.buffers[buffer].local,
            context: self.context(buffer),
        };
        // SAFETY: the buffer is read only after its completion, and outlives the port.
        unsafe { self.port.receive(post) }
    }

    /// Sends a message, or fails with `FI_EAGAIN` or another error and takes nothing.
    #[inline]
    pub fn send(
        &mut self,
        domain: &Domain,
        sent: Sent,
        body: SourceBuf<'_>,
        is_tested: bool,
    ) -> Result<(), c_int> {
        let Entry {
            sends: under_way,
            burst,
            ..
        } = self.entries[sent.to.0];
        let burst = body.len() + PACKET_COST + if under_way > 0 { burst } else { 0 };
        let is_full = self.sends >= SHARED_SENDS || (1..burst).contains(&self.max_burst);
        if under_way > WINDOW || (under_way > 0 && is_full) {
            return Err(FI_EAGAIN);
        }
        let index = match self.free.pop() {
            Some(index) => index,
            None if self.buffers.len() == MAX_BUFFERS => return Err(FI_ENOMEM),
            None => self
                .add_buffer(domain, FI_SEND)
                .map_err(|_| if under_way > 0 { FI_EAGAIN } else { FI_ENOMEM })?,
        };
        let bytes: DestBuf<'_> = self.buffers[index].memory.view();
        let len = bytes.copy_from(sent.header[..].into()) + bytes.skip(HEADER).copy_from(body);
        let post = Post {
            bytes: bytes.take(len).as_source(),
            local: &self.buffers[index].local,
            context: self.context(index),
        };
        let level = if is_tested || self.max_burst > 0 {
            FI_TRANSMIT_COMPLETE
        } else {
            FI_INJECT_COMPLETE
        };
        let entry = &mut self.entries[sent.to.0];
        // SAFETY: the buffer stays off the free list, and the address in the vector, until the
        // completion; the buffer outlives the port.
        let result = unsafe { self.port.send(post, entry.address, level) };
        if result.is_ok() {
            self.buffers[index].sending = Some(sent);
            entry.burst = burst;
            entry.sends += 1;
            self.sends += usize::from(entry.users > 0);
        } else {
            self.free.push(index);
        }
        result
    }

    /// Whether any send has yet to complete.
    pub fn is_sending(&self) -> bool {
        self.free.len() + self.receives < self.buffers.len()
    }

    /// Drives the provider, and adds some of what has completed to `found`.
    #[inline]
    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        if let Some(buffer) = self.unposted.pop() {
            self.recycle(buffer);
        }
        self.port.poll(found);
    }

    #[inline]
    pub fn settle(&mut self, completion: Completion) -> Outcome {
        let offset = completion.context.wrapping_sub(self.context(0).addr());
        let buffer = offset / size_of::<fi_context2>();
        if buffer < self.receives {
            // A receive fails when its sender dies in mid-message, which is noticed elsewhere.
            let len = completion.outcome.unwrap_or(0);
            return Outcome::Received { buffer, len };
        }
        let sent = self.buffers.get_mut(buffer);
        let Some(sent) = sent.and_then(|buffer| buffer.sending.take()) else {
            return Outcome::Nothing;
        };
        self.free.push(buffer);
        let entry = &mut self.entries[sent.to.0];
        entry.sends -= 1;
        self.sends -= usize::from(entry.users > 0);
        match completion.outcome {
            Ok(_) => Outcome::Nothing,
            Err(error) => Outcome::Failed(sent, error),
        }
    }

    #[inline]
    pub fn message(&self, buffer: usize, len: usize) -> SourceBuf<'_> {
        self.buffers[buffer].memory.view().take(len).as_source()
    }

    #[inline]
    pub fn recycle(&mut self, buffer: usize) {
        if self.post_receive(buffer).is_err() {
            self.unposted.push(buffer);
        }
    }

    /// Makes a name ready for sends, until [`release`](Self::release).
    pub fn resolve(&mut self, name: &[u8]) -> Option<Destination> {
        let known = self.by_name.get(name).copied();
        let destination = known.or_else(|| {
            let destination = Destination(self.entries.insert(Entry {
                name: name.to_vec(),
                address: self.port.insert(name)?,
                users: 0,
                sends: 0,
                burst: 0,
                unused_since: None,
            }));
            self.by_name.insert(name.to_vec(), destination);
            Some(destination)
        })?;
        let entry = &mut self.entries[destination.0];
        if entry.users == 0 {
            self.sends += entry.sends;
        }
        entry.users += 1;
        entry.unused_since = None;
        Some(destination)
    }

    pub fn name(&self, of: Destination) -> &[u8] {
        &self.entries[of.0].name
    }

    pub fn release(&mut self, destination: Destination) {
        let entry = &mut self.entries[destination.0];
        entry.users -= 1;
        if entry.users == 0 {
            self.sends -= entry.sends;
        }
    }

    /// Removes the addresses that nothing has used for a while.
    pub fn tidy(&mut self, now: Duration) {
        self.entries.retain(|_, entry| {
            let is_unused = entry.users == 0 && entry.sends == 0;
            if !is_unused || now < *entry.unused_since.get_or_insert(now) + KEEP_ADDRESS {
                return true;
            }
            self.by_name.remove(&entry.name);
            // SAFETY: it came from `insert`, and no send is using it.
            unsafe { self.port.remove(entry.address) };
            false
        });
    }
}

pub(super) fn map(len: usize) -> Result<Mapping, OpenError> {
    Mapping::anonymous(len).map_err(|error| OpenError::os("mapping buffers", error))
}
