//! What a sender keeps of each packet until it has been delivered.

use std::ops::{Index, IndexMut};

use tautline_hw::shared::{DestBuf, SourceBuf};

use super::Nanos;
use super::pool::{Pool, weight};

/// A body up to this long needs no buffer.
const SHORT: usize = 16;

/// A frame, or a piece of one, on its way.
#[derive(Debug)]
pub struct Packet {
    pub kind: u8,
    pub word: u64,
    /// The body is in one of these two, until it cannot be needed again.
    short: [u8; SHORT],
    short_len: u8,
    pub long: Vec<u8>,
    pub sum: u32,
    pub weight: u32,
    pub fate: Fate,
    pub cause: Cause,
    pub sent_at: Nanos,
    /// Its last transmission's place among all of the sender's.
    pub stamp: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Unsent,
    InFlight,
    Lost,
    Arrived,
}

/// Why a packet was last transmitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    New,
    Overtaken,
    Timeout,
}

impl Packet {
    /// `len` is the length of the body, also if none is kept.
    #[inline(always)]
    pub fn new(kind: u8, word: u64, len: usize, sum: u32) -> Self {
        Self {
            kind,
            word,
            short: [0; SHORT],
            short_len: 0,
            long: Vec::new(),
            sum,
            weight: weight(len) as u32,
            fate: Fate::Unsent,
            cause: Cause::New,
            sent_at: 0,
            stamp: 0,
        }
    }

    /// Keeps a copy of the body.
    #[inline(always)]
    pub fn keep(&mut self, body: SourceBuf<'_>, pool: &mut Pool) {
        if body.len() <= SHORT {
            self.short_len = DestBuf::from(&mut self.short[..]).copy_from(body) as u8;
        } else {
            self.long = pool.take(body.len());
            body.append_to(&mut self.long);
        }
    }

    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        if self.long.is_empty() {
            &self.short[..self.short_len.into()]
        } else {
            &self.long
        }
    }
}

/// A queue whose packets are written and read where they lie. `VecDeque` moves each through the
/// stack in a call, which stalls until the link's last store has left the processor.
#[derive(Debug, Default)]
pub struct Packets {
    /// None, or a power of two.
    slots: Vec<Packet>,
    first: usize,
    len: usize,
}

impl Packets {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn push(&mut self, packet: Packet) -> &mut Packet {
        if self.len == self.slots.len() {
            self.grow();
        }
        let at = self.slot_of(self.len);
        self.len += 1;
        self.slots[at] = packet;
        &mut self.slots[at]
    }

    /// Removes the first packet, which must exist, and returns its weight.
    #[inline(always)]
    pub fn pop(&mut self, pool: &mut Pool) -> usize {
        let at = self.slot_of(0);
        (self.first, self.len) = (at + 1, self.len - 1);
        let packet = &mut self.slots[at];
        if packet.long.capacity() > 0 {
            pool.give(std::mem::take(&mut packet.long));
        }
        packet.weight as usize
    }

    #[inline(always)]
    fn slot_of(&self, at: usize) -> usize {
        (self.first + at) & self.slots.len().wrapping_sub(1)
    }

    #[cold]
    fn grow(&mut self) {
        self.slots.rotate_left(std::mem::take(&mut self.first));
        (self.slots).resize_with((2 * self.len).max(4), || Packet::new(0, 0, 0, 0));
    }
}

impl Index<usize> for Packets {
    type Output = Packet;

    #[inline(always)]
    fn index(&self, at: usize) -> &Packet {
        debug_assert!(at < self.len);
        &self.slots[self.slot_of(at)]
    }
}

impl IndexMut<usize> for Packets {
    #[inline(always)]
    fn index_mut(&mut self, at: usize) -> &mut Packet {
        debug_assert!(at < self.len);
        let at = self.slot_of(at);
        &mut self.slots[at]
    }
}
