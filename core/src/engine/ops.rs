//! The table of operations in flight.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};
use std::sync::atomic::{AtomicU32, Ordering};
use tautline_hw::shared::DestBuf;
use tautline_hw::shared::SourceBuf;
use tautline_transport::OneSided;

use tautline_transport::{Atomic, Mr, PeerId, RemoteKey, Started, Width};

use super::extents::Extents;
use super::memory::{Lent, Memory};
use crate::matching::Waiting;
use crate::message::Class;
use crate::{Buffer, Completion, Error, Label, Message, Peer};

pub(crate) const STALE_TICKET: Error =
    Error::Invalid("this ticket was redeemed already, or belongs to another endpoint");

/// Names an operation. Once that has been collected, the name means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct OpId {
    pub index: u32,
    generation: u32,
}

impl From<u64> for OpId {
    #[inline]
    fn from(bits: u64) -> Self {
        Self {
            index: bits as u32,
            generation: (bits >> 32) as u32,
        }
    }
}

impl From<OpId> for u64 {
    #[inline]
    fn from(id: OpId) -> u64 {
        u64::from(id.generation) << 32 | u64::from(id.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    Send,
    Receive,
    Put,
    Get,
    Atomic(Atomic<u64>, Width),
}

impl Task {
    /// A copy for a call out of line. Passing the original would make the fast path store it too.
    #[inline(always)]
    pub(super) fn behind_barrier(self) -> Self {
        match self {
            Task::Atomic(atomic, width) => Task::Atomic(atomic.map(std::hint::black_box), width),
            Task::Put => std::hint::black_box(Task::Put),
            Task::Get => std::hint::black_box(Task::Get),
            other => other,
        }
    }

    /// How many bytes it touches, with so many in its memory.
    #[inline(always)]
    pub(super) fn len(self, memory: usize) -> usize {
        match self {
            Task::Atomic(_, width) => width as usize,
            _ => memory,
        }
    }

    /// What a link does for it, with this piece of its memory.
    #[inline(always)]
    pub(super) fn on(self, piece: DestBuf<'_>) -> OneSided<'_> {
        match self {
            Task::Receive | Task::Get => OneSided::Get(piece),
            Task::Send | Task::Put => OneSided::Put(piece.as_source()),
            Task::Atomic(atomic, width) => OneSided::Atomic(atomic, width),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Free,
    /// A receive that has no message yet.
    Posted,
    /// A wait for a message to come, which leaves it unexpected.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Watching,
    /// A send or a request of which the peer has seen nothing.
    Queued,
    /// A send whose bytes are going out unasked.
    Streaming,
    /// A send that the peer must ask for.
    Rendezvous,
    /// A send that is out, and waits to hear that it was delivered.
    Sent,
    /// A request that awaits its reply.
    Requested,
    /// A one-sided operation that the link performs.
    Direct,
    /// A receive whose bytes come unasked.
    Filling,
    /// A receive that has matched an RTS.
    Fetching,
    /// A receive whose message the store is fetching.
    Claiming,
    /// Over, but a device or a peer still has its memory.
    Ending,
    Done,
}

/// Who learns of an operation's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reporting {
    Ticket = 0,
    Event,
    Nobody,
    /// Its ticket, after the task that waits for it has been woken.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    Task,
    /// The unexpected message that its context numbers, which it fetches.
    Store,
    /// Nobody yet, since a GPU may have to finish it first. See [`Op::reporting`].
    #[cfg(feature = "cuda")]
    Device,
}

/// What a receive from any source needs to go on to another message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rematch {
    pub waiting: Waiting,
    /// If not, it fails, and its caller looks again.
    pub is_reposted: bool,
}

/// What only long and one-sided operations need.
#[derive(Debug)]
pub(super) struct Transfer {
    /// The peer's operation or attempt, the window's key, or the number of a claimed message.
    pub theirs: u64,
    /// Names the receiver's latest request for a rendezvous message's bytes, if there is one.
    pub attempt: u64,
    /// Whether all of them come by frames, from the first on.
    pub fills_in_order: bool,
    /// Whether the sender waits for a receive to have the message, and not only this endpoint.
    pub needs_receive: bool,
    pub rematch: Option<Rematch>,
    /// How many of its peer's messages had been matched, its own included.
    pub place: u64,
    /// Where in the window. With `extents`, where the last of them ends.
    pub offset: u64,
    pub extents: Option<Box<Extents>>,
    /// Whether a put or a get turns into an empty send once the bytes are in place.
    pub notifies: bool,
    /// Whether bytes may have moved, although it is queued again.
    pub has_begun: bool,
    /// Whether a send from a GPU goes by rendezvous, whatever the route's eager limit.
    pub needs_asking: bool,
    /// Whether the program waits in the call that made the send, and so will see to a full link.
    pub is_blocking: bool,
    pub replies_due: u32,
    pub remote: Option<RemoteKey>,
    pub mr: Option<Mr>,
    /// What we have yet to copy one-sidedly or to request, and how much of it the link was given.
    pub copy: Range<usize>,
    pub started: usize,
    /// The copies that the link has yet to report, and the first that it turned down.
    pub in_flight: u32,
    pub refusal: Option<Started>,
    /// Bytes that have yet to arrive by any means.
    pub missing: usize,
    /// Grows with every step, to tell a slow transfer from a stalled one.
    pub steps: u64,
    /// The link declined it, so it goes by frames.
    pub emulated: bool,
    /// The receiver's hint to the sender's link.
    pub hint: u8,
}

impl Transfer {
    /// A derived default would be built on the stack, and its copy would stall.
    pub const NONE: Self = Self {
        theirs: 0,
        attempt: 0,
        fills_in_order: false,
        needs_receive: false,
        rematch: None,
        place: 0,
        offset: 0,
        extents: None,
        notifies: false,
        has_begun: false,
        needs_asking: false,
        is_blocking: false,
        replies_due: 0,
        remote: None,
        mr: None,
        copy: 0..0,
        started: 0,
        in_flight: 0,
        refusal: None,
        missing: 0,
        steps: 0,
        emulated: false,
        hint: 0,
    };

    /// Where in the peer's memory a position lies, and how many bytes follow it there.
    #[inline]
    pub fn locate(&self, at: usize) -> (u64, usize) {
        match &self.extents {
            Some(extents) => extents.locate(at),
            None => (self.offset + at as u64, self.copy.end - at),
        }
    }

    /// The memory and the position of the next copy to start, if there is one.
    pub fn next_copy(&self) -> Option<(RemoteKey, usize)> {
        let at = self.copy.start + self.started;
        self.remote
            .zip((at < self.copy.end && self.refusal.is_none()).then_some(at))
    }
}

/// The fields that a short message needs come first, to share two cache lines.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Op {
    generation: u32,
    pub(super) stage: Stage,
    pub(super) report: Reporting,
    /// The queue that a receive waits in.
    pub(super) class: Class,
    pub(super) peer: Peer,
    /// The message's whole length.
    pub(super) len: usize,
    // These keep `len` from `label`, or one wide load would read both and wait for their two stores.
    next_free: u32,
    /// Whether its connection's list has it.
    pub(super) is_listed: bool,
    /// Its data holds an atomic's result.
    pub(super) label: Label,
    pub(super) error: Option<Box<Error>>,
    /// Where a receive's message is in the order of arrival.
    pub(super) arrival: u64,
    pub(super) memory: Memory,
    buffer: Buffer,
    pub(super) context: u64,
    pub(super) task: Task,
    #[cfg(feature = "cuda")]
    pub(super) report_after_device: Reporting,
    pub(super) transfer: Transfer,
}

/// With an even number of lines each, entries would crowd into a few sets of the cache.
#[derive(Debug)]
#[repr(C)]
struct Entry(Op, [u8; (size_of::<Op>() / 64 + 1) % 2 * 64]);

#[derive(Debug)]
pub(crate) struct Ops {
    table: Vec<Entry>,
    /// The list of free entries ends with the table's length.
    first_free: u32,
    first_generation: u32,
}

impl Default for Ops {
    /// Endpoints count generations from far apart, so that one does not honour another's ticket.
    /// Generations are odd, because the wire takes a name of zero for none.
    fn default() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self {
            table: Vec::new(),
            first_free: 0,
            first_generation: NEXT.fetch_add(0x9e37_79ba, Ordering::Relaxed),
        }
    }
}

impl Index<u32> for Ops {
    type Output = Op;

