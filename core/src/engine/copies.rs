//! Moving the bytes of an announced message, and the one-sided copies that do it without frames.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::time::Instant;

use tautline_hw::shared::Payload;
use tautline_transport::{Access, Medium, OneSided, PeerId, Remote, Started, Transport};
use zerocopy::little_endian::U64;

use super::chooser::Way;
use super::conversation::Control;
use super::memory::start_one_sided;
use super::ops::{OpId, Stage, Task};
use super::outflow::{Outflow, Source};
use super::sink::{Offence, SHORT_FRAME};
use super::{Engine, OWN, Pass, State, wire};

/// Bytes copied for one peer before the others, and incoming frames, get a turn.
const BUDGET: usize = 256 << 10;
/// Below this, asking the sender to copy half costs more than it saves.
const MIN_SPLIT: usize = 32 << 10;
const PAGE: usize = 4096;

impl State {
    /// Asks the sender for part of a message: written to `into` if it can, and streamed if not.
    fn ask_for(&mut self, id: OpId, range: Range<usize>, into: Option<Remote>) {
        let op = &self.ops[id.index];
        let grant = wire::Grant {
            op: u64::from(id).into(),
            offset: (range.start as u64).into(),
            len: (range.len() as u64).into(),
            past_caches: (op.transfer.way == Some(Way::ColdFrames)).into(),
        };
        if let Some(conversation) = self.peers.conversation(op.peer.id()) {
            let theirs = op.transfer.theirs;
            conversation.control.push_back(Control::Grant {
                theirs,
                grant,
                into,
            });
        }
    }

    pub(super) fn granted(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (grant, rest) = payload.read::<wire::Grant>().ok_or(SHORT_FRAME)?;
        let into = rest
            .read::<wire::Reachable>()
            .and_then(|(at, _)| at.remote());
        let op = self.ops.with_peer(id, from, &[Stage::Announced]);
        let (Some(op), Some(conversation)) = (op, self.peers.conversation(from)) else {
            return Ok(());
        };
        let start = grant.offset.get() as usize;
        let end = start
            .checked_add(grant.len.get() as usize)
            .filter(|end| *end <= op.len);
        let range = start..end.ok_or("a request for bytes outside a message")?;
        let theirs = grant.op.get();
        op.transfer.steps += 1;
        op.transfer.way = (grant.past_caches != 0).then_some(Way::ColdFrames);
        if into.is_some() && op.transfer.copy.is_empty() && !range.is_empty() {
            (op.transfer.remote, op.transfer.copy, op.transfer.theirs) = (into, range, theirs);
            conversation.copies.push_back(id);
        } else {
            let source = Source::Op(id);
            conversation.asked.push_back(Outflow {
                source,
                range,
                theirs,
            });
        }
        Ok(())
    }

    pub(super) fn written(
        &mut self,
        from: PeerId,
        id: OpId,
        payload: Payload<'_>,
    ) -> Result<(), Offence> {
        let (len, _) = payload.read::<U64>().ok_or(SHORT_FRAME)?;
        self.fetched(from, id, len.get() as usize);
        Ok(())
    }

    /// Counts bytes of an announced message as arrived, and ends the receive with the last.
    pub(super) fn fetched(&mut self, from: PeerId, id: OpId, len: usize) {
        let Some(op) = self.ops.with_peer(id, from, &[Stage::Fetching]) else {
            return;
        };
        op.transfer.steps += 1;
        op.transfer.missing = op.transfer.missing.saturating_sub(len);
        if op.transfer.missing == 0 {
            let theirs = op.transfer.theirs;
            self.say(from, wire::TAKEN, theirs);
            self.end(id.index);
        }
    }

    pub(super) fn copy_finished(&mut self, id: OpId, outcome: Started) {
        let Some(op) = self.ops.get(id) else {
            return;
        };
        let Some(len) = op.transfer.in_flight.take() else {
            return;
        };
        let peer = op.peer.id();
        match (op.stage, outcome) {
            (Stage::Ending, _) => self.end(id.index),
            (_, Started::Done(value)) => self.copied(id, len, value),
            _ => self.fall_back(id, outcome),
        }
        self.attend(peer);
    }

    fn copied(&mut self, id: OpId, len: usize, value: u64) {
        let op = &mut self.ops[id.index];
        let peer = op.peer.id();
        let Some(conversation) = self.peers.conversation(peer) else {
            return;
        };
        op.transfer.copy.start += len;
        op.transfer.steps += 1;
        let finished = op.transfer.copy.is_empty();
        if !finished {
            conversation.copies.push_front(id);
        }
        match op.task {
            Task::Receive => self.fetched(peer, id, len),
            Task::Send => conversation.control.push_back(Control::Written {
                theirs: op.transfer.theirs,
                len,
            }),
            _ if finished => self.request_done(id, value),
            _ => {}
        }
    }

