//! Posting and polling through libibverbs, on any device.

use std::io;
use std::ptr::null_mut;

use tautline_hw::shared::DestBuf;
use tautline_transport::{Frame, OpenError, Spec};

use super::queues::WORD;
use super::spec::{self, limits};
use super::{Completion, Failure, Purpose, Queues, Request, Shared};
use crate::rdma::abi::*;
use crate::rdma::{QueuePair, Sge, check};

/// The id of every send. A receive's is its buffer's index.
const SEND_ID: u64 = u64::MAX;
const BATCH: usize = 16;

/// libibverbs's data path.
#[derive(Debug)]
pub struct LibraryQueues {
    /// Completions that were polled together; those in `untaken` are still to be handed out.
    batch: [ibv_wc; BATCH],
    untaken: std::ops::Range<usize>,
    staging: [u8; limits::MAX_INLINE],
    shared: Shared,
}

/// A queue pair, as the library knows it.
#[derive(Debug)]
pub struct Sender(*mut ibv_qp);

// SAFETY: a queue pair belongs to no thread.
unsafe impl Send for Sender {}

impl LibraryQueues {
    /// # Safety
    ///
    /// The buffer must not be posted or in use.
    #[inline]
    unsafe fn post_buffer(&mut self, buffer: u16) -> io::Result<()> {
        let Shared {
            nic,
            receives,
            buffers,
            ..
        } = &self.shared;
        let mut piece = buffers.piece(buffer, limits::BUFFER_SIZE).into();
        let mut request = ibv_recv_wr {
            wr_id: buffer.into(),
            sg_list: &mut piece,
            num_sge: 1,
            ..Default::default()
        };
        // SAFETY: the buffer outlives the queue.
        check(unsafe {
            (nic.data_path.post_srq_recv)(receives.raw(), &mut request, &mut null_mut())
        })
    }

    /// # Safety
    ///
    /// As [`Queues::post`].
    #[inline]
    unsafe fn submit(
        &mut self,
        to: &Sender,
        mut request: ibv_send_wr,
        local: Sge,
    ) -> io::Result<()> {
        let mut piece = local.into();
        (request.wr_id, request.sg_list, request.num_sge) =
            (SEND_ID, &mut piece, (local.len > 0).into());
        // SAFETY: the caller vouches for the queue pair and the memory.
        check(unsafe { (self.shared.nic.data_path.post_send)(to.0, &mut request, &mut null_mut()) })
    }
}

// SAFETY: completions come from the library as they are.
unsafe impl Queues for LibraryQueues {
    const SPEC: &'static Spec = &spec::SPEC;

    type Sender = Sender;

    fn open(shared: Shared) -> Result<Self, OpenError> {
        let mut queues = Self {
            batch: Default::default(),
            untaken: 0..0,
            staging: [0; _],
            shared,
        };
        for buffer in 0..limits::RECEIVE_BUFFERS as u16 - 1 {
            // SAFETY: each is posted once.
            unsafe { queues.post_buffer(buffer) }
                .map_err(|error| OpenError::os("posting receive buffers", error))?;
        }
        Ok(queues)
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        &self.shared
    }

    unsafe fn create(&mut self, purpose: Purpose) -> io::Result<(QueuePair, Sender, usize)> {
        let mut inline = self.shared.wanted(purpose).cap.max_inline_data;
        loop {
            let mut wanted = self.shared.wanted(purpose);
            wanted.cap.max_inline_data = inline;
            // SAFETY: the caller drops the queue pair before the shared receive queue.
            match unsafe { QueuePair::new(&self.shared.completions, &mut wanted) } {
                Ok(pair) => {
                    let sender = Sender(pair.raw());
                    return Ok((pair, sender, inline as usize));
                }
                // No verb tells how much a device sends inline.
                Err(error) if inline > 0 && error.kind() == io::ErrorKind::InvalidInput => {
                    inline /= 2
                }
                Err(error) => return Err(error),
            }
        }
    }

