//! The life of a reliable queue pair, and the room that all of them share.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tautline_transport::os::coarse_now;
use tautline_transport::{Loss, LossKind, PeerId};

use super::queues::Purpose;
pub use super::spec::End;
use super::spec::limits;
use super::{Failure, Queues};
use crate::rdma::abi::*;
use crate::rdma::{Buffers, Nic, Port, QueuePair};

/// Retries while the receiver is out of buffers, which it may be for as long as it likes.
const FOR_EVER: u8 = 7;
/// How long a closed queue pair keeps its number, so that its last completions are not taken for
/// those of a new one, and its receive buffers come back.
const RETIREMENT: Duration = Duration::from_millis(50);
/// A peer may hold one send buffer for each this many that are free, so that stalled peers leave
/// some for the others.
const FREE_PER_HELD: usize = 8;
/// Completion entries that only probes may take, so that a dead peer's can always be won back.
const PROBE_ROOM: usize = 256;
/// About how much locked memory a request takes in a send queue.
const REQUEST_BYTES: usize = 256;

/// The way to a peer's NIC, and what both NICs can do.
#[derive(Clone, Copy, Debug)]
pub struct PathInfo {
    /// The peer's port.
    pub port: Port,
    /// The smaller of the two MTUs, as verbs numbers them.
    pub mtu: u8,
    /// How many reads the peer's NIC serves at once.
    pub reads: u8,
    /// Whether packets stay inside this NIC, where no reroute can hold them up.
    pub is_loopback: bool,
}

impl PathInfo {
    /// What `nic` tells its peers of itself.
    pub fn offered_by(nic: &Nic) -> Self {
        Self {
            port: nic.port,
            mtu: nic.link.active_mtu as u8,
            reads: nic.limits.max_qp_rd_atom.clamp(1, 16) as u8,
            is_loopback: false,
        }
    }

    /// Connects a new queue pair, which is `ours`, to `theirs`.
    ///
    /// # Errors
    ///
    /// If there is no route to the peer, or the kernel refuses.
    pub fn join(self, nic: &Nic, pair: &QueuePair, ours: End, theirs: End) -> io::Result<()> {
        let atomics = if nic.limits.atomic_cap == IBV_ATOMIC_NONE {
            0
        } else {
            IBV_ACCESS_REMOTE_ATOMIC
        };
        let usual_timeout = match self.is_loopback {
            true => limits::LOOPBACK_ACK_TIMEOUT,
            false => limits::ACK_TIMEOUT,
        };
        let attributes = ibv_qp_attr {
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics,
            ah_attr: nic.path_to(self.port),
            path_mtu: u32::from(self.mtu)
                .min(nic.link.active_mtu)
                .clamp(IBV_MTU_256, IBV_MTU_4096),
            dest_qp_num: theirs.queue_pair(),
            rq_psn: theirs.sequence(),
            sq_psn: ours.sequence(),
            max_dest_rd_atomic: Self::offered_by(nic).reads,
            max_rd_atomic: i32::from(self.reads)
                .min(nic.limits.max_qp_init_rd_atom)
                .max(1) as u8,
            min_rnr_timer: limits::RNR_TIMER as u8,
            timeout: nic.settings.timeout.unwrap_or(usual_timeout as u8),
            retry_cnt: limits::RETRIES as u8,
            rnr_retry: FOR_EVER,
            ..Default::default()
        };
        let receiving = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        pair.enter(
            IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            attributes,
        )?;
        pair.enter(IBV_QPS_RTR, receiving, attributes)?;
        pair.enter(IBV_QPS_RTS, sending, attributes)
    }
}

