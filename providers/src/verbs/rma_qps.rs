//! One-sided operations, and the queue pairs that carry them.

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Atomic, Frame, Loss, OneSided, PeerId, RemoteKey, Sink, Started, Width};

use super::completions::CONTROL;
use super::connection::RmaQp;
use super::pairs::refused_post;
use super::spec::{Control, End, Immediate, limits};
use super::{Connected, Failure, Purpose, Queues, Request};
use crate::rdma::abi::*;
use crate::rdma::{Operation, target_of, warn_of_frames};

/// The request for an operation, or what ends it at once.
fn request_for(
    remote: RemoteKey,
    offset: u64,
    operation: OneSided<'_>,
) -> Result<Request, Started> {
    let (address, key) = target_of(remote, offset, operation)?;
    let has_atomics =
        remote.key & IBV_ACCESS_REMOTE_ATOMIC as u64 != 0 && address.is_multiple_of(8);
    match operation {
        OneSided::Get(_) => Ok(Request::Read { address, key }),
        OneSided::Put(_) => Ok(Request::Write { address, key }),
        OneSided::Atomic(atomic, Width::Eight) if has_atomics => match atomic {
            Atomic::Load => Ok(Request::FetchAdd {
                address,
                key,
                add: 0,
            }),
            Atomic::Add(add) => Ok(Request::FetchAdd { address, key, add }),
            Atomic::CompareSwap { expected, new } => Ok(Request::CompareSwap {
                address,
                key,
                expected,
                new,
            }),
            _ => Err(Started::Unsupported),
        },
        OneSided::Atomic(..) => Err(Started::Unsupported),
    }
}

impl<Q: Queues> Connected<Q> {
    /// # Safety
    ///
    /// As [`tautline_transport::Rma::one_sided`].
    pub(super) unsafe fn start(
        &mut self,
        peer: PeerId,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let request = match request_for(remote, offset, operation) {
            Ok(request) => request,
            Err(outcome) => return outcome,
        };
        let (len, _) = operation.needs();
        let is_atomic = matches!(operation, OneSided::Atomic(..));
        let is_on_gpu = self.mr_table.is_on_gpu(operation);
        let is_scattered = len <= Q::MAX_SCATTERED && matches!(operation, OneSided::Get(_));
        if self.overflow.has(peer)
            || len > self.nic.link.max_msg_sz as usize
            || is_on_gpu && is_scattered
            || is_atomic && self.nic.limits.atomic_cap == IBV_ATOMIC_NONE
        {
            return Started::Unsupported;
        }
        let Some(connection) = self.connections.get_mut(peer).filter(|it| it.is_open()) else {
            return Started::Busy;
        };
        let rma_qp = match &mut connection.rma_qp {
            RmaQp::Open(rma_qp)
                if rma_qp.reserved < limits::RMA_QP_DEPTH && self.pairs.has_room() =>
            {
                rma_qp
            }
            RmaQp::Open(_) | RmaQp::Asked(_) => return Started::Busy,
            RmaQp::Impossible => return Started::Unsupported,
            RmaQp::Absent => return self.ask_for_rma_qp(peer),
        };
        let (piece, operation) = if len <= limits::BUFFER_SIZE && !is_on_gpu {
            let Some(buffer) = self.pairs.take_buffer(rma_qp) else {
                return Started::Busy;
            };
            // SAFETY: the caller keeps the memory valid until the operation is reported.
            let operation =
                unsafe { Operation::staged(token, operation, self.pairs.outgoing.get(buffer)) };
            (self.pairs.outgoing.piece(buffer, len), operation)
        } else {
            // SAFETY: as above.
            let Some(pinned) =
                (unsafe { Operation::in_place(token, operation, &mut self.mr_table) })
            else {
                return Started::Unsupported;
            };
            pinned
        };
        self.pairs.reserve(rma_qp, 1);
        rma_qp.signalled.push_back(operation);
        // SAFETY: the memory stays valid as above, and `reserved` was below the depth.
        if let Err(error) = unsafe {
            self.pairs
                .queues
                .post(&mut rma_qp.sender, request, piece, false)
        } {
            self.lose(peer, refused_post(error));
        }
        Started::Pending
    }

    pub(super) fn finish_operation(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let Some(RmaQp::Open(rma_qp)) = self.connections.get_mut(peer).map(|it| &mut it.rma_qp)
        else {
            return;
        };
        let Some(operation) = rma_qp.signalled.pop_front() else {
            return;
        };
        let is_staged = operation.is_staged();
        let buffer = rma_qp.buffers.front().map_or(SourceBuf::EMPTY, |buffer| {
            self.pairs.outgoing.get(*buffer).as_source()
        });
        let (token, outcome) = operation.finish(buffer);
        self.pairs.release(rma_qp, 1, is_staged);
        sink.finished(token, outcome);
    }