    /// Leaves the rest to frames. If the memory is gone, the peer's answer to those says why.
    #[cold]
    fn fall_back(&mut self, id: OpId, outcome: Started) {
        let op = &mut self.ops[id.index];
        let Some(conversation) = self.peers.conversation(op.peer.id()) else {
            return;
        };
        let range = std::mem::take(&mut op.transfer.copy);
        let (source, theirs) = (Source::Op(id), op.transfer.theirs);
        let unsupported = outcome == Started::Unsupported;
        self.counters.fallbacks += u64::from(unsupported);
        let way = op.transfer.way.take();
        op.transfer.remote = None;
        match op.task {
            Task::Receive => {
                if unsupported && way == Some(Way::Kernel) {
                    conversation.chooser.rule_out_kernel();
                }
                self.ask_for(id, range, None);
            }
            Task::Send => conversation.asked.push_back(Outflow {
                source,
                range,
                theirs,
            }),
            _ => {
                if !unsupported {
                    conversation.windows.remove(&theirs);
                }
                (op.stage, op.transfer.emulated) = (Stage::Queued, true);
                conversation.requests.push_back(id);
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Decides who copies what, for each receive that has matched an announcement.
    pub(super) fn plan_matched(&mut self, from: PeerId) {
        while let Some(conversation) = self.state.peers.conversation(from) {
            let Some(id) = conversation.matched.pop_front() else {
                return;
            };
            let Some(op) = self.state.ops.with_peer(id, from, &[Stage::Fetching]) else {
                continue;
            };
            let len = op.wanted();
            if len == 0 {
                self.state.fetched(from, id, 0);
                continue;
            }
            let medium = op.transfer.remote.map(|remote| remote.medium);
            if medium != Some(Medium::Device) && len >= MIN_SPLIT && from != OWN {
                let all = op.memory.whole();
                op.transfer.exposure =
                    all.and_then(|all| all.expose(&mut self.link, from, Access::Write));
            }
            let into = op.transfer.exposure.as_ref().map(|open| open.remote);
            if (medium, into) == (Some(Medium::Kernel), None) {
                op.transfer.way = Some(conversation.chooser.choose(len));
            }
            let ours = match (medium, into) {
                (Some(Medium::Mapped), Some(_)) => len / 2 / PAGE * PAGE,
                (Some(Medium::Mapped | Medium::Device), _) => len,
                _ if op.transfer.way == Some(Way::Kernel) => len,
                _ => 0,
            };
            op.transfer.copy = 0..ours;
            if ours > 0 {
                conversation.copies.push_back(id);
            }
            if ours < len {
                self.state.ask_for(id, ours..len, into);
            }
        }
    }

    pub(super) fn make_copies(&mut self, peer: PeerId, pass: &mut Pass) {
        let mut budget = BUDGET;
        while let Some(conversation) = self.state.peers.conversation(peer).filter(|_| budget > 0) {
            let Some(id) = conversation.copies.pop_front() else {
                return;
            };
            let op = self.state.ops.with_peer(
                id,
                peer,
                &[Stage::Fetching, Stage::Announced, Stage::Direct],
            );
            let Some((remote, op)) = op.and_then(|op| Some((op.transfer.remote?, op))) else {
                continue;
            };
            let copy = op.transfer.copy.clone();
            let piece = op
                .memory
                .at(copy.start)
                .take(copy.len().min(conversation.sizes.copy));
            let operation = match op.task {
                Task::Receive | Task::Get => OneSided::Get(piece),
                Task::Send | Task::Put { .. } => OneSided::Put(piece.payload()),
                Task::Atomic(atomic, width) => OneSided::Atomic(atomic, width),
            };
            let place = (peer, remote, op.transfer.offset + copy.start as u64);
            // The peer can act on what we have said while we copy.
            self.link.flush();
            let began = (op.transfer.way == Some(Way::Kernel)).then(Instant::now);
            let outcome = start_one_sided(&mut self.link, place, operation, id.into());
            if outcome == Started::Busy {
                pass.link_full = true;
                return conversation.copies.push_front(id);
            }
            if let (Some(began), Started::Done(_)) = (began, outcome) {
                conversation
                    .chooser
                    .record(Way::Kernel, piece.len(), began.elapsed());
            }
            pass.moved = true;
            op.transfer.in_flight = Some(piece.len());
            if outcome != Started::Pending {
                budget = budget.saturating_sub(piece.len());
                self.state.copy_finished(id, outcome);
                self.send_control(peer, pass);
            }
        }
    }

    pub(super) fn conceal_finished(&mut self) -> bool {
        let any = !self.state.concealing.is_empty();
        while let Some(id) = self.state.concealing.pop() {
            if let Some(op) = self.state.ops.get(id)
                && let Some(exposure) = op.transfer.exposure.take()
            {
                self.link.conceal(op.peer.id(), exposure);
                self.state.end(id.index);
            }
        }
        any
    }
}
