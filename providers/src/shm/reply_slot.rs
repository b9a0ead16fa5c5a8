//! One cache line that two peers pass back and forth, with a frame in it each time.
//!
//! A slot of a FIFO crosses between the cores twice for each frame: to the writer, which must take
//! it from the polling reader, and back. The reply slot is fetched for writing, so whoever reads a
//! frame from it can answer in it at once, and the line crosses once.
//!
//! It is a ring of one slot, whose laps the two sides write in turn. A frame in it counts as a slot
//! of the writer's FIFO, and says how many came before it, so the two ways keep one order.

use std::io;
use std::os::fd::AsFd;

use rustix::param::page_size;
use tautline_hw::ring::spsc;
use tautline_hw::shared::{DestBuf, Mapped, claim, delay};

use super::backoff::Backoff;
use super::segment::{LINE, Segment, SlotWords, takes_two_lines};
use super::spec::limits::{MAX_PEERS, NARROW_SLOTS, WIDE_SLOTS};
use super::spec::{Fifo, Slot};

/// The first lap of the ring is the host's to write, and the second the guest's.
const HOST_LAP: u64 = 0;
const GUEST_LAP: u64 = 1;

// The reader is never so far behind that it could take one frame's number for another's.
const _: () = assert!(1 << Slot::NUMBER.width > 4 * (WIDE_SLOTS + NARROW_SLOTS));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Away, and nobody has waited for it since.
    Passed,
    Away,
    Held,
}

#[derive(Debug)]
pub(super) struct ReplySlot {
    line: Mapped<SlotWords>,
    /// The lap that this side reads.
    lap: u64,
    state: State,
    backoff: Backoff,
    /// Whether the peer is known to read this connection, and not an earlier one.
    is_agreed: bool,
}

/// Where a peer's reply slot lies in a memory file. It has a page to itself, which no other peer
/// maps.
fn offset(peer_index: usize) -> u64 {
    (size_of::<Segment>().next_multiple_of(page_size()) + peer_index * page_size()) as u64
}

/// Where the reply slots end in a memory file.
pub(super) fn end_of_reply_slots() -> u64 {
    offset(MAX_PEERS)
}

impl ReplySlot {
    /// The side in whose file it lies holds it first.
    pub fn host(own_file: impl AsFd, peer_index: usize) -> io::Result<Self> {
        let reply_slot = Self::map(own_file, peer_index, GUEST_LAP)?;
        reply_slot.line.clear();
        Ok(reply_slot)
    }

    pub fn guest(host_file: impl AsFd, peer_index: usize) -> io::Result<Self> {
        Self::map(host_file, peer_index, HOST_LAP)
    }

    fn map(file: impl AsFd, peer_index: usize, lap: u64) -> io::Result<Self> {
        Ok(Self {
            line: Mapped::at(file, offset(peer_index))?,
            lap,
            state: if lap == GUEST_LAP {
                State::Held
            } else {
                State::Away
            },
            backoff: Backoff::default(),
            is_agreed: false,
        })
    }

    pub fn agree(&mut self) {
        self.is_agreed = true;
    }

    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.state == State::Held
    }

    #[inline(always)]
    pub fn is_writable(&self) -> bool {
        self.is_held() && self.is_agreed
    }

    #[inline(always)]
    pub fn slot(&self) -> &SlotWords {
        &self.line
    }

    /// Precedes each look. After a pass, it gives the peer time to answer.
    #[inline(always)]
    pub fn give_time(&mut self) {
        if self.state == State::Passed {
            self.state = State::Away;
            delay(self.backoff.begin_wait());
        }
    }

    /// A poll between an answer and the next pass says nothing of how long answers take.
    #[inline(always)]
    pub fn found_nothing(&mut self) {
        if !self.is_held() {
            self.backoff.found_nothing();
        }
    }

    /// The peer's frame, if it is the one that follows `consumed` others.
    #[inline(always)]
    pub fn peek(&self, consumed: u64) -> Option<Slot> {
        if self.is_held() {
            return None;
        }
        // Both lines then cross at once. A quick answer would be held up by it.
        if self.backoff.is_answer_slow() {
            DestBuf::of(&*self.line).skip(LINE).prefetch();
        }
        let number = Slot::new().with_number(consumed as u16).number();
        spsc::peek::<Fifo, _, _>(claim(&self.line.head), self.lap, 1)
            .filter(|entry| entry.number() == number)
            .inspect(|entry| {
                if takes_two_lines(entry.length().into()) {
                    std::hint::cold_path();
                    DestBuf::of(&*self.line).skip(LINE).prefetch();
                }
            })
    }

    /// Follows the reading of what `peek` gave.
    #[inline(always)]
    pub fn take(&mut self) {
        self.state = State::Held;
    }

    /// Publishes the frame that follows `written` others. The reply slot must be writable.
    #[inline(always)]
    pub fn pass(&mut self, entry: Slot, written: u64) {
        let entry = entry.with_number(written as u16);
        spsc::publish::<Fifo, _, _>(&self.line.head, entry, self.lap ^ 1, 1);
        self.state = State::Passed;
        self.backoff.passed();
    }
}
