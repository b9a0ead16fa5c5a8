//! One-sided operations, and the memory that is open to them.
//!
//! They have a portal and an event queue to themselves, so that waiting for one event disturbs no
//! packet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::memory::Table;
use tautline_transport::{Access, Mr, OneSided, OpenError, RemoteKey, Started};
use zerocopy::IntoBytes;

use super::commands::CommandQueue;
use super::events::{EventQueue, WholeEvent};
use super::nic::{Nic, Pages, Pinned, Portal, PortalIndex};
use super::outbox::Outbox;
use super::path::Path;
use super::spec::limits::{MAX_COPY, MAX_MRS, MAX_OPERATIONS, MAX_STAGED_COPY};
use super::spec::{Code, EventType, ListChange, Opcode};
use super::target;

/// The number of the empty buffer that answers probes. Registered memory takes the lower ones.
const PRESENCE: u16 = MAX_MRS as u16;
/// Set in every key, and in no incarnation.
const KEY_MARK: u64 = 1 << 63;

struct Operation {
    token: u64,
    flow: usize,
    len: usize,
    _pinned: Option<Arc<Pinned>>,
    /// For a get that is staged: where its bytes arrive, and where they belong.
    unstage: Option<(SourceBuf<'static>, DestBuf<'static>)>,
}

// SAFETY: the memory was lent to the link, whichever thread calls it.
unsafe impl Send for Operation {}

/// An operation that the NIC is done with.
pub struct Ended {
    pub token: u64,
    pub flow: usize,
    pub code: Code,
}

/// The operations that the NIC has, and those that have yet to be reported.
#[derive(Default)]
struct Operations {
    running: Slab<Operation>,
    ended: VecDeque<Ended>,
}

impl Operations {
    fn note(&mut self, report: WholeEvent) {
        let outcome = report.outcome();
        if matches!(report.kind, EventType::ACKNOWLEDGEMENT | EventType::REPLY)
            && let Some(operation) = self.running.try_remove(outcome.user() as usize)
        {
            let Operation {
                token, flow, len, ..
            } = operation;
            let is_cut = report.code == Code::OK && outcome.length() as usize != len;
            let code = if is_cut { Code::NO_MATCH } else { report.code };
            if let (Code::OK, Some((stage, into))) = (code, operation.unstage) {
                into.copy_from(stage);
            }
            self.ended.push_back(Ended { token, flow, code });
        }
    }
}

/// It must be dropped before its [`Nic`].
pub struct Memory {
    pub events: EventQueue,
    portal: Portal,
    table: Table<Pinned, (Arc<Pinned>, Access)>,
    operations: Operations,
    /// For each operation, room for a short copy of memory that is not pinned.
    stages: Pages,
    /// Set when the NIC has failed to answer. Nothing is pinned after that, so a late access faults.
    pub is_abandoned: bool,
}

impl Memory {
    pub fn new(
        nic: &mut Nic,
        target: &mut CommandQueue,
        incarnation: u32,
    ) -> Result<Self, OpenError> {
        let mut events = nic.event_queue(MAX_MRS, MAX_OPERATIONS)?;
        let portal = nic.portal(PortalIndex::Memory, &events)?;
        let presence = quiet_buffer(&portal, incarnation.into(), PRESENCE).with_allow_put(true);
        // SAFETY: the buffer is empty, and so is the queue.
        let _ = unsafe { target.push(presence.as_bytes()) };
        target::enable(&portal, target, &mut events)?;
        Ok(Self {
            events,
            portal,
            table: Table::new(MAX_MRS),
            operations: Operations::default(),
            stages: nic.pages(MAX_OPERATIONS * MAX_STAGED_COPY)?,
            is_abandoned: false,
        })
    }

    /// As [`Table::tidy`].
    pub fn tidy(&mut self, now: Duration) {
        self.table.tidy(now);
    }

    /// A pin that stays for the next use of `memory`. Short runs have one only in a region.
    pub fn find(&mut self, nic: &Nic, memory: SourceBuf<'_>) -> Option<Arc<Pinned>> {
        // SAFETY: the NIC uses only bytes that are lent to it, and `self` is dropped before the NIC.
        let pin = |whole: SourceBuf<'_>| unsafe { nic.pin(whole, Access::ReadWrite) }.ok();
        match memory.len() {
            _ if self.is_abandoned => None,
            ..=MAX_STAGED_COPY => self.table.pin(memory, pin),
            _ => self.table.pin_any(memory, pin),
        }
    }

