//! The timed loops, which are all of a benchmark that is compiled for each provider.
//!
//! The messages of a window share one buffer each way, which takes the raw calls. They are sound
//! because a round collects every operation that it posts, and a round that fails drops the
//! endpoint before anything else can touch or free the memory.

use std::time::Duration;

use super::test::{Error, Test, Traffic, WINDOW};
use crate::{Endpoint, Filter, Label, Peer, RawBytes, SharedBuffer, Ticket, Transport, pattern};

const TAG: u64 = 1;
const ORDER: u64 = 0;
const STAMP: usize = 8;
const PAGE: usize = 4096;
/// How long a side that has failed waits for its peer.
const LINGER: Duration = Duration::from_millis(100);
const CLOSED: crate::Error = crate::Error::Invalid("the benchmark has failed already");

pub(super) trait Rounds {
    fn prepare(&mut self, test: &Test, leads: bool) -> Result<(), Error>;
    /// Tells the follower how many rounds come next. 0 ends the test, and the follower then answers
    /// with its count of registrations.
    fn order(&mut self, rounds: u64) -> Result<(), Error>;
    fn await_order(&mut self) -> Result<u64, Error>;
    fn run(&mut self, rounds: u64) -> Result<(), Error>;
}

/// Page-aligned memory that has been touched.
struct Pages {
    start: *mut u8,
    _heap: Vec<u8>,
    _shared: Option<SharedBuffer>,
}

impl Pages {
    fn new(len: usize, shared: Option<SharedBuffer>) -> crate::Result<Self> {
        let mut heap = Vec::<u8>::new();
        let start = match &shared {
            Some(shared) => shared.as_ptr(),
            None => {
                heap.try_reserve_exact(len.saturating_add(PAGE))
                    .map_err(|_| {
                        let why = format!("there is no memory for {len} bytes; use a smaller size");
                        crate::Error::System(why.into())
                    })?;
                let start = heap.as_mut_ptr();
                start.wrapping_add(start.align_offset(PAGE))
            }
        };
        // SAFETY: either kind has room for `len` bytes from there, and nothing else knows of it.
        unsafe { start.write_bytes(1, len) };
        Ok(Self {
            start,
            _heap: heap,
            _shared: shared,
        })
    }
}

/// A test's buffers, and what they should hold.
struct Load {
    test: Test,
    leads: bool,
    window: usize,
    /// The distance between the buffers of a window's messages: 0, unless each is verified.
    stride: usize,
    /// Where the second stamp lies, and how much of a stamp a message has room for.
    tail: usize,
    mask: u64,
    round: u64,
    outgoing: Pages,
    incoming: Pages,
}

impl Load {
    fn new(
        test: Test,
        leads: bool,
        allocate: &mut dyn FnMut(usize) -> crate::Result<SharedBuffer>,
    ) -> crate::Result<Self> {
        let (size, window) = (test.size, test.window());
        let stride = if test.verify { size } else { 0 };
        let len = (stride * (window - 1) + size).max(STAMP);
        let mut pages = || Pages::new(len, test.alloc.then(|| allocate(len)).transpose()?);
        let mut mask = [0; STAMP];
        mask[..size.min(STAMP)].fill(0xff);
        Ok(Self {
            test,
            leads,
            window,
            stride,
            tail: if size < 2 * STAMP { 0 } else { size - STAMP },
            mask: u64::from_le_bytes(mask),
            round: 0,
            outgoing: pages()?,
            incoming: pages()?,
        })
    }

    #[inline(always)]
    fn slot(&self, pages: &Pages, index: usize) -> RawBytes {
        RawBytes::new(
            pages.start.wrapping_add(index * self.stride),
            self.test.size,
        )
    }

    #[inline(always)]
    fn stamps(&self, pages: &Pages) -> [*mut [u8; STAMP]; 2] {
        [
            pages.start.cast(),
            pages.start.wrapping_add(self.tail).cast(),
        ]
    }