    #[inline(always)]
    fn index(&self, index: u32) -> &Op {
        &self.table[index as usize].0
    }
}

impl IndexMut<u32> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, index: u32) -> &mut Op {
        &mut self.table[index as usize].0
    }
}

impl Ops {
    /// Whether `begin` can do without growing the table.
    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        (self.first_free as usize) < self.table.len()
    }

    /// The name that the next operation gets, unless the table must grow for that.
    #[inline(always)]
    pub(super) fn next_id(&self) -> Option<OpId> {
        Some(
            self.table
                .get(self.first_free as usize)?
                .0
                .id(self.first_free),
        )
    }

    /// Enters a one-sided operation that is over already. It follows [`Ops::next_id`].
    #[inline(always)]
    pub(super) fn begin_done(&mut self, task: Task, peer: Peer, len: usize, fetched: u64) -> OpId {
        let index = self.first_free;
        let op = &mut self.table[index as usize].0;
        self.first_free = op.next_free;
        (op.task, op.stage, op.peer, op.report) = (task, Stage::Done, peer, Reporting::Ticket);
        (op.len, op.label.tag, op.label.data, op.label.marks) = (len, 0, fetched, 0);
        op.id(index)
    }

    /// Takes a free entry. Only the fields that every operation needs are written.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        task: Task,
        stage: Stage,
        peer: Peer,
        lent: Lent<'_>,
    ) -> (OpId, &mut Op) {
        let index = self.first_free;
        let op = if self.has_room() {
            &mut self.table[index as usize].0
        } else {
            Self::grow(&mut self.table, self.first_generation)
        };
        self.first_free = op.next_free;
        (op.task, op.stage, op.peer, op.report) = (task, stage, peer, Reporting::Ticket);
        #[cfg(feature = "cuda")]
        if matches!(&lent, Lent::Owned(Buffer::Device(buffer)) if !buffer.is_empty()) {
            (op.report, op.report_after_device) = (Reporting::Device, Reporting::Ticket);
        }
        op.memory
            .set(lent, &mut op.buffer, matches!(task, Task::Send | Task::Put));
        let generation = op.generation;
        (OpId { index, generation }, op)
    }

    #[cold]
    fn grow(table: &mut Vec<Entry>, generation: u32) -> &mut Op {
        let next_free = table.len() as u32 + 1;
        let op = Op {
            arrival: 0,
            next_free,
            generation,
            stage: Stage::Free,
            report: Reporting::Ticket,
            is_listed: false,
            class: Class::UNTAGGED,
            peer: Peer::ANY,
            label: Label::UNTAGGED,
            len: 0,
            memory: Memory::default(),
            task: Task::Send,
            #[cfg(feature = "cuda")]
            report_after_device: Reporting::Ticket,
            buffer: Buffer::Empty,
            error: None,
            context: 0,
            transfer: Transfer::NONE,
        };
        &mut table.push_mut(Entry(op, [0; _])).0
    }

    pub(super) fn capacity(&self) -> usize {
        self.table.len()
    }

    #[inline(always)]
    pub(super) fn id(&self, index: u32) -> OpId {
        self[index].id(index)
    }

    #[inline(always)]
    pub(super) fn get(&mut self, id: OpId) -> Option<&mut Op> {
        let Entry(op, _) = self.table.get_mut(id.index as usize)?;
        (op.generation == id.generation && op.stage != Stage::Free).then_some(op)
    }

    /// The operation that a peer names, if it is with that peer and at one of these stages.
    #[inline]
    pub(super) fn with_peer(
        &mut self,
        id: OpId,
        peer: PeerId,
        stages: &[Stage],
    ) -> Option<&mut Op> {
        self.get(id)
            .filter(|op| op.peer.id() == peer && stages.contains(&op.stage))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (OpId, &Op)> {
        (0..)
            .zip(&self.table)
            .map(|(index, Entry(op, _))| (op.id(index), op))
    }

    /// Whether an operation in a connection's queue has still to be sent.
    #[inline]
    pub(super) fn is_queued(&self, id: OpId) -> bool {
        let op = &self[id.index];
        op.generation == id.generation && matches!(op.stage, Stage::Queued | Stage::Requested)
    }

    /// Drops the operations at the front of such a queue that have ended meanwhile.
    #[inline]
    pub(super) fn skip_ended(&self, queue: &mut VecDeque<OpId>) {
        while queue.pop_front_if(|id| !self.is_queued(*id)).is_some() {}
    }

    /// Whether there is no point in waiting longer: it is done, or the name is stale.
    #[inline(always)]
    pub fn is_over(&self, id: OpId) -> bool {
        let op = self.table.get(id.index as usize);
        op.is_none_or(|Entry(op, _)| op.stage == Stage::Done || op.generation != id.generation)
    }

    /// Makes a send that no device or peer can reach independent of the memory that it was lent.
    pub fn copy_out(&mut self, id: OpId) {
        if let Some(op) = self.get(id) {
            let mut copy = Vec::with_capacity(op.memory.len());
            op.memory.gather(op.memory.len(), &mut copy);
            op.memory
                .set(Lent::Owned(copy.into()), &mut op.buffer, true);
        }
    }

    /// The source of a receive that has no message yet.
    pub fn awaited_source(&mut self, id: OpId) -> Option<Peer> {
        self.get(id)
            .filter(|op| op.stage == Stage::Posted)
            .map(|op| op.peer)
    }

    /// The peer that a send waits for.
    pub fn awaited_receiver(&mut self, id: OpId) -> Option<Peer> {
        self.get(id)
            .filter(|op| op.task == Task::Send)
            .map(|op| op.peer)
    }

    /// A count that grows while its bytes move.
    pub fn steps(&mut self, id: OpId) -> u64 {
        let op = self
            .get(id)
            .filter(|op| !matches!(op.stage, Stage::Posted | Stage::Claiming));
        op.map_or(0, |op| op.transfer.steps)
    }

    /// Frees a finished operation, unless `wanted` turns it down. Its outcome must then be taken.
    #[inline(always)]
    pub fn release(&mut self, id: OpId, wanted: impl FnOnce(&Op) -> bool) -> Option<&mut Op> {
        let Entry(op, _) = self.table.get_mut(id.index as usize)?;
        (op.generation == id.generation && op.stage == Stage::Done && wanted(op)).then(|| {
            (op.stage, op.generation) = (Stage::Free, op.generation.wrapping_add(2));
            op.next_free = std::mem::replace(&mut self.first_free, id.index);
            op
        })
    }

    /// Frees a finished operation and gives its outcome.
    #[inline]
    pub fn collect(&mut self, id: OpId) -> Option<Completion> {
        self.release(id, |_| true).map(Op::take_completion)
    }

    #[inline(always)]
    pub fn context(&self, id: OpId) -> u64 {
        self[id.index].context
    }
}

