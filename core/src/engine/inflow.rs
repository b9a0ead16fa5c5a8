//! The stream of bytes that is arriving from a peer.

#![forbid(unsafe_code)]

use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::{Access, PeerId};

use super::connection::Offered;
use super::ops::{OpId, Stage, Task};
use super::state::State;
use super::stream::{Destination, Inflow};
use super::unexpected::Body;
use super::wire;
use super::wire::{SHORT_FRAME, Violation};
use crate::Error;

/// A shorter copy past the caches would spend its gain on the fence.
const MIN_COLD_COPY: usize = 8 << 10;

impl State {
    fn inflow(&mut self, from: PeerId) -> Option<&mut Inflow> {
        self.peers.connection(from)?.inflow.as_mut()
    }

    pub(super) fn expect_no_inflow(&mut self, from: PeerId) -> Result<(), Violation> {
        self.inflow(from)
            .map_or(Ok(()), |_| Err("a stream inside another"))
    }

    pub(super) fn begin_inflow(
        &mut self,
        from: PeerId,
        inflow: Inflow,
        first: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        if let Some(connection) = self.peers.connection(from) {
            connection.inflow = Some(inflow);
        }
        self.write_stream(from, first)
    }

    pub(super) fn redirect_inflow(&mut self, from: PeerId, destination: Destination) {
        if let Some(inflow) = self.inflow(from) {
            inflow.destination = destination;
        }
    }

    pub(super) fn part_begun(
        &mut self,
        from: PeerId,
        word: u64,
        payload: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let (part, first) = payload.read::<wire::Part>().ok_or(SHORT_FRAME)?;
        self.expect_no_inflow(from)?;
        let (offset, len) = (part.offset.get() as usize, part.len.get() as usize);
        let id = match part.send.get() {
            0 => Some(word.into())
                .filter(|id| self.ops.with_peer(*id, from, &[Stage::Requested]).is_some()),
            send => self.fetching(from, send, word),
        };
        let destination = id.map_or(Destination::Nowhere, Destination::Part);
        self.begin_inflow(from, Inflow::new(destination, offset, len), first)
    }

    /// The receive that has asked for a rendezvous message, unless it has asked again since.
    pub(super) fn fetching(&mut self, from: PeerId, send: u64, attempt: u64) -> Option<OpId> {
        let &Offered::Fetching(id) = self.peers.connection(from)?.offers.get(&send)? else {
            return None;
        };
        (self.ops.get(id)?.transfer.attempt == attempt).then_some(id)
    }

    /// Sends the rest of the stream that fills an operation elsewhere, and says how much has come.
    pub(super) fn divert_inflow(&mut self, from: PeerId, id: OpId, to: Destination) -> usize {
        let fills = |inflow: &&mut Inflow| matches!(inflow.destination, Destination::Message(it) | Destination::Part(it) if it == id);
        self.inflow(from).filter(fills).map_or(0, |inflow| {
            inflow.destination = to;
            inflow.len - inflow.left
        })
    }

    /// The sender has ended a part or a put early.
    pub(super) fn paused(&mut self, from: PeerId) -> Result<(), Violation> {
        let can_pause = |inflow: &&mut Inflow| {
            !matches!(
                inflow.destination,
                Destination::Message(_) | Destination::Unexpected(_)
            )
        };
        let inflow = self
            .inflow(from)
            .filter(can_pause)
            .ok_or("a pause outside a long stream")?;
        inflow.len -= std::mem::take(&mut inflow.left);
        inflow.is_paused = true;
        self.advance_inflow(from, 0);
        Ok(())
    }

