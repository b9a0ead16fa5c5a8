//! The receiving half of a connection: packets that came early, or while nobody could take them.

use std::collections::VecDeque;

use super::pool::{Pool, weight};
use super::{NEVER, Nanos, WINDOW, WINDOW_BYTES};
use crate::datagram::MIN_BODY;

/// A frame, or a piece of one, that waits for its turn.
#[derive(Debug)]
pub struct OutOfOrder {
    pub kind: u8,
    pub word: u64,
    pub body: Vec<u8>,
}

#[derive(Debug)]
pub struct Receiver {
    /// The sequence number of the next packet to deliver.
    next: u64,
    /// The packets from `next` on. One that is here is never given up, so its sender may exit.
    held: VecDeque<Option<OutOfOrder>>,
    weight: usize,
    /// When an acknowledgement must leave.
    pub ack_at: Nanos,
    /// Whether a repeated packet has come since the last acknowledgement.
    pub saw_repeat: bool,
}

impl Receiver {
    pub fn new(first_seq: u64) -> Self {
        Self {
            next: first_seq,
            held: VecDeque::new(),
            weight: 0,
            ack_at: NEVER,
            saw_repeat: false,
        }
    }

    #[inline(always)]
    pub fn next_seq(&self) -> u64 {
        self.next
    }

    #[inline(always)]
    pub fn weight(&self) -> usize {
        self.weight
    }

    #[inline(always)]
    pub fn holds_nothing(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether the next packet to deliver is here.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        matches!(self.held.front(), Some(Some(_)))
    }

    /// Whether a packet has arrived before.
    #[inline(always)]
    pub fn has_seen(&self, seq: u64) -> bool {
        let place = seq.checked_sub(self.next);
        place.is_none_or(|at| matches!(self.held.get(at as usize), Some(Some(_))))
    }

    /// Whether a packet that has not been seen is one that a correct sender could have sent.
    pub fn is_in_window(&self, seq: u64, len: usize) -> bool {
        seq - self.next < WINDOW as u64 && self.weight + weight(len) <= WINDOW_BYTES
    }

    /// Notes that the next packet was delivered as it came.
    #[inline(always)]
    pub fn pass(&mut self) {
        self.next += 1;
        self.held.pop_front();
    }

    /// As [`Receiver::pass`], when nothing is held.
    #[inline(always)]
    pub fn pass_alone(&mut self) {
        self.next += 1;
    }

    /// Keeps a new packet that is in the window.
    pub fn hold(&mut self, seq: u64, packet: OutOfOrder, pool: &mut Pool) {
        let at = (seq - self.next) as usize;
        if self.held.len() <= at {
            self.held.resize_with(at + 1, || None);
        }
        self.weight += weight(packet.body.len());
        pool.incoming += weight(packet.body.len());
        self.held[at] = Some(packet);
    }

    /// Takes out the next packet to deliver, if it is here.
    pub fn release(&mut self, pool: &mut Pool) -> Option<OutOfOrder> {
        let packet = self.held.front_mut()?.take()?;
        self.pass();
        self.weight -= weight(packet.body.len());
        pool.incoming -= weight(packet.body.len());
        Some(packet)
    }

    /// Sets a bit for each packet that is held, and returns the bytes that matter.
    pub fn describe<'a>(&self, bits: &'a mut [u8; MIN_BODY]) -> &'a [u8] {
        for (at, packet) in self.held.iter().enumerate() {
            bits[at / 8] |= u8::from(packet.is_some()) << (at % 8);
        }
        &bits[..self.held.len().div_ceil(8)]
    }

    /// Frees the queue's memory if it is empty.
    pub fn shrink(&mut self) {
        if self.held.is_empty() {
            self.held = VecDeque::new();
        }
    }
}
