//! Messages through libfabric: their buffers, and how many a peer may have under way.

use std::ffi::c_int;
use std::time::Duration;

use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::datagram::{HEADER, Header};
use tautline_transport::{Identity, OpenError, Spec};

use super::addresses::{Addresses, Entry};
use super::domain::{Domain, Local, map};
use super::path::{Destination, Path};
use super::port::{Completion, Port, Post};

/// Buffers are mapped and registered this many at a time.
const CHUNK: usize = 64;
/// The most sends that one peer has under way.
const WINDOW: usize = CHUNK;
/// Past this many sends, only a peer with none under way gets another. So peers that have
/// stopped, or whose sends a provider never completes, cannot hold up the rest.
const SHARED_SENDS: usize = 4 * WINDOW;
const MAX_BUFFERS: usize = 1 << 16;
/// Injected packets between two that are followed through. They have no completions, so only those
/// two show that the provider is not piling them up.
const INJECTED_RUN: usize = 63;
const MAX_INJECTED: usize = 4096;

/// What a packet takes in a socket beside its body: our header, the provider's, and its receipt.
const PACKET_COST: usize = 128;

/// A packet, without its body.
#[derive(Clone, Copy)]
pub(super) struct Sent {
    pub to: Destination,
    pub identity: Identity,
    pub header: Header,
}

struct Chunk {
    local: Local,
    memory: Mapping,
}

/// What a completion meant.
pub(super) enum Outcome<'a> {
    /// A message, which is there until the next poll.
    Received(SourceBuf<'a>),
    Failed(Sent, c_int),
    Nothing,
}

pub(super) struct BounceBuffers {
    pub port: Port,
    chunks: Vec<Chunk>,
    /// By buffer, the send that is under way. The first `receives` are for receiving.
    sending: Vec<Option<Sent>>,
    /// One for each buffer.
    contexts: Mapping,
    receives: usize,
    unposted: Vec<usize>,
    free: Vec<usize>,
    buffer_size: usize,
    /// Where a message is joined to be injected. It is aligned, since on AMD's processors the provider's
    /// copy would crawl from an address just short of its destination's.
    staging: Mapping,
    max_injected: usize,
    /// Unless it is 0, a peer is sent about this many bytes and then nothing until it has read them.
    max_burst: usize,
    pub addresses: Addresses,
}

impl Drop for BounceBuffers {
    fn drop(&mut self) {
        // Regions close before their endpoint, and the memory goes after it.
        for chunk in &mut self.chunks {
            chunk.local = Local::default();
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
        spec: &Spec,
        max_frame: usize,
    ) -> Result<Self, OpenError> {
        let max_burst = spec.limit("max_burst").unwrap_or(0);
        let receives = spec.limit("receives").unwrap_or(CHUNK).min(MAX_BUFFERS / 2);
        let injected = if max_burst > 0 {
            0
        } else {
            domain.max_injected.min(MAX_INJECTED)
        };
        let mut bounce = Self {
            port,
            chunks: Vec::new(),
            sending: Vec::new(),
            contexts: map(MAX_BUFFERS * size_of::<fi_context2>())?,
            receives: receives.min(domain.max_receives).max(1),
            unposted: Vec::new(),
            free: Vec::new(),
            buffer_size: (HEADER + max_frame).next_multiple_of(64),
            staging: map(MAX_INJECTED)?,
            max_injected: injected,
            max_burst,
            addresses: Addresses::new(spec),
        };
        // A send that finds no memory can then always wait for an earlier one.
        while bounce.free.len() < WINDOW {
            bounce.add_buffers(domain)?;
        }
        for buffer in 0..bounce.receives {
            let status = bounce.post_receive(buffer).err().unwrap_or(0);
            domain.library().check("fi_recv", status)?;
        }
        Ok(bounce)
    }

    #[cold]
    fn add_buffers(&mut self, domain: &Domain) -> Result<(), OpenError> {
        let memory = map(CHUNK * self.buffer_size)?;
        let (endpoint, all) = (&self.port.endpoint, memory.view().as_source());
        // SAFETY: see `drop` and `new`.
        let local = unsafe { domain.register_local(endpoint, all, FI_SEND | FI_RECV) }?;
        self.chunks.push(Chunk { local, memory });
        let first = self.sending.len();
        self.sending.resize(first + CHUNK, None);
        self.free.extend(first.max(self.receives)..first + CHUNK);
        Ok(())
    }

    #[inline]
    fn buffer(&self, index: usize) -> Post<DestBuf<'_>> {
        let Chunk { local, memory } = &self.chunks[index / CHUNK];
        let context = self.contexts.view().skip(index * size_of::<fi_context2>());
        Post {
            bytes: memory
                .view()
                .skip(index % CHUNK * self.buffer_size)
                .take(self.buffer_size),
            descriptor: local.descriptor(),
            context: context.as_ptr().cast(),
        }
    }

    #[inline]
    fn post_receive(&self, buffer: usize) -> Result<(), c_int> {
        // SAFETY: the buffer is read only after its completion, and outlives the port.
        unsafe { self.port.receive(self.buffer(buffer)) }
    }

