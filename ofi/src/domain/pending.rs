//! The operations that are under way, and how each one's end is to be reported.

#![forbid(unsafe_code)]

use tautline::Ticket;
use tautline_abi::libfabric::Void;

use super::call::OpClass;

#[derive(Clone, Copy)]
pub(super) struct CqInfo {
    pub context: Void,
    /// The completion's flags.
    pub flags: u64,
    /// A receive's buffer, or where an atomic's result goes.
    pub buffer: Void,
    pub way: OpClass,
    pub wants_entry: bool,
}

impl CqInfo {
    /// For an operation of the plug-in's own.
    pub const NONE: Self = Self {
        context: std::ptr::null_mut(),
        flags: 0,
        buffer: std::ptr::null_mut(),
        way: OpClass::Send,
        wants_entry: false,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A receive whose success is only an entry in its queue, as most are.
    Simple,
    Plain,
    /// One of the two above that the program has asked to cancel.
    Cancelled,
    /// The next receive into a multi-receive buffer.
    Pooled,
    /// The receive that waits for a peer's `fi_writedata`.
    Notice,
    /// One of the engine's atomics.
    Atomic,
    /// The receives that wait for a peer's request for an atomic, and for its reply to one of ours.
    AtomicRequest,
    AtomicReply,
    /// The send of such a request or reply.
    Unreported,
}

#[derive(Clone, Copy)]
pub(super) struct Pending {
    pub report: CqInfo,
    pub ticket: Ticket,
    pub kind: Kind,
    /// The program has its buffer back, so it counts on the operation being carried out.
    pub holds_copy: bool,
}

/// By [`Ticket::index`], which is also the context that the engine reports.
#[derive(Default)]
pub(super) struct Pendings(Vec<Option<Pending>>);

impl Pendings {
    #[inline(always)]
    pub fn insert(&mut self, pending: Pending) -> u64 {
        let index = pending.ticket.index();
        if index >= self.0.len() {
            self.grow(index);
        }
        self.0[index] = Some(pending);
        index as u64
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, index: usize) {
        self.0.resize(index + 1, None);
    }

    pub fn remove(&mut self, index: u64) -> Option<Pending> {
        self.0.get_mut(index as usize)?.take()
    }

    /// Removes an operation only if it is `wanted`.
    #[inline(always)]
    pub fn remove_if(
        &mut self,
        index: u64,
        wanted: impl FnOnce(&Pending) -> bool,
    ) -> Option<CqInfo> {
        let place = self.0.get_mut(index as usize)?;
        let report = place.as_ref().filter(|one| wanted(one))?.report;
        *place = None;
        Some(report)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Pending> {
        self.0.iter_mut().flatten()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Pending> {
        self.0.iter().flatten()
    }
}
