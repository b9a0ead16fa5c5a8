//! The program's streams, and events.

use std::ptr::null_mut;

use crate::abi::*;
use crate::driver::{Context, Result, handle};

/// One of the program's CUDA streams, for [`DeviceBuffer::after`](crate::DeviceBuffer::after).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub(crate) usize);

impl Stream {
    /// The legacy default stream, which PyTorch uses unless told otherwise.
    pub const DEFAULT: Self = Self(1);
    /// The calling thread's default stream.
    pub const PER_THREAD: Self = Self(2);

    /// A `CUstream` or `cudaStream_t`. 0 and 1 both mean [`Stream::DEFAULT`].
    ///
    /// # Safety
    ///
    /// The stream must exist whenever the result is used.
    pub unsafe fn from_raw(stream: usize) -> Self {
        Self(stream.max(Self::DEFAULT.0))
    }

    /// An event that fires after all that is queued now, unless nothing is. A default stream is
    /// that of `context`.
    pub(crate) fn end(self, context: Context) -> Result<Option<Event>> {
        let (stream, mut own, doing) = (handle(self.0), null_mut(), "following a stream");
        // SAFETY: the stream exists, and the call writes one handle.
        context.call(doing, |api| unsafe { (api.StreamGetCtx)(stream, &mut own) })?;
        let context = Context::new(context.driver, own, context.ordinal);
        // SAFETY: the stream exists.
        let state = context.run(|api| unsafe { (api.StreamQuery)(stream) });
        if context.driver.is_ready(doing, state)? {
            return Ok(None);
        }
        let event = Event::new(context)?;
        event.record(self).map(|()| Some(event))
    }
}

/// A place in a stream.
#[derive(Debug)]
pub(crate) struct Event {
    context: Context,
    raw: usize,
}

impl Event {
    pub fn new(context: Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        let create = |api: &Api| unsafe { (api.EventCreate)(&mut raw, CU_EVENT_DISABLE_TIMING) };
        context.call("making an event", create)?;
        let raw = raw.expose_provenance();
        Ok(Self { context, raw })
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both exist.
        let record = |api: &Api| unsafe { (api.EventRecord)(handle(self.raw), handle(stream.0)) };
        self.context.call("recording an event", record)
    }

    pub fn has_fired(&self) -> Result<bool> {
        // SAFETY: it exists.
        let query = |api: &Api| unsafe { (api.EventQuery)(handle(self.raw)) };
        let state = self.context.run(query);
        self.context.driver.is_ready("waiting for the GPU", state)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours, and may go before it has fired.
        let destroy = |api: &Api| unsafe { (api.EventDestroy_v2)(handle(self.raw)) };
        self.context.run(destroy);
    }
}