    /// # Safety
    ///
    /// The memory must allow `access` until the result is dropped.
    unsafe fn pin(
        &mut self,
        nic: &Nic,
        memory: SourceBuf<'_>,
        access: Access,
    ) -> Option<Arc<Pinned>> {
        if self.is_abandoned || memory.is_empty() {
            return None;
        }
        self.find(nic, memory).or_else(|| {
            // SAFETY: the caller vouches for the memory, and `self` is dropped before the NIC.
            let pin = || unsafe { nic.pin(memory, access) };
            let pinned = pin().or_else(|error| {
                if self.table.unpin_idle() {
                    pin()
                } else {
                    Err(error)
                }
            });
            let fall_back =
                |error: &_| tracing::debug!(%error, "cannot pin; sending packets instead");
            pinned.inspect_err(fall_back).ok().map(Arc::new)
        })
    }

    /// # Safety
    ///
    /// As [`tautline_transport::Memory::register_mr`].
    pub unsafe fn register_mr(
        &mut self,
        (nic, target): (&Nic, &mut CommandQueue),
        memory: DestBuf<'_>,
        access: Access,
    ) -> Option<Mr> {
        let buffer = self.table.vacancy()?;
        // SAFETY: the caller keeps the memory until `deregister_mr`, which drops the result.
        let pinned = unsafe { self.pin(nic, memory.as_source(), access) }?;
        let key = tautline_transport::random() | KEY_MARK;
        let command = quiet_buffer(&self.portal, key, buffer as u16)
            .with_allow_get(access.allows(Access::Read))
            .with_allow_put(access.allows(Access::Write))
            .with_address_context(pinned.io.context)
            .with_start(pinned.io.address_of(memory.as_ptr()))
            .with_length(memory.len() as u64);
        // SAFETY: as above.
        let code = unsafe { self.carry_out(target, command, EventType::LINK) }?;
        (code == Code::OK).then(|| {
            self.table.register_mr(
                (pinned, access),
                RemoteKey {
                    key,
                    ..RemoteKey::default()
                },
            )
        })
    }

    pub fn deregister_mr(
        &mut self,
        (nic, target): (&Nic, &mut CommandQueue),
        mr: &Mr,
        is_idle: bool,
    ) {
        let Some((pinned, access)) = self.table.deregister_mr(mr) else {
            return;
        };
        let buffer = mr.handle as u16;
        let command = target::unlink(&self.portal, buffer);
        // Invalidating takes a lock for the whole NIC. Nothing needs stopping if the reads are over,
        // and a stray one finds pages that are still pinned.
        let is_harmless = is_idle && access == Access::Read && Arc::strong_count(&pinned) > 1;
        // SAFETY: the command names no memory. The next use of its number is queued behind it, and
        // waits for a later event than its own.
        if is_harmless && unsafe { target.push(command.as_bytes()) }.is_ok() {
            return target.ring_doorbell();
        }
        // SAFETY: as above.
        let code = unsafe { self.carry_out(target, command, EventType::UNLINK) };
        // A message that has already matched would go on writing.
        if code != Some(Code::OK) || !nic.invalidate(&self.portal, buffer) {
            self.abandon();
        }
    }

    /// Queues a command, and waits for the `answer` to it.
    ///
    /// # Safety
    ///
    /// As [`CommandQueue::push`].
    unsafe fn carry_out(
        &mut self,
        target: &mut CommandQueue,
        command: ListChange,
        answer: EventType,
    ) -> Option<Code> {
        // SAFETY: the caller vouches for the command.
        unsafe { target.push(command.as_bytes()) }.ok()?;
        target.ring_doorbell();
        let code = self.events.wait(|report| {
            self.operations.note(report);
            let is_answer = report.kind == answer && report.target.buffer() == command.buffer();
            is_answer.then_some(report.code)
        });
        if code.is_none() {
            self.abandon();
        }
        code
    }