    /// Whether a send on this path would be the provider's first to that endpoint.
    #[inline]
    pub fn is_stranger(&self, path: &Path) -> bool {
        self.addresses[path.to].contacted != Some(path.identity.id)
    }

    /// Hands the provider a short message, which costs no completion. `None` if it must be sent.
    #[inline]
    pub fn inject(
        &mut self,
        path: &Path,
        header: &Header,
        body: SourceBuf<'_>,
    ) -> Option<Result<(), c_int>> {
        let is_known = !self.is_stranger(path);
        let entry = &mut self.addresses[path.to];
        let len = HEADER + body.len();
        if len > self.max_injected || !is_known || entry.injectable == 0 {
            return None;
        }
        let message = self.staging.view().take(len);
        message.copy_from(header[..].into());
        message.skip(HEADER).copy_from(body);
        // SAFETY: the address is in the vector.
        let result = unsafe { self.port.inject(message.as_source(), entry.address) };
        entry.injectable -= usize::from(result.is_ok());
        Some(result)
    }

    /// Sends a message, or fails with `FI_EAGAIN` or another error and takes nothing.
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
            injectable,
            address,
            ..
        } = self.addresses[sent.to];
        let burst = body.len() + PACKET_COST + if under_way > 0 { burst } else { 0 };
        let is_full = self.addresses.sends >= SHARED_SENDS || (1..burst).contains(&self.max_burst);
        if under_way >= WINDOW || (under_way > 0 && is_full) {
            return Err(FI_EAGAIN);
        }
        if self.free.is_empty() && self.sending.len() < MAX_BUFFERS {
            let _ = self.add_buffers(domain);
        }
        let index = (self.free.pop()).ok_or(if under_way > 0 { FI_EAGAIN } else { FI_ENOMEM })?;
        let Post {
            bytes,
            descriptor,
            context,
        } = self.buffer(index);
        let len = bytes.copy_from(sent.header[..].into()) + bytes.skip(HEADER).copy_from(body);
        let post = Post {
            bytes: bytes.take(len).as_source(),
            descriptor,
            context,
        };
        let ends_run = injectable == 0 && under_way == 0 && len <= self.max_injected;
        let level = if is_tested || ends_run || self.max_burst > 0 {
            FI_TRANSMIT_COMPLETE
        } else {
            FI_INJECT_COMPLETE
        };
        // SAFETY: the buffer stays off the free list, and the address in the vector, until the
        // completion; the buffer outlives the port.
        let result = unsafe { self.port.send(post, address, level) };
        if result.is_ok() {
            self.sending[index] = Some(sent);
            let entry = self.addresses.begin_send(sent.to);
            entry.burst = burst;
            // The first packets all have completions, which is how a failure to connect shows.
            if entry.contacted.replace(sent.identity.id).is_some() && ends_run {
                entry.injectable = INJECTED_RUN;
            }
        } else {
            self.free.push(index);
        }
        result
    }

    /// Whether any send has yet to complete.
    pub fn is_sending(&self) -> bool {
        self.free.len() + self.receives < self.sending.len()
    }

    /// Whether the last packet on a path may have been injected.
    pub fn has_injected(&self, to: Destination) -> bool {
        let entry = &self.addresses[to];
        entry.contacted.is_some() && self.max_injected > 0 && entry.injectable < INJECTED_RUN
    }

    /// Posts the buffers that have been read. Leaving that for now keeps it out of a reply's way.
    #[inline]
    pub fn recycle(&mut self) {
        while let Some(&buffer) = self.unposted.last()
            && self.post_receive(buffer).is_ok()
        {
            self.unposted.pop();
        }
    }

    #[inline]
    pub fn settle(&mut self, completion: Completion) -> Outcome<'_> {
        let offset = completion
            .context
            .wrapping_sub(self.contexts.view().as_ptr().addr());
        let buffer = offset / size_of::<fi_context2>();
        if buffer < self.receives {
            self.unposted.push(buffer);
            // A receive fails when its sender dies in mid-message, which is noticed elsewhere.
            let len = completion.outcome.unwrap_or(0);
            return Outcome::Received(self.buffer(buffer).bytes.take(len).as_source());
        }
        let Some(sent) = self.sending.get_mut(buffer).and_then(Option::take) else {
            return Outcome::Nothing;
        };
        self.free.push(buffer);
        let entry = self.addresses.end_send(sent.to);
        match completion.outcome {
            Ok(_) => Outcome::Nothing,
            Err(error) => {
                entry.injectable = 0;
                Outcome::Failed(sent, error)
            }
        }
    }

    /// As [`Addresses::resolve`].
    pub fn resolve(&mut self, name: &[u8]) -> Option<Destination> {
        self.addresses.resolve(&mut self.port, name)
    }

    /// As [`Addresses::tidy`].
    pub fn tidy(&mut self, now: Duration) {
        // SAFETY: they were all resolved on this port.
        unsafe { self.addresses.tidy(&mut self.port, now) };
    }
}