    /// Ends an RMA queue pair whose oldest operation has failed. The engine repeats the others with
    /// frames.
    pub(super) fn abandon_rma_qp(&mut self, peer: PeerId, failure: Failure, sink: &mut impl Sink) {
        let Some(connection) = self.connections.get_mut(peer) else {
            return;
        };
        let Some(rma_qp) = std::mem::replace(&mut connection.rma_qp, RmaQp::Absent).into_pair()
        else {
            return;
        };
        let mut operations = self.pairs.retire(rma_qp);
        if failure == Failure::Forbidden {
            // The peer's NIC has run nothing that came after it.
            if let Some(operation) = operations.pop_front() {
                sink.finished(operation.abandon(), Started::Refused);
            }
        } else if operations.iter().any(Operation::is_atomic) {
            // Nobody knows whether the atomic ran, so it can be neither repeated nor skipped.
            return self.lose(peer, failure.into());
        }
        for operation in operations {
            sink.finished(operation.abandon(), Started::Unsupported);
        }
        // The peer must poll for those frames, and so replaces the RMA queue pair in the same go.
        self.ask_for_rma_qp(peer);
    }

    /// Has a peer open its RMA queue pair now, so that its operations will not have to wait for us
    /// to poll. `None` if it has no connection.
    pub(super) fn invite(&mut self, peer: PeerId) -> Option<()> {
        if !std::mem::replace(&mut self.connections.get_mut(peer)?.is_invited, true) {
            self.owe(peer, Control::INVITATION, End::new());
        }
        Some(())
    }

    #[cold]
    fn ask_for_rma_qp(&mut self, peer: PeerId) -> Started {
        let Some(connection) = self.connections.get_mut(peer).filter(|it| it.is_open()) else {
            return Started::Busy;
        };
        match self.pairs.create(peer, Purpose::RmaQp) {
            Ok(rma_qp) => {
                let end = rma_qp.end;
                connection.rma_qp = RmaQp::Asked(rma_qp);
                self.owe(peer, Control::OPEN_RMA_QP, end);
                Started::Busy
            }
            Err(loss) => {
                warn_of_frames(&loss.detail);
                connection.rma_qp = RmaQp::Impossible;
                Started::Unsupported
            }
        }
    }

    pub(super) fn receive_control(
        &mut self,
        peer: PeerId,
        control: Control,
        theirs: End,
    ) -> Result<(), Loss> {
        let Some(connection) = self.connections.get_mut(peer).filter(|it| it.is_open()) else {
            return Ok(());
        };
        let join = |pair, ours| {
            connection
                .way
                .join(&self.nic, pair, ours, theirs)
                .map_err(|error| Loss::os("connecting a queue pair", error))
        };
        match (control, &connection.rma_qp) {
            (Control::INVITATION, RmaQp::Absent) => _ = self.ask_for_rma_qp(peer),
            (Control::INVITATION, _) => {}
            (Control::OPEN_RMA_QP, _) => {
                connection.target = None;
                let mut ours = End::new();
                match self.pairs.create::<()>(peer, Purpose::Target) {
                    Ok(target) => {
                        join(&target.queue_pair, target.end)?;
                        (ours, connection.target) = (target.end, Some(target.queue_pair));
                    }
                    Err(loss) => warn_of_frames(&loss.detail),
                }
                self.owe(peer, Control::RMA_QP_OPENED, ours);
            }
            (Control::RMA_QP_OPENED, RmaQp::Asked(rma_qp)) => {
                let is_possible = theirs.queue_pair() != 0;
                if is_possible {
                    join(&rma_qp.queue_pair, rma_qp.end)?;
                }
                match std::mem::replace(&mut connection.rma_qp, RmaQp::Impossible).into_pair() {
                    Some(rma_qp) if is_possible => connection.rma_qp = RmaQp::Open(rma_qp),
                    rma_qp => drop(rma_qp.map(|rma_qp| self.pairs.retire(rma_qp))),
                }
            }
            _ => return Err(Loss::misbehaved("an unexpected control frame")),
        }
        Ok(())
    }

    fn owe(&mut self, peer: PeerId, control: Control, end: End) {
        if let Some(connection) = self.connections.get_mut(peer) {
            connection.owed[usize::from(control.0)] = Some(end);
            self.mark_pending(peer);
            self.send_controls(peer);
        }
    }

    /// Sends the control frames that a peer is owed, if there is room.
    pub(super) fn send_controls(&mut self, peer: PeerId) {
        let Some(connection) = self.connections.get_mut(peer) else {
            return;
        };
        for slot in 0..connection.owed.len() {
            let (kind, Some(end)) = (slot as u8, connection.owed[slot]) else {
                continue;
            };
            let frame = Frame {
                kind,
                word: u64::from_le_bytes(zerocopy::transmute!(end)),
                head: &[],
                body: SourceBuf::EMPTY,
            };
            match connection.send(
                &mut self.pairs,
                Immediate::new().with_label(CONTROL).with_kind(kind),
                frame,
                false,
            ) {
                Ok(Ok(())) => connection.owed[slot] = None,
                Ok(Err(loss)) => return self.lose(peer, loss),
                Err(_) => {}
            }
        }
    }
}
