//! Making GPU memory a region that a NIC can register.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::param::page_size;
use tautline_transport::memory::{Domain, Entry};

use crate::abi::*;
use crate::allocation::Allocation;
use crate::driver::{Context, Result, lock};

/// Lists an allocation among the process's regions, or says why no NIC can use it. Buffers in one
/// allocation share the entry.
pub(crate) fn list(all: &Allocation) -> std::result::Result<Arc<Entry>, &'static str> {
    static LISTED: Mutex<BTreeMap<u64, Weak<Entry>>> = Mutex::new(BTreeMap::new());
    if all.is_managed() {
        return Err("a NIC cannot use managed memory; allocate it with cudaMalloc");
    } else if attribute(all.context, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
        return Err(
            "this GPU exports no dma-buf; that needs NVIDIA's open kernel modules and Linux 5.12",
        );
    } else if attribute(
        all.context,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
    ) < CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    {
        return Err(
            "this GPU's kernels might miss a NIC's writes; RDMA needs one that orders them",
        );
    }
    let mut listed = lock(&LISTED);
    if let Some(listing) = listed.get(&all.identity).and_then(Weak::upgrade) {
        return Ok(listing);
    }
    let (start, len) = (all.extent.start, all.extent.end - all.extent.start);
    // SAFETY: each buffer that holds the listing keeps the allocation.
    let entry = unsafe { Domain::get().add_device(start as usize, len as usize, export) };
    let entry = entry.ok_or("another buffer shares part of its virtual memory; wrap the whole pool once, and take slices of that")?;
    // Without this, a "synchronous" copy may return before a NIC can see it. Virtual memory refuses it.
    // SAFETY: it reads one integer.
    all.context.run(|api| unsafe {
        (api.PointerSetAttribute)(
            (&raw const ON).cast(),
            CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
            start,
        )
    });
    let listing = Arc::new(entry);
    if listed.len().is_power_of_two() {
        listed.retain(|_, listing| listing.strong_count() > 0);
    }
    listed.insert(all.identity, Arc::downgrade(&listing));
    Ok(listing)
}

static ON: c_int = 1;

fn attribute(context: Context, which: c_int) -> c_int {
    let mut value = 0;
    // SAFETY: it writes one integer, or none if it does not know the attribute.
    context.run(|api| unsafe {
        (api.DeviceGetAttribute)(&mut value, which, context.ordinal as c_int)
    });
    value
}

/// A dma-buf of the pages that hold some bytes, and where in it they start.
fn export(address: usize, len: usize) -> io::Result<(OwnedFd, u64)> {
    let export = || -> Result<_> {
        let start = address / page_size() * page_size();
        let (len, mut fd): (_, c_int) = ((address + len).next_multiple_of(page_size()) - start, -1);
        // SAFETY: it writes one descriptor, which is then ours.
        unsafe {
            Allocation::at(address as u64)?
                .context
                .call("exporting a dma-buf", |api| {
                    let kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
                    (api.MemGetHandleForAddressRange)(
                        (&raw mut fd).cast(),
                        start as u64,
                        len,
                        kind,
                        0,
                    )
                })?;
            Ok((OwnedFd::from_raw_fd(fd), (address - start) as u64))
        }
    };
    export().map_err(io::Error::other)
}
