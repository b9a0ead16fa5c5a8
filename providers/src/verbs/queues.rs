//! The data path beneath reliable connections: posting and polling.

use std::fmt::Debug;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Frame, OpenError, Spec};

use super::spec::limits;
use crate::rdma::abi::*;
use crate::rdma::{Buffers, Channel, CompletionQueue, Nic, Object, QueuePair, Sge};

/// What all of an endpoint's queue pairs share.
#[derive(Debug)]
pub struct Shared {
    /// The shared receive queue, which starts empty. Some devices have none.
    pub(crate) receives: Option<Object>,
    /// One buffer for each entry of that queue.
    pub(crate) buffers: Buffers,
    pub(crate) receive_buffers: usize,
    pub(crate) send_buffers: usize,
    /// Where every request completes.
    pub(crate) completions: Arc<CompletionQueue>,
    /// How many entries that holds.
    pub(crate) capacity: usize,
    /// The device.
    pub(crate) nic: Arc<Nic>,
}

impl Shared {
    /// About how much memory an endpoint locks before it has peers.
    pub(super) fn locked_bytes() -> usize {
        (limits::RECEIVE_BUFFERS + limits::SEND_BUFFERS) / thrift() * limits::BUFFER_SIZE
            + 2 * limits::DATAGRAM_DEPTH * 4096 / thrift()
            + (limits::COMPLETIONS + 2048) * 64
    }

    /// Makes the queues and buffers.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    pub fn new(nic: &Arc<Nic>, channel: &Arc<Channel>) -> io::Result<Self> {
        let capacity = limits::COMPLETIONS.min(nic.limits.max_cqe as usize);
        if capacity < 2048 {
            return Err(io::Error::other("its completion queue is too short"));
        }
        // Rings keep one entry empty.
        let most = (nic.limits.max_srq_wr.max(0) as usize + 1).min(capacity / 4);
        let receive_buffers = 1 << most.min(limits::RECEIVE_BUFFERS / thrift()).ilog2();
        let max_wr = receive_buffers as u32 - 1;
        let mut wanted = ibv_srq_init_attr {
            max_wr,
            max_sge: 1,
            ..Default::default()
        };
        Ok(Self {
            buffers: Buffers::new(nic, receive_buffers, limits::BUFFER_SIZE)?,
            receives: (max_wr > 0)
                // SAFETY: the domain outlives the queue by the order of the fields.
                .then(|| unsafe {
                    Object::new(
                        (nic.verbs.ibv_create_srq)(nic.domain(), &mut wanted),
                        nic.verbs.ibv_destroy_srq,
                    )
                })
                .transpose()?,
            receive_buffers,
            send_buffers: limits::SEND_BUFFERS / thrift(),
            completions: CompletionQueue::new(nic, capacity, Some(channel))?,
            capacity,
            nic: nic.clone(),
        })
    }

    /// The device.
    pub fn nic(&self) -> &Nic {
        &self.nic
    }

    /// The library's shared receive queue, or null.
    pub(crate) fn srq(&self) -> Opaque {
        self.receives.as_ref().map_or(null_mut(), Object::raw)
    }

    /// How many receive buffers a queue pair needs for itself.
    pub(crate) fn own_receives(&self, purpose: Purpose) -> usize {
        match (purpose, &self.receives) {
            (Purpose::Messages, None) => limits::PEER_RECEIVE_BUFFERS,
            _ => 0,
        }
    }

    /// What to ask for in a queue pair.
    pub(crate) fn wanted(&self, purpose: Purpose) -> ibv_qp_init_attr {
        let is_for_messages = purpose == Purpose::Messages;
        ibv_qp_init_attr {
            send_cq: self.completions.raw(),
            recv_cq: self.completions.raw(),
            srq: if is_for_messages {
                self.srq()
            } else {
                null_mut()
            },
            cap: ibv_qp_cap {
                max_send_wr: purpose.depth() as u32,
                max_recv_wr: (self.own_receives(purpose) as u32).max((!is_for_messages).into()),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: if is_for_messages {
                    limits::MAX_INLINE as u32
                } else {
                    0
                },
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        }
    }
}

/// What the numbers of buffers are divided by, so that they fit the usual 8 MiB of locked memory.
pub(super) fn thrift() -> usize {
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    if limit < limits::AMPLE_LOCKED_MEMORY as u64 {
        8
    } else {
        1
    }
}

const _: () =
    assert!(limits::MAX_INLINE >= WORD && limits::BUFFER_SIZE >= WORD + Frame::MIN_CAPACITY);

