//! The life of an operation on GPU memory: waiting for the program's stream, starting, and ending
//! only when its copies have.

#![forbid(unsafe_code)]

use tautline_cuda::{Reader, ipc};
use tautline_transport::{Mr, PeerId, Transport};

use super::paths::Way;
use crate::Error;
use crate::engine::memory::{Lent, View};
use crate::engine::ops::{Op, OpId, Reporting, Stage, Task};
use crate::engine::state::State;
use crate::engine::{Engine, OWN, wire};

/// A longer message to this host waits for its receive, which then copies it once.
const MAX_EAGER_NEARBY: usize = 4 << 10;
/// So does a longer one to anywhere, since one that comes unasked goes to the GPU only once it is whole.
const MAX_EAGER: usize = 256 << 10;
/// Parked operations that may be found still waiting in one turn.
const LOOKS_PER_TURN: usize = 16;

impl Op {
    fn is_left_to_device(&self) -> bool {
        self.stage == Stage::Ending && self.transfer.in_flight == 0 && self.transfer.mr.is_none()
    }
}

impl State {
    /// Fails an operation for the GPU's reason, and lets the peer's side of it end too.
    pub(super) fn fail_on_device(&mut self, id: OpId, why: tautline_cuda::Error) {
        let op = &self.ops[id.index];
        let (peer, theirs) = (op.peer.id(), op.transfer.theirs);
        match op.stage {
            Stage::Rendezvous => self.say(peer, wire::WITHDRAW, id.into()),
            Stage::Fetching => self.say(peer, wire::FIN, theirs),
            _ => {}
        }
        self.ops[id.index].transfer.rematch = None;
        self.fail_queued(id, why.into());
    }

    fn park(&mut self, id: OpId, question: Option<OpId>) {
        let device = self.ops[id.index].memory.device.as_mut();
        if device.is_some_and(|it| !std::mem::replace(&mut it.is_parked, true)) {
            self.gpus.parked.push_back((id, question));
            self.attend(OWN);
        }
    }

    /// Whether an operation may touch its memory. If not, it has been parked, or has failed.
    fn may_start(&mut self, id: OpId) -> bool {
        let device = self.ops[id.index].memory.device.as_ref();
        match device.map_or(Ok(true), |it| it.buffer.is_ready()) {
            Ok(true) => return true,
            Ok(false) => self.park(id, None),
            Err(why) => self.fail_on_device(id, why),
        }
        false
    }

    /// Puts those parked operations back in line that need wait no longer. True if any.
    fn resume_parked(&mut self) -> bool {
        let (mut looks, mut moved) = (LOOKS_PER_TURN.min(self.gpus.parked.len()), false);
        while looks > 0
            && let Some((id, question)) = self.gpus.parked.pop_front()
        {
            let is_answered = question.is_none_or(|it| self.ops.collect(it).is_some());
            let device = self.ops.get(id).and_then(|op| op.memory.device.as_mut());
            if !is_answered
                || device
                    .as_ref()
                    .is_some_and(|it| it.buffer.is_ready() == Ok(false))
            {
                self.gpus
                    .parked
                    .push_back((id, question.filter(|_| !is_answered)));
                looks -= 1;
            } else if let Some(device) = device {
                (device.is_parked, moved) = (false, true);
                self.resume(id);
            }
        }
        moved
    }

    fn resume(&mut self, id: OpId) {
        let op = &self.ops[id.index];
        let peer = op.peer.id();
        match (op.stage, op.task, self.peers.connection(peer)) {
            _ if op.is_left_to_device() => self.finish_on_device(id),
            (Stage::Fetching, _, Some(with)) => with.matched.push_back(id),
            (Stage::Queued, Task::Put | Task::Get, Some(with)) => with.requests.push_back(id),
            _ => {}
        }
        self.attend(peer);
    }

    /// Looks at what the GPUs were doing. True if anything moved.
    pub(in crate::engine) fn serve_gpus(&mut self) -> bool {
        self.resume_parked() | self.collect_copies()
    }

