//! Copies that the GPU makes while the engine goes on: between processes, and out of a landing.

use tautline_cuda::ipc::{self, Reach};
use tautline_cuda::{Copy, Mark, Result};
use tautline_hw::shared::DestBuf;
use tautline_transport::{RemoteKey, Started};

use super::memory::OnDevice;
use super::state::{Gpus, WithPeer};
use crate::engine::OWN;
use crate::engine::ops::{Op, OpId, Task, Transfer};
use crate::engine::state::State;

impl Gpus {
    /// # Safety
    ///
    /// The copies' memory must stay valid until the result's mark has been reached.
    unsafe fn start(
        &mut self,
        id: OpId,
        device: &OnDevice,
        copies: impl Iterator<Item = Copy>,
    ) -> Result<(usize, Mark)> {
        let context = device
            .buffer
            .context()
            .expect("an operation has bytes on its device");
        let number = self.copier(context)?;
        let copier = &mut self.copiers[number];
        // SAFETY: passed on from the caller.
        let mark = unsafe { copier.queue.start(copies) }?;
        copier.running.push_back((mark, id));
        Ok((number, mark))
    }
}

/// The copies between an operation's pieces and a peer's memory. `None` for one that is out of bounds.
fn copies_with<'a>(
    reach: &'a Reach,
    (device, transfer): (&'a OnDevice, &'a Transfer),
    is_put: bool,
) -> impl Iterator<Item = Option<Copy>> + 'a {
    let mut rest = transfer.copy.clone();
    std::iter::from_fn(move || {
        let (local, room) = (!rest.is_empty()).then(|| device.locate(rest.start))?;
        let (remote, their_room) = transfer.locate(rest.start);
        let len = room.min(their_room).min(rest.len()).max(1);
        rest.start += len;
        let ends = device
            .buffer
            .address_of(local, len)
            .zip(reach.address_of(remote, len));
        Some(ends.map(|(ours, theirs)| {
            let (to, from) = if is_put {
                (theirs, ours)
            } else {
                (ours, theirs)
            };
            Copy { to, from, len }
        }))
    })
}

/// An operation's next bytes as its link may be given them, or none if it may not.
#[cold]
pub(in crate::engine) fn piece_for_link(op: &Op, at: usize, with: &WithPeer) -> DestBuf<'static> {
    let device = op
        .memory
        .device
        .as_ref()
        .filter(|_| with.link_reaches == Some(true));
    let listed = device.filter(|it| it.buffer.list_for_links().is_ok());
    listed
        .and_then(|_| op.memory.on_device_at(at))
        .unwrap_or(DestBuf::EMPTY)
}

impl State {
    /// Starts all of an operation's copies with a peer's GPU memory.
    pub(in crate::engine) fn copy_by_ipc(&mut self, id: OpId, key: RemoteKey) -> Started {
        let Op {
            memory,
            transfer,
            task,
            peer,
            ..
        } = &mut self.ops[id.index];
        let (Some(device), Task::Receive | Task::Get | Task::Put) = (&mut memory.device, *task)
        else {
            return Started::Unsupported;
        };
        let mut start = || {
            let Some(reach) = ipc::reach(key, &device.buffer)? else {
                return Ok(Started::Refused);
            };
            let mut is_inside = true;
            let copies = copies_with(&reach, (device, transfer), *task == Task::Put);
            let copies = copies.map_while(|copy| {
                is_inside &= copy.is_some();
                copy
            });
            // SAFETY: the operation keeps its buffer and the reach until `copying` is over.
            let (copier, mark) = unsafe { self.gpus.start(id, device, copies) }?;
            if !is_inside {
                return self.gpus.copiers[copier]
                    .queue
                    .wait(mark)
                    .map(|()| Started::Refused);
            }
            (device.copying, device.reach) = (Some((copier, mark)), Some(reach));
            Ok(Started::Pending)
        };
        let outcome = start();
        if let Some(with) = self.peers.connection(peer.id()) {
            with.gpu.refusal = outcome.as_ref().err().map(|why| why.0.clone());
        }
        self.attend(OWN);
        outcome
            .inspect_err(|why| self.gpus.warn_of_staging(&why.0))
            .unwrap_or(Started::Unsupported)
    }

    /// Starts to copy a message that has arrived in host memory.
    pub(super) fn copy_landing(&mut self, id: OpId) -> Result<()> {
        let op = &mut self.ops[id.index];
        let wanted = op.wanted();
        if let Some(device) = &mut op.memory.device {
            let copy = Copy {
                to: device.buffer.address(),
                from: device.landing.as_ptr().expose_provenance() as u64,
                len: wanted.min(device.landing.len()),
            };
            // SAFETY: the operation keeps both, untouched, until `copying` is over.
            device.copying = Some(unsafe { self.gpus.start(id, device, std::iter::once(copy)) }?);
        }
        self.attend(OWN);
        Ok(())
    }

    /// Waits for a copy whose outcome no longer matters, if there is one.
    pub(super) fn await_copy(&mut self, id: OpId) {
        if let Some(device) = &mut self.ops[id.index].memory.device
            && let Some((copier, mark)) = device.copying.take()
        {
            let _ = self.gpus.copiers[copier].queue.wait(mark);
            device.reach = None;
        }
    }

    /// Goes on with the operations whose copies are done. True if any.
    pub(super) fn collect_copies(&mut self) -> bool {
        let mut moved = false;
        for number in 0..self.gpus.copiers.len() {
            while let copier = &mut self.gpus.copiers[number]
                && let Some(&(mark, id)) = copier.running.front()
                && let outcome = copier.queue.has_reached(mark)
                && outcome != Ok(false)
            {
                copier.running.pop_front();
                self.copy_ended(id, (number, mark), outcome.map(drop));
                moved = true;
            }
        }
        moved
    }

    fn copy_ended(&mut self, id: OpId, which: (usize, Mark), outcome: Result<()>) {
        let Some(op) = self.ops.get(id) else {
            return;
        };
        let Some(device) = op
            .memory
            .device
            .as_mut()
            .filter(|it| it.copying == Some(which))
        else {
            return;
        };
        device.copying = None;
        let Some(reach) = device.reach.take() else {
            op.memory.discard_landing();
            if let Err(why) = outcome {
                op.error = Some(Box::new(why.into()));
            }
            return self.finish_on_device(id);
        };
        // Frames then find out what is wrong, whether with the window, the peer or this GPU.
        let is_sound =
            outcome.is_ok() && (op.task == Task::Put || reach.is_granted()) && reach.is_alive();
        drop(reach);
        let outcome = if is_sound {
            Started::Done(0)
        } else {
            Started::Refused
        };
        if let Some(peer) = self.copy_finished(id, outcome) {
            self.attend(peer);
        }
    }
}
