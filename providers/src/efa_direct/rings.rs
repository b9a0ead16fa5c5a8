//! The three rings of an SRD queue pair.

use std::io;
use std::sync::Arc;

use tautline_hw::Barrier;
use tautline_hw::register::Registers;
use tautline_hw::ring::{Consumer, Memory, Producer};

use super::Efa;
use super::abi::{efadv_cq_attr, efadv_wq_attr};
use super::spec::{
    self, Completion, CompletionPage, Operation, Queue, Receive, ReceivePage, ReceiveQueue,
    Request, SendPage, SendQueue,
};
use crate::rdma::abi::{Opaque, ibv_qp_cap};
use crate::rdma::{Channel, CompletionQueue, QueuePair, Sge, check};

impl Request {
    /// A request with a destination and nothing to carry yet.
    #[inline(always)]
    pub fn to(handle: u16, queue_pair: u16, qkey: u32) -> Self {
        let fixed = const {
            Self::new()
                .with_marker(true)
                .with_first(true)
                .with_last(true)
                .with_signalled(true)
        };
        fixed
            .with_handle(handle)
            .with_queue_pair(queue_pair)
            .with_qkey(qkey)
    }

    /// Sends the first `len` bytes of [`inline`](Self::inline).
    #[inline(always)]
    #[must_use]
    pub fn sending_inline(self, len: usize) -> Self {
        self.with_is_inline(true).with_count(len as u16)
    }

    /// Sends registered memory.
    #[inline(always)]
    #[must_use]
    pub fn sending(self, local: Sge) -> Self {
        self.with_count(1)
            .with_send_length(local.len)
            .with_send_key(local.key)
            .with_send_address(local.address)
    }

    /// Reads or writes the peer's memory.
    #[inline(always)]
    #[must_use]
    pub fn copying(self, operation: Operation, local: Sge, address: u64, key: u32) -> Self {
        (self.with_operation(operation).with_count(1))
            .with_remote_length(local.len)
            .with_remote_key(key)
            .with_remote_address(address)
            .with_local_length(local.len)
            .with_local_key(local.key)
            .with_local_address(local.address)
    }
}

/// A queue pair with a completion queue of its own. Dropping it stops the device.
#[derive(Debug)]
pub struct Rings {
    sends: Producer<SendQueue>,
    send_page: Registers<SendPage>,
    /// How many more requests the next doorbell may cover.
    batch_left: u32,
    max_batch: u32,
    receives: Producer<ReceiveQueue>,
    receive_page: Registers<ReceivePage>,
    has_unrung_receives: bool,
    completions: Consumer<spec::CompletionQueue>,
    /// Present if the device raises events.
    completion_page: Option<Registers<CompletionPage>>,
    events: u8,
    pair: QueuePair,
    queue: Arc<CompletionQueue>,
}

