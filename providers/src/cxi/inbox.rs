//! The receive buffers, which the NIC fills one after another.

use tautline_hw::shared::SourceBuf;
use tautline_transport::OpenError;
use zerocopy::IntoBytes;

use super::commands::CommandQueue;
use super::nic::{Nic, Pages, Portal};
use super::spec::limits::{
    BASE_CREDITS, CREDIT_BYTES, CREDITED_PEERS, MAX_PACKET, RECEIVE_BUFFER, SPARE_CREDITS,
};
use super::spec::{ListChange, TargetEvent};
use super::target::append;

/// A peer's answers about credit cost none, and this many can be on their way.
pub const ANSWERS: usize = 3;
/// The most messages that peers can have sent and this endpoint has not read.
pub const CAPACITY: usize = SPARE_CREDITS + CREDITED_PEERS * (BASE_CREDITS + ANSWERS);
/// Enough for those, for a buffer that is partly read, and for one on its way back to the NIC.
pub const BUFFERS: usize = (CAPACITY * CREDIT_BYTES).div_ceil(RECEIVE_BUFFER - MAX_PACKET) + 2;

/// How much of a buffer has been read. Long messages can finish out of order.
#[derive(Clone, Copy)]
struct Progress {
    read: usize,
    /// Where its last message ends, once the NIC has unlinked it.
    end: Option<usize>,
}

const FRESH: Progress = Progress { read: 0, end: None };

/// The receive buffers.
pub struct Inbox {
    pages: Pages,
    progress: [Progress; BUFFERS],
    /// Buffers that the NIC had no list entry for. Other users of the NIC may free some.
    declined: Vec<usize>,
    /// What the commands that append them have in common.
    command: ListChange,
}

impl Inbox {
    pub fn new(nic: &mut Nic, portal: &Portal, incarnation: u32) -> Result<Self, OpenError> {
        let pages = nic.pages(BUFFERS * RECEIVE_BUFFER)?;
        let unit = 1usize.checked_shl(nic.min_free_shift()).unwrap_or(1);
        let command = append(portal, incarnation.into())
            .with_allow_put(true)
            .with_manage_local(true)
            .with_min_free(MAX_PACKET.div_ceil(unit) as u32)
            .with_no_link_event(true)
            .with_no_unlink_event(true)
            .with_address_context(pages.io.context)
            .with_length(RECEIVE_BUFFER as u64);
        Ok(Self {
            pages,
            progress: [FRESH; BUFFERS],
            declined: Vec::new(),
            command,
        })
    }

    /// Gives the NIC a buffer of which nothing is in use. Says whether the queue had room.
    #[cold]
    pub fn post(&mut self, buffer: usize, target: &mut CommandQueue) -> bool {
        self.progress[buffer] = FRESH;
        let command = (self.command)
            .with_buffer(buffer as u16)
            .with_start(self.address_of(buffer));
        // SAFETY: the buffer is only ever read through views, and is freed after the portal.
        let is_queued = unsafe { target.push(command.as_bytes()) }.is_ok();
        target.ring_doorbell();
        is_queued
    }

    pub fn declined(&mut self, buffer: usize) {
        if buffer < BUFFERS && !self.declined.contains(&buffer) {
            self.declined.push(buffer);
        }
    }

    /// Offers the declined buffers again.
    pub fn offer_again(&mut self, target: &mut CommandQueue) {
        while let Some(&buffer) = self.declined.last()
            && self.post(buffer, target)
        {
            self.declined.pop();
        }
    }

    pub fn has_declined(&self) -> bool {
        !self.declined.is_empty()
    }

    #[inline(always)]
    fn address_of(&self, buffer: usize) -> u64 {
        self.pages.io.address_of(self.pages.view.as_ptr()) + (buffer * RECEIVE_BUFFER) as u64
    }

    /// The message that a put event tells of, and whether it is the last of its buffer to be read.
    /// `None` if the event points outside the buffer.
    #[inline(always)]
    pub fn take(&mut self, event: &TargetEvent) -> Option<(SourceBuf<'_>, bool)> {
        let (buffer, len) = (usize::from(event.buffer()), event.length() as usize);
        let offset = event.start().wrapping_sub(self.address_of(buffer)) as usize;
        let progress = self.progress.get_mut(buffer)?;
        let memory = self.pages.view.as_source().skip(buffer * RECEIVE_BUFFER);
        let message = memory.take(RECEIVE_BUFFER).range(offset, len)?;
        progress.read += len;
        if event.unlinked() {
            progress.end = Some(offset + len);
        }
        Some((message, progress.end == Some(progress.read)))
    }
}