/// A queue pair, and the signalled requests `T` that are in flight on it.
#[derive(Debug)]
pub(super) struct Pair<Q: Queues, T> {
    pub sender: Q::Sender,
    /// The longest payload that goes inline after a frame's word.
    pub max_inline_payload: usize,
    /// How many more requests may be posted unsignalled.
    pub unsignalled: usize,
    /// What `unsignalled` was after the last signalled request.
    pub granted: usize,
    /// The requests that are in flight or granted, each of which has room for a completion.
    pub reserved: usize,
    /// The room that its own receives take, if it has any.
    receives: usize,
    pub signalled: VecDeque<T>,
    /// The send buffers that requests in flight use, oldest first.
    pub buffers: VecDeque<u16>,
    pub can_inline: bool,
    pub end: End,
    pub queue_pair: QueuePair,
}

#[derive(Debug)]
struct Retired {
    queue_pair: QueuePair,
    until: Duration,
    reserved: usize,
    buffers: VecDeque<u16>,
}

/// Makes and ends queue pairs, and shares completion entries and send buffers among them.
#[derive(Debug)]
pub(super) struct Pairs<Q> {
    retired: VecDeque<Retired>,
    pub queues: Q,
    pub outgoing: Buffers,
    free: Vec<u16>,
    /// Completion entries that nobody has reserved. Any request, signalled or not, may need one,
    /// since a queue pair that fails reports each.
    pub room: usize,
    owners: HashMap<u32, (PeerId, Purpose)>,
    /// Each queue pair for one-sided operations holds a reference.
    rma_count: Arc<()>,
}

impl<Q: Queues> Pairs<Q> {
    pub fn new(queues: Q) -> io::Result<Self> {
        let shared = queues.shared();
        Ok(Self {
            retired: VecDeque::new(),
            outgoing: Buffers::new(&shared.nic, shared.send_buffers, limits::BUFFER_SIZE)?,
            free: (0..shared.send_buffers as u16).collect(),
            room: shared.capacity - shared.receive_buffers,
            owners: HashMap::default(),
            rma_count: Arc::default(),
            queues,
        })
    }

    /// Whether another peer's own receives would fit, on a device that needs those.
    pub fn has_room_for_peer(&self) -> bool {
        let shared = self.queues.shared();
        shared.own_receives(Purpose::Messages) == 0 || self.room >= shared.capacity / 8
    }

    pub fn create<T>(&mut self, peer: PeerId, purpose: Purpose) -> Result<Pair<Q, T>, Loss> {
        let receives = self.queues.shared().own_receives(purpose);
        let is_for_rma = purpose != Purpose::Messages;
        if is_for_rma && Arc::strong_count(&self.rma_count) > limits::MAX_RMA_QPS {
            let why = format!(
                "an endpoint has at most {} queue pairs for that",
                limits::MAX_RMA_QPS
            );
            return Err(Loss::new(LossKind::Limit, why));
        }
        // SAFETY: a sender stays with its queue pair, and `Connected` drops both before the queues.
        let (mut queue_pair, sender, inline) =
            unsafe { self.queues.create(purpose) }.map_err(|error| {
                let need = purpose.depth() * REQUEST_BYTES + receives * limits::BUFFER_SIZE;
                let why = self
                    .queues
                    .shared()
                    .nic
                    .explain("making a queue pair", &error, need);
                Loss::new(LossKind::Limit, why)
            })?;
        if is_for_rma {
            queue_pair.keep(self.rma_count.clone());
        }
        // A target completes nothing, and so needs no owner and no retirement.
        if purpose != Purpose::Target {
            self.owners.insert(queue_pair.number(), (peer, purpose));
        }
        self.room -= receives;
        Ok(Pair {
            sender,
            receives,
            max_inline_payload: inline.saturating_sub(super::WORD),
            can_inline: inline >= super::WORD,
            unsignalled: 0,
            granted: 0,
            reserved: 0,
            signalled: VecDeque::with_capacity(purpose.depth()),
            buffers: VecDeque::with_capacity(purpose.depth()),
            end: End::new()
                .with_queue_pair(queue_pair.number())
                .with_sequence(tautline_transport::random() as u32),
            queue_pair,
        })
    }

