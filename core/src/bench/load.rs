//! A test's buffers, and what they should hold.

use std::time::Instant;

use super::test::{Error, Test, Traffic, WINDOW};
use crate::{RawBytes, SharedBuffer, pattern};

pub(super) const STAMP: usize = 8;
const PAGE: usize = 4096;
const LINE: usize = 64;
/// Steps through a window that reach each of its places, whatever its length.
const PRIMES: [usize; 4] = [71, 83, 101, 109];

/// Page-aligned memory that has been touched.
pub(super) struct Pages {
    pub start: *mut u8,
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

pub(super) struct Load {
    pub test: Test,
    pub leads: bool,
    pub window: usize,
    /// The distance between the buffers of a window's messages: 0, unless each is verified.
    pub stride: usize,
    /// Where the second stamp lies, and how much of a stamp a message has room for.
    tail: usize,
    mask: u64,
    pub round: u64,
    /// When a feed's next round is to start.
    pub due: Option<Instant>,
    pub outgoing: Pages,
    pub incoming: Pages,
}

impl Load {
    pub fn new(
        test: Test,
        leads: bool,
        allocate: &mut dyn FnMut(usize) -> crate::Result<SharedBuffer>,
    ) -> crate::Result<Self> {
        let (size, window) = (test.size, test.window());
        let stride = if test.touches_all() {
            size.next_multiple_of(LINE)
        } else {
            0
        };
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
            due: None,
            outgoing: pages()?,
            incoming: pages()?,
        })
    }

    #[inline(always)]
    pub fn slot(&self, pages: &Pages, index: usize) -> RawBytes {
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
    pub fn mark(&mut self) {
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
    pub fn check(&self) -> Result<(), Error> {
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

    /// What a get reads is written only once.
    fn seed(&self, index: usize) -> u64 {
        let round = if self.test.traffic == Traffic::Get {
            0
        } else {
            self.round
        };
        round * WINDOW as u64 + index as u64
    }

    /// A number that differs by round and index, and that both sides agree on.
    #[inline]
    pub fn draw(&self, index: usize) -> u64 {
        self.seed(index).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
    }

    /// The message of a window whose receive or put has this turn.
    #[inline]
    pub fn in_turn(&self, turn: usize) -> usize {
        match self.test.traffic {
            Traffic::Shuffled | Traffic::Put => {
                turn * PRIMES[self.round as usize % PRIMES.len()] % self.window
            }
            _ => turn,
        }
    }

    #[inline]
    fn message(&self, pages: &Pages, index: usize) -> RawBytes {
        let mut bytes = self.slot(pages, index);
        if self.test.traffic == Traffic::Mixed && bytes.len > 0 {
            let draw = self.draw(index) as usize;
            bytes.len = 1 + (draw >> 4) % (bytes.len >> (draw % 12)).max(1);
        }
        bytes
    }

    #[inline]
    pub fn incoming(&self, index: usize) -> RawBytes {
        self.message(&self.incoming, index)
    }

    pub fn clear_incoming(&mut self) {
        for stamp in self.stamps(&self.incoming) {
            // SAFETY: as in `mark`.
            unsafe { stamp.write([0; STAMP]) };
        }
    }

    /// Fills a message that no operation has.
    #[inline]
    pub fn write(&mut self, index: usize) -> RawBytes {
        let bytes = self.message(&self.outgoing, index);
        // SAFETY: it is inside the pages, and the round has collected its last use.
        pattern::fill(
            unsafe { std::slice::from_raw_parts_mut(bytes.start, bytes.len) },
            self.seed(index),
        );
        bytes
    }

    /// Checks every byte of a message that has come.
    #[inline]
    pub fn read(&self, index: usize) -> Result<(), Error> {
        let RawBytes { start, len } = self.incoming(index);
        // SAFETY: as in `check`.
        let bytes = unsafe { std::slice::from_raw_parts(start, len) };
        pattern::compare(bytes, self.seed(index)).map_err(|how| self.corrupt(&how))
    }

    /// The memory for the leader's one-sided operations.
    pub fn as_window(&mut self) -> RawBytes {
        self.clear_incoming();
        match self.test.traffic {
            Traffic::Get => self.write(0),
            _ => RawBytes::new(
                self.incoming.start,
                (self.stride * (self.window - 1) + self.test.size).max(STAMP),
            ),
        }
    }

    #[cold]
    fn fill(&mut self) {
        let sends_all = self.leads || self.test.traffic == Traffic::PingPong;
        (0..self.window)
            .filter(|_| sends_all)
            .for_each(|index| _ = self.write(index));
    }

    #[cold]
    fn compare(&self) -> Result<(), Error> {
        (0..self.window).try_for_each(|index| self.read(index))
    }

    #[cold]
    fn corrupt(&self, how: &str) -> Error {
        let (size, round) = (self.test.size, self.round);
        Error::Corrupt(format!(
            "a message of {size} bytes is wrong in round {round}: {how}"
        ))
    }
}