    /// Starts a round.
    #[inline(always)]
    fn mark(&mut self) {
        self.round += 1;
        for stamp in self.stamps(&self.outgoing) {
            // SAFETY: it is inside the pages, and no operation is in flight.
            unsafe { stamp.write(self.round.to_le_bytes()) };
        }
        if self.test.verify {
            self.fill();
        }
    }

    #[inline(always)]
    fn check(&self) -> Result<(), Error> {
        if self.test.verify {
            return self.compare();
        }
        // SAFETY: they are inside the pages, and the receives have been collected.
        let read = |stamp: *mut [u8; STAMP]| u64::from_le_bytes(unsafe { stamp.read() });
        let [head, tail] = self.stamps(&self.incoming);
        match ((read(head) ^ self.round) | (read(tail) ^ self.round)) & self.mask {
            0 => Ok(()),
            _ => Err(self.corrupt("it does not begin and end with the round's number")),
        }
    }

    fn seed(&self, index: usize) -> u64 {
        self.round * WINDOW as u64 + index as u64
    }

    #[cold]
    fn fill(&mut self) {
        let sends_all = self.leads || self.test.traffic == Traffic::PingPong;
        for index in (0..self.window).filter(|_| sends_all) {
            let RawBytes { start, len } = self.slot(&self.outgoing, index);
            // SAFETY: as in `mark`.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, len) };
            pattern::fill(bytes, self.seed(index));
        }
    }

    #[cold]
    fn compare(&self) -> Result<(), Error> {
        (0..self.window).try_for_each(|index| {
            let RawBytes { start, len } = self.slot(&self.incoming, index);
            // SAFETY: as in `check`.
            let bytes = unsafe { std::slice::from_raw_parts(start, len) };
            pattern::compare(bytes, self.seed(index)).map_err(|how| self.corrupt(&how))
        })
    }

    #[cold]
    fn corrupt(&self, how: &str) -> Error {
        let (size, round) = (self.test.size, self.round);
        Error::Corrupt(format!(
            "a message of {size} bytes is wrong in round {round}: {how}"
        ))
    }
}

struct Wire<T: Transport> {
    endpoint: Endpoint<T>,
    peer: Peer,
}

impl<T: Transport> Wire<T> {
    #[inline(always)]
    fn send(&mut self, bytes: RawBytes) -> Option<Ticket> {
        // SAFETY: see the module's comment.
        unsafe { self.endpoint.post_send_raw(self.peer, TAG, &[bytes]) }
    }

    #[inline(always)]
    fn receive(&mut self, into: RawBytes) -> Ticket {
        // SAFETY: see the module's comment.
        unsafe { self.endpoint.post_recv_raw(TAG, &[into]) }
    }

    #[inline(always)]
    fn wait(&mut self, ticket: Ticket, len: usize) -> Result<(), Error> {
        match self.endpoint.finish(ticket)?.len {
            found if found == len => Ok(()),
            found => Err(wrong_length(found, len)),
        }
    }

    #[inline(always)]
    fn send_and_wait(&mut self, bytes: RawBytes) -> Result<(), Error> {
        match self.send(bytes) {
            Some(ticket) => self.wait(ticket, bytes.len),
            None => Ok(()),
        }
    }

    fn ping_pong<const LEADS: bool>(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let (outgoing, incoming) = (load.slot(&load.outgoing, 0), load.slot(&load.incoming, 0));
        for _ in 0..rounds {
            load.mark();
            let receive = self.receive(incoming);
            if LEADS {
                self.send_and_wait(outgoing)?;
            }
            self.wait(receive, incoming.len)?;
            if !LEADS {
                self.send_and_wait(outgoing)?;
            }
            load.check()?;
        }
        Ok(())
    }

