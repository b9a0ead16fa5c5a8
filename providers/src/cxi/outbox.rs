//! Sending. Each packet waits in a slot, beside its command, until its target has taken it.

use std::collections::VecDeque;

use tautline_hw::Entry;
use tautline_hw::shared::{DestBuf, SourceBuf};
use tautline_transport::datagram::Header;
use tautline_transport::{Busy, OpenError};
use zerocopy::IntoBytes;

use super::commands::{CommandQueue, size_code};
use super::events::EventQueue;
use super::flows::Place;
use super::library::SLOT;
use super::nic::{Nic, Pages, PortalIndex};
use super::spec::limits::{MAX_INLINE, MAX_PACKET, SEND_SLOTS};
use super::spec::{CommandType, InlineState, Message, Note, Opcode, Transfer};

const STRIDE: usize = Transfer::SIZE + MAX_PACKET;

/// What is remembered of the command in a slot.
#[derive(Clone, Copy, Default)]
pub struct Sent {
    /// The number of its flow, if it has one.
    pub flow: usize,
    pub is_probe: bool,
    /// How often its target has turned it away.
    pub refusals: u32,
    /// The command's length, or 0 unless the NIC has it.
    len: usize,
}

/// The transmit queue, and the packets that are on their way.
pub struct Outbox {
    pub queue: CommandQueue,
    pages: Pages,
    sent: Box<[Sent; SEND_SLOTS]>,
    free: Vec<usize>,
    /// The slots that wait to be sent again, with their commands' lengths.
    refused: VecDeque<(usize, usize)>,
    /// What all DMA commands have in common.
    transfer: Transfer,
}

impl Outbox {
    pub fn new(nic: &mut Nic, events: &EventQueue) -> Result<Self, OpenError> {
        let mut queue = nic.command_queue(true, events)?;
        let state = InlineState::new()
            .with_kind(CommandType::INLINE)
            .with_size_code(size_code(InlineState::SIZE))
            .with_opcode(Opcode::INLINE_STATE)
            .with_length(InlineState::SIZE as u8)
            .with_no_send_event(true)
            .with_initiator(nic.initiator())
            .with_portal(PortalIndex::Packets as u8)
            .with_event_queue(events.number);
        // SAFETY: the command names no memory. A no-op fills its slot, and the queue is empty.
        let _ = unsafe { queue.push([state, InlineState::new()].as_bytes()) };
        queue.ring_doorbell();
        Ok(Self {
            queue,
            pages: nic.pages(SEND_SLOTS * STRIDE)?,
            sent: Box::new([Sent::default(); SEND_SLOTS]),
            free: (0..SEND_SLOTS).rev().collect(),
            refused: VecDeque::with_capacity(SEND_SLOTS),
            transfer: Transfer::new()
                .with_kind(CommandType::DMA)
                .with_size_code(size_code(Transfer::SIZE))
                .with_no_send_event(true)
                .with_initiator(nic.initiator())
                .with_event_queue(events.number),
        })
    }

    /// The start of a DMA command. A portal's number is too low to change the `endpoint`.
    pub fn transfer(&self, opcode: Opcode, to: Place, portal_index: PortalIndex) -> Transfer {
        (self.transfer)
            .with_opcode(opcode)
            .with_nid(to.nid)
            .with_endpoint(to.pid)
            .with_portal(portal_index as u8)
            .with_match_bits(to.incarnation.into())
    }

