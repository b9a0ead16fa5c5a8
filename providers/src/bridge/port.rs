//! A libfabric endpoint with its address vector and completion queue.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;

use tautline_abi::libfabric::*;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{OneSided, OpenError};

use super::decoy::lay_decoy;
use super::domain::{Domain, Object, call};
use super::library::fi_eq_err_entry;

/// More than any provider's address needs, so that one padded with zeros is always whole.
const NAME_ROOM: usize = 512;
/// How many completions are read at once.
const BATCH: usize = 16;

/// The end of an operation: its length, or a positive error number.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    pub context: usize,
    pub outcome: Result<usize, c_int>,
}

/// A buffer on its way to libfabric.
pub(super) struct Post<View> {
    pub bytes: View,
    /// Its registration's, or null.
    pub descriptor: Void,
    /// An `fi_context2`.
    pub context: Void,
}

/// Fields drop in the order that libfabric needs, and the domain must outlive them.
pub(super) struct Port {
    pub endpoint: Object<fid_ep>,
    addresses: Object<fid_av>,
    queue: Object<fid_cq>,
    /// Takes the errors that belong to no operation. Without it, `efa` aborts on one.
    events: Option<Object<fid_eq>>,
    wait_fd: Option<RawFd>,
    needs_decoy: bool,
}

fn posted(status: isize) -> Result<(), c_int> {
    match status {
        0 => Ok(()),
        _ => Err(-status as c_int),
    }
}

fn piece_of(bytes: SourceBuf<'_>) -> iovec {
    iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    }
}