/// A request on registered memory. Immediates are in the order of the wire, and an empty `local`
/// names no memory.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug)]
pub enum Request {
    Send {
        immediate: [u8; 4],
    },
    Write {
        address: u64,
        key: u32,
    },
    Read {
        address: u64,
        key: u32,
    },
    FetchAdd {
        address: u64,
        key: u32,
        add: u64,
    },
    CompareSwap {
        address: u64,
        key: u32,
        expected: u64,
        new: u64,
    },
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The queue pair had failed or was closed.
    Flushed,
    /// A message was longer than its buffer.
    TooLong,
    /// The peer's NIC refused the key, the range or the kind of access.
    Forbidden,
    /// The peer's NIC found the request invalid, such as too long for its buffer.
    Invalid,
    /// The peer's NIC never answered.
    Unanswered,
    /// Something else, with the status and the vendor's code.
    Other(u32, u32),
}

/// What a completion queue reports of the queue pair numbered `pair`.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug)]
pub enum Completion<'a> {
    /// A message took `buffer`, which waits for [`Queues::recycle`].
    Received {
        pair: u32,
        buffer: u16,
        immediate: Option<[u8; 4]>,
        bytes: SourceBuf<'a>,
    },
    /// The oldest signalled request is done, and with it all before it.
    Done { pair: u32 },
    /// A request failed. A receive gives its buffer back.
    Failed {
        pair: u32,
        buffer: Option<u16>,
        failure: Failure,
    },
}

/// A way to post and poll.
///
/// # Safety
///
/// Buffers are reused on the strength of completions, which must be the device's.
pub unsafe trait Queues: Debug + Send + Sized + 'static {
    /// The provider that this makes of reliable connections.
    const SPEC: &'static Spec;
    /// A read of up to this many bytes may come in its completion, for the processor to copy.
    const MAX_SCATTERED: usize = 0;

    /// What it takes to post to one queue pair.
    type Sender: Debug + Send;

    /// Takes the shared queues over, and posts the buffers.
    ///
    /// # Errors
    ///
    /// If the library or the device does not allow it.
    fn open(shared: Shared) -> Result<Self, OpenError>;

    /// The shared queues.
    fn shared(&self) -> &Shared;

    /// Makes a queue pair. Returns it with its sender and how many bytes that sends inline.
    ///
    /// # Safety
    ///
    /// The queue pair must be dropped before `self`, and the sender not be used after it.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    unsafe fn create(&mut self, purpose: Purpose) -> io::Result<(QueuePair, Self::Sender, usize)>;

    /// Posts the buffers that a queue pair for messages has for itself, once it has been joined.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    fn start_receiving(&mut self, _pair: &QueuePair) -> io::Result<()> {
        Ok(())
    }

    /// Sends a frame's word and payload inside the request. With `more`, it may wait for
    /// [`ring`](Self::ring).
    ///
    /// # Safety
    ///
    /// They must fit inline, and fewer requests than the queue's depth must be unreleased.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    unsafe fn send_inline(
        &mut self,
        to: &mut Self::Sender,
        immediate: [u8; 4],
        frame: Frame<'_>,
        is_signalled: bool,
        more: bool,
    ) -> io::Result<()>;

    /// Posts a signalled request.
    ///
    /// # Safety
    ///
    /// `local` must stay valid until it completes or the queue pair is reset, and fewer requests
    /// than the queue's depth must be unreleased.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    unsafe fn post(
        &mut self,
        to: &mut Self::Sender,
        request: Request,
        local: Sge,
        more: bool,
    ) -> io::Result<()>;

    /// Hands the device what was posted with `more`.
    fn ring(&mut self, to: &mut Self::Sender);

    /// Whether [`take`](Self::take) would find a completion.
    fn is_ready(&mut self) -> bool;

    /// Takes the next completion.
    fn take(&mut self) -> Option<Completion<'_>>;

    /// Posts a buffer again.
    ///
    /// # Safety
    ///
    /// It must come from the last completion.
    unsafe fn recycle(&mut self, buffer: u16);

    /// Asks for an event at the next completion, and says whether that worked.
    fn arm(&mut self) -> bool;

    /// Learns that such an event came.
    fn note_event(&mut self) {}
}

/// The bytes of a frame's word, which precedes its payload.
#[doc(hidden)]
pub const WORD: usize = size_of::<u64>();

/// What a queue pair is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Frames, both ways.
    Messages,
    /// This endpoint's one-sided operations.
    RmaQp,
    /// A peer's one-sided operations.
    Target,
}

impl Purpose {
    /// How many requests may be in flight.
    pub fn depth(self) -> usize {
        match self {
            Self::Messages => limits::SEND_DEPTH,
            Self::RmaQp => limits::RMA_QP_DEPTH,
            Self::Target => 1,
        }
    }
}