    /// Whose queue pair has this number.
    #[inline]
    pub fn owner(&self, number: u32) -> Option<(PeerId, Purpose)> {
        self.owners.get(&number).copied()
    }

    /// Takes a send buffer for a pair's next request, if it may have one.
    #[inline]
    pub fn take_buffer<T>(&mut self, pair: &mut Pair<Q, T>) -> Option<u16> {
        let buffer =
            (pair.buffers.len() * FREE_PER_HELD < self.free.len()).then(|| self.free.pop())??;
        pair.buffers.push_back(buffer);
        Some(buffer)
    }

    /// Whether a request other than a probe may be posted.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.room > PROBE_ROOM
    }

    #[inline]
    pub fn reserve<T>(&mut self, pair: &mut Pair<Q, T>, requests: usize) {
        self.room -= requests;
        pair.reserved += requests;
    }

    /// Gives back what completed requests held.
    #[inline]
    pub fn release<T>(&mut self, pair: &mut Pair<Q, T>, requests: usize, has_buffer: bool) {
        self.room += requests;
        pair.reserved -= requests;
        if has_buffer {
            self.free.extend(pair.buffers.pop_front());
        }
    }

    /// Closes a queue pair, and returns the requests that will now never be reported. An RMA queue
    /// pair has stopped on return; messages, which touch only our buffers, soon after.
    pub fn retire<T>(&mut self, pair: Pair<Q, T>) -> VecDeque<T> {
        let Pair {
            queue_pair,
            reserved,
            buffers,
            signalled,
            receives,
            ..
        } = pair;
        let reserved = reserved + receives;
        // A reset would lose the shared receive buffers that the queue pair has taken.
        let state = match self.owners.remove(&queue_pair.number()) {
            Some((_, Purpose::Messages)) => IBV_QPS_ERR,
            _ => IBV_QPS_RESET,
        };
        // Receive buffers of its own may still hold frames that have been polled.
        if queue_pair.enter(state, 0, ibv_qp_attr::default()).is_ok() || receives > 0 {
            self.retired.push_back(Retired {
                queue_pair,
                until: coarse_now() + RETIREMENT,
                reserved,
                buffers,
            });
        } else {
            drop(queue_pair);
            self.room += reserved;
            self.free.extend(buffers);
        }
        signalled
    }

    pub fn has_retired(&self) -> bool {
        !self.retired.is_empty()
    }

    /// Whether a queue pair's retirement is over.
    pub fn has_retired_since(&self, now: Duration) -> bool {
        self.retired
            .front()
            .is_some_and(|oldest| oldest.until <= now)
    }

    /// Destroys those queue pairs. The completion queue must just have been drained.
    pub fn destroy_retired(&mut self, now: Duration) {
        while let Some(oldest) = self.retired.pop_front_if(|oldest| oldest.until <= now) {
            drop(oldest.queue_pair);
            self.room += oldest.reserved;
            self.free.extend(oldest.buffers);
        }
    }
}

#[cold]
pub(super) fn refused_post(error: io::Error) -> Loss {
    Loss::os("posting to the NIC", error)
}

impl From<Failure> for Loss {
    #[cold]
    fn from(failure: Failure) -> Self {
        let unreachable = |why| Loss::new(LossKind::Unreachable, why);
        match failure {
            Failure::Unanswered => unreachable(
                "its NIC no longer answers, so its process has ended or the path to it has failed"
                    .into(),
            ),
            Failure::TooLong => Loss::misbehaved("a frame that is too long"),
            Failure::Forbidden | Failure::Invalid => {
                Loss::misbehaved("a refusal of a valid request")
            }
            Failure::Flushed => {
                unreachable("the NIC closed the connection; see the kernel's log".into())
            }
            Failure::Other(status, vendor) => unreachable(format!(
                "the NIC reported status {status:#x} with vendor code {vendor:#x}; see the kernel's log"
            )),
        }
    }
}
