//! One-sided operations, and the queue pairs that carry them.

use tautline_hw::shared::Payload;
use tautline_transport::{Atomic, Frame, Loss, OneSided, PeerId, Remote, Sink, Started, Width};

use super::completions::CONTROL;
use super::pairs::{Pair, refused_post};
use super::spec::{Control, End, Immediate, limits};
use super::{Connected, Failure, Purpose, Queues, Request};
use crate::rdma::abi::*;
use crate::rdma::{Operation, target_of};

/// The way for this endpoint's operations on one peer. It is made when the peer first exposes
/// memory, and again after a refusal has broken it.
#[derive(Debug)]
pub(super) enum Lane<Q: Queues> {
    Absent,
    /// The peer has been asked for the other end.
    Asked(Pair<Q, Operation>),
    Open(Pair<Q, Operation>),
    /// One side could not make its end.
    Impossible,
}

impl<Q: Queues> Lane<Q> {
    pub fn into_pair(self) -> Option<Pair<Q, Operation>> {
        match self {
            Self::Asked(pair) | Self::Open(pair) => Some(pair),
            Self::Absent | Self::Impossible => None,
        }
    }
}

/// The request for an operation, or what ends it at once.
fn request_for(remote: Remote, offset: u64, operation: OneSided<'_>) -> Result<Request, Started> {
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
        remote: Remote,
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
        if len > self.nic.link.max_msg_sz as usize
            || is_atomic && self.nic.limits.atomic_cap == IBV_ATOMIC_NONE
        {
            return Started::Unsupported;
        }
        let Some(connection) = self.connections.get_mut(peer).filter(|it| it.is_open()) else {
            return Started::Busy;
        };
        let lane = match &mut connection.lane {
            Lane::Open(lane) if lane.reserved < limits::LANE_DEPTH && self.pairs.has_room() => lane,
            Lane::Open(_) | Lane::Asked(_) => return Started::Busy,
            Lane::Impossible => return Started::Unsupported,
            Lane::Absent => return self.ask_for_lane(peer),
        };
        let (piece, operation) = if len <= limits::BUFFER_SIZE {
            let Some(buffer) = self.pairs.take_buffer(lane) else {
                return Started::Busy;
            };
            // SAFETY: the caller keeps the memory valid until the operation is reported.
            let operation =
                unsafe { Operation::staged(token, operation, self.pairs.outgoing.get(buffer)) };
            (self.pairs.outgoing.piece(buffer, len), operation)
        } else {
            // SAFETY: as above.
            let Some(pinned) =
                (unsafe { Operation::in_place(token, operation, &mut self.registry) })
            else {
                return Started::Unsupported;
            };
            pinned
        };
        self.pairs.reserve(lane, 1);
        lane.signalled.push_back(operation);
        // SAFETY: the memory stays valid as above, and `reserved` was below the depth.
        if let Err(error) = unsafe {
            self.pairs
                .queues
                .post(&mut lane.sender, request, piece, false)
        } {
            self.lose(peer, refused_post(error));
        }
        Started::Pending
    }

    pub(super) fn finish_operation(&mut self, peer: PeerId, sink: &mut impl Sink) {
        let Some(Lane::Open(lane)) = self.connections.get_mut(peer).map(|it| &mut it.lane) else {
            return;
        };
        let Some(operation) = lane.signalled.pop_front() else {
            return;
        };
        let is_staged = operation.is_staged();
        let buffer = lane.buffers.front().map_or(Payload::EMPTY, |buffer| {
            self.pairs.outgoing.get(*buffer).payload()
        });
        let (token, outcome) = operation.finish(buffer);
        self.pairs.release(lane, 1, is_staged);
        sink.finished(token, outcome);
    }

    /// Ends a lane whose oldest operation has failed. The engine repeats the others with frames.
    pub(super) fn abandon_lane(&mut self, peer: PeerId, failure: Failure, sink: &mut impl Sink) {
        let Some(connection) = self.connections.get_mut(peer) else {
            return;
        };
        let Some(lane) = std::mem::replace(&mut connection.lane, Lane::Absent).into_pair() else {
            return;
        };
        let mut operations = self.pairs.retire(lane);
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
        // The peer must poll for those frames, and so replaces the lane in the same go.
        self.ask_for_lane(peer);
    }

    /// Has a peer open its lane now, so that its operations will not have to wait for us to poll.
    pub(super) fn invite(&mut self, peer: PeerId) {
        if let Some(connection) = self.connections.get_mut(peer)
            && !std::mem::replace(&mut connection.is_invited, true)
        {
            self.owe(peer, Control::INVITATION, End::new());
        }
    }

    #[cold]
    fn ask_for_lane(&mut self, peer: PeerId) -> Started {
        let Some(connection) = self.connections.get_mut(peer).filter(|it| it.is_open()) else {
            return Started::Busy;
        };
        match self.pairs.create(peer, Purpose::Lane) {
            Ok(lane) => {
                let end = lane.end;
                connection.lane = Lane::Asked(lane);
                self.owe(peer, Control::OPEN_LANE, end);
                Started::Busy
            }
            Err(loss) => {
                warn_of_frames(&loss.detail);
                connection.lane = Lane::Impossible;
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
        match (control, &connection.lane) {
            (Control::INVITATION, Lane::Absent) => _ = self.ask_for_lane(peer),
            (Control::INVITATION, _) => {}
            (Control::OPEN_LANE, _) => {
                connection.target = None;
                let mut ours = End::new();
                match self.pairs.create::<()>(peer, Purpose::Target) {
                    Ok(target) => {
                        join(&target.queue_pair, target.end)?;
                        (ours, connection.target) = (target.end, Some(target.queue_pair));
                    }
                    Err(loss) => warn_of_frames(&loss.detail),
                }
                self.owe(peer, Control::LANE_OPENED, ours);
            }
            (Control::LANE_OPENED, Lane::Asked(lane)) => {
                let is_possible = theirs.queue_pair() != 0;
                if is_possible {
                    join(&lane.queue_pair, lane.end)?;
                }
                match std::mem::replace(&mut connection.lane, Lane::Impossible).into_pair() {
                    Some(lane) if is_possible => connection.lane = Lane::Open(lane),
                    lane => drop(lane.map(|lane| self.pairs.retire(lane))),
                }
            }
            _ => return Err(Loss::misbehaved("an unexpected control frame")),
        }
        Ok(())
    }

    fn owe(&mut self, peer: PeerId, control: Control, end: End) {
        if let Some(connection) = self.connections.get_mut(peer) {
            connection.owed[usize::from(control.0)] = Some(end);
            self.unsettle(peer);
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
                body: Payload::EMPTY,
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

fn warn_of_frames(why: &str) {
    tracing::warn!("copying through frames instead of RDMA: {why}");
}
