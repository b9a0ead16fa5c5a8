//! Keeping track of operations, and reporting their ends.

use std::ffi::c_int;
use std::ptr::null_mut;

use slab::Slab;
use tautline::{Error, Event, Message, Peer, Ticket};
use tautline_abi::libfabric::*;
use tracing::Level;

use super::books::Books;
use super::call::{Call, OpClass};
use super::pending::{CqInfo, Kind, Pending};
use super::region::Regions;
use super::{Entry, Outputs, Reader, Vector};
use crate::name::{Format, Name};
use crate::status::{self, Status, ensure};

/// Injected operations that may be under way before the next meets `FI_EAGAIN`.
const MAX_COPIES: usize = 1024;

/// An open endpoint, with what its operations need of the domain.
pub struct Session<'a> {
    pub(super) engine: &'a mut tautline::Endpoint,
    pub(super) books: &'a mut Books,
    pub(super) outputs: &'a mut Outputs,
    pub(super) vectors: &'a mut Slab<Vector>,
    pub(super) regions: &'a Regions,
}

impl Session<'_> {
    /// Completes a call's flags, and says how its end is to be reported. `class` is its capability.
    #[inline(always)]
    pub(super) fn prepare(&self, call: &mut Call, way: OpClass, class: u64) -> Status<CqInfo> {
        if call.takes_defaults {
            call.flags |= match way {
                OpClass::Receive => self.books.receive_flags,
                _ => self.books.transmit_flags,
            };
        }
        ensure(
            !call.has(FI_TRIGGER | FI_FENCE | FI_COMMIT_COMPLETE),
            FI_EBADFLAGS,
        )?;
        let is_selective = self.books.outlets[way as usize].is_selective;
        Ok(CqInfo {
            context: call.context,
            flags: class | way.flag(),
            buffer: null_mut(),
            way,
            wants_entry: !call.is_silent && (!is_selective || call.has(FI_COMPLETION)),
        })
    }

    #[inline(always)]
    pub(super) fn peer(&mut self, address: fi_addr_t) -> Status<Peer> {
        match self.books.peers.get(address as usize) {
            Some(Some(peer)) => Ok(*peer),
            _ => self.resolve(address),
        }
    }

    #[cold]
    fn resolve(&mut self, at: fi_addr_t) -> Status<Peer> {
        let vector = &mut self.vectors[self.books.vector.ok_or(FI_ENOAV)?];
        let address = match vector.get(at)? {
            Name::Endpoint(address) => address,
            Name::Place(place) => {
                let (token, engine) = (self.books.dialect.token.as_deref(), &mut self.engine);
                self.books
                    .dialling
                    .ask(place, token, || _ = engine.progress())?
            }
        };
        let peer = self
            .engine
            .peer(&address)
            .map_err(|error| status::of(&error))?;
        if self.books.dialect.format == Format::Opaque {
            vector.set(at, Name::Endpoint(address));
        }
        if tracing::enabled!(Level::INFO)
            && let Ok(route) = self.engine.route(peer)
        {
            tracing::info!(
                "address {at} is reached over {} on {}",
                route.provider,
                route.device
            );
        }
        let peers = &mut self.books.peers;
        peers.resize(peers.len().max(at as usize + 1), None);
        peers[at as usize] = Some(peer);
        Ok(peer)
    }

    /// Fails for now if too many injected operations are under way.
    pub(super) fn ensure_room_for_copy(&mut self) -> Status {
        if self.books.copies >= MAX_COPIES {
            self.progress();
        }
        ensure(self.books.copies < MAX_COPIES, FI_EAGAIN)
    }

    #[inline(always)]
    pub(super) fn track(&mut self, ticket: Ticket, report: CqInfo, kind: Kind, holds_copy: bool) {
        self.books.copies += usize::from(holds_copy);
        let index = self.books.pending.insert(Pending {
            report,
            ticket,
            kind,
            holds_copy,
        });
        self.engine.enqueue(ticket, index);
    }

    /// Polls once, and reports whatever has ended. True if anything moved.
    #[inline(always)]
    pub(super) fn progress(&mut self) -> bool {
        let moved = self.engine.progress();
        self.report_events() | moved
    }

    /// As [`Session::progress`], while the program reads a queue that is empty. What would be the
    /// queue's next entries go straight to `reader`, while that has room.
    #[inline(always)]
    pub(super) fn progress_for(&mut self, reader: &mut impl Reader) -> bool {
        if self.books.outlets[OpClass::Receive as usize].queue != Some(reader.queue()) {
            return self.progress();
        }
        let had_events = self.engine.has_events();
        if let Some(success) = self.engine.catch_success() {
            if !self.hand_over(success, reader) || !self.engine.has_events() {
                return self.report_events() | true;
            }
        } else if had_events || !self.engine.has_events() {
            let moved = self.engine.progress();
            if !self.engine.has_events() {
                return moved;
            }
        }
        while reader.has_room()
            && let Some(success) = self.engine.take_success()
            && self.hand_over(success, reader)
        {}
        self.report_events() | true
    }

    /// False if it had to take the long way, which later ones must then take too.
    #[inline(always)]
    fn hand_over(&mut self, (index, message): (u64, Message), reader: &mut impl Reader) -> bool {
        let is_for_reader = |report: &CqInfo| {
            let outlet = &self.books.outlets[report.way as usize];
            report.wants_entry && outlet.counter.is_none() && outlet.queue == Some(reader.queue())
        };
        let is_direct = |one: &Pending| {
            one.kind == Kind::Simple
                || (one.kind == Kind::Plain && !one.holds_copy && is_for_reader(&one.report))
        };
        let Some(report) = self.books.pending.remove_if(index, is_direct) else {
            std::hint::cold_path();
            self.conclude(index, Ok(&{ message }), 0);
            return self.outputs.queues[reader.queue()].is_empty();
        };
        let received = Some(&message).filter(|_| report.way == OpClass::Receive);
        reader.push(self.entry(report, received).tagged);
        true
    }

    /// True if there were any.
    #[inline(always)]
    fn report_events(&mut self) -> bool {
        self.engine.has_events() && {
            self.take_events();
            true
        }
    }

    #[inline(never)]
    fn take_events(&mut self) {
        while let Some((index, message)) = self.engine.take_success() {
            self.conclude(index, Ok(&message), 0);
        }
        while let Some(event) = self.engine.take_event() {
            if let Event::Done {
                context,
                completion,
            } = event
            {
                let is_request = |one: &Pending| one.kind == Kind::AtomicRequest;
                match self.books.pending.remove_if(context, is_request) {
                    Some(_) => self.serve_atomic(completion),
                    None => self.conclude(context, completion.result.as_ref(), completion.fetched),
                }
            }
        }
    }

    #[inline(never)]
    fn conclude(&mut self, index: u64, result: Result<&Message, &Error>, fetched: u64) {
        let Some(pending) = self.books.pending.remove(index) else {
            return;
        };
        self.books.copies -= usize::from(pending.holds_copy);
        match pending.kind {
            Kind::Simple | Kind::Plain => self.finish(pending.report, result),
            Kind::Cancelled => {
                // Programs that shut down together each cancel, and one of them closes first.
                let result = result.map_err(|error| match error {
                    Error::PeerGone(_) => &Error::Cancelled,
                    other => other,
                });
                self.finish(pending.report, result);
            }
            Kind::Pooled => self.pooled(pending.ticket, result),
            Kind::Notice => self.noticed(result),
            Kind::Atomic => self.native_ended((pending.ticket, pending.report), result, fetched),
            Kind::AtomicReply => self.replied((pending.ticket, pending.report), result),
            Kind::AtomicRequest | Kind::Unreported => {}
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, report: CqInfo, result: Result<&Message, &Error>) {
        match result {
            Ok(message) => self.succeed(
                report,
                Some(message).filter(|_| report.way == OpClass::Receive),
            ),
            Err(error) => self.fail(report, error),
        }
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, report: CqInfo, received: Option<&Message>) {
        let outlet = &self.books.outlets[report.way as usize];
        self.outputs.count(outlet, true);
        if report.wants_entry {
            self.outputs.push(outlet, self.entry(report, received));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, report: CqInfo, error: &Error) {
        let mut entry = self.entry(report, None);
        if let Error::Truncated { message, capacity } = error {
            entry = self.entry(report, Some(message));
            (entry.tagged.len, entry.overflow) = (*capacity, message.len - capacity);
        }
        let error = self.status_of(error);
        self.fail_as(entry, report, error);
    }

    /// The number for an operation's error.
    #[cold]
    pub(super) fn status_of(&mut self, error: &Error) -> c_int {
        if let (Error::PeerGone(gone), Format::Socket) = (error, self.books.dialect.format) {
            // A server that starts again at the same port is a new peer, which the next call dials.
            for peer in &mut self.books.peers {
                peer.take_if(|peer| *peer == gone.peer);
            }
        }
        status::of(error)
    }

    #[cold]
    pub(super) fn fail_as(&mut self, mut entry: Entry, report: CqInfo, error: c_int) {
        entry.error = error;
        let outlet = &self.books.outlets[report.way as usize];
        self.outputs.count(outlet, false);
        self.outputs.push(outlet, entry);
    }

    #[inline(always)]
    pub(super) fn entry(&self, report: CqInfo, received: Option<&Message>) -> Entry {
        let data = received.and_then(|message| message.data);
        Entry {
            tagged: fi_cq_tagged_entry {
                op_context: report.context,
                flags: report.flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA),
                len: received.map_or(0, |message| message.len),
                buf: report.buffer,
                data: data.unwrap_or(0),
                tag: received.map_or(0, |message| message.tag),
            },
            source: received.map(|message| (self.books.index, message.peer)),
            error: 0,
            overflow: 0,
        }
    }

    /// Asks for the end of an operation with this context. One that is too far along completes.
    pub fn cancel(&mut self, context: Void) {
        let is_named = |one: &&mut Pending| one.report.context == context && !one.holds_copy;
        let named = self.books.pending.iter_mut().find(is_named);
        let Some(pending) = named.filter(|_| !context.is_null()) else {
            return self.cancel_held(context);
        };
        match pending.kind {
            Kind::Simple | Kind::Plain => pending.kind = Kind::Cancelled,
            // Its request has been made.
            Kind::AtomicReply => return,
            _ => {}
        }
        self.engine.cancel(pending.ticket);
    }
}
