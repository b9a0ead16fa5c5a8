//! Owners of verbs objects. Each keeps what it was made from alive.

use std::ffi::c_int;
use std::fmt::Debug;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::*;
use super::object::{Object, check};
use super::{Nic, Port};

/// The descriptor that becomes readable when an armed completion queue gets an entry.
#[derive(Debug)]
pub struct Channel {
    channel: Object<ibv_comp_channel>,
    nic: Arc<Nic>,
}

impl Channel {
    /// A channel that never blocks.
    ///
    /// # Errors
    ///
    /// If descriptors have run out.
    pub fn new(nic: &Arc<Nic>) -> io::Result<Arc<Self>> {
        let Ibverbs {
            ibv_create_comp_channel: create,
            ibv_destroy_comp_channel: destroy,
            ..
        } = nic.verbs;
        // SAFETY: the context is open, and stays so through `nic`.
        let channel = unsafe { Object::new(create(nic.context()), *destroy) }?;
        let channel = Self {
            channel,
            nic: nic.clone(),
        };
        rustix::fs::fcntl_setfl(&channel, rustix::fs::OFlags::NONBLOCK)?;
        Ok(Arc::new(channel))
    }

    /// Takes one event, and returns the queue that it was for.
    pub fn take_event(&self) -> Option<Opaque> {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is open. An event is acknowledged at once, so none delays a destroy.
        unsafe {
            check((self.nic.verbs.ibv_get_cq_event)(
                self.channel.raw(),
                &mut queue,
                &mut context,
            ))
            .ok()?;
            (self.nic.verbs.ibv_ack_cq_events)(queue, 1);
        }
        Some(queue)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }
}

/// A completion queue.
#[derive(Debug)]
pub struct CompletionQueue {
    queue: Object,
    channel: Option<Arc<Channel>>,
    nic: Arc<Nic>,
}

impl CompletionQueue {
    /// A queue of at least `entries`.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    pub fn new(
        nic: &Arc<Nic>,
        entries: usize,
        channel: Option<&Arc<Channel>>,
    ) -> io::Result<Arc<Self>> {
        let events = channel.map_or(null_mut(), |channel| channel.channel.raw());
        // SAFETY: the context and the channel are open, and are kept so below.
        let queue = unsafe {
            let raw =
                (nic.verbs.ibv_create_cq)(nic.context(), entries as c_int, null_mut(), events, 0);
            Object::new(raw, nic.verbs.ibv_destroy_cq)
        }?;
        Ok(Arc::new(Self {
            queue,
            channel: channel.cloned(),
            nic: nic.clone(),
        }))
    }

    /// The library's pointer.
    pub fn raw(&self) -> Opaque {
        self.queue.raw()
    }

    /// Whether it was made with a channel.
    pub fn has_channel(&self) -> bool {
        self.channel.is_some()
    }

    /// Takes completions through the library, and returns how many.
    #[inline]
    pub fn poll(&self, into: &mut [ibv_wc]) -> usize {
        // SAFETY: the queue is alive, and `into` has room for that many.
        let count = unsafe {
            (self.nic.data_path.poll_cq)(self.raw(), into.len() as c_int, into.as_mut_ptr())
        };
        count.max(0) as usize
    }

    /// Asks the library for an event at the next completion, and says whether it agreed.
    pub fn arm(&self) -> bool {
        // SAFETY: the queue is alive.
        unsafe { (self.nic.data_path.req_notify_cq)(self.raw(), 0) == 0 }
    }
}

/// A queue pair.
#[derive(Debug)]
pub struct QueuePair {
    pair: Object<ibv_qp>,
    kept: Option<Arc<dyn Debug + Send + Sync>>,
    completions: Arc<CompletionQueue>,
}