impl Port {
    /// Opens an endpoint as `info` describes. It has a wait descriptor only if one is `wanted`
    /// and the provider has them.
    ///
    /// # Safety
    ///
    /// `info` must be an offer for this domain, and the domain must outlive the port.
    pub unsafe fn open(
        domain: &Domain,
        info: *mut fi_info,
        wanted: bool,
    ) -> Result<Self, OpenError> {
        let library = domain.library();
        let open_queue = |wait_obj| {
            let mut attributes = fi_cq_attr {
                format: FI_CQ_FORMAT_MSG,
                wait_obj,
                ..Default::default()
            };
            // SAFETY: the domain is open.
            Object::open(library, "fi_cq_open", |queue| unsafe {
                call!(
                    domain.domain,
                    ops.cq_open(&mut attributes, queue, null_mut())
                )
            })
        };
        let waitable = wanted.then(|| open_queue(FI_WAIT_FD).ok()).flatten();
        // SAFETY: each object is used while open, with arguments that outlive the call.
        unsafe {
            let wait_fd = waitable.as_ref().and_then(|queue| {
                let mut fd: RawFd = -1;
                let status = call!(queue, fid.control(FI_GETWAIT, (&raw mut fd).cast()));
                (status == 0 && fd >= 0).then_some(fd)
            });
            let queue = waitable.map_or_else(|| open_queue(FI_WAIT_NONE), Ok)?;
            let mut attributes = fi_av_attr {
                r#type: match domain.av_type {
                    FI_AV_UNSPEC => FI_AV_TABLE,
                    chosen => chosen,
                },
                ..Default::default()
            };
            let addresses = Object::open(library, "fi_av_open", |av| {
                call!(domain.domain, ops.av_open(&mut attributes, av, null_mut()))
            })?;
            let events = Object::open(library, "fi_eq_open", |events| {
                call!(
                    domain.fabric,
                    ops.eq_open(&mut fi_eq_attr::default(), events, null_mut())
                )
            });
            let endpoint = Object::open(library, "fi_endpoint", |endpoint| {
                call!(domain.domain, ops.endpoint(info, endpoint, null_mut()))
            })?;
            for (object, flags) in [(addresses.fid(), 0), (queue.fid(), FI_SEND | FI_RECV)] {
                library.check("fi_ep_bind", call!(endpoint, fid.bind(object, flags)))?;
            }
            // Not every provider has event queues for this kind of endpoint.
            let events =
                (events.ok()).filter(|events| call!(endpoint, fid.bind(events.fid(), 0)) == 0);
            let status = call!(endpoint, fid.control(FI_ENABLE, null_mut()));
            library.check("fi_enable", status)?;
            Ok(Self {
                endpoint,
                addresses,
                queue,
                events,
                wait_fd,
                needs_decoy: domain.offer.is_psm3_over_tcp(),
            })
        }
    }

    /// The endpoint's address, without trailing zeros.
    pub fn name(&self, domain: &Domain) -> Result<Vec<u8>, OpenError> {
        let mut name = vec![0u8; NAME_ROOM];
        let mut len = name.len();
        let room = name.as_mut_ptr().cast();
        // SAFETY: the endpoint is open, and writes at most `len` bytes.
        let status = unsafe { call!(self.endpoint, cm.getname(room, &mut len)) };
        domain.library().check("fi_getname", status)?;
        name.truncate(len);
        while name.pop_if(|byte| *byte == 0).is_some() {}
        Ok(name)
    }

    /// Whether a true-or-false option of the endpoint is known to be false.
    pub fn denies(&self, option: c_int) -> bool {
        let (mut value, mut len) = (1u8, 1);
        let at = (&raw mut value).cast();
        // SAFETY: the endpoint is open, and writes at most `len` bytes.
        let status = unsafe {
            call!(
                self.endpoint,
                ops.getopt(FI_OPT_ENDPOINT, option, at, &mut len)
            )
        };
        status == 0 && value == 0
    }

    /// Enters a peer's [`name`](Self::name). `None` if the provider will not have it.
    pub fn insert(&mut self, name: &[u8]) -> Option<fi_addr_t> {
        let mut padded = [0u64; NAME_ROOM / 8];
        zerocopy::IntoBytes::as_mut_bytes(&mut padded)
            .get_mut(..name.len())?
            .copy_from_slice(name);
        let (name, mut address) = (padded.as_ptr().cast(), FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and the name is as long as any format, and terminated.
        let count = unsafe {
            call!(
                self.addresses,
                ops.insert(name, 1, &mut address, 0, null_mut())
            )
        };
        (count == 1).then_some(address)
    }

    /// # Safety
    ///
    /// The address must come from [`insert`](Self::insert), and no operation may be using it.
    pub unsafe fn remove(&mut self, mut address: fi_addr_t) {
        // SAFETY: the caller's promise. A provider that cannot remove it merely keeps it.
        unsafe { call!(self.addresses, ops.remove(&mut address, 1, 0)) };
    }

    /// # Safety
    ///
    /// The buffer and context must be left alone until the completion, or the port's drop.
    #[inline]
    pub unsafe fn receive(&self, post: Post<DestBuf<'_>>) -> Result<(), c_int> {
        let (at, len) = (post.bytes.as_ptr().cast(), post.bytes.len());
        let descriptor = post.descriptor;
        // SAFETY: the caller's promise.
        posted(unsafe {
            call!(
                self.endpoint,
                msg.recv(at, len, descriptor, FI_ADDR_UNSPEC, post.context)
            )
        })
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive), and `to` must be in the address vector.
    #[inline]
    pub unsafe fn send(
        &self,
        post: Post<SourceBuf<'_>>,
        to: fi_addr_t,
        level: u64,
    ) -> Result<(), c_int> {
        let piece = piece_of(post.bytes);
        let mut descriptor = post.descriptor;
        let message = fi_msg {
            msg_iov: &piece,
            desc: &mut descriptor,
            iov_count: 1,
            addr: to,
            context: post.context,
            data: 0,
        };
        let flags = FI_COMPLETION | level;
        if self.needs_decoy {
            lay_decoy();
        }
        // SAFETY: the caller's promise; without FI_ASYNC_IOV the message is read during the call.
        posted(unsafe { call!(self.endpoint, msg.sendmsg(&message, flags)) })
    }

    /// Reads or writes a peer's memory. A write completes once the peer can see it.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub unsafe fn transfer(
        &self,
        mut post: Post<OneSided<'_>>,
        peer: fi_addr_t,
        (address, key): (u64, u64),
    ) -> Result<(), c_int> {
        let (len, _) = post.bytes.needs();
        let from = match post.bytes {
            OneSided::Put(from) => from,
            OneSided::Get(into) => {
                let (at, descriptor) = (into.as_ptr().cast(), post.descriptor);
                // SAFETY: the caller's promise.
                return posted(unsafe {
                    call!(
                        self.endpoint,
                        rma.read(at, len, descriptor, peer, address, key, post.context)
                    )
                });
            }
            OneSided::Atomic(..) => return Err(FI_EOPNOTSUPP),
        };
        let piece = piece_of(from);
        let place = fi_rma_iov {
            addr: address,
            len,
            key,
        };
        let message = fi_msg_rma {
            msg_iov: &piece,
            desc: &mut post.descriptor,
            iov_count: 1,
            addr: peer,
            rma_iov: &place,
            rma_iov_count: 1,
            context: post.context,
            data: 0,
        };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
        // SAFETY: the caller's promise; without FI_ASYNC_IOV the message is read during the call.
        posted(unsafe { call!(self.endpoint, rma.writemsg(&message, flags)) })
    }

    /// # Safety
    ///
    /// `to` must be in the address vector.
    #[inline]
    pub unsafe fn inject(&self, message: SourceBuf<'_>, to: fi_addr_t) -> Result<(), c_int> {
        let (at, len) = (message.as_ptr().cast(), message.len());
        // SAFETY: the caller's promise; the message is read during the call.
        posted(unsafe { call!(self.endpoint, msg.inject(at, len, to)) })
    }

    /// # Safety
    ///
    /// As for [`receive`](Self::receive), and the endpoint must have been opened with `FI_TAGGED`.
    pub unsafe fn receive_tagged(&self, post: Post<DestBuf<'_>>, tag: u64) -> Result<(), c_int> {
        let Post {
            bytes,
            descriptor,
            context,
        } = post;
        let (at, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise.
        posted(unsafe {
            call!(
                self.endpoint,
                tagged.recv(at, len, descriptor, FI_ADDR_UNSPEC, tag, 0, context)
            )
        })
    }

    /// # Safety
    ///
    /// As for [`send`](Self::send), and the endpoint must have been opened with `FI_TAGGED`.
    pub unsafe fn send_tagged(
        &self,
        post: Post<SourceBuf<'_>>,
        to: fi_addr_t,
        tag: u64,
    ) -> Result<(), c_int> {
        let (at, len) = (post.bytes.as_ptr().cast(), post.bytes.len());
        let (descriptor, context) = (post.descriptor, post.context);
        if self.needs_decoy {
            lay_decoy();
        }
        // SAFETY: the caller's promise.
        posted(unsafe {
            call!(
                self.endpoint,
                tagged.send(at, len, descriptor, to, tag, context)
            )
        })
    }

    /// Asks for a receive to complete with an error, if no message has matched it yet.
    pub fn cancel(&self, context: Void) {
        // SAFETY: the endpoint is open, and only looks the context up.
        unsafe { ((*(*self.endpoint.0).ops).cancel)(self.endpoint.fid(), context) };
    }

    /// Logs an error that belongs to no operation. A peer that it has cut off will fall silent.
    pub fn log_errors(&self, domain: &Domain) {
        let mut room = [fi_eq_err_entry::default(); 2];
        if let Some(events) = &self.events
            // SAFETY: the queue is open, and no buffer for error data is offered.
            && unsafe { call!(events, ops.readerr(room.as_mut_ptr().cast(), 0)) } > 0
        {
            let error = domain.library().describe(room[0].err);
            tracing::warn!(%error, code = room[0].prov_errno, "libfabric reports an error");
        }
    }

    /// Drives the provider, and adds some of what has completed to `found`.
    #[inline]
    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        let mut entries = [const { std::mem::MaybeUninit::<fi_cq_msg_entry>::uninit() }; BATCH];
        // SAFETY: the queue is open, and has entries of this format.
        let count = unsafe { call!(self.queue, ops.read(entries.as_mut_ptr().cast(), BATCH)) };
        if count == -FI_EAVAIL as isize {
            found.extend(self.read_error());
        }
        for entry in entries.iter().take(count.max(0) as usize) {
            // SAFETY: the provider wrote this many.
            let entry = unsafe { entry.assume_init() };
            found.push(Completion {
                context: entry.op_context.addr(),
                outcome: Ok(entry.len),
            });
        }
    }

    #[cold]
    fn read_error(&mut self) -> Option<Completion> {
        // Newer providers write past the mirror's end, whatever version was asked for.
        let mut room = [fi_cq_err_entry::default(); 2];
        // SAFETY: the queue is open, and no buffer for error data is offered.
        let count = unsafe { call!(self.queue, ops.readerr(room.as_mut_ptr(), 0)) };
        (count > 0).then(|| Completion {
            context: room[0].op_context.addr(),
            outcome: Err(room[0].err.saturating_abs()),
        })
    }

    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it stays open as long as the queue.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Readies the wait descriptor, and says whether work is waiting instead.
    pub fn has_work(&mut self, domain: &Domain) -> bool {
        let mut queue = self.queue.fid();
        // SAFETY: the fabric and the queue are open, and the queue has a wait object.
        self.wait_fd.is_some()
            && unsafe { call!(domain.fabric, ops.trywait(&mut queue, 1)) } == -FI_EAGAIN
    }
}