    /// Takes the place of the report, when the protocol is done with an operation.
    #[cold]
    pub(in crate::engine) fn ended_on_device(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        op.stage = Stage::Ending;
        if let Some(with) = self.peers.connection(op.peer.id()) {
            with.gpu.reader.take_if(|it| it.0 == (id.into(), 0));
            with.gpu.writer.take_if(|it| it.0 == (id.into(), 0));
        }
        self.await_copy(id);
        self.finish_on_device(id);
    }

    /// Reports an operation, unless its bytes have still to go from the host to the GPU.
    pub(super) fn finish_on_device(&mut self, id: OpId) {
        let op = &mut self.ops[id.index];
        if op
            .memory
            .device
            .as_ref()
            .is_some_and(|it| it.copying.is_some())
        {
            return;
        }
        let has_message = matches!(op.error.as_deref(), None | Some(Error::Truncated { .. }));
        if let Some(device) = op
            .memory
            .device
            .as_ref()
            .filter(|_| matches!(op.task, Task::Receive | Task::Get) && has_message)
            && !device.landing.is_empty()
        {
            let outcome = match device.buffer.is_ready() {
                Ok(true) => self.copy_landing(id),
                Ok(false) => return self.park(id, None),
                Err(why) => Err(why),
            };
            match outcome {
                Ok(()) => return,
                Err(why) => self.ops[id.index].error = Some(Box::new(why.into())),
            }
        }
        let op = &mut self.ops[id.index];
        op.memory.leave_device();
        (op.stage, op.report) = (Stage::Done, op.report_after_device);
        self.happenings += 1;
        self.report(id.index);
    }

    /// Ends a receive that has only its GPU left to wait for. Behind a kernel, it drops its message.
    pub(in crate::engine) fn hurry_on_device(&mut self, id: OpId) {
        while let Some(op) = self.ops.get(id).filter(|op| op.is_left_to_device())
            && let Some(device) = &op.memory.device
        {
            if device.copying.is_some() {
                self.collect_copies();
                continue;
            }
            if device.buffer.is_ready() == Ok(false) {
                op.error = Some(Box::new(Error::Cancelled));
            }
            self.finish_on_device(id);
        }
    }

    /// As [`State::redirect`], for an operation that a GPU has yet to finish.
    #[cold]
    pub(in crate::engine) fn redirect_on_device(
        &mut self,
        id: OpId,
        report: Reporting,
        context: u64,
    ) -> bool {
        let op = self.ops.get(id).filter(|op| {
            op.report == Reporting::Device
                && matches!(op.reporting(), Reporting::Ticket | Reporting::Task)
        });
        op.map(|op| (op.report_after_device, op.context) = (report, context))
            .is_some()
    }
}

impl<T: Transport> Engine<T> {
    /// Readies the first send in line. False if it must wait.
    #[cold]
    pub(in crate::engine) fn prepare_device_send(&mut self, to: PeerId, id: OpId) -> bool {
        if !self.state.may_start(id) {
            return !self.state.ops.is_queued(id);
        }
        if let Err(why) = self.choose_way(to, id) {
            self.state.fail_on_device(id, why);
        }
        true
    }

    fn choose_way(&mut self, to: PeerId, id: OpId) -> tautline_cuda::Result<()> {
        let sizes = self.state.peers.connection(to).map(|with| with.sizes);
        let (Some(sizes), Some(device)) = (sizes, &mut self.state.ops[id.index].memory.device)
        else {
            return Ok(());
        };
        device.is_prepared = true;
        let (buffer, len) = (device.buffer.clone(), device.buffer.len());
        let is_long = len > sizes.eager.min(MAX_EAGER);
        let way = (len > MAX_EAGER_NEARBY).then(|| self.way_to(to, &buffer));
        let (op, gpus) = (&mut self.state.ops[id.index], &mut self.state.gpus);
        match (way, &mut op.memory.device) {
            (Some(Way::Ipc), Some(device)) => {
                device.grant = ipc::grant(&buffer)
                    .inspect_err(|why| gpus.warn_of_staging(&why.0))
                    .ok();
                op.transfer.mr = device.grant.as_ref().map(|grant| Mr {
                    link: 0,
                    handle: 0,
                    remote: grant.key(),
                });
            }
            (Some(Way::Link), _) if is_long => {
                op.transfer.mr = View::on_device(&buffer).register_source(&mut self.link, to);
            }
            (Some(Way::Staged(why)), _) if is_long => gpus.warn_of_staging(why),
            _ => {}
        }
        op.transfer.needs_asking = is_long || op.transfer.mr.is_some();
        if !op.transfer.needs_asking && len <= sizes.whole {
            let (mut reader, mut at) = (Reader::new(&gpus.lanes, &buffer)?, 0);
            op.memory.land(len);
            while at < len {
                let bytes = reader.read(at..len, |position| (position as u64, len))?;
                op.memory.write(at, bytes);
                at += bytes.len();
            }
        }
        Ok(())
    }

