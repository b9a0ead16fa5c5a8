//! GPUs, and allocating on them.

use crate::abi::Api;
use crate::buffer::DeviceBuffer;
use crate::driver::{Context, Driver, Result, handle};
use crate::stream::Stream;

/// A GPU, through its primary context: the one that CUDA's runtime, and so every framework, uses.
#[derive(Clone, Copy, Debug)]
pub struct Device(Context);

/// Memory from `cuMemAlloc`.
struct Allocated(Context, u64);

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the last handle to it is gone.
        self.0.run(|api| unsafe { (api.MemFree_v2)(self.1) });
    }
}

impl Device {
    /// How many GPUs this process sees.
    ///
    /// # Errors
    ///
    /// If there is no driver, or it finds none.
    pub fn count() -> Result<usize> {
        Ok(Driver::get()?.devices())
    }

    /// The GPU with this number.
    ///
    /// # Errors
    ///
    /// If there is no driver, or no such GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        Driver::get()?.primary(ordinal).map(Self)
    }

    /// Zeroed memory, which is freed with its last handle.
    ///
    /// # Errors
    ///
    /// If there is not that much.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuffer> {
        let (context, mut address, size) = (self.0, 0, len.max(1));
        let (doing, stream) = (
            format!("allocating {len} bytes on {context:?}"),
            handle(Stream::PER_THREAD.0),
        );
        // SAFETY: the memory is new, and lives as long as its owner. The context is never released.
        unsafe {
            context.call(&doing, |api: &Api| (api.MemAlloc_v2)(&mut address, size))?;
            let owner = Allocated(context, address);
            context.call(&doing, |api: &Api| {
                (api.MemsetD8Async)(address, 0, size, stream)
            })?;
            context.call(&doing, |api: &Api| (api.StreamSynchronize)(stream))?;
            DeviceBuffer::from_raw(address, len, owner)
        }
    }
}
