//! Streams whose bytes come from or go to a GPU, through pinned host memory.

use tautline_cuda::{DeviceBuffer, Reader, Writer};
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::PeerId;

use super::memory::OnDevice;
use super::state::StreamName;
use crate::Denial;
use crate::engine::extents::Extents;
use crate::engine::memory::View;
use crate::engine::ops::{OpId, Ops, Stage, Task};
use crate::engine::state::State;
use crate::engine::stream::{Destination, Outflow, Source};
use crate::engine::window_table::Windows;

/// One end of a stream.
enum End<'a> {
    Op(OpId, &'a OnDevice),
    /// With the list that gives its positions their meaning, if they are not offsets.
    Window(StreamName, &'a DeviceBuffer, Option<&'a Extents>),
}

impl<'a> End<'a> {
    fn of_window(
        windows: &'a Windows,
        name: StreamName,
        list: Option<&'a Extents>,
    ) -> Option<Self> {
        let buffer = &windows.0.get(&name.0)?.device.as_ref()?.buffer;
        Some(End::Window(name, buffer, list))
    }

    /// Where arriving bytes go, if that is on a GPU and still wants them.
    fn of_inflow(
        (from, destination): (PeerId, Destination),
        ops: &'a mut Ops,
        windows: &'a Windows,
        put_list: &'a Extents,
    ) -> Option<Self> {
        match destination {
            Destination::Part(id) => {
                let op = ops.with_peer(id, from, &[Stage::Fetching, Stage::Requested])?;
                let device = op
                    .memory
                    .device
                    .as_ref()
                    .filter(|_| matches!(op.task, Task::Receive | Task::Get));
                Some(End::Op(id, device?))
            }
            Destination::Window {
                key,
                is_list,
                theirs,
                denial: None,
            } => Self::of_window(windows, (key, theirs), is_list.then_some(put_list)),
            _ => None,
        }
    }

    fn name(&self) -> StreamName {
        match *self {
            End::Op(id, _) => (id.into(), 0),
            End::Window(name, ..) => name,
        }
    }

    fn buffer(&self) -> &DeviceBuffer {
        match self {
            End::Op(_, device) => &device.buffer,
            End::Window(_, buffer, _) => buffer,
        }
    }

    fn locate(&self, position: usize) -> (u64, usize) {
        match self {
            End::Op(_, device) => device.locate(position),
            End::Window(.., Some(list)) => list.locate(position),
            End::Window(.., None) => (position as u64, usize::MAX),
        }
    }
}

impl State {
    /// The next bytes of a stream whose source is on a GPU. They last until the next call.
    #[cold]
    pub(in crate::engine) fn staged_bytes(
        &mut self,
        to: PeerId,
        flow: &Outflow,
    ) -> Result<SourceBuf<'static>, Denial> {
        let with = self.peers.connection(to).ok_or(Denial::Key)?;
        let end = match flow.source {
            Source::Op(id) => self.ops[id.index]
                .memory
                .device
                .as_ref()
                .map(|it| End::Op(id, it)),
            Source::Window { key, .. } => End::of_window(&self.windows, (key, flow.theirs), None),
            Source::List(key) => {
                End::of_window(&self.windows, (key, flow.theirs), with.get_lists.front())
            }
        };
        let (end, slot) = (end.ok_or(Denial::Key)?, &mut with.gpu.reader);
        let mut read = || {
            let reader = match slot.take().filter(|it| it.0 == end.name()) {
                Some(reader) => reader,
                None => Box::new((end.name(), Reader::new(&self.gpus.lanes, end.buffer())?)),
            };
            let bytes = slot
                .insert(reader)
                .1
                .read(flow.range.clone(), |at| end.locate(at))?;
            // SAFETY: the caller gives them to the link before anything else uses the connection.
            Ok(unsafe { View::new(bytes.as_ptr(), bytes.len()) }
                .dest_buf()
                .as_source())
        };
        read().map_err(|why| {
            match flow.source {
                Source::Op(id) => self.fail_on_device(id, why),
                _ => tracing::warn!("a peer's get has failed: {why}"),
            }
            Denial::DeviceFault
        })
    }

    /// Where the next bytes of a stream go, if they are for a GPU.
    #[cold]
    pub(in crate::engine) fn staged_room(&mut self, from: PeerId) -> Option<DestBuf<'static>> {
        let with = self.peers.connection(from)?;
        let inflow = with.inflow.filter(|inflow| inflow.left > 0)?;
        if let Destination::Message(id) = inflow.destination {
            let op = self.ops.with_peer(id, from, &[Stage::Filling])?;
            op.memory.land(op.len);
            return Some(op.memory.at(inflow.offset).take(inflow.left)).filter(|it| !it.is_empty());
        }
        let end = End::of_inflow(
            (from, inflow.destination),
            &mut self.ops,
            &self.windows,
            &with.put_list,
        )?;
        let slot = &mut with.gpu.writer;
        let mut find = || {
            let writer = match slot
                .take()
                .filter(|it| (it.0, it.1.position()) == (end.name(), inflow.offset))
            {
                Some(writer) => writer,
                None => Box::new((
                    end.name(),
                    Writer::new(&self.gpus.lanes, end.buffer(), inflow.offset)?,
                )),
            };
            let room = slot.insert(writer).1.room()?.take(inflow.left);
            // SAFETY: the link fills it before anything else uses the connection.
            Ok(unsafe { View::new(room.as_ptr(), room.len()) }.dest_buf())
        };
        find().map_err(|why| self.fail_inflow(from, why)).ok()
    }

    /// Takes `len` more bytes of a stream, on a connection that has been staging.
    #[cold]
    pub(in crate::engine) fn staged_arrival(&mut self, from: PeerId, len: usize) {
        let Some((with, inflow)) = self
            .peers
            .connection(from)
            .and_then(|with| with.inflow.map(|it| (with, it)))
        else {
            return;
        };
        let end = End::of_inflow(
            (from, inflow.destination),
            &mut self.ops,
            &self.windows,
            &with.put_list,
        );
        let (Some(end), Some(mut writer)) = (end, with.gpu.writer.take()) else {
            return;
        };
        if (writer.0, writer.1.position()) != (end.name(), inflow.offset) {
            return;
        }
        let is_last = len >= inflow.left;
        match writer.1.wrote(len, is_last, |at| end.locate(at)) {
            Ok(()) => with.gpu.writer = (!is_last).then_some(writer),
            Err(why) => self.fail_inflow(from, why),
        }
    }

    fn fail_inflow(&mut self, from: PeerId, why: tautline_cuda::Error) {
        let inflow = self
            .peers
            .connection(from)
            .and_then(|with| with.inflow.as_mut());
        match inflow.map(|inflow| &mut inflow.destination) {
            Some(&mut Destination::Part(id)) => self.fail_on_device(id, why),
            Some(Destination::Window { denial, .. }) => {
                tracing::warn!("a peer's put has failed: {why}");
                *denial = Some(Denial::DeviceFault);
            }
            _ => {}
        }
    }

    /// Waits for the copies into a window that is closing.
    pub(in crate::engine) fn stop_staging_into(&mut self, key: u64) {
        for at in 0..self.peers.connected().len() {
            if let Some(with) = self.peers.connection(self.peers.connected()[at]) {
                with.gpu.writer.take_if(|it| it.0.0 == key);
            }
        }
    }
}