    /// Acts on a receive that has matched an RTS.
    #[cold]
    pub(in crate::engine) fn plan_on_device(&mut self, from: PeerId, id: OpId) {
        // An earlier message may have come to nothing.
        self.state.await_copy(id);
        self.state.ops[id.index].memory.discard_landing();
        if !self.state.may_start(id) {
            return;
        }
        let op = &mut self.state.ops[id.index];
        op.transfer.attempt = self.state.store.next_arrival();
        let (len, remote) = (op.wanted(), op.transfer.remote);
        let (1.., Some(buffer)) = (len, op.memory.device.as_ref().map(|it| it.buffer.clone()))
        else {
            return self.state.fetched(from, id, 0);
        };
        let into = Some(View::on_device(&buffer).dest_buf());
        let pulls = remote.is_some_and(|key| {
            key.is_by_device()
                || (self.link_takes(from, &buffer).is_ok()
                    && self.link.plan(from, remote, into, len).pull >= len)
        });
        match self.state.peers.connection(from).filter(|_| pulls) {
            Some(with) => {
                self.state.ops[id.index].transfer.copy = 0..len;
                with.copies.push_back(id);
            }
            None => self.state.ask_for(id, 0..len, None),
        }
    }

    /// Readies the first request in line, or takes it out of line.
    #[cold]
    pub(in crate::engine) fn prepare_device_request(&mut self, to: PeerId, id: OpId) {
        let may_map = ipc::why_off().is_none() && self.state.is_on_this_host(to);
        self.state
            .peers
            .connection(to)
            .map(|with| with.requests.pop_front());
        if !self.state.may_start(id) {
            return;
        }
        let buffer = self.state.ops[id.index]
            .memory
            .device
            .as_ref()
            .map(|it| it.buffer.clone());
        let by_link = buffer.map_or(Ok(()), |buffer| self.link_takes(to, &buffer));
        let (op, Some(with)) = (
            &mut self.state.ops[id.index],
            self.state.peers.connection(to),
        ) else {
            return;
        };
        let (key, peer) = (op.transfer.theirs, op.peer);
        let known = with.windows.get(key);
        let mapped = known.filter(|window| {
            may_map
                && window.remote.is_by_device()
                && window.admits(op.task, op.len, op.end_in_window())
        });
        let Some(device) = &mut op.memory.device else {
            return;
        };
        if may_map && known.is_none() && !std::mem::replace(&mut device.has_asked, true) {
            // Else a first transfer, which may be the largest, would be staged.
            let (question, get) =
                self.state
                    .ops
                    .begin(Task::Get, Stage::Queued, peer, Lent::One(View::EMPTY));
            (get.len, get.transfer.theirs, get.transfer.offset) = (0, key, wire::WHERE_ON_DEVICE);
            with.requests.push_front(question);
            self.state.enlist(question.index);
            return self.state.park(id, Some(question));
        }
        device.is_prepared = true;
        if let Some(window) = mapped {
            (op.stage, op.transfer.remote) = (Stage::Direct, Some(window.remote));
            return with.copies.push_back(id);
        }
        op.transfer.emulated = by_link.is_err();
        with.requests.push_front(id);
        if let Some(why) = by_link.err().filter(|_| !may_map && op.len > MAX_EAGER) {
            self.state
                .gpus
                .warn_of_staging(ipc::why_off().unwrap_or(why));
        }
    }
}
