//! How subscribers and their publisher wake each other.
//!
//! It is the one page that all of them write. Every sleep has a limit, so garbage there can delay a
//! wake-up and do nothing worse.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};
use tautline_hw::shared::Atomics;

use super::ring::Header;

/// A subscriber sleeps, or is about to.
const ASLEEP: u32 = 1;
/// The publisher has woken one sleeper, and the others have yet to be woken.
const HANDED_OVER: u32 = 2;
/// No subscriber has taken that on.
const UNCLAIMED: u32 = 4;

/// After this long the publisher wakes the others itself, since that sleeper may have been stopped.
const HANDOVER: Duration = Duration::from_micros(500);
/// Reading the clock costs more than a message does, so it may wait for so many more of a quick run.
const MAX_UNCLOCKED: u32 = 32;
const ALL: u32 = i32::MAX as u32;

/// A publisher's wait for one sleeper to wake the others.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handover {
    since: Instant,
    /// The messages since then, and how many there will be when the clock is next read.
    messages: u32,
    next_look: u32,
}

impl Handover {
    fn begin() -> Self {
        Self {
            since: Instant::now(),
            messages: 0,
            next_look: 0,
        }
    }

    /// Follows each message. At a steady rate it is late by an eighth at most.
    fn is_overdue(&mut self) -> bool {
        self.messages += 1;
        if self.messages < self.next_look {
            return false;
        }
        self.next_look = self.messages + (self.messages / 8).min(MAX_UNCLOCKED);
        self.since.elapsed() > HANDOVER
    }
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct Bell {
    state: AtomicU32,
    /// What the publisher sleeps on.
    moves: AtomicU32,
}

// SAFETY: it has only atomic integers.
unsafe impl Atomics for Bell {}

fn sleep(on: &AtomicU32, seen: u32, limit: Duration) {
    let _ = futex::wait(on, Flags::empty(), seen, limit.try_into().ok().as_ref());
}

fn wake(on: &AtomicU32, count: u32) -> bool {
    futex::wake(on, Flags::empty(), count).is_ok_and(|woken| woken > 0)
}

impl Bell {
    /// Follows each message. The publisher wakes one sleeper, who wakes the rest, so that its own cost
    /// does not grow with their number.
    #[inline(always)]
    pub fn ring(&self, header: &Header, handover: &mut Option<Handover>) {
        // Pairs with the fence in `await_message`.
        fence(SeqCst);
        match self.state.load(Relaxed) {
            0 => *handover = None,
            state => self.wake_sleepers(state, header, handover),
        }
    }

    #[cold]
    fn wake_sleepers(&self, state: u32, header: &Header, handover: &mut Option<Handover>) {
        let is_overdue = match handover.as_mut().filter(|_| state != ASLEEP) {
            Some(handover) => handover.is_overdue(),
            None => {
                *handover = Some(Handover::begin());
                false
            }
        };
        if is_overdue {
            *handover = None;
            self.wake_all(header);
        } else if state & ASLEEP != 0 {
            self.state.fetch_and(!ASLEEP, SeqCst);
            header.wakes.fetch_add(1, SeqCst);
            self.state.fetch_or(HANDED_OVER | UNCLAIMED, SeqCst);
            if !wake(&header.wakes, 1) {
                self.state.fetch_and(ASLEEP, SeqCst);
            }
        }
    }

    pub fn wake_all(&self, header: &Header) {
        self.state.store(0, SeqCst);
        header.wakes.fetch_add(1, SeqCst);
        wake(&header.wakes, ALL);
    }

    /// A subscriber's sleep.
    pub fn await_message(&self, header: &Header, limit: Duration, has_come: impl Fn() -> bool) {
        let seen = header.wakes.load(Relaxed);
        self.state.fetch_or(ASLEEP, SeqCst);
        fence(SeqCst);
        if has_come() {
            return;
        }
        sleep(&header.wakes, seen, limit);
        if self.state.load(SeqCst) & UNCLAIMED != 0
            && self.state.fetch_and(!UNCLAIMED, SeqCst) & UNCLAIMED != 0
        {
            wake(&header.wakes, ALL);
            self.state.fetch_and(!HANDED_OVER, SeqCst);
        }
    }

    /// The publisher's sleep.
    pub fn await_room(&self, header: &Header, limit: Duration, has_room: impl FnOnce() -> bool) {
        let seen = self.moves.load(SeqCst);
        header.is_waiting.store(1, Relaxed);
        // Pairs with the fence in `Reader::release`.
        fence(SeqCst);
        if !has_room() {
            sleep(&self.moves, seen, limit);
        }
        header.is_waiting.store(0, Relaxed);
    }

    #[cold]
    pub fn tell_of_room(&self) {
        self.moves.fetch_add(1, SeqCst);
        wake(&self.moves, 1);
    }
}
