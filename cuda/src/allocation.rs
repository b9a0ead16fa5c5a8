//! What the driver knows about the memory at an address.

use std::ffi::{c_int, c_uint, c_void};
use std::hash::BuildHasher;
use std::ops::Range;
use std::ptr::null_mut;

use crate::abi::*;
use crate::driver::{Context, Driver, Error, Result};

/// How memory was allocated, which decides how another process can map it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// By `cuMemAlloc`.
    Handle,
    /// By `cuMemCreate`, perhaps in many segments.
    Descriptor,
    /// In some way that none can, for this reason.
    None(&'static str),
}

const MANAGED: Sharing =
    Sharing::None("managed memory cannot be shared; allocate it with cudaMalloc");
const CLOSED: Sharing = Sharing::None(
    "the memory is from a stream-ordered pool, or was created without an exportable handle; allocate \
     it with cudaMalloc, or request CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
);

/// The allocations, or segments of virtual memory, that hold some bytes.
#[derive(Clone, Debug)]
pub(crate) struct Allocation {
    pub context: Context,
    pub sharing: Sharing,
    pub extent: Range<u64>,
    /// It changes if any of them is freed and its address used again.
    pub identity: u64,
}

impl Allocation {
    /// Fails unless all the bytes are on one device. There must be at least one.
    pub fn around(address: u64, len: usize) -> Result<Self> {
        let end = address.saturating_add(len as u64);
        let mut all = Self::at(address)?;
        while all.extent.end < end {
            let next = Self::at(all.extent.end)
                .ok()
                .filter(|next| next.context == all.context && all.sharing != Sharing::Handle);
            let next = next.ok_or_else(|| {
                let room = all.extent.end - address;
                Error::new(format!(
                    "the GPU allocation at {address:#x} has {room} bytes from there, not {len}"
                ))
            })?;
            if next.sharing != all.sharing {
                all.sharing = CLOSED;
            }
            all.extent.end = next.extent.end;
            all.identity =
                foldhash::quality::FixedState::default().hash_one((all.identity, next.identity));
        }
        Ok(all)
    }

    pub fn is_managed(&self) -> bool {
        self.sharing == MANAGED
    }

    /// The one that holds an address.
    pub fn at(address: u64) -> Result<Self> {
        let driver = Driver::get()?;
        let (mut context, mut kind, mut ordinal): (Handle, c_uint, c_int) = (null_mut(), 0, 0);
        let [
            mut identity,
            mut is_managed,
            mut has_handle,
            mut handle_types,
        ] = [0u64; 4];
        let asked: [(c_int, *mut c_void); _] = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast()),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut ordinal).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, (&raw mut identity).cast()),
            (
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
                (&raw mut is_managed).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                (&raw mut has_handle).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                (&raw mut handle_types).cast(),
            ),
        ];
        let (mut names, mut places) = (asked.map(|it| it.0), asked.map(|it| it.1));
        let (count, doing) = (asked.len() as c_uint, "looking up GPU memory");
        // SAFETY: each place has room for its attribute, and any address may be asked about.
        driver.check(doing, unsafe {
            (driver.api.PointerGetAttributes)(
                count,
                names.as_mut_ptr(),
                places.as_mut_ptr(),
                address,
            )
        })?;
        if kind != CU_MEMORYTYPE_DEVICE && is_managed == 0 {
            return Err(Error::new(format!(
                "{address:#x} is not in GPU memory; if it is host memory, pinned or not, pass it as that"
            )));
        }
        let ordinal = ordinal.max(0) as usize;
        let context = match context.is_null() {
            true => driver.primary(ordinal)?,
            false => Context::new(driver, context, ordinal),
        };
        let (mut start, mut len) = (0, 0);
        // SAFETY: it writes those two.
        let find =
            |api: &Api| unsafe { (api.MemGetAddressRange_v2)(&mut start, &mut len, address) };
        context.call(doing, find)?;
        let sharing = if is_managed != 0 {
            MANAGED
        } else if has_handle != 0 {
            Sharing::Handle
        } else if handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as u64 != 0 {
            Sharing::Descriptor
        } else {
            CLOSED
        };
        Ok(Self {
            context,
            sharing,
            extent: start..start + len as u64,
            identity,
        })
    }
}
