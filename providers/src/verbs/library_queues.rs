//! Posting and polling through libibverbs, on any device.

use std::io;
use std::ptr::null_mut;

use tautline_hw::shared::DestBuf;
use tautline_transport::{Frame, OpenError, Spec};

use super::own_receives::OwnReceives;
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
    /// How much the device lets us ask to send inline.
    max_inline: u32,
    own: Option<OwnReceives>,
    /// The queue pair of the last completion.
    last_pair: u32,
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
        let Shared { nic, buffers, .. } = &self.shared;
        if let Some(own) = &self.own {
            // SAFETY: the caller's promise.
            return unsafe { own.post(nic, self.last_pair, buffer) };
        }
        let mut piece = buffers.piece(buffer, limits::BUFFER_SIZE).into();
        let mut request = ibv_recv_wr::of(buffer, &mut piece);
        // SAFETY: the buffer outlives the queue.
        check(unsafe {
            (nic.data_path.post_srq_recv)(self.shared.srq(), &mut request, &mut null_mut())
        })
    }

    /// No verb tells how much a device sends inline, and drivers refuse too much in various ways.
    fn find_max_inline(&mut self) -> io::Result<()> {
        loop {
            // SAFETY: the queue pair is dropped at once.
            match unsafe { self.create(Purpose::Messages) } {
                Err(_) if self.max_inline > 0 => self.max_inline /= 2,
                made => return made.map(drop),
            }
        }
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
    /// libmlx5 does so unless the environment tells it not to.
    const MAX_SCATTERED: usize = 64;

    type Sender = Sender;

    fn open(shared: Shared) -> Result<Self, OpenError> {
        let mut queues = Self {
            batch: Default::default(),
            untaken: 0..0,
            staging: [0; _],
            max_inline: limits::MAX_INLINE as u32,
            own: shared.receives.is_none().then(OwnReceives::default),
            last_pair: 0,
            shared,
        };
        queues.find_max_inline().map_err(|error| {
            let nic = &queues.shared.nic;
            OpenError(nic.explain("making a queue pair", &error, limits::BUFFER_SIZE))
        })?;
        for buffer in 0..queues.shared.receive_buffers as u16 - 1 {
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
        let mut wanted = self.shared.wanted(purpose);
        let asked = wanted.cap.max_inline_data.min(self.max_inline);
        wanted.cap.max_inline_data = asked;
        // SAFETY: the caller drops the queue pair before the shared receive queue.
        let mut pair = unsafe { QueuePair::new(&self.shared.completions, &mut wanted) }?;
        if let (Some(own), Purpose::Messages) = (&mut self.own, purpose) {
            own.equip(&self.shared.nic, &mut pair)?;
        }
        // Some drivers grant less than they were asked for, and some nothing.
        let (sender, inline) = (Sender(pair.raw()), asked.min(wanted.cap.max_inline_data));
        Ok((pair, sender, inline as usize))
    }

    fn start_receiving(&mut self, pair: &QueuePair) -> io::Result<()> {
        let Some(own) = &self.own else {
            return Ok(());
        };
        // SAFETY: a queue pair is joined once, so each is posted once.
        (0..limits::PEER_RECEIVE_BUFFERS as u16)
            .try_for_each(|buffer| unsafe { own.post(&self.shared.nic, pair.number(), buffer) })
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
                self.last_pair = pair;
                let bytes = match &self.own {
                    Some(own) => own.bytes(pair, buffer),
                    None => self.shared.buffers.get(buffer).as_source(),
                };
                let bytes = bytes.take(entry.byte_len as usize);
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
            // Posting to a queue pair that has failed would only fail again.
            buffer: buffer.filter(|_| self.own.is_none()),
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