    #[inline(always)]
    fn memory(&self, slot: usize) -> DestBuf<'static> {
        // SAFETY: the pages hold `SEND_SLOTS` slots.
        unsafe {
            let start = self.pages.view.as_ptr().add(slot % SEND_SLOTS * STRIDE);
            DestBuf::from_raw(start, STRIDE)
        }
    }

    /// Writes the start of a free slot.
    #[inline(always)]
    fn begin<C: Entry>(&mut self, slot: usize, start: Start<C>) {
        const { assert!(size_of::<Start<C>>() <= STRIDE && align_of::<Start<C>>() == 1) };
        // SAFETY: it fits, and the NIC reads no slot that is free.
        unsafe { self.memory(slot).as_ptr().cast::<Start<C>>().write(start) };
    }

    /// Queues a packet, inside its command if it is short.
    #[inline(always)]
    pub fn send(
        &mut self,
        (to, flow): (Place, usize),
        note: Note,
        header: &Header,
        body: SourceBuf<'_>,
    ) -> Result<(), Busy> {
        let slot = *self.free.last().ok_or(Busy)?;
        let (memory, len) = (self.memory(slot), header.len() + body.len());
        let note = u64::from_le_bytes(zerocopy::transmute!(note));
        if len > MAX_INLINE {
            return self.send_long((to, flow), note, header, body);
        }
        let command_len = (Message::SIZE + len).next_power_of_two().max(SLOT);
        let command = Message::new()
            .with_kind(CommandType::INLINE)
            .with_size_code(size_code(command_len))
            .with_opcode(Opcode::SMALL_MESSAGE)
            .with_length((Message::SIZE + len) as u8)
            .with_nid(to.nid)
            .with_endpoint(to.pid)
            .with_match_bits(to.incarnation.into())
            .with_note(note)
            .with_user(slot as u64);
        self.begin(slot, Start(command, *header));
        memory.skip(size_of::<Start<Message>>()).copy_from(body);
        self.launch(slot, command_len, flow, false)
    }

    fn send_long(
        &mut self,
        (to, flow): (Place, usize),
        note: u64,
        header: &Header,
        body: SourceBuf<'_>,
    ) -> Result<(), Busy> {
        let slot = *self.free.last().ok_or(Busy)?;
        let memory = self.memory(slot);
        let len = header.len() + memory.skip(size_of::<Start<Transfer>>()).copy_from(body);
        let command = (self.transfer(Opcode::PUT, to, PortalIndex::Packets))
            .with_address_context(self.pages.io.context)
            .with_address((self.pages.io).address_of(memory.skip(Transfer::SIZE).as_ptr()))
            .with_length(len as u32)
            .with_note(note)
            .with_user(slot as u64);
        self.begin(slot, Start(command, *header));
        self.launch(slot, Transfer::SIZE, flow, false)
    }

    /// Asks a peer's NIC whether the peer still exists. That takes nothing of the peer's.
    pub fn probe(&mut self, to: Place, flow: usize) -> Result<(), Busy> {
        let slot = *self.free.last().ok_or(Busy)?;
        let command = self.transfer(Opcode::PUT, to, PortalIndex::Memory);
        (self.memory(slot)).copy_from(command.with_user(slot as u64).as_bytes().into());
        self.launch(slot, Transfer::SIZE, flow, true)
    }

    /// Queues the command in the last free slot, and takes that slot.
    #[inline(always)]
    fn launch(&mut self, slot: usize, len: usize, flow: usize, is_probe: bool) -> Result<(), Busy> {
        // A constant length makes the usual copy inline.
        match len {
            SLOT => self.queue_from(slot, SLOT)?,
            _ => self.queue_from(slot, len)?,
        }
        self.free.pop();
        self.sent[slot % SEND_SLOTS] = Sent {
            flow,
            is_probe,
            refusals: 0,
            len,
        };
        Ok(())
    }

    #[inline(always)]
    fn queue_from(&mut self, slot: usize, len: usize) -> Result<(), Busy> {
        let start = self.memory(slot).as_ptr();
        // SAFETY: the NIC only reads a slot, and the command names no memory outside its own.
        unsafe { self.queue.push(std::slice::from_raw_parts(start, len)) }
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.queue.has_news() {
        } else if self.free.len() + 1 == SEND_SLOTS {
            self.queue.hand_over();
        } else {
            self.queue.ring_doorbell();
        }
    }

    /// The command that an event's `user` names, if the NIC has one there.
    #[inline(always)]
    pub fn sent(&self, slot: usize) -> Option<Sent> {
        self.sent.get(slot).copied().filter(|sent| sent.len > 0)
    }

    #[inline(always)]
    pub fn finish(&mut self, slot: usize) {
        self.sent[slot].len = 0;
        self.free.push(slot);
    }

    /// Keeps a command for [`resend`](Self::resend).
    pub fn postpone(&mut self, slot: usize) {
        let Sent { refusals, len, .. } = &mut self.sent[slot];
        *refusals = refusals.saturating_add(1);
        self.refused.push_back((slot, std::mem::take(len)));
    }

    pub fn resend(&mut self) {
        while let Some(&(slot, len)) = self.refused.front()
            && self.queue_from(slot, len).is_ok()
        {
            self.sent[slot].len = len;
            self.refused.pop_front();
        }
        self.queue.ring_doorbell();
    }

    pub fn is_empty(&self) -> bool {
        self.free.len() == SEND_SLOTS
    }
}

/// The start of a slot: a command, and then its packet's header.
#[repr(C)]
struct Start<C>(C, Header);