    /// Takes all memory from a NIC that cannot be trusted to be done with it.
    #[cold]
    pub fn abandon(&mut self) {
        self.is_abandoned = true;
        drop(self.table.clear());
        self.operations.running.clear();
    }

    /// # Safety
    ///
    /// As [`tautline_transport::Rma::one_sided`].
    pub unsafe fn start(
        &mut self,
        (nic, outbox): (&Nic, &mut Outbox),
        path: &Path,
        (key, offset): (u64, u64),
        operation: OneSided<'_>,
        token: u64,
    ) -> Started {
        let (opcode, local, access) = match operation {
            OneSided::Get(into) => (Opcode::GET, into.as_source(), Access::Write),
            OneSided::Put(from) => (Opcode::PUT, from, Access::Read),
            OneSided::Atomic(..) => return Started::Unsupported,
        };
        let command = (outbox.transfer(opcode, path.place, PortalIndex::Memory))
            .with_flush(opcode == Opcode::PUT)
            .with_match_bits(key)
            .with_remote_offset(offset)
            .with_event_queue(self.events.number);
        if key & KEY_MARK == 0 || command.remote_offset() != offset {
            return Started::Refused;
        }
        let Operations { running, ended } = &self.operations;
        if running.len() + ended.len() >= MAX_OPERATIONS {
            return Started::Busy;
        }
        let (len, number) = (local.len(), running.vacant_key());
        let pinned = match len {
            ..=MAX_STAGED_COPY => self.find(nic, local),
            // SAFETY: the caller keeps the memory until the operation is out of `running`.
            _ if len <= MAX_COPY => unsafe { self.pin(nic, local, access) },
            _ => None,
        };
        let mut unstage = None;
        let (io, start) = if let Some(pinned) = &pinned {
            (pinned.io, local.as_ptr())
        } else if len <= MAX_STAGED_COPY && !self.is_abandoned {
            let stage = self.stages.view.skip(number * MAX_STAGED_COPY).take(len);
            if let OneSided::Get(into) = operation {
                // SAFETY: as above.
                unstage = Some((stage.as_source(), unsafe {
                    DestBuf::from_raw(into.as_ptr(), len)
                }));
            } else {
                stage.copy_from(local);
            }
            (self.stages.io, stage.as_source().as_ptr())
        } else {
            return Started::Unsupported;
        };
        let command = command
            .with_address_context(io.context)
            .with_address(io.address_of(start))
            .with_length(len as u32)
            .with_user(number as u64);
        // SAFETY: as above.
        if unsafe { outbox.queue.push(command.as_bytes()) }.is_err() {
            return Started::Busy;
        }
        outbox.queue.ring_doorbell();
        self.operations.running.insert(Operation {
            token,
            flow: path.flow,
            len,
            _pinned: pinned,
            unstage,
        });
        Started::Pending
    }

    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.operations.running.is_empty() || !self.operations.ended.is_empty()
    }

    /// The next operation that has ended.
    pub fn poll(&mut self) -> Option<Ended> {
        while self.operations.ended.is_empty() {
            self.operations.note(self.events.pop()?);
        }
        self.operations.ended.pop_front()
    }

    /// As [`EventQueue::arm`]. Events that end no operation are dropped first.
    pub fn arm(&mut self) -> bool {
        while let Some(report) = self.events.pop() {
            self.operations.note(report);
        }
        self.events.arm() || !self.operations.ended.is_empty()
    }

    pub fn has_overflowed(&self) -> bool {
        self.events.has_overflowed()
    }

    /// Waits until the NIC is done with a flow's operations, and drops their outcomes.
    pub fn quiesce(&mut self, flow: usize) {
        let is_done = |all: &Operations| all.running.iter().all(|(_, each)| each.flow != flow);
        if !is_done(&self.operations) {
            let done = self.events.wait(|report| {
                self.operations.note(report);
                is_done(&self.operations).then_some(())
            });
            if done.is_none() {
                self.abandon();
            }
        }
        self.operations.ended.retain(|ended| ended.flow != flow);
    }
}

/// A buffer whose use raises no event.
fn quiet_buffer(portal: &Portal, key: u64, buffer: u16) -> ListChange {
    target::append(portal, key)
        .with_buffer(buffer)
        .with_no_success_event(true)
        .with_no_access_event(true)
}