    fn send_windows(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let (mut pending, peer) = (Vec::with_capacity(WINDOW), self.peer);
        for _ in 0..rounds {
            load.mark();
            let reply = self.receive(RawBytes::new(load.incoming.start, STAMP));
            let mut send_all = |endpoint: &mut Endpoint<T>| {
                for index in 0..load.window {
                    let bytes = load.slot(&load.outgoing, index);
                    // SAFETY: see the module's comment.
                    if let Some(ticket) = unsafe { endpoint.post_send_raw(peer, TAG, &[bytes]) } {
                        pending.push(ticket);
                    }
                }
            };
            match load.test.batch {
                true => self.endpoint.batch(send_all),
                false => send_all(&mut self.endpoint),
            }
            for ticket in pending.drain(..) {
                self.wait(ticket, load.test.size)?;
            }
            self.wait(reply, STAMP)?;
        }
        Ok(())
    }

    fn receive_windows(&mut self, load: &mut Load, rounds: u64) -> Result<(), Error> {
        let mut pending = Vec::with_capacity(WINDOW);
        for _ in 0..rounds {
            load.mark();
            let slots = (0..load.window).map(|index| load.slot(&load.incoming, index));
            pending.extend(slots.map(|slot| self.receive(slot)));
            for ticket in pending.drain(..) {
                self.wait(ticket, load.test.size)?;
            }
            load.check()?;
            self.send_and_wait(RawBytes::new(load.outgoing.start, STAMP))?;
        }
        Ok(())
    }
}

#[cold]
fn wrong_length(found: usize, len: usize) -> Error {
    Error::Corrupt(format!("a message of {len} bytes arrived with {found}"))
}

pub(super) struct Runner<T: Transport> {
    /// First, so that it is dropped before the memory.
    wire: Option<Wire<T>>,
    load: Option<Load>,
}

impl<T: Transport> Runner<T> {
    pub fn new(endpoint: Endpoint<T>, peer: Peer) -> Self {
        let (wire, load) = (Some(Wire { endpoint, peer }), None);
        Self { wire, load }
    }

    /// Runs a step, and keeps the endpoint only if it succeeds.
    fn step<R>(
        &mut self,
        step: impl FnOnce(&mut Wire<T>, &mut Option<Load>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let result = step(self.wire.as_mut().ok_or(CLOSED)?, &mut self.load);
        if result.is_err()
            && let Some(mut wire) = self.wire.take()
        {
            wire.endpoint.set_timeout(Some(LINGER));
        }
        result
    }
}

impl<T: Transport> Rounds for Runner<T> {
    fn prepare(&mut self, test: &Test, leads: bool) -> Result<(), Error> {
        self.step(|wire, load| {
            *load = None;
            *load = Some(Load::new(*test, leads, &mut |len| {
                wire.endpoint.alloc(len)
            })?);
            Ok(())
        })
    }

    fn order(&mut self, rounds: u64) -> Result<(), Error> {
        let label = Label::tag(ORDER).with_data(rounds);
        self.step(|wire, _| Ok(wire.endpoint.send(wire.peer, label, &[])?))
    }

    fn await_order(&mut self) -> Result<u64, Error> {
        self.step(|wire, _| {
            let filter = Filter::tag(ORDER).from_peer(wire.peer);
            let order = wire.endpoint.recv(filter, &mut [])?.data;
            order.ok_or_else(|| Error::Corrupt("a message lost its immediate data".into()))
        })
    }

    fn run(&mut self, rounds: u64) -> Result<(), Error> {
        self.step(|wire, load| {
            let load = load.as_mut().ok_or(CLOSED)?;
            match (load.test.traffic, load.leads) {
                (Traffic::PingPong, true) => wire.ping_pong::<true>(load, rounds),
                (Traffic::PingPong, false) => wire.ping_pong::<false>(load, rounds),
                (Traffic::Stream, true) => wire.send_windows(load, rounds),
                (Traffic::Stream, false) => wire.receive_windows(load, rounds),
            }
        })
    }
}
