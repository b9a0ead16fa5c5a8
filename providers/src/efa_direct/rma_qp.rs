//! Gets and puts.
//!
//! The device cannot cancel one request, so they have a queue pair of their own. To stop those on
//! one path it is destroyed, and the engine repeats the others with frames.

use std::io;
use std::sync::Arc;

use slab::Slab;
use tautline_transport::datagram::Arrivals;
use tautline_transport::{OneSided, Started};

use super::spec::{self, Status, limits};
use super::{Efa, Path, Rings};
use crate::rdma::{Buffers, Channel, MrTable, Operation};

#[derive(Debug)]
pub(super) struct RmaQp {
    // The rings come first, so that the device has stopped before the operations end.
    pub rings: Rings,
    /// Each with its path's index. Its key is its request's id and its staging buffer's index.
    operations: Slab<(usize, Operation)>,
    staging: Buffers,
}

impl RmaQp {
    pub fn new(efa: &Efa, channel: &Arc<Channel>) -> io::Result<Self> {
        Ok(Self {
            // Nothing is sent to it, and nobody knows its key.
            rings: Rings::new(
                efa,
                limits::RMA_QP_DEPTH,
                limits::RMA_QP_DEPTH,
                tautline_transport::random() as u32 >> 1,
                Some(channel),
            )?,
            operations: Slab::with_capacity(limits::RMA_QP_DEPTH),
            staging: Buffers::new(&efa.nic, limits::RMA_QP_DEPTH, limits::MAX_STAGED)?,
        })
    }

    /// # Safety
    ///
    /// As [`tautline_transport::Rma::one_sided`].
    pub unsafe fn start(
        &mut self,
        path: &Path,
        (address, key): (u64, u32),
        operation: OneSided<'_>,
        token: u64,
        mr_table: &mut MrTable,
    ) -> Started {
        if self.operations.len() == limits::RMA_QP_DEPTH {
            return Started::Busy;
        }
        let (id, (len, _)) = (self.operations.vacant_key() as u16, operation.needs());
        let code = if matches!(operation, OneSided::Get(_)) {
            spec::Operation::READ
        } else {
            spec::Operation::WRITE
        };
        // SAFETY: the caller keeps the memory valid until the operation is reported or stopped,
        // and fewer than the RMA queue pair's depth are in flight.
        unsafe {
            let local = if len <= limits::MAX_STAGED && !mr_table.is_on_gpu(operation) {
                Some((
                    self.staging.piece(id, len),
                    Operation::staged(token, operation, self.staging.get(id)),
                ))
            } else {
                Operation::in_place(token, operation, mr_table)
            };
            let Some((piece, operation)) = local else {
                return Started::Unsupported;
            };
            self.operations.insert((path.index, operation));
            self.rings
                .post(path.blank.with_id(id).copying(code, piece, address, key));
        }
        self.rings.ring();
        Started::Pending
    }

    pub fn is_busy(&self) -> bool {
        !self.operations.is_empty()
    }

    pub fn serves(&self, path: &Path) -> bool {
        self.operations
            .iter()
            .any(|(_, (index, _))| *index == path.index)
    }

    /// Reports the operations that have ended, and says whether there were any.
    pub fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        let before = self.operations.len();
        for _ in 0..before {
            let Some(completion) = self.rings.take() else {
                break;
            };
            let Some((_, operation)) = self.operations.try_remove(completion.id().into()) else {
                continue;
            };
            let (token, outcome) = match completion.status() {
                Status::OK => operation.finish(self.staging.get(completion.id()).as_source()),
                Status::BAD_REMOTE_ADDRESS => (operation.abandon(), Started::Refused),
                // Frames either get through, or find out what became of the peer.
                _ => (operation.abandon(), Started::Unsupported),
            };
            arrivals.finished(token, outcome);
        }
        let moved = self.operations.len() < before;
        if moved {
            self.rings.give_back();
        }
        moved
    }

    /// Stops the device, and returns the path and the token of each operation that was in flight.
    pub fn stop(self) -> impl Iterator<Item = (usize, u64)> {
        drop(self.rings);
        self.operations
            .into_iter()
            .map(|(_, (index, operation))| (index, operation.abandon()))
    }
}