impl QueuePair {
    /// A queue pair whose sends and receives complete on `completions`. `wanted.cap` is updated to
    /// what the device granted.
    ///
    /// # Safety
    ///
    /// `wanted.srq` must be null or outlive the result.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    pub unsafe fn new(
        completions: &Arc<CompletionQueue>,
        wanted: &mut ibv_qp_init_attr,
    ) -> io::Result<Self> {
        let nic = &completions.nic;
        (wanted.send_cq, wanted.recv_cq) = (completions.raw(), completions.raw());
        // SAFETY: the domain and the completion queue live on through `completions`.
        unsafe { Self::adopt((nic.verbs.ibv_create_qp)(nic.domain(), wanted), completions) }
    }

    /// Takes what a vendor's own verb has just returned.
    ///
    /// # Safety
    ///
    /// As [`Object::new`], except that the device and `completions` are kept alive.
    ///
    /// # Errors
    ///
    /// `errno`, if `raw` is null.
    pub unsafe fn adopt(raw: *mut ibv_qp, completions: &Arc<CompletionQueue>) -> io::Result<Self> {
        // SAFETY: the caller vouches for `raw`.
        let pair = unsafe { Object::new(raw, completions.nic.verbs.ibv_destroy_qp) }?;
        Ok(Self {
            pair,
            kept: None,
            completions: completions.clone(),
        })
    }

    /// The library's pointer.
    #[inline(always)]
    pub fn raw(&self) -> *mut ibv_qp {
        self.pair.raw()
    }

    /// Keeps one thing, such as its receive buffers, until it is destroyed.
    pub fn keep(&mut self, kept: Arc<dyn Debug + Send + Sync>) {
        self.kept = Some(kept);
    }

    /// Its number on the device.
    pub fn number(&self) -> u32 {
        // SAFETY: the object is alive, and the library never changes this member.
        unsafe { (*self.raw()).qp_num }
    }

    /// Moves to `state`, setting the members of `attributes` that `mask` names.
    ///
    /// # Errors
    ///
    /// If the kernel refuses.
    pub fn enter(&self, state: u32, mask: c_int, mut attributes: ibv_qp_attr) -> io::Result<()> {
        let nic = &self.completions.nic;
        (attributes.qp_state, attributes.port_num) = (state, nic.port_number);
        attributes.pkey_index = nic.pkey_index;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        check(unsafe {
            (nic.verbs.ibv_modify_qp)(self.raw(), &mut attributes, mask | IBV_QP_STATE)
        })
    }

    /// Makes a datagram queue pair ready. `rnr_retry` is for those that are reliable.
    ///
    /// # Errors
    ///
    /// If the kernel refuses.
    pub fn start_datagrams(&self, qkey: u32, rnr_retry: Option<u8>) -> io::Result<()> {
        let attributes = ibv_qp_attr {
            qkey,
            rnr_retry: rnr_retry.unwrap_or(0),
            ..Default::default()
        };
        self.enter(
            IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            attributes,
        )?;
        self.enter(IBV_QPS_RTR, 0, attributes)?;
        self.enter(
            IBV_QPS_RTS,
            IBV_QP_SQ_PSN | rnr_retry.map_or(0, |_| IBV_QP_RNR_RETRY),
            attributes,
        )
    }

    /// Posts a request through the library.
    ///
    /// # Safety
    ///
    /// What the request names must stay valid until it completes, and the queue pair's ring must
    /// not be filled in any other way.
    ///
    /// # Errors
    ///
    /// If the queue is full or the device has failed.
    #[inline]
    pub unsafe fn post(&self, request: &mut ibv_send_wr) -> io::Result<()> {
        // SAFETY: the caller vouches for the request.
        check(unsafe {
            (self.completions.nic.data_path.post_send)(self.raw(), request, &mut null_mut())
        })
    }
}

/// The way to one port, for datagrams.
#[derive(Debug)]
pub struct AddressHandle {
    handle: Object,
    _nic: Arc<Nic>,
}

impl AddressHandle {
    /// Resolves the way to `port`.
    ///
    /// # Errors
    ///
    /// If there is no route to it.
    pub fn new(nic: &Arc<Nic>, port: Port) -> io::Result<Self> {
        // SAFETY: the domain lives on through `nic`.
        let handle = unsafe {
            let raw = (nic.verbs.ibv_create_ah)(nic.domain(), &mut nic.path_to(port));
            Object::new(raw, nic.verbs.ibv_destroy_ah)
        }?;
        Ok(Self {
            handle,
            _nic: nic.clone(),
        })
    }

    /// The library's pointer.
    pub fn raw(&self) -> Opaque {
        self.handle.raw()
    }
}
