//! Receive buffers for each queue pair, on a device that has no shared receive queue.

use std::io;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tautline_hw::shared::SourceBuf;

use super::spec::limits::{BUFFER_SIZE, PEER_RECEIVE_BUFFERS};
use crate::rdma::abi::*;
use crate::rdma::{Buffers, Nic, QueuePair, check};

/// A queue pair, which is alive as long as its buffers are.
#[derive(Debug)]
struct Queue(*mut ibv_qp, Weak<Buffers>);

// SAFETY: a queue pair belongs to no thread.
unsafe impl Send for Queue {}

/// The queues, by their pairs' numbers.
#[derive(Debug, Default)]
pub(super) struct OwnReceives(HashMap<u32, Queue>);

impl OwnReceives {
    /// Gives a new queue pair its buffers.
    pub fn equip(&mut self, nic: &Arc<Nic>, pair: &mut QueuePair) -> io::Result<()> {
        let buffers = Arc::new(Buffers::new(nic, PEER_RECEIVE_BUFFERS, BUFFER_SIZE)?);
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, queue| queue.1.strong_count() > 0);
        }
        let queue = Queue(pair.raw(), Arc::downgrade(&buffers));
        self.0.insert(pair.number(), queue);
        pair.keep(buffers);
        Ok(())
    }

    /// # Safety
    ///
    /// The buffer must not be posted or in use.
    pub unsafe fn post(&self, nic: &Nic, pair: u32, buffer: u16) -> io::Result<()> {
        let queue = self.0.get(&pair);
        let Some((raw, buffers)) = queue.and_then(|it| Some((it.0, it.1.upgrade()?))) else {
            return Ok(());
        };
        let mut piece = buffers.piece(buffer, BUFFER_SIZE).into();
        let mut request = ibv_recv_wr::of(buffer, &mut piece);
        // SAFETY: the queue pair is alive, and keeps the buffers.
        check(unsafe { (nic.data_path.post_recv)(raw, &mut request, &mut null_mut()) })
    }

    /// A buffer's bytes, which stay as long as its queue pair. They are empty if that is gone.
    pub fn bytes(&self, pair: u32, buffer: u16) -> SourceBuf<'_> {
        let buffers = self.0.get(&pair).and_then(|queue| queue.1.upgrade());
        buffers.map_or(SourceBuf::EMPTY, |buffers| {
            let bytes = buffers.get(buffer);
            // SAFETY: a queue pair for messages is destroyed only between polls.
            unsafe { SourceBuf::from_raw(bytes.as_ptr(), bytes.len()) }
        })
    }
}
