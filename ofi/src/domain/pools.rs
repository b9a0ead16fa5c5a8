//! Multi-receive buffers, and the untagged receives that were posted behind them.
//!
//! The engine has one receive at a time for what is left of a buffer. So that no later receive takes a
//! message in between, those wait here until the buffer has been released.

use tautline::{Error, Filter, Message, RawBytes, Ticket};
use tautline_abi::libfabric::*;

use super::operations::Session;
use super::pending::{CqInfo, Kind};

pub(super) enum Room {
    /// What is left of a multi-receive buffer.
    Pool(RawBytes),
    Single(Vec<RawBytes>),
}

pub(super) struct Untagged {
    report: CqInfo,
    filter: Filter,
    room: Room,
    /// `None` while it waits behind an older buffer.
    ticket: Option<Ticket>,
}

impl Session<'_> {
    /// Whether an older buffer is to have every message that this filter matches.
    pub(super) fn is_behind_pool(&self, filter: Filter) -> bool {
        let covers = |older: &Untagged| [filter, Filter::UNTAGGED].contains(&older.filter);
        self.books.pools.iter().any(covers)
    }

    /// # Safety
    ///
    /// The room must be writable, and any registration kept, until its last completion.
    pub(super) unsafe fn queue_untagged(&mut self, report: CqInfo, filter: Filter, room: Room) {
        let (is_held, ticket) = (self.is_behind_pool(filter), None);
        let mut receive = Untagged {
            report,
            filter,
            room,
            ticket,
        };
        if is_held || self.start_untagged(&mut receive) {
            self.books.pools.push_back(receive);
        }
    }

    /// True if it is a buffer, which has to be kept.
    fn start_untagged(&mut self, receive: &mut Untagged) -> bool {
        let (pieces, kind) = match &receive.room {
            Room::Pool(rest) => (std::slice::from_ref(rest), Kind::Pooled),
            Room::Single(pieces) => (&pieces[..], Kind::Plain),
        };
        let ticket = match self.regions.devices.find(pieces) {
            Ok(Some(buffer)) => self.engine.post_recv(receive.filter, buffer),
            // SAFETY: promised by the caller of `queue_untagged`.
            _ => unsafe { self.engine.post_recv_raw(receive.filter, pieces) },
        };
        receive.ticket = Some(ticket);
        self.track(ticket, receive.report, kind, false);
        kind == Kind::Pooled
    }

    /// Starts those that no longer wait behind a buffer.
    fn start_uncovered(&mut self) {
        let mut pools = std::mem::take(&mut self.books.pools);
        let mut covered = std::mem::take(&mut self.books.covered);
        pools.retain_mut(|one| {
            let is_held = [one.filter, Filter::UNTAGGED]
                .iter()
                .any(|it| covered.contains(it));
            let stays = one.ticket.is_some() || is_held || self.start_untagged(one);
            covered.extend(stays.then_some(one.filter));
            stays
        });
        covered.clear();
        (self.books.pools, self.books.covered) = (pools, covered);
    }

    pub(super) fn pooled(&mut self, ticket: Ticket, result: Result<&Message, &Error>) {
        let pools = &mut self.books.pools;
        let at = pools.iter().position(|pool| pool.ticket == Some(ticket));
        let Some((at, mut pool)) = at.and_then(|at| Some((at, pools.remove(at)?))) else {
            return;
        };
        let Room::Pool(rest) = &mut pool.room else {
            return;
        };
        let mut report = CqInfo {
            buffer: rest.start.cast(),
            ..pool.report
        };
        let used = result.map_or(rest.len, |message| message.len);
        *rest = RawBytes::new(rest.start.wrapping_add(used), rest.len - used);
        if rest.len < self.books.min_multi_recv.max(1) {
            report.flags |= FI_MULTI_RECV;
            report.wants_entry = true;
            self.finish(report, result);
            return self.start_uncovered();
        }
        self.finish(report, result);
        self.start_untagged(&mut pool);
        self.books.pools.insert(at, pool);
    }

    pub(super) fn cancel_held(&mut self, context: Void) {
        let pools = &mut self.books.pools;
        let is_named = |one: &Untagged| one.report.context == context && one.ticket.is_none();
        if let Some(mut held) = pools
            .iter()
            .position(is_named)
            .and_then(|at| pools.remove(at))
        {
            if let Room::Pool(_) = held.room {
                held.report.flags |= FI_MULTI_RECV;
            }
            self.fail(held.report, &Error::Cancelled);
        }
    }
}
