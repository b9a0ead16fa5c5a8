//! Moving a stream of bytes through pinned host memory, a chunk at a time, so that the GPU copies one
//! chunk while the link is busy with another.
//!
//! A *position* counts through the stream. The caller's `locate` gives the offset in the buffer of a
//! position, and how many bytes follow it there.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use tautline_hw::shared::{DestBuf, SourceBuf};

use crate::abi::*;
use crate::buffer::DeviceBuffer;
use crate::driver::{Context, Error, Result, handle, lock};
use crate::queue::{Copy, Mark, Queue};

const CHUNK: usize = 256 << 10;
const CHUNKS: usize = 4;

/// Pinned chunks, and the queue that copies them.
#[derive(Debug)]
struct Lane {
    queue: Queue,
    start: usize,
}

impl Lane {
    fn new(context: Context) -> Result<Self> {
        let (queue, mut start) = (Queue::new(context)?, null_mut());
        // SAFETY: it writes one pointer.
        context.call("pinning host memory for the GPU", |api| unsafe {
            (api.MemHostAlloc)(&mut start, CHUNKS * CHUNK, CU_MEMHOSTALLOC_PORTABLE)
        })?;
        let start = start.expose_provenance();
        Ok(Self { queue, start })
    }

    /// Chunks are used in a circle.
    fn chunk(&self, number: usize) -> DestBuf<'_> {
        // SAFETY: the lane owns the bytes, and makes no reference to them.
        unsafe { DestBuf::from_raw(handle(self.start + number % CHUNKS * CHUNK).cast(), CHUNK) }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _ = self.queue.finish();
        // SAFETY: the memory is ours, and no copy is left.
        let free = |api: &Api| unsafe { (api.MemFreeHost)(handle(self.start)) };
        self.queue.context().run(free);
    }
}

/// An endpoint's idle lanes. They are kept, since pinning takes a millisecond and freeing waits for
/// every kernel.
#[derive(Clone, Debug, Default)]
pub struct Lanes(Arc<Mutex<Vec<Lane>>>);

/// A lane at work on one buffer.
#[derive(Debug)]
struct Loan {
    lane: Option<Lane>,
    home: Lanes,
    buffer: DeviceBuffer,
}

impl Loan {
    fn new(home: &Lanes, buffer: &DeviceBuffer) -> Result<Self> {
        let context = buffer.context().ok_or_else(outside)?;
        let mut idle = lock(&home.0);
        let found = idle
            .iter()
            .rposition(|lane| lane.queue.context() == context);
        let lane = found.map_or_else(|| Lane::new(context), |at| Ok(idle.swap_remove(at)))?;
        Ok(Self {
            lane: Some(lane),
            home: home.clone(),
            buffer: buffer.clone(),
        })
    }

    fn lane(&mut self) -> &mut Lane {
        self.lane.as_mut().expect("only a drop takes it")
    }

    /// Starts to copy some positions to or from a chunk, which must have room for them.
    fn copy(
        &mut self,
        (chunk, mut positions): (usize, Range<usize>),
        locate: &impl Fn(usize) -> (u64, usize),
        is_to_device: bool,
    ) -> Result<Mark> {
        let lane = self.lane.as_mut().expect("only a drop takes it");
        assert!(positions.len() <= CHUNK);
        let mut host = lane.chunk(chunk).as_ptr().addr() as u64;
        let copies = std::iter::from_fn(|| {
            let (offset, room) = (!positions.is_empty()).then(|| locate(positions.start))?;
            let len = Some(room.min(positions.len())).filter(|len| *len > 0)?;
            let device = self.buffer.address_of(offset, len)?;
            let (to, from) = if is_to_device {
                (device, host)
            } else {
                (host, device)
            };
            positions.start += len;
            host += len as u64;
            Some(Copy { to, from, len })
        });
        // SAFETY: each lies inside the chunk and the buffer, which both outlast the lane's work.
        let mark = unsafe { lane.queue.start(copies) }?;
        positions.is_empty().then_some(mark).ok_or_else(outside)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(mut lane) = self.lane.take()
            && lane.queue.finish().is_ok()
        {
            lock(&self.home.0).push(lane);
        }
    }
}