impl Op {
    #[inline(always)]
    pub(super) fn id(&self, index: u32) -> OpId {
        OpId {
            index,
            generation: self.generation,
        }
    }

    /// Who learns of it in the end.
    pub(super) fn reporting(&self) -> Reporting {
        match self.report {
            #[cfg(feature = "cuda")]
            Reporting::Device => self.report_after_device,
            report => report,
        }
    }

    /// Ends a receive with a whole message.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        (peer, label, arrival): (Peer, Label, u64),
        bytes: SourceBuf<'_>,
    ) {
        (self.peer, self.label, self.len, self.arrival) = (peer, label, bytes.len(), arrival);
        self.memory.write(0, bytes);
        self.end_receive(bytes.len());
    }

    /// Ends a receive whose message of `len` bytes is in place.
    #[inline(always)]
    pub(super) fn end_receive(&mut self, len: usize) {
        if len > self.memory.len() {
            self.truncated();
        }
        self.stage = Stage::Done;
    }

    #[cold]
    #[inline(never)]
    fn truncated(&mut self) {
        self.set_error(Error::Truncated {
            message: self.message(),
            capacity: self.memory.len(),
        });
    }

    pub(super) fn set_error(&mut self, error: Error) {
        self.error.get_or_insert_with(|| Box::new(error));
    }

    #[cfg(feature = "tokio")]
    pub fn has_timed_out(&self) -> bool {
        matches!(self.error.as_deref(), Some(Error::TimedOut(_)))
    }

    /// Where a one-sided operation ends, unless that overflows.
    pub(super) fn end_in_window(&self) -> Option<u64> {
        let after_offset = self
            .transfer
            .extents
            .as_ref()
            .map_or(self.len as u64, |_| 0);
        self.transfer.offset.checked_add(after_offset)
    }

    /// An atomic's result.
    #[inline(always)]
    pub fn fetched(&self) -> u64 {
        self.label.data
    }

    /// Follows [`Ops::release`].
    #[inline]
    pub fn take_completion(&mut self) -> Completion {
        let fetched = if matches!(self.task, Task::Atomic(..)) {
            self.label.data
        } else {
            0
        };
        let result = self
            .error
            .take()
            .map_or(Ok(self.message()), |error| Err(*error));
        Completion {
            result,
            buffer: std::mem::take(&mut self.buffer),
            fetched,
        }
    }

    /// Whether its message is all that there is to hand over.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.error.is_none() && matches!(self.buffer, Buffer::Empty)
    }

    /// As [`Op::is_plain`], for a caller that has no use for an atomic's result.
    #[inline(always)]
    pub fn is_plain_success(&self) -> bool {
        self.is_plain() && !matches!(self.task, Task::Atomic(..))
    }

    #[inline(always)]
    pub fn message(&self) -> Message {
        self.label.describe(self.peer, self.len)
    }

    /// How many of the message's bytes the buffer takes.
    #[inline(always)]
    pub(super) fn wanted(&self) -> usize {
        self.len.min(self.memory.len())
    }
}
