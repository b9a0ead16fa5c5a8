//! Moving the bytes of a rendezvous message, and the one-sided copies that do it without frames.

#![forbid(unsafe_code)]

use std::ops::Range;

use tautline_hw::shared::SourceBuf;
use tautline_transport::{Access, PeerId, Plan, RemoteKey, Started, Transport};

use super::connection::Control;
use super::memory::{View, start_one_sided};
use super::ops::{OpId, Stage, Task};
use super::state::State;
use super::stream::{Outflow, Source};
use super::wire::{LONG, SHORT_FRAME, Violation};
use super::{Engine, OWN, Pass, wire};

/// Bytes copied for one peer before the others, and incoming frames, get a turn.
pub(super) const BUDGET: usize = 256 << 10;
/// What a copy counts as at least, since starting one takes as long.
const MIN_COST: usize = 256;

impl State {
    /// Asks the sender for part of a message: written to `into` if it can, and streamed if not.
    pub(super) fn ask_for(&mut self, id: OpId, range: Range<usize>, into: Option<RemoteKey>) {
        let op = &self.ops[id.index];
        let cts = wire::Cts {
            attempt: op.transfer.attempt.into(),
            offset: (range.start as u64).into(),
            len: (range.len() as u64).into(),
            hint: op.transfer.hint,
        };
        if let Some(connection) = self.peers.connection(op.peer.id()) {
            let theirs = op.transfer.theirs;
            connection
                .control
                .push_back(Control::Cts { theirs, cts, into });
        }
    }

    pub(super) fn got_cts(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (cts, rest) = payload.read::<wire::Cts>().ok_or(SHORT_FRAME)?;
        let into = rest.read::<wire::Reachable>().map(|(at, _)| at.into());
        let op = self.ops.with_peer(id, from, &[Stage::Rendezvous]);
        let (Some(op), Some(connection)) = (op, self.peers.connection(from)) else {
            return Ok(());
        };
        let start = cts.offset.get() as usize;
        let end = start
            .checked_add(cts.len.get() as usize)
            .filter(|end| *end <= op.len);
        let range = start..end.ok_or("a request for bytes outside a message")?;
        // What an earlier attempt asked for is dropped as its turn comes.
        op.transfer.attempt = Some(cts.attempt.get())
            .filter(|it| *it != 0)
            .ok_or("a nameless request")?;
        op.transfer.steps += 1;
        op.transfer.hint = cts.hint;
        connection.waits.has_moved = true;
        if into.is_some() && op.transfer.copy.is_empty() && !range.is_empty() {
            (op.transfer.remote, op.transfer.copy, op.transfer.theirs) =
                (into, range, op.transfer.attempt);
            connection.copies.push_back(id);
        } else {
            connection.ask(Outflow::new(Source::Op(id), range, op.transfer.attempt));
        }
        Ok(())
    }

    pub(super) fn stopped(&mut self, from: PeerId, id: OpId) {
        if let Some(op) = self.ops.with_peer(id, from, &[Stage::Rendezvous]) {
            op.transfer.attempt = 0;
        }
    }

    pub(super) fn written(
        &mut self,
        from: PeerId,
        attempt: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (part, _) = payload.read::<wire::Part>().ok_or(SHORT_FRAME)?;
        if let Some(id) = self.fetching(from, part.send.get(), attempt) {
            self.fetched(from, id, part.len.get() as usize);
        }
        Ok(())
    }

    /// Counts bytes of a rendezvous message as arrived, and ends the receive with the last.
    pub(super) fn fetched(&mut self, from: PeerId, id: OpId, len: usize) {
        let Some(op) = self.ops.with_peer(id, from, &[Stage::Fetching]) else {
            return;
        };
        op.transfer.steps += 1;
        op.transfer.missing = op.transfer.missing.saturating_sub(len);
        if op.transfer.missing == 0 {
            let theirs = op.transfer.theirs;
            self.say(from, wire::FIN, theirs);
            self.end(id.index);
        }
    }

