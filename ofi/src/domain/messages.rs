//! Sends and receives, tagged or not.

use tautline::{Error, Filter, Label, Level, Peer, RawBytes, Ticket};
use tautline_abi::libfabric::*;
use tautline_hw::shared::SourceBuf;

use super::call::{Call, OpClass};
use super::operations::Session;
use super::pending::{CqInfo, Kind};
use super::pools::Room;
use crate::attributes::INJECT_SIZE;
use crate::status::{self, Status, ensure};

/// A tag with the bits of it to ignore, or `None` for an untagged message.
pub type Tag = Option<(u64, u64)>;

#[inline(always)]
fn class(tag: Tag) -> u64 {
    if tag.is_some() { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
fn level(call: &Call) -> Level {
    match call.has(FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE) {
        false => Level::Local,
        true if call.has(FI_MATCH_COMPLETE) => Level::Matched,
        true => Level::Delivered,
    }
}

impl Session<'_> {
    /// Joins the pieces of an injected operation.
    ///
    /// # Safety
    ///
    /// They must be readable.
    pub(super) unsafe fn copy_of(&self, pieces: &[RawBytes]) -> Status<Vec<u8>> {
        if let Some(buffer) = self.regions.devices.find(pieces)? {
            ensure(buffer.len() <= INJECT_SIZE, FI_EMSGSIZE)?;
            return buffer.to_vec().map_err(|why| status::of(&why.into()));
        }
        let mut copy = Vec::new();
        for piece in pieces {
            ensure(piece.len <= INJECT_SIZE - copy.len(), FI_EMSGSIZE)?;
            // SAFETY: the caller's promise.
            unsafe { SourceBuf::from_raw(piece.start, piece.len) }.append_to(&mut copy);
        }
        Ok(copy)
    }

    /// # Safety
    ///
    /// The pieces must be writable until the completion.
    #[inline(always)]
    unsafe fn post_receive(&mut self, filter: Filter, pieces: &[RawBytes]) -> Status<Ticket> {
        Ok(match self.regions.devices.find(pieces)? {
            Some(buffer) => self.engine.post_recv(filter, buffer),
            // SAFETY: the caller's promise.
            None => unsafe { self.engine.post_recv_raw(filter, pieces) },
        })
    }

    /// Injects a message if nothing at all is in the way. It keeps so little state that the stores
    /// of several messages can be in flight together.
    #[inline(always)]
    pub fn inject_at_once(&mut self, to: fi_addr_t, label: Label, bytes: &[u8]) -> bool {
        let Some(&Some(peer)) = self.books.peers.get(to as usize) else {
            return false;
        };
        // Dropping a whole `Result` would be a call, also on success.
        self.books.outlets[OpClass::Send as usize].counter.is_none()
            && (self.engine.try_send(peer, label, bytes).map_err(drop)).is_ok()
    }

    /// # Safety
    ///
    /// The pieces must be readable until the completion, or during the call if they are injected.
    /// None may start at null.
    #[inline(always)]
    pub unsafe fn send(&mut self, mut call: Call, tag: Tag, pieces: &[RawBytes]) -> Status {
        let report = self.prepare(&mut call, OpClass::Send, class(tag))?;
        let to = self.peer(call.address)?;
        let mut label = tag
            .map_or(Label::UNTAGGED, |(tag, _)| Label::tag(tag))
            .until(level(&call));
        if call.has(FI_REMOTE_CQ_DATA) {
            label = label.with_data(call.data);
        }
        if !call.has(FI_INJECT) {
            let ticket = match self.regions.devices.find(pieces)? {
                Some(buffer) => Some(self.engine.post_send(to, label, buffer)),
                // SAFETY: the caller's promise.
                None => unsafe { self.engine.post_send_raw(to, label, pieces) },
            };
            match ticket {
                Some(ticket) => self.track(ticket, report, Kind::Plain, false),
                None => self.succeed(report, None),
            }
            return Ok(());
        }
        if let ([only], Level::Local) = (pieces, level(&call))
            && !self.regions.devices.may_hold(only)
        {
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts(only.start, only.len) };
            match self.engine.try_send(to, label, bytes) {
                Ok(()) => {
                    self.succeed(report, None);
                    return Ok(());
                }
                Err(Error::TooLong { .. }) => {}
                Err(error) => return Err(self.status_of(&error)),
            }
        }
        // SAFETY: the caller's promise.
        let copy = unsafe { self.copy_of(pieces) }?;
        self.send_copy(to, label, report, copy)
    }

    #[inline(never)]
    fn send_copy(&mut self, to: Peer, label: Label, report: CqInfo, copy: Vec<u8>) -> Status {
        self.ensure_room_for_copy()?;
        let ticket = self.engine.post_send(to, label, copy);
        self.track(ticket, report, Kind::Plain, true);
        Ok(())
    }

    /// Posts a tagged receive if it is of the usual kind, and its peer is known.
    ///
    /// # Safety
    ///
    /// The bytes must be writable until the completion.
    #[inline(always)]
    pub unsafe fn receive_at_once(
        &mut self,
        call: Call,
        mut filter: Filter,
        into: RawBytes,
    ) -> bool {
        let (outlet, flags) = (
            &self.books.outlets[OpClass::Receive as usize],
            self.books.receive_flags,
        );
        if flags & !FI_COMPLETION != 0
            || self.regions.devices.may_hold(&into)
            || outlet.counter.is_some()
            || (outlet.is_selective && flags == 0)
        {
            return false;
        }
        if call.address != FI_ADDR_UNSPEC && self.books.caps & FI_DIRECTED_RECV != 0 {
            let Some(&Some(peer)) = self.books.peers.get(call.address as usize) else {
                return false;
            };
            filter = filter.from_peer(peer);
        }
        // SAFETY: the caller's promise.
        let ticket = unsafe { self.engine.post_recv_raw(filter, &[into]) };
        let report = CqInfo {
            context: call.context,
            flags: FI_TAGGED | FI_RECV,
            buffer: into.start.cast(),
            way: OpClass::Receive,
            wants_entry: true,
        };
        self.track(ticket, report, Kind::Simple, false);
        true
    }

    /// # Safety
    ///
    /// The pieces must be writable until the completion.
    #[inline(always)]
    pub unsafe fn receive(&mut self, mut call: Call, tag: Tag, pieces: &[RawBytes]) -> Status {
        let mut report = self.prepare(&mut call, OpClass::Receive, class(tag))?;
        if let [first, ..] = pieces {
            report.buffer = first.start.cast();
        }
        let mut filter = tag.map_or(Filter::UNTAGGED, |(tag, mask)| {
            Filter::tag(tag).ignoring(mask)
        });
        // Fetching a claimed message ignores the address, and programs leave it unset.
        let is_claimed = call.flags & (FI_CLAIM | FI_PEEK) == FI_CLAIM;
        if call.address != FI_ADDR_UNSPEC && self.books.caps & FI_DIRECTED_RECV != 0 && !is_claimed
        {
            filter = filter.from_peer(self.peer(call.address)?);
        }
        if call.has(FI_PEEK) {
            self.peek(call, report, filter);
            return Ok(());
        }
        if tag.is_none() && !is_claimed && (call.has(FI_MULTI_RECV) || self.is_behind_pool(filter))
        {
            let room = match (call.has(FI_MULTI_RECV), pieces) {
                (true, &[whole]) => Room::Pool(whole),
                (true, _) => return Err(FI_EINVAL),
                (false, _) => Room::Single(pieces.to_vec()),
            };
            self.regions.devices.find(pieces)?;
            // SAFETY: the caller's promise.
            unsafe { self.queue_untagged(report, filter, room) };
            return Ok(());
        }
        let ticket = if is_claimed {
            let device = self.regions.devices.find(pieces)?;
            let claim = self
                .books
                .claims
                .remove(&call.context.addr())
                .ok_or(FI_EINVAL)?;
            if call.has(FI_DISCARD) {
                let message = claim.message;
                self.engine.discard_claimed(claim);
                self.succeed(report, Some(&message));
                return Ok(());
            }
            match device {
                Some(buffer) => self.engine.post_claimed(claim, buffer),
                // SAFETY: the caller's promise.
                None => unsafe { self.engine.post_claimed_raw(claim, pieces) },
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.post_receive(filter, pieces) }?
        };
        let is_counted = self.books.outlets[OpClass::Receive as usize]
            .counter
            .is_some();
        let kind = if report.wants_entry && !is_counted {
            Kind::Simple
        } else {
            Kind::Plain
        };
        self.track(ticket, report, kind, false);
        Ok(())
    }

    #[inline(never)]
    fn peek(&mut self, call: Call, mut report: CqInfo, filter: Filter) {
        // It says that the entry comes with none of the message's bytes.
        report.buffer = std::ptr::null_mut();
        let found = match call.has(FI_CLAIM | FI_DISCARD) {
            false => self.engine.try_probe(filter),
            true => self.engine.try_claim(filter).map(|claim| {
                let (message, claim) = claim.map(|claim| (claim.message, claim))?;
                let unwanted = match call.has(FI_DISCARD) {
                    true => Some(claim),
                    false => self.books.claims.insert(call.context.addr(), claim),
                };
                unwanted
                    .into_iter()
                    .for_each(|claim| self.engine.discard_claimed(claim));
                Some(message)
            }),
        };
        let outlet = self.books.outlets[OpClass::Receive as usize];
        match found {
            Ok(found) => {
                let mut entry = self.entry(report, found.as_ref());
                entry.error = found.map_or(FI_ENOMSG, |_| 0);
                if report.wants_entry || found.is_none() {
                    self.outputs.push(&outlet, entry);
                }
            }
            Err(error) => self.fail(report, &error),
        }
    }
}