fn outside() -> Error {
    Error::new("a piece lies outside the GPU buffer")
}

/// Reads a buffer, ahead of what is asked for.
#[derive(Debug)]
pub struct Reader {
    loan: Loan,
    /// The positions of each chunk that is full or filling, and the number of the first.
    ahead: VecDeque<(Range<usize>, Mark)>,
    first: usize,
}

impl Reader {
    /// # Errors
    ///
    /// If pinned memory has run out or the GPU has failed, as for every other call here.
    pub fn new(lanes: &Lanes, buffer: &DeviceBuffer) -> Result<Self> {
        Ok(Self {
            loan: Loan::new(lanes, buffer)?,
            ahead: VecDeque::new(),
            first: 0,
        })
    }

    /// The first bytes of `rest`, which is all that remains to be read: a chunk's worth at most. It
    /// waits for those, and frees the chunks before them.
    pub fn read(
        &mut self,
        rest: Range<usize>,
        locate: impl Fn(usize) -> (u64, usize),
    ) -> Result<SourceBuf<'_>> {
        let is_past = |(positions, _): &mut (Range<usize>, Mark)| !positions.contains(&rest.start);
        while self.ahead.pop_front_if(is_past).is_some() {
            self.first += 1;
        }
        let mut next = self.ahead.back().map_or(rest.start, |(last, _)| last.end);
        while self.ahead.len() < CHUNKS && next < rest.end {
            self.loan.lane().queue.fence()?;
            let (chunk, positions) = (
                self.first + self.ahead.len(),
                next..rest.end.min(next + CHUNK),
            );
            let mark = self.loan.copy((chunk, positions.clone()), &locate, false)?;
            next = positions.end;
            self.ahead.push_back((positions, mark));
        }
        let Some((positions, mark)) = self.ahead.front() else {
            return Ok(SourceBuf::EMPTY);
        };
        let lane = self.loan.lane();
        lane.queue.wait(*mark)?;
        let bytes = lane.chunk(self.first).as_source().take(positions.len());
        Ok(bytes.skip(rest.start - positions.start).take(rest.len()))
    }
}

/// Writes a buffer, behind what it is given.
#[derive(Debug)]
pub struct Writer {
    loan: Loan,
    /// The positions in the chunk that is being filled, and its number.
    filled: Range<usize>,
    chunk: usize,
    /// When each chunk is free again.
    marks: [Mark; CHUNKS],
}

impl Writer {
    /// One whose first byte has this position.
    ///
    /// # Errors
    ///
    /// If pinned memory has run out or the GPU has failed, as for every other call here.
    pub fn new(lanes: &Lanes, buffer: &DeviceBuffer, position: usize) -> Result<Self> {
        Ok(Self {
            loan: Loan::new(lanes, buffer)?,
            filled: position..position,
            chunk: 0,
            marks: Default::default(),
        })
    }

    /// The position of the next byte.
    pub fn position(&self) -> usize {
        self.filled.end
    }

    /// Where the next bytes go. There is room for at least one.
    pub fn room(&mut self) -> Result<DestBuf<'_>> {
        let lane = self.loan.lane();
        if self.filled.is_empty() {
            lane.queue.wait(self.marks[self.chunk % CHUNKS])?;
        }
        Ok(lane.chunk(self.chunk).skip(self.filled.len()))
    }

    /// Takes `len` bytes from the start of the last [`Writer::room`]. With the last of the stream, it
    /// waits until all are on the device.
    pub fn wrote(
        &mut self,
        len: usize,
        is_last: bool,
        locate: impl Fn(usize) -> (u64, usize),
    ) -> Result<()> {
        self.filled.end = self
            .filled
            .end
            .saturating_add(len.min(CHUNK - self.filled.len()));
        if self.filled.len() < CHUNK && !is_last {
            return Ok(());
        }
        let positions = self.filled.clone();
        self.marks[self.chunk % CHUNKS] = self.loan.copy((self.chunk, positions), &locate, true)?;
        (self.filled.start, self.chunk) = (self.filled.end, self.chunk + 1);
        let queue = &mut self.loan.lane().queue;
        if is_last {
            queue.finish()
        } else {
            queue.fence()
        }
    }
}