    /// Where the next bytes go. `None` if they must be appended or dropped instead.
    pub(super) fn inflow_dest_buf(&mut self, from: PeerId) -> Option<DestBuf<'static>> {
        let connection = self
            .peers
            .connection(from)
            .filter(|with| with.failure.is_none())?;
        let inflow = connection.inflow.as_mut()?;
        let dest_buf = match &mut inflow.destination {
            Destination::Message(id) => self
                .ops
                .with_peer(*id, from, &[Stage::Filling])?
                .memory
                .at(inflow.offset),
            Destination::Part(id) => {
                let op = self
                    .ops
                    .with_peer(*id, from, &[Stage::Fetching, Stage::Requested])?;
                // Other requests' memory is only lent for reading.
                matches!(op.task, Task::Receive | Task::Get).then(|| op.memory.at(inflow.offset))?
            }
            Destination::Window {
                key,
                is_list,
                denial: denial @ None,
                ..
            } => {
                let (offset, len) = match is_list {
                    true => connection.put_list.locate(inflow.offset),
                    false => (inflow.offset as u64, inflow.left),
                };
                let open = self.windows.range(*key, offset, len as u64, Access::Write);
                open.map_err(|why| *denial = Some(why)).ok()?
            }
            _ => return None,
        };
        #[cfg(feature = "cuda")]
        if dest_buf.is_empty() {
            return self.staged_room(from);
        }
        Some(dest_buf.take(inflow.left)).filter(|dest_buf| !dest_buf.is_empty())
    }

    /// Takes the next bytes of the stream.
    pub(super) fn write_stream(
        &mut self,
        from: PeerId,
        mut bytes: SourceBuf<'_>,
    ) -> Result<(), Violation> {
        let inflow = self
            .inflow(from)
            .filter(|inflow| bytes.len() <= inflow.left);
        let inflow = inflow.ok_or("stream bytes that belong to nothing")?;
        let is_vast = inflow.is_vast();
        if let Destination::Unexpected(index) = inflow.destination
            && let Body::Bytes(unexpected) = &mut self.store.messages[index as usize].body
        {
            bytes.append_to(unexpected);
        }
        loop {
            let dest_buf = self.inflow_dest_buf(from);
            let len = dest_buf.map_or(bytes.len(), |dest_buf| {
                match is_vast && dest_buf.len().min(bytes.len()) >= MIN_COLD_COPY {
                    true => dest_buf.copy_past_caches(bytes),
                    false => dest_buf.copy_from(bytes),
                }
            });
            self.advance_inflow(from, len);
            bytes = bytes.skip(len);
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    pub(super) fn advance_inflow(&mut self, from: PeerId, len: usize) {
        #[cfg(feature = "cuda")]
        if self
            .peers
            .connection(from)
            .is_some_and(|with| with.gpu.writer.is_some())
        {
            self.staged_arrival(from, len);
        }
        let Some(connection) = self.peers.connection(from) else {
            return;
        };
        let Some(inflow) = &mut connection.inflow else {
            return;
        };
        if len > 0 {
            connection.liveness.heard();
        }
        inflow.offset = inflow.offset.saturating_add(len);
        inflow.left = inflow.left.saturating_sub(len);
        if let Destination::Message(id) | Destination::Part(id) = inflow.destination
            && let Some(op) = self.ops.with_peer(
                id,
                from,
                &[Stage::Filling, Stage::Fetching, Stage::Requested],
            )
        {
            op.transfer.steps += u64::from(len > 0);
        }
        let Some(inflow) = connection.inflow.take_if(|inflow| inflow.left == 0) else {
            return;
        };
        if let Some(theirs) = inflow.confirm {
            let dropped = matches!(inflow.destination, Destination::Nowhere);
            self.say(
                from,
                if dropped { wire::DECLINED } else { wire::FIN },
                theirs.get(),
            );
        }
        match inflow.destination {
            Destination::Message(id)
                if self.ops.with_peer(id, from, &[Stage::Filling]).is_some() =>
            {
                self.end(id.index)
            }
            Destination::Part(id) => self.fetched(from, id, inflow.len),
            Destination::Unexpected(index) => {
                self.store.messages[index as usize].is_lagging = false
            }
            Destination::Window {
                key,
                theirs,
                denial,
                ..
            } => {
                let outcome = denial.map_or(Ok(0), Err);
                if !inflow.is_paused {
                    self.windows.served(key, outcome, true);
                }
                self.reply(from, theirs, outcome, Some(key));
            }
            _ => {}
        }
    }

    /// The sender has abandoned the stream.
    #[cold]
    pub(super) fn cut(&mut self, from: PeerId) {
        let inflow = self
            .peers
            .connection(from)
            .and_then(|with| with.inflow.take());
        match inflow.map(|inflow| inflow.destination) {
            Some(Destination::Message(id))
                if self.ops.with_peer(id, from, &[Stage::Filling]).is_some() =>
            {
                self.fail(id.index, Error::Withdrawn);
            }
            Some(Destination::Unexpected(index)) => self.lose(index, Error::Withdrawn),
            Some(Destination::Window { theirs, .. }) => self.reply(from, theirs, Ok(0), None),
            _ => {}
        }
    }
}