impl Rings {
    /// Makes a queue pair for so many sends and receives in flight.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    pub fn new(
        efa: &Efa,
        sends: usize,
        receives: usize,
        qkey: u32,
        channel: Option<&Arc<Channel>>,
    ) -> io::Result<Self> {
        // Older devices raise no events, and refuse a channel.
        let queue =
            CompletionQueue::new(&efa.nic, sends + receives, channel).or_else(
                |error| match error.kind() {
                    io::ErrorKind::Unsupported => {
                        CompletionQueue::new(&efa.nic, sends + receives, None)
                    }
                    _ => Err(error),
                },
            )?;
        let cap = ibv_qp_cap {
            max_send_wr: sends as u32,
            max_recv_wr: receives as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            // More would make the library choose entries of 128 bytes.
            max_inline_data: Request::INLINE.size as u32,
        };
        let pair = efa.queue_pair(&queue, cap, qkey)?;
        let (mut send, mut receive, mut done): (efadv_wq_attr, efadv_wq_attr, efadv_cq_attr) =
            Default::default();
        let memory = |start, slots, stride| Memory {
            start,
            slots,
            stride: stride as usize,
        };
        // SAFETY: the structures are as long as the calls are told. The queues are new, and the
        // rings and pages that they report are dropped before them.
        unsafe {
            check((efa.library.efadv_query_qp_wqs)(
                pair.raw(),
                &mut send,
                &mut receive,
                size_of_val(&send) as u32,
            ))?;
            check((efa.library.efadv_query_cq)(
                queue.raw(),
                &mut done,
                size_of_val(&done) as u32,
            ))?;
            if (send.num_entries as usize) < sends
                || (receive.num_entries as usize) < receives
                || send.max_batch == 0
            {
                return Err(io::Error::other(
                    "libefa gave shorter rings than it was asked for",
                ));
            }
            Ok(Self {
                sends: Producer::new(memory(send.buffer, send.num_entries, send.entry_size))
                    .map_err(io::Error::other)?,
                send_page: Registers::new(send.doorbell, size_of::<SendPage>())
                    .map_err(io::Error::other)?,
                batch_left: send.max_batch,
                max_batch: send.max_batch,
                receives: Producer::new(memory(
                    receive.buffer,
                    receive.num_entries,
                    receive.entry_size,
                ))
                .map_err(io::Error::other)?,
                receive_page: Registers::new(receive.doorbell, size_of::<ReceivePage>())
                    .map_err(io::Error::other)?,
                has_unrung_receives: false,
                completions: Consumer::new(memory(done.buffer, done.num_entries, done.entry_size))
                    .map_err(io::Error::other)?,
                completion_page: Registers::new(done.doorbell, size_of::<CompletionPage>()).ok(),
                events: 0,
                pair,
                queue,
            })
        }
    }

    /// The queue pair's number.
    pub fn number(&self) -> u16 {
        self.pair.number() as u16
    }

    /// Copies a request to the device, where it waits for [`ring`](Self::ring) or a full batch.
    ///
    /// # Safety
    ///
    /// The memory that it names must stay valid until it completes or the rings are dropped, and
    /// fewer sends must be in flight than the rings were made for.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request) {
        // The bytes to send, and the last doorbell, come before the entry.
        if self.batch_left == self.max_batch {
            Barrier::WcFlush.issue();
        }
        let pushed = self.sends.push(request);
        debug_assert!(pushed.is_ok());
        self.batch_left -= 1;
        if self.batch_left == 0 {
            self.ring();
        }
    }

    /// Tells the device of the requests posted.
    #[inline(always)]
    pub fn ring(&mut self) {
        if self.batch_left != self.max_batch {
            self.batch_left = self.max_batch;
            // SAFETY: whoever posted the requests vouched for them.
            unsafe { self.send_page.write(self.sends.doorbell()) };
        }
    }

    /// Offers a buffer for a packet, from the next [`give_back`](Self::give_back).
    ///
    /// # Safety
    ///
    /// As [`post`](Self::post), for receives.
    #[inline(always)]
    pub unsafe fn offer(&mut self, id: u16, buffer: Sge) {
        let length = buffer.len.min(u16::MAX.into()) as u16;
        let entry = Receive::new()
            .with_address(buffer.address)
            .with_id(id)
            .with_length(length)
            .with_key(buffer.key);
        let pushed = self.receives.push(entry.with_first(true).with_last(true));
        debug_assert!(pushed.is_ok());
        self.has_unrung_receives = true;
    }

    /// Whether a completion is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.completions.is_ready()
    }

    /// Takes the next completion. They come in any order.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Completion> {
        let completion = self.completions.pop()?;
        // A completion too many frees nothing.
        let _ = if completion.queue() == Queue::SEND {
            self.sends.release(1)
        } else {
            self.receives.release(1)
        };
        Some(completion)
    }

    /// Tells the device of the completions taken and the buffers offered.
    #[inline(always)]
    pub fn give_back(&mut self) {
        self.report_consumed(false);
        if self.has_unrung_receives {
            self.has_unrung_receives = false;
            // SAFETY: whoever offered the buffers vouched for them.
            unsafe { self.receive_page.write(self.receives.doorbell()) };
        }
    }

    /// Whether [`arm`](Self::arm) has any effect.
    pub fn raises_events(&self) -> bool {
        self.completion_page.is_some() && self.queue.has_channel()
    }

    /// Asks for an event at the next completion.
    pub fn arm(&mut self) {
        self.report_consumed(true);
    }

    /// Learns of an event for `queue`. The device heeds only a request that counts its events.
    pub fn note_event(&mut self, queue: Opaque) {
        self.events = self.events.wrapping_add((queue == self.queue.raw()).into());
    }

    #[inline(always)]
    fn report_consumed(&mut self, arm: bool) {
        if let Some(page) = &self.completion_page {
            // SAFETY: the slots given back have been read.
            unsafe {
                page.write(
                    self.completions
                        .doorbell()
                        .with_events(self.events)
                        .with_arm(arm),
                )
            };
        }
    }
}