    /// An operation's copies count once all that were started have been reported. It then gives the
    /// peer, for which there may be more to do.
    pub(super) fn copy_finished(&mut self, id: OpId, outcome: Started) -> Option<PeerId> {
        let op = self.ops.get(id).filter(|op| op.transfer.in_flight > 0)?;
        let (peer, transfer) = (op.peer.id(), &mut op.transfer);
        transfer.in_flight -= 1;
        transfer.steps += 1;
        match (outcome, op.task) {
            (Started::Done(value), Task::Atomic(..)) => op.label.data = value,
            (Started::Done(_), _) => {}
            _ => transfer.refusal = transfer.refusal.or(Some(outcome)),
        }
        if transfer.in_flight > 0 {
            return None;
        }
        let len = std::mem::take(&mut transfer.started);
        match (op.stage, transfer.refusal.take()) {
            (Stage::Ending, _) => self.end(id.index),
            (_, None) => self.copied(id, len),
            (_, Some(refusal)) => self.fall_back(id, refusal),
        }
        Some(peer)
    }

    fn copied(&mut self, id: OpId, len: usize) {
        let op = &mut self.ops[id.index];
        let peer = op.peer.id();
        let Some(connection) = self.peers.connection(peer) else {
            return;
        };
        op.transfer.copy.start += len;
        match op.task {
            Task::Receive => self.fetched(peer, id, len),
            Task::Send => connection.control.push_back(Control::Written {
                attempt: op.transfer.theirs,
                part: wire::Part::new(op.transfer.copy.start - len, len, id.into()),
            }),
            _ if op.transfer.copy.is_empty() => self.request_done(id),
            _ => {}
        }
    }

    /// Has a GPU make all of an operation's copies, since the link cannot. Failing that, frames do.
    #[cold]
    fn copy_past_link(&mut self, id: OpId, key: RemoteKey) {
        let outcome = match key.is_by_device() {
            #[cfg(feature = "cuda")]
            true => self.copy_by_ipc(id, key),
            _ => Started::Unsupported,
        };
        let op = &mut self.ops[id.index];
        op.transfer.started = op.transfer.copy.len();
        op.transfer.in_flight += 1;
        if outcome != Started::Pending
            && let Some(peer) = self.copy_finished(id, outcome)
        {
            self.attend(peer);
        }
    }

