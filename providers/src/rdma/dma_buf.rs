//! Registering a GPU's memory, which needs rdma-core 34.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::LazyLock;

use super::Nic;
use super::abi::{dma_buf, ibv_mr};
use super::library::load_verbs;

static LOADED: LazyLock<Option<dma_buf::Api>> =
    LazyLock::new(|| load_verbs().and_then(dma_buf::Api::find_in).ok());

impl Nic {
    /// Whether it may be offered dma-bufs. Only trying one tells whether its driver takes it.
    pub fn takes_dma_bufs(&self) -> bool {
        LOADED.is_some()
    }

    /// Registers `len` bytes at `offset` in a dma-buf.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated while the device can use the region.
    pub(super) unsafe fn register_dma_buf(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        known_as: u64,
        access: c_int,
    ) -> io::Result<NonNull<ibv_mr>> {
        let (api, fd) = (LOADED.ok_or(io::ErrorKind::Unsupported)?, file.as_raw_fd());
        // SAFETY: the caller vouches for the memory.
        let raw =
            unsafe { (api.ibv_reg_dmabuf_mr)(self.domain(), offset, len, known_as, fd, access) };
        NonNull::new(raw).ok_or_else(io::Error::last_os_error)
    }
}
