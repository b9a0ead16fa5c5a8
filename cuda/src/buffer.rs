//! Slices of GPU memory.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use tautline_transport::memory::Entry;

use crate::abi::Api;
use crate::allocation::Allocation;
use crate::dma_buf;
use crate::driver::{Context, Driver, Result, handle};
use crate::stream::{Event, Stream};

/// A region's bytes, and what keeps them valid.
#[derive(Debug)]
struct Lease {
    address: u64,
    /// `None` if there are no bytes.
    allocation: Option<Allocation>,
    /// It goes before the owner, so that no link takes the addresses for this memory once it is freed.
    listing: OnceLock<std::result::Result<Arc<Entry>, &'static str>>,
    /// The lock is never taken. It lets threads share an owner that is only `Send`.
    _owner: Mutex<Box<dyn Any + Send>>,
}

/// A region, and the work that operations on it wait for.
#[derive(Debug)]
struct Hold {
    lease: Arc<Lease>,
    after: Vec<Arc<Event>>,
}

/// A slice of a region of GPU memory. Clones share the bytes, and every endpoint of the process can
/// use them.
///
/// Each posted operation takes one. When the operation has completed, its copies have too, so a kernel
/// on any stream may use the bytes. Kernels that were launched before it are waited for only if the
/// buffer came from [`DeviceBuffer::after`].
#[derive(Clone, Debug)]
pub struct DeviceBuffer {
    hold: Arc<Hold>,
    range: Range<usize>,
}

impl DeviceBuffer {
    /// Wraps memory that the program or a framework has allocated, and keeps `owner` until the last
    /// handle, operation and window has let go. `owner` may be dropped on any thread.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated while `owner` lives, and its context while an endpoint that has
    /// used it does.
    ///
    /// # Errors
    ///
    /// If there is no driver, or the bytes are not all in the memory of one GPU.
    pub unsafe fn from_raw(address: u64, len: usize, owner: impl Any + Send) -> Result<Self> {
        Driver::get()?;
        let allocation = (len > 0).then(|| Allocation::around(address, len));
        let lease = Arc::new(Lease {
            address,
            allocation: allocation.transpose()?,
            listing: OnceLock::new(),
            _owner: Mutex::new(Box::new(owner)),
        });
        let after = Vec::new();
        Ok(Self {
            hold: Arc::new(Hold { lease, after }),
            range: 0..len,
        })
    }

    /// A handle whose operations start only when all that is queued on `stream` now has finished.
    /// Nothing waits here. A send keeps its place in line, and a receive matches in its turn.
    ///
    /// # Errors
    ///
    /// If the stream's work has failed, or it is being captured into a graph.
    pub fn after(&self, stream: Stream) -> Result<Self> {
        let event = self.context().map(|context| stream.end(context));
        let Some(event) = event.transpose()?.flatten() else {
            return Ok(self.clone());
        };
        let pending = |event: &&Arc<Event>| event.has_fired() != Ok(true);
        let earlier = self.hold.after.iter().filter(pending).cloned();
        Ok(Self {
            hold: Arc::new(Hold {
                lease: Arc::clone(&self.hold.lease),
                after: earlier.chain([Arc::new(event)]).collect(),
            }),
            range: self.range.clone(),
        })
    }

    /// Whether the work that [`DeviceBuffer::after`] named has finished.
    ///
    /// # Errors
    ///
    /// If it has failed.
    pub fn is_ready(&self) -> Result<bool> {
        let mut events = self.hold.after.iter();
        events.try_fold(true, |all, event| Ok(all && event.has_fired()?))
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.hold.lease.address + self.range.start as u64
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A handle to some of the bytes.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[track_caller]
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        self.check_bounds(range.start, range.len());
        let start = self.range.start + range.start;
        Self {
            hold: Arc::clone(&self.hold),
            range: start..start + range.len(),
        }
    }

    #[track_caller]
    fn check_bounds(&self, offset: usize, len: usize) {
        assert!(
            offset.checked_add(len).is_some_and(|end| end <= self.len()),
            "{len} bytes at {offset} are not inside a buffer of {}",
            self.len()
        );
    }

    /// Fills `into` from `offset`, after the work on the default streams, and waits for that.
    ///
    /// # Errors
    ///
    /// If the GPU has failed.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.check_bounds(offset, into.len());
        let host = into.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: both are in bounds, and the slice is ours to write.
        unsafe { self.copy(host, self.address() + offset as u64, into.len()) }
    }

    /// Copies `bytes` to `offset`, as [`DeviceBuffer::read`] does the other way.
    ///
    /// # Errors
    ///
    /// If the GPU has failed.
    ///
    /// # Panics
    ///
    /// If the range is not inside the buffer.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_bounds(offset, bytes.len());
        let host = bytes.as_ptr().expose_provenance() as u64;
        // SAFETY: both are in bounds.
        unsafe { self.copy(self.address() + offset as u64, host, bytes.len()) }
    }

    /// A copy of all the bytes.
    ///
    /// # Errors
    ///
    /// If the GPU has failed.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.read(0, &mut bytes).map(|()| bytes)
    }

    /// # Safety
    ///
    /// Both addresses must be valid for `len` bytes until this returns.
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        let Some(context) = self.context().filter(|_| len > 0) else {
            return Ok(());
        };
        while !self.is_ready()? {
            std::thread::yield_now();
        }
        let (stream, doing) = (handle(Stream::PER_THREAD.0), "copying GPU memory");
        // SAFETY: the caller vouches for the bytes, and the second call waits for the first.
        unsafe {
            context.call(doing, |api: &Api| (api.MemcpyAsync)(to, from, len, stream))?;
            context.call(doing, |api: &Api| (api.StreamSynchronize)(stream))
        }
    }

    /// The context that the bytes belong to, unless the region has none.
    #[doc(hidden)]
    pub fn context(&self) -> Option<Context> {
        self.allocation().map(|allocation| allocation.context)
    }

    /// Makes it a region that links can register, or says why none could.
    #[doc(hidden)]
    pub fn list_for_links(&self) -> std::result::Result<(), &'static str> {
        let all = self.allocation().ok_or("it has no bytes")?;
        let listing = self.hold.lease.listing.get_or_init(|| dma_buf::list(all));
        listing.as_ref().map(drop).map_err(|why| *why)
    }

    /// Why the last NIC that tried could not register it.
    #[doc(hidden)]
    pub fn nic_refusal(&self) -> Option<String> {
        self.hold.lease.listing.get()?.as_ref().ok()?.refusal()
    }

    pub(crate) fn allocation(&self) -> Option<&Allocation> {
        self.hold.lease.allocation.as_ref()
    }

    /// The address of `len` bytes at `offset`, if they are inside the buffer.
    #[doc(hidden)]
    pub fn address_of(&self, offset: u64, len: usize) -> Option<u64> {
        let end = offset.checked_add(len as u64)?;
        (end <= self.len() as u64).then(|| self.address() + offset)
    }
}
