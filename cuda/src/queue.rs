//! Copies on a stream of our own, which never waits for the program's kernels.

use std::collections::VecDeque;
use std::ptr::null_mut;

use crate::abi::*;
use crate::driver::{Context, Result, handle};
use crate::stream::{Event, Stream};

/// The most copies that go to the driver in one call.
const BATCH: usize = 4096;

/// Bytes to move between two addresses, each on the host or on a device.
#[derive(Clone, Copy, Debug)]
pub struct Copy {
    /// Where they go.
    pub to: u64,
    /// Where they come from.
    pub from: u64,
    /// How many there are.
    pub len: usize,
}

/// A place in a queue. Later ones are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// Copies that happen in order. Dropping it waits for them.
#[derive(Debug)]
pub struct Queue {
    context: Context,
    stream: Stream,
    started: Mark,
    reached: Mark,
    /// Events that have yet to be seen, with what each proves.
    events: VecDeque<(Mark, Event)>,
    spare: Vec<Event>,
    /// The destinations, sources and lengths of the next batch.
    batch: (Vec<u64>, Vec<u64>, Vec<usize>),
}

impl Queue {
    /// An empty queue.
    ///
    /// # Errors
    ///
    /// If the GPU has failed, as for every other call here.
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        let create = |api: &Api| unsafe { (api.StreamCreate)(&mut raw, CU_STREAM_NON_BLOCKING) };
        context.call("making a stream", create)?;
        Ok(Self {
            context,
            stream: Stream(raw.expose_provenance()),
            started: Mark::default(),
            reached: Mark::default(),
            events: VecDeque::new(),
            spare: Vec::new(),
            batch: Default::default(),
        })
    }

    /// The context whose memory it copies.
    pub fn context(&self) -> Context {
        self.context
    }

    /// Starts copies, in any order among themselves. If that fails, none is left running.
    ///
    /// # Safety
    ///
    /// Their memory must stay valid until the mark has been reached, or a call has failed.
    pub unsafe fn start(&mut self, copies: impl IntoIterator<Item = Copy>) -> Result<Mark> {
        self.started.0 += 1;
        // If the last call's iterator panicked, its copies are still here, and their memory is gone.
        self.clear_batch();
        let outcome = copies.into_iter().try_for_each(|copy| {
            // SAFETY: passed on from the caller.
            unsafe { self.add(copy) }
        });
        // SAFETY: as above.
        let outcome = outcome.and_then(|()| unsafe { self.submit() });
        outcome
            .map(|()| self.started)
            .inspect_err(|_| _ = self.finish())
    }

    unsafe fn add(&mut self, copy: Copy) -> Result<()> {
        let (to, from, lens) = &mut self.batch;
        if let (Some(to), Some(from), Some(len)) = (to.last(), from.last(), lens.last_mut())
            && (to + *len as u64, from + *len as u64) == (copy.to, copy.from)
        {
            *len += copy.len;
        } else if copy.len > 0 {
            to.push(copy.to);
            from.push(copy.from);
            lens.push(copy.len);
        }
        match lens.len() {
            // SAFETY: passed on from the caller.
            BATCH => unsafe { self.submit() },
            _ => Ok(()),
        }
    }

    unsafe fn submit(&mut self) -> Result<()> {
        let ((to, from, lens), stream) = (&mut self.batch, handle(self.stream.0));
        let recent = self.context.driver.recent.filter(|_| lens.len() > 1);
        let mut how = CUmemcpyAttributes_st {
            order: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            flags: CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE,
            ..Default::default()
        };
        // SAFETY: the three lists are as long as each other, and the caller vouches for the memory.
        let outcome = self.context.call("copying GPU memory", |api| unsafe {
            if let Some(recent) = recent {
                let (count, lens) = (lens.len(), lens.as_mut_ptr());
                let (to, from) = (to.as_mut_ptr(), from.as_mut_ptr());
                return (recent.MemcpyBatchAsync_v2)(
                    to, from, lens, count, &mut how, &mut 0, 1, stream,
                );
            }
            let mut codes =
                (0..lens.len()).map(|at| (api.MemcpyAsync)(to[at], from[at], lens[at], stream));
            codes
                .find(|code| *code != CUDA_SUCCESS)
                .unwrap_or(CUDA_SUCCESS)
        });
        self.clear_batch();
        outcome
    }

    fn clear_batch(&mut self) {
        let (to, from, lens) = &mut self.batch;
        to.clear();
        from.clear();
        lens.clear();
    }

    /// Makes sure that the copies so far can be seen to end, whatever is started after them.
    pub fn fence(&mut self) -> Result<()> {
        if self.events.back().map_or(self.reached, |(mark, _)| *mark) < self.started {
            let event = self
                .spare
                .pop()
                .map_or_else(|| Event::new(self.context), Ok)?;
            event.record(self.stream)?;
            self.events.push_back((self.started, event));
        }
        Ok(())
    }

    /// Whether the copies up to a mark are done. If that fails, none is left running.
    pub fn has_reached(&mut self, mark: Mark) -> Result<bool> {
        let mut look = || {
            self.fence()?;
            while self.reached < mark
                && let Some((_, event)) = self.events.front()
                && event.has_fired()?
                && let Some((reached, event)) = self.events.pop_front()
            {
                self.reached = reached;
                self.spare.push(event);
            }
            Ok(self.reached >= mark)
        };
        look().inspect_err(|_| _ = self.finish())
    }

    /// Waits until it has reached a mark.
    pub fn wait(&mut self, mark: Mark) -> Result<()> {
        if self.reached < mark && mark == self.started {
            return self.finish();
        }
        while !self.has_reached(mark)? {
            std::hint::spin_loop();
        }
        Ok(())
    }

    /// Waits for all its copies.
    pub fn finish(&mut self) -> Result<()> {
        if self.reached < self.started {
            // SAFETY: the stream is ours.
            let wait = |api: &Api| unsafe { (api.StreamSynchronize)(handle(self.stream.0)) };
            self.context.call("copying GPU memory", wait)?;
            self.reached = self.started;
            self.spare
                .extend(self.events.drain(..).map(|(_, event)| event));
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.finish();
        // SAFETY: the stream is ours.
        let destroy = |api: &Api| unsafe { (api.StreamDestroy_v2)(handle(self.stream.0)) };
        self.context.run(destroy);
    }
}
