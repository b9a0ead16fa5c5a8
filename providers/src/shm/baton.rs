//! One cache line that two peers pass back and forth, with a frame in it each time.
//!
//! A slot of a lane crosses between the cores twice for each frame: to the writer, which must take
//! it from the polling reader, and back. The baton is fetched for writing, so whoever reads a frame
//! from it can answer in it at once, and the line crosses once.
//!
//! It is a ring of one slot, whose laps the two sides write in turn. A frame in it counts as a slot
//! of the writer's lane, and says how many came before it, so the two ways keep one order.

use std::hint::spin_loop;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

use rustix::param::page_size;
use tautline_hw::lane;
use tautline_hw::shared::{Atomics, Landing, Mapped, claim};

use super::segment::{Segment, SlotWords};
use super::spec::limits::{BATON_PAYLOAD, MAX_PEERS, NARROW_SLOTS, WIDE_SLOTS};
use super::spec::{Lane, Slot};

/// The first lap of the ring is the host's to write, and the second the guest's.
const HOST_LAP: u64 = 0;
const GUEST_LAP: u64 = 1;

/// About how long a peer takes to fetch the line and answer at once.
const ANSWER_PAUSES: u32 = 2;

// The reader is never so far behind that it could take one frame's number for another's.
const _: () = assert!(1 << Slot::NUMBER.width > 4 * (WIDE_SLOTS + NARROW_SLOTS));

#[derive(Debug)]
#[repr(C)]
struct Lines {
    slot: SlotWords,
    /// A payload runs on into this line.
    rest: [AtomicU64; (BATON_PAYLOAD - Slot::PAYLOAD.size).div_ceil(size_of::<u64>())],
}

// SAFETY: every field is made of atomics.
unsafe impl Atomics for Lines {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Away, and nobody has waited for it since.
    Passed,
    Away,
    Held,
}

#[derive(Debug)]
pub(super) struct Baton {
    line: Mapped<Lines>,
    /// Whether the last payload that was read ran on into the second line.
    was_long: bool,
    /// The lap that this side reads.
    lap: u64,
    state: State,
    /// How many more answers are given time before the first look.
    restraint: u8,
    /// Whether the peer is known to read this connection, and not an earlier one.
    is_agreed: bool,
}

/// Where a seat's baton lies in a memory file. It has a page to itself, which no other peer maps.
fn offset(seat: usize) -> u64 {
    (size_of::<Segment>().next_multiple_of(page_size()) + seat * page_size()) as u64
}

/// Where the batons end in a memory file.
pub(super) fn end_of_batons() -> u64 {
    offset(MAX_PEERS)
}

impl Baton {
    /// The side in whose file it lies holds it first.
    pub fn host(own_file: impl AsFd, seat: usize) -> io::Result<Self> {
        let baton = Self::map(own_file, seat, GUEST_LAP)?;
        baton.line.slot.clear();
        Ok(baton)
    }

    pub fn guest(host_file: impl AsFd, seat: usize) -> io::Result<Self> {
        Self::map(host_file, seat, HOST_LAP)
    }

    fn map(file: impl AsFd, seat: usize, lap: u64) -> io::Result<Self> {
        Ok(Self {
            line: Mapped::at(file, offset(seat))?,
            lap,
            was_long: false,
            state: if lap == GUEST_LAP {
                State::Held
            } else {
                State::Away
            },
            restraint: 0,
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
    pub fn room(&self) -> Landing<'_> {
        Landing::of(&*self.line)
            .skip(Slot::PAYLOAD.offset)
            .take(BATON_PAYLOAD)
    }

    /// Precedes a wait. A look that came before the answer is written would take the line from its
    /// writer, and cost two more crossings.
    #[inline(always)]
    pub fn give_time(&mut self) {
        if self.state != State::Passed || self.restraint == 0 {
            return;
        }
        (self.state, self.restraint) = (State::Away, self.restraint - 1);
        (0..ANSWER_PAUSES).for_each(|_| spin_loop());
        if self.was_long {
            spin_loop();
            // Only once, or the two lines would take turns at being away from their writer.
            Landing::of(&self.line.rest).prefetch();
        }
    }

    /// Follows a look that found nothing. Answers that are always there already get no time.
    #[inline(always)]
    pub fn was_early(&mut self) {
        self.restraint = u8::MAX;
    }

    /// The peer's frame, if it is the one that follows `consumed` others.
    #[inline(always)]
    pub fn peek(&self, consumed: u64) -> Option<Slot> {
        if self.is_held() {
            return None;
        }
        let number = Slot::new().with_number(consumed as u16).number();
        lane::peek::<Lane, _, _>(claim(&self.line.slot.head), self.lap, 1)
            .filter(|entry| entry.number() == number)
    }

    /// Follows the reading of what `peek` gave.
    #[inline(always)]
    pub fn take(&mut self, entry: Slot) {
        self.was_long = (Slot::PAYLOAD.size + 1..=BATON_PAYLOAD).contains(&entry.length().into());
        self.state = State::Held;
    }

    /// Publishes the frame that follows `written` others. The baton must be writable.
    #[inline(always)]
    pub fn pass(&mut self, entry: Slot, written: u64) {
        let entry = entry.with_number(written as u16);
        lane::publish::<Lane, _, _>(&self.line.slot.head, entry, self.lap ^ 1, 1);
        self.state = State::Passed;
    }
}