    #[inline]
    unsafe fn send_inline(
        &mut self,
        to: &mut Sender,
        immediate: [u8; 4],
        frame: Frame<'_>,
        is_signalled: bool,
        _more: bool,
    ) -> io::Result<()> {
        self.staging[..WORD].copy_from_slice(&frame.word.to_le_bytes());
        frame.copy_to(DestBuf::from(&mut self.staging[WORD..]));
        let request = ibv_send_wr {
            opcode: IBV_WR_SEND_WITH_IMM,
            imm_data: u32::from_ne_bytes(immediate),
            send_flags: IBV_SEND_INLINE | if is_signalled { IBV_SEND_SIGNALED } else { 0 },
            ..Default::default()
        };
        let staged = Sge {
            address: self.staging.as_ptr() as u64,
            len: (WORD + frame.payload_len()) as u32,
            key: 0,
        };
        // SAFETY: the library copies inline bytes before it returns.
        unsafe { self.submit(to, request, staged) }
    }

    unsafe fn post(
        &mut self,
        to: &mut Sender,
        request: Request,
        local: Sge,
        _more: bool,
    ) -> io::Result<()> {
        let base = ibv_send_wr {
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        let copy = |opcode, target, key| ibv_send_wr {
            opcode,
            target,
            first: [key, 0],
            ..base
        };
        let atomic = |opcode, target, atomic_rkey, first: u64, swap| ibv_send_wr {
            opcode,
            target,
            first: zerocopy::transmute!(first),
            swap,
            atomic_rkey,
            ..base
        };
        let request = match request {
            Request::Send { immediate } => ibv_send_wr {
                opcode: IBV_WR_SEND_WITH_IMM,
                imm_data: u32::from_ne_bytes(immediate),
                ..base
            },
            Request::Write { address, key } => copy(IBV_WR_RDMA_WRITE, address, key),
            Request::Read { address, key } => copy(IBV_WR_RDMA_READ, address, key),
            Request::FetchAdd { address, key, add } => {
                atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, address, key, add, 0)
            }
            Request::CompareSwap {
                address,
                key,
                expected,
                new,
            } => atomic(IBV_WR_ATOMIC_CMP_AND_SWP, address, key, expected, new),
        };
        // SAFETY: the caller makes the same promise.
        unsafe { self.submit(to, request, local) }
    }

    #[inline(always)]
    fn ring(&mut self, _to: &mut Sender) {}

    #[inline]
    fn is_ready(&mut self) -> bool {
        if self.untaken.is_empty() {
            self.untaken = 0..self.shared.completions.poll(&mut self.batch);
        }
        !self.untaken.is_empty()
    }

    #[inline]
    fn take(&mut self) -> Option<Completion<'_>> {
        self.is_ready();
        let entry = self.batch.get(self.untaken.next()?)?;
        let (pair, buffer) = (entry.qp_num, u16::try_from(entry.wr_id).ok());
        let failure = match (entry.status, buffer) {
            (IBV_WC_SUCCESS, None) => return Some(Completion::Done { pair }),
            (IBV_WC_SUCCESS, Some(buffer)) => {
                let immediate =
                    (entry.wc_flags & IBV_WC_WITH_IMM != 0).then_some(entry.imm_data.to_ne_bytes());
                let bytes = self
                    .shared
                    .buffers
                    .get(buffer)
                    .take(entry.byte_len as usize)
                    .as_source();
                return Some(Completion::Received {
                    pair,
                    buffer,
                    immediate,
                    bytes,
                });
            }
            (IBV_WC_WR_FLUSH_ERR, _) => Failure::Flushed,
            (IBV_WC_LOC_LEN_ERR, _) => Failure::TooLong,
            (IBV_WC_REM_ACCESS_ERR, _) => Failure::Forbidden,
            (IBV_WC_REM_INV_REQ_ERR, _) => Failure::Invalid,
            (IBV_WC_RETRY_EXC_ERR, _) => Failure::Unanswered,
            (status, _) => Failure::Other(status, entry.vendor_err),
        };
        Some(Completion::Failed {
            pair,
            buffer,
            failure,
        })
    }

    #[inline]
    unsafe fn recycle(&mut self, buffer: u16) {
        // SAFETY: the caller has finished with it. There is room, since it came from there.
        let _ = unsafe { self.post_buffer(buffer) };
    }

    fn arm(&mut self) -> bool {
        self.shared.completions.arm()
    }
}