    /// Leaves the rest to frames. If the memory is gone, the peer's answer to those says why.
    #[cold]
    fn fall_back(&mut self, id: OpId, outcome: Started) {
        let op = &mut self.ops[id.index];
        let Some(connection) = self.peers.connection(op.peer.id()) else {
            return;
        };
        let range = std::mem::take(&mut op.transfer.copy);
        let (source, theirs) = (Source::Op(id), op.transfer.theirs);
        let unsupported = outcome == Started::Unsupported;
        self.counters.fallbacks += u64::from(unsupported);
        connection.traffic.fallbacks += u64::from(unsupported);
        op.transfer.remote = None;
        match op.task {
            Task::Receive => self.ask_for(id, range, None),
            Task::Send => connection.ask(Outflow::new(source, range, theirs)),
            _ => {
                if !unsupported {
                    connection.windows.remove(theirs);
                }
                op.transfer.has_begun =
                    op.transfer.extents.is_some() || op.len > connection.sizes.copy;
                op.transfer.copy = 0..op.len;
                (op.stage, op.transfer.emulated) = (Stage::Queued, true);
                // An atomic must keep its place before those that have waited for it.
                connection.requests.push_front(id);
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Decides who copies what, for each receive that has matched an RTS.
    pub(super) fn plan_matched(&mut self, from: PeerId) {
        while let Some(connection) = self.state.peers.connection(from) {
            let Some(id) = connection.matched.pop_front() else {
                return;
            };
            let op = self.state.ops.with_peer(id, from, &[Stage::Fetching]);
            let Some(op) = op.filter(|op| op.transfer.attempt == 0) else {
                continue;
            };
            #[cfg(feature = "cuda")]
            if op.memory.device.is_some() {
                self.plan_on_device(from, id);
                continue;
            }
            op.transfer.remote.take_if(|key| key.is_by_device());
            op.transfer.attempt = self.state.store.next_arrival();
            let len = op.wanted();
            if len == 0 {
                self.state.fetched(from, id, 0);
                continue;
            }
            // A receive from anyone may go on to another message, which no late write must spoil.
            let is_exposed = connection.has_late_writes && op.transfer.rematch.is_some();
            let all = op.memory.whole().filter(|_| !is_exposed);
            let plan = match from {
                OWN => Plan::default(),
                _ => self
                    .link
                    .plan(from, op.transfer.remote, all.map(View::dest_buf), len),
            };
            let pushed = all.filter(|_| plan.push);
            op.transfer.mr =
                pushed.and_then(|all| all.register_mr(&mut self.link, from, Access::Write));
            let into = op.transfer.mr.as_ref().map(|open| open.remote);
            let ours = op.transfer.remote.map_or(0, |_| plan.pull.min(len));
            op.transfer.hint = plan.hint;
            op.transfer.copy = 0..ours;
            op.transfer.fills_in_order = ours == 0 && into.is_none();
            if ours > 0 {
                connection.copies.push_back(id);
            }
            if ours < len {
                self.state.ask_for(id, ours..len, into);
            }
        }
    }

    pub(super) fn make_copies(&mut self, peer: PeerId, pass: &mut Pass) {
        let mut budget = BUDGET;
        while let Some(connection) = self.state.peers.connection(peer).filter(|_| budget > 0) {
            let is_long = |id: &OpId| self.state.ops[id.index].transfer.copy.len() > LONG;
            let mut line = connection.copies.iter();
            if line.next().is_some_and(is_long) && line.next().is_some_and(|next| !is_long(next)) {
                connection.copies.swap(0, 1);
            }
            let Some(&id) = connection.copies.front() else {
                return;
            };
            let op = self.state.ops.with_peer(
                id,
                peer,
                &[Stage::Fetching, Stage::Rendezvous, Stage::Direct],
            );
            let Some(((remote, at), op)) = op.and_then(|op| Some((op.transfer.next_copy()?, op)))
            else {
                connection.copies.pop_front();
                continue;
            };
            let (offset, room) = op.transfer.locate(at);
            let piece = op.memory.at(at);
            #[cfg(feature = "cuda")]
            let piece = match op.memory.device {
                Some(_) => super::gpu::direct::piece_for_link(op, at, &connection.gpu),
                None => piece,
            };
            if remote.is_by_device() || (piece.is_empty() && !matches!(op.task, Task::Atomic(..))) {
                self.state.copy_past_link(id, remote);
                pass.moved = true;
                continue;
            }
            let piece = piece.take(room.min(connection.sizes.copy));
            let operation = op.task.on(piece);
            if op.stage != Stage::Direct {
                // The peer can act on what we have said while we copy.
                self.link.flush();
            }
            let outcome =
                start_one_sided(&mut self.link, (peer, remote, offset), operation, id.into());
            if !pass.note(outcome != Started::Busy) {
                return;
            }
            let (len, _) = operation.needs();
            op.transfer.started += len;
            op.transfer.in_flight += 1;
            if outcome != Started::Pending {
                budget = budget.saturating_sub(len.max(MIN_COST));
                let is_request = op.stage == Stage::Direct;
                self.state.copy_finished(id, outcome);
                // A request that is done leaves nothing to say.
                if !(is_request && self.state.ops[id.index].stage == Stage::Done) {
                    self.state.attend(peer);
                    self.send_control(peer, pass);
                }
            }
        }
    }

    pub(super) fn deregister_finished(&mut self) -> bool {
        let any = !self.state.deregistering.is_empty();
        while let Some(id) = self.state.deregistering.pop() {
            if let Some(op) = self.state.ops.get(id)
                && let Some(mr) = op.transfer.mr.take()
            {
                let is_idle = op.error.is_none() && op.transfer.missing == 0;
                if !mr.remote.is_by_device() {
                    self.link.deregister_mr(mr, is_idle);
                }
                self.state.end(id.index);
            }
        }
        any
    }
}
