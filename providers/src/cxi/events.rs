//! An event queue.

use std::ptr::with_exposed_provenance_mut;
use std::time::{Duration, Instant};

use tautline_hw::ring::{Consumer, Memory};
use tautline_hw::shared::DestBuf;
use tautline_hw::{Barrier, Registers};
use tautline_transport::OpenError;
use zerocopy::{FromBytes, IntoBytes};

use super::library::{Handle, SLOT, read, unusable};
use super::spec::{
    Code, Event, EventQueueInfo, EventState, EventStateWord, EventStatus, EventStatusWord,
    EventType, Events, TargetEvent, limits,
};

/// How long the NIC may take over anything. Its retry handler gives up on a peer sooner.
const TIMEOUT: Duration = Duration::from_secs(60);

/// A whole event.
#[derive(Clone, Copy)]
pub struct WholeEvent {
    pub kind: EventType,
    pub code: Code,
    /// Zeros fill up a shorter one.
    pub target: TargetEvent,
}

impl WholeEvent {
    /// The event as the end of one of this endpoint's commands.
    #[inline(always)]
    pub fn outcome(&self) -> Event {
        Event::read_from_prefix(self.target.as_bytes()).map_or(Event::new(), |(start, _)| start)
    }
}

/// Events are zeroed as they are read, since that is how the next lap's are told from them.
pub struct EventQueue {
    ring: Consumer<Events>,
    state: Registers<EventState>,
    status: Registers<EventStatus>,
    unreleased: usize,
    is_armed: bool,
    handle: Handle,
    pub number: u16,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl Send for EventQueue {}

impl EventQueue {
    /// # Safety
    ///
    /// `handle` must be a new queue in `pages`, and both must outlive the result's use.
    pub unsafe fn new(handle: Handle, pages: DestBuf<'_>) -> Result<Self, OpenError> {
        let memory = Memory {
            start: pages.as_ptr(),
            slots: (pages.len() / Event::SIZE) as u32,
            stride: Event::SIZE,
        };
        // SAFETY: the caller vouches for the queue and its memory.
        unsafe {
            let info: EventQueueInfo = read(handle);
            let doorbell = with_exposed_provenance_mut(info.doorbell() as usize);
            Ok(Self {
                ring: Consumer::new(memory).map_err(unusable)?,
                state: Registers::new(doorbell, EventStateWord::SIZE).map_err(unusable)?,
                status: Registers::new(memory.start, SLOT).map_err(unusable)?,
                unreleased: 0,
                is_armed: false,
                handle,
                number: info.number() as u16,
            })
        }
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Whether an event has ever been lost to a full queue.
    pub fn has_overflowed(&self) -> bool {
        self.status.read::<EventStatusWord>().dropped()
    }

    /// Takes the next event, once all of it has been written.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<WholeEvent> {
        let (start, _) = self.ring.peek()?;
        // With a constant length, the copying and the zeroing are a few plain moves.
        match start.size_code() {
            1 => self.take::<16>(start.kind()),
            2 => self.take::<32>(start.kind()),
            _ => self.take::<64>(start.kind()),
        }
    }

    #[inline(always)]
    fn take<const LEN: usize>(&mut self, kind: EventType) -> Option<WholeEvent> {
        let event = self.ring.peek()?.1.range(0, LEN)?;
        // An event's last bytes hold its code just where the shortest kind does.
        let (end, _) = event.skip(LEN - Event::SIZE).read::<Event>()?;
        if end.code() == Code::PENDING {
            return None;
        }
        Barrier::DmaRead.issue();
        let mut target = TargetEvent::new();
        DestBuf::from(&mut target.as_mut_bytes()[..LEN]).copy_from(event);
        self.ring.advance_by(LEN).ok()?;
        self.unreleased += 1;
        if self.unreleased == limits::EVENT_BATCH {
            self.release();
        }
        Some(WholeEvent {
            kind,
            code: end.code(),
            target,
        })
    }

    /// Gives the NIC the slots that have been read, and says whether it may interrupt.
    #[inline(always)]
    fn release(&mut self) {
        self.unreleased = 0;
        let word = self.ring.doorbell().with_no_interrupt(!self.is_armed);
        // SAFETY: the NIC will write only to slots of the queue that have been read and zeroed.
        unsafe { self.state.write(word) };
    }

    /// Asks for an interrupt at the next event, and says whether there is one already.
    pub fn arm(&mut self) -> bool {
        self.is_armed = true;
        self.release();
        // The look must not pass the request.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.ring.is_ready()
    }

    /// Masks the interrupt at the next release, unless it has come and masked itself by then.
    pub fn disarm(&mut self) {
        self.is_armed = false;
    }

    /// Gives each event to `handle` until that has an answer. `None` if the NIC takes too long.
    #[cold]
    pub fn wait<T>(&mut self, mut handle: impl FnMut(WholeEvent) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline && !self.has_overflowed() {
            match self.pop().map(&mut handle) {
                Some(Some(answer)) => return Some(answer),
                Some(None) => {}
                None => std::thread::yield_now(),
            }
        }
        None
    }
}
