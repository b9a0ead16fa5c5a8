//! An unreliable datagram queue pair with its buffers.

use std::collections::VecDeque;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::Identity;

use super::abi::*;
use super::{AddressHandle, Buffers, Channel, CompletionQueue, Nic, QueuePair, queue_key};

/// The routing header that precedes each datagram in its buffer.
const GRH: usize = 40;
/// How long the last datagrams, or one of a burst, may wait for the NIC.
const TIMEOUT: Duration = Duration::from_millis(200);

/// Where a datagram goes.
#[derive(Clone, Debug)]
pub struct Recipient {
    /// The way to its port.
    pub way: Arc<AddressHandle>,
    /// Its queue pair's number.
    pub pair: u32,
    /// Its [`queue_key`].
    pub key: u32,
}

/// The first `depth` buffers receive, and as many again send.
#[derive(Debug)]
pub struct Datagrams {
    pair: QueuePair,
    /// The ways of the datagrams being sent, oldest first.
    sending: VecDeque<Arc<AddressHandle>>,
    next: u16,
    depth: u16,
    /// The buffers that hold unread arrivals, with their lengths.
    arrived: VecDeque<(u16, usize)>,
    buffers: Buffers,
    completions: Arc<CompletionQueue>,
    nic: Arc<Nic>,
}

impl Datagrams {
    /// A queue pair on which `depth` datagrams of `max_len` bytes can wait in each direction.
    ///
    /// # Errors
    ///
    /// If the device or the memory-lock limit does not allow it.
    pub fn new(
        (nic, channel): (&Arc<Nic>, &Arc<Channel>),
        identity: Identity,
        depth: u16,
        max_len: usize,
    ) -> io::Result<Self> {
        let completions = CompletionQueue::new(nic, 2 * usize::from(depth), Some(channel))?;
        let cap = ibv_qp_cap {
            max_send_wr: depth.into(),
            max_recv_wr: depth.into(),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut wanted = ibv_qp_init_attr {
            cap,
            qp_type: IBV_QPT_UD,
            ..Default::default()
        };
        let datagrams = Self {
            // SAFETY: it has no shared receive queue.
            pair: unsafe { QueuePair::new(&completions, &mut wanted) }?,
            sending: VecDeque::with_capacity(depth.into()),
            next: 0,
            depth,
            arrived: VecDeque::with_capacity(depth.into()),
            buffers: Buffers::new(
                nic,
                2 * usize::from(depth),
                (GRH + max_len).next_multiple_of(64),
            )?,
            completions,
            nic: nic.clone(),
        };
        datagrams.pair.start_datagrams(queue_key(identity), None)?;
        (0..depth).for_each(|buffer| datagrams.post_buffer(buffer));
        Ok(datagrams)
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.pair.number()
    }

    /// Whether a datagram can be sent now.
    pub fn has_room(&self) -> bool {
        self.sending.len() < self.depth.into()
    }

    /// Waits briefly for that.
    pub fn wait_for_room(&mut self) -> bool {
        self.wait_until_sending(usize::from(self.depth) - 1)
    }

    /// Sends the bytes that `fill` writes and counts. They may get lost, and are if there is no room.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn send(
        &mut self,
        to: &Recipient,
        fill: impl FnOnce(DestBuf<'_>) -> usize,
    ) -> io::Result<()> {
        if !self.has_room() {
            return Ok(());
        }
        let buffer = self.depth + self.next;
        let mut piece = self
            .buffers
            .piece(buffer, fill(self.buffers.get(buffer)))
            .into();
        let mut request = ibv_send_wr {
            wr_id: buffer.into(),
            sg_list: &mut piece,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            target: to.way.raw() as u64,
            first: [to.pair, to.key],
            ..Default::default()
        };
        // SAFETY: the buffer and the way are kept until the request completes.
        unsafe { self.pair.post(&mut request) }?;
        self.sending.push_back(to.way.clone());
        self.next = (self.next + 1) % self.depth;
        Ok(())
    }

    /// Shows `read` the next arrival, which is empty if it was damaged.
    pub fn receive<T>(&mut self, read: impl FnOnce(SourceBuf<'_>) -> T) -> Option<T> {
        while self.arrived.is_empty() && self.poll() {}
        let (buffer, len) = self.arrived.pop_front()?;
        let result = read(self.buffers.get(buffer).take(len).as_source().skip(GRH));
        self.post_buffer(buffer);
        Some(result)
    }

    /// Asks for an event at the next completion, and says whether it is safe to sleep.
    pub fn arm(&mut self) -> bool {
        let is_armed = self.completions.arm();
        while self.poll() {}
        is_armed && self.arrived.is_empty()
    }

    fn poll(&mut self) -> bool {
        let mut batch = [ibv_wc::default(); 8];
        let count = self.completions.poll(&mut batch);
        for entry in &batch[..count] {
            match (
                u16::try_from(entry.wr_id)
                    .ok()
                    .filter(|it| *it < self.depth),
                entry.status,
            ) {
                (Some(buffer), IBV_WC_SUCCESS) => {
                    self.arrived.push_back((buffer, entry.byte_len as usize))
                }
                // Posting to a queue pair that has failed would only fail again.
                (Some(_), IBV_WC_WR_FLUSH_ERR) => {}
                (Some(buffer), _) => self.arrived.push_back((buffer, 0)),
                (None, _) => drop(self.sending.pop_front()),
            }
        }
        count > 0
    }

    fn wait_until_sending(&mut self, at_most: usize) -> bool {
        let began = Instant::now();
        while self.sending.len() > at_most && began.elapsed() < TIMEOUT {
            if !self.poll() {
                std::thread::yield_now();
            }
        }
        self.sending.len() <= at_most
    }

    fn post_buffer(&self, buffer: u16) {
        let mut piece = self.buffers.piece(buffer, usize::MAX).into();
        let mut request = ibv_recv_wr::of(buffer, &mut piece);
        // SAFETY: the buffer outlives the queue pair, which has room for each.
        unsafe { (self.nic.data_path.post_recv)(self.pair.raw(), &mut request, &mut null_mut()) };
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.wait_until_sending(0);
    }
}
