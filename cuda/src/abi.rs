//! What `<cuda.h>` declares, as far as it is used here.

use std::ffi::{c_char, c_int, c_uint, c_void};

use tautline_abi::CType;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A context, a stream or an event.
pub type Handle = *mut c_void;

tautline_abi::mirror! {
    const c_int {
        CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_ALREADY_MAPPED = 208,
        CUDA_ERROR_NOT_READY = 600,
        CU_POINTER_ATTRIBUTE_CONTEXT = 1, CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6, CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
        CU_POINTER_ATTRIBUTE_IS_MANAGED = 8, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
        CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1, CU_MEM_LOCATION_TYPE_DEVICE = 1,
        CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
        CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1,
    }
    const c_uint {
        CU_MEMORYTYPE_DEVICE = 2, CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2,
        CU_MEMHOSTALLOC_PORTABLE = 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
        CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE = 1,
    }

    struct CUmemLocation_st whole { kind: c_int = "type", id: c_int }
    struct CUmemAccessDesc_st whole { location: CUmemLocation_st, flags: c_int }
    struct CUmemcpyAttributes_st whole {
        order: c_int = "srcAccessOrder", from: CUmemLocation_st = "srcLocHint",
        to: CUmemLocation_st = "dstLocHint", flags: c_uint,
    }

    /// The functions of CUDA 11.7 and later.
    extern Api "cu" {
        fn Init(c_uint) -> c_int;
        fn GetErrorString(c_int, *mut *const c_char) -> c_int;
        fn DeviceGetCount(*mut c_int) -> c_int;
        fn DeviceGet(*mut c_int, c_int) -> c_int;
        fn DeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn DevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn CtxGetCurrent(*mut Handle) -> c_int;
        fn CtxPushCurrent_v2(Handle) -> c_int;
        fn CtxPopCurrent_v2(*mut Handle) -> c_int;
        fn PointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64) -> c_int;
        fn PointerSetAttribute(*const c_void, c_int, u64) -> c_int;
        fn MemGetAddressRange_v2(*mut u64, *mut usize, u64) -> c_int;
        fn MemAlloc_v2(*mut u64, usize) -> c_int;
        fn MemFree_v2(u64) -> c_int;
        fn MemHostAlloc(*mut *mut c_void, usize, c_uint) -> c_int;
        fn MemFreeHost(*mut c_void) -> c_int;
        fn MemsetD8Async(u64, u8, usize, Handle) -> c_int;
        fn MemcpyAsync(u64, u64, usize, Handle) -> c_int;
        fn StreamCreate(*mut Handle, c_uint) -> c_int;
        fn StreamGetCtx(Handle, *mut Handle) -> c_int;
        fn StreamQuery(Handle) -> c_int;
        fn StreamSynchronize(Handle) -> c_int;
        fn StreamDestroy_v2(Handle) -> c_int;
        fn EventCreate(*mut Handle, c_uint) -> c_int;
        fn EventRecord(Handle, Handle) -> c_int;
        fn EventQuery(Handle) -> c_int;
        fn EventDestroy_v2(Handle) -> c_int;
        fn IpcGetMemHandle(*mut IpcHandle, u64) -> c_int;
        fn IpcOpenMemHandle_v2(*mut u64, IpcHandle, c_uint) -> c_int;
        fn IpcCloseMemHandle(u64) -> c_int;
        fn MemRetainAllocationHandle(*mut u64, *mut c_void) -> c_int;
        fn MemExportToShareableHandle(*mut c_void, u64, c_int, u64) -> c_int;
        fn MemImportFromShareableHandle(*mut u64, *mut c_void, c_int) -> c_int;
        fn MemRelease(u64) -> c_int;
        fn MemAddressReserve(*mut u64, usize, usize, u64, u64) -> c_int;
        fn MemAddressFree(u64, usize) -> c_int;
        fn MemMap(u64, usize, usize, u64, u64) -> c_int;
        fn MemUnmap(u64, usize) -> c_int;
        fn MemSetAccess(u64, usize, *const CUmemAccessDesc_st, usize) -> c_int;
        fn MemGetHandleForAddressRange(*mut c_void, u64, usize, c_int, u64) -> c_int;
    }
}

/// What came with CUDA 13.
pub mod recent {
    use super::{CUmemcpyAttributes_st, Handle, c_int};

    tautline_abi::mirror! {
        /// Its functions.
        extern Api "cu" {
            fn MemcpyBatchAsync_v2(
                *mut u64, *mut u64, *mut usize, usize, *mut CUmemcpyAttributes_st, *mut usize, usize, Handle
            ) -> c_int;
        }
    }
}

/// `CUipcMemHandle`, which is passed by value.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

impl CType for IpcHandle {
    fn shape() -> Option<String> {
        Some("CUipcMemHandle".into())
    }
}

/// All that a C++ compiler must find true of `<cuda.h>`.
pub fn all_conditions() -> Vec<String> {
    let handle = format!("sizeof(CUipcMemHandle) == {}", size_of::<IpcHandle>());
    [c_conditions(), recent::c_conditions(), vec![handle]].concat()
}
