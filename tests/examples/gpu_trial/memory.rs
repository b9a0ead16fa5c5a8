//! Each kind of memory that programs bring, and a stream that can be held up.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use tautline::cuda::{Device, DeviceBuffer, Stream};
use tautline::{Access, Buffer, Endpoint, Key, Region, SharedBuffer};
use tautline_abi::Library;
use tautline_cuda::abi::*;

pub const SEGMENT: usize = 2 << 20;

mod extra {
    use super::{CUmemLocation_st, Handle, c_int, c_uint};

    tautline_abi::mirror! {
        struct CUmemAllocationProp_st whole {
            kind: c_int, handle_types: c_int, location: CUmemLocation_st, _rest: [u64; 2],
        }

        extern Api "cu" {
            fn MemAllocManaged(*mut u64, usize, c_uint) -> c_int;
            fn MemCreate(*mut u64, usize, *const CUmemAllocationProp_st, u64) -> c_int;
            fn StreamWaitValue32_v2(Handle, u64, u32, c_uint) -> c_int;
        }
    }
}

pub fn library() -> Library {
    // SAFETY: it is the driver.
    unsafe { Library::open("libcuda.so.1") }.unwrap()
}

/// Makes calls with a context current. Tautline's own calls find none, as on a thread of its own.
#[track_caller]
fn driver(calls: impl FnOnce(&Api, &extra::Api) -> c_int) {
    static LOADED: LazyLock<(Api, extra::Api)> = LazyLock::new(|| {
        Device::open(0).unwrap();
        (
            Api::find_in(library()).unwrap(),
            extra::Api::find_in(library()).unwrap(),
        )
    });
    let ((api, extra), mut context) = (&*LOADED, null_mut());
    // SAFETY: the calls write one handle.
    unsafe {
        assert_eq!((api.DevicePrimaryCtxRetain)(&mut context, 0), 0);
        assert_eq!((api.CtxPushCurrent_v2)(context), 0);
        assert_eq!(calls(api, extra), 0);
        (api.CtxPopCurrent_v2)(&mut context);
    }
}

/// Virtual memory in segments, as PyTorch's expandable segments are.
pub struct Segments {
    pub start: u64,
    len: usize,
    handle_types: c_int,
}

impl Segments {
    pub fn new(len: usize, is_exportable: bool) -> Self {
        let (mut start, len) = (0, len.max(1).next_multiple_of(SEGMENT));
        // SAFETY: it writes one address.
        driver(|api, _| unsafe { (api.MemAddressReserve)(&mut start, len, 0, 0, 0) });
        let handle_types = is_exportable.into();
        let segments = Self {
            start,
            len,
            handle_types,
        };
        (0..len)
            .step_by(SEGMENT)
            .for_each(|offset| segments.map(offset));
        segments
    }

    fn map(&self, offset: usize) {
        let location = CUmemLocation_st {
            kind: CU_MEM_LOCATION_TYPE_DEVICE,
            id: 0,
        };
        let how = extra::CUmemAllocationProp_st {
            kind: 1,
            handle_types: self.handle_types,
            location,
            ..Default::default()
        };
        let access = CUmemAccessDesc_st {
            location,
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let (at, mut memory) = (self.start + offset as u64, 0);
        // SAFETY: the addresses are reserved and free.
        driver(|api, extra| unsafe {
            (extra.MemCreate)(&mut memory, SEGMENT, &how, 0)
                | (api.MemMap)(at, SEGMENT, 0, memory, 0)
                | (api.MemRelease)(memory)
                | (api.MemSetAccess)(at, SEGMENT, &access, 1)
        });
    }

    /// Puts new memory at one segment's addresses. No buffer may be using it.
    pub fn replace(&self, offset: usize) {
        // SAFETY: it is mapped.
        driver(|api, _| unsafe { (api.MemUnmap)(self.start + offset as u64, SEGMENT) });
        self.map(offset);
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        // SAFETY: they are ours.
        driver(|api, _| unsafe {
            (api.MemUnmap)(self.start, self.len) | (api.MemAddressFree)(self.start, self.len)
        });
    }
}

struct Managed(u64);

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        driver(|api, _| unsafe { (api.MemFree_v2)(self.0) });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Host,
    Plain,
    Virtual,
    /// Virtual memory that cannot be exported.
    Closed,
    Managed,
}

impl Kind {
    /// Pairs for the two sides, in which each kind meets plain GPU memory both ways.
    pub fn pairs() -> impl Iterator<Item = (Kind, Kind)> {
        let others = [Kind::Host, Kind::Virtual, Kind::Closed, Kind::Managed];
        let mixed = others
            .into_iter()
            .flat_map(|it| [(it, Kind::Plain), (Kind::Plain, it)]);
        mixed.chain([(Kind::Plain, Kind::Plain)])
    }
}

#[derive(Clone)]
pub enum Memory {
    Host(SharedBuffer),
    Device(DeviceBuffer),
}

impl Memory {
    /// It starts at an odd address. Virtual memory starts just before the end of a segment.
    pub fn new(kind: Kind, len: usize) -> Self {
        let skip = if matches!(kind, Kind::Virtual | Kind::Closed) {
            SEGMENT - 3
        } else {
            3
        };
        let all = skip + len;
        // SAFETY: each owner keeps its memory.
        let device = unsafe {
            match kind {
                Kind::Host => return Self::Host(Region::new(vec![0u8; all]).slice(skip..all)),
                Kind::Plain => Device::open(0).unwrap().alloc(all),
                Kind::Virtual | Kind::Closed => {
                    let segments = Segments::new(all, kind == Kind::Virtual);
                    DeviceBuffer::from_raw(segments.start, all, segments)
                }
                Kind::Managed => {
                    let mut start = 0;
                    driver(|_, extra| (extra.MemAllocManaged)(&mut start, all, 1));
                    DeviceBuffer::from_raw(start, all, Managed(start))
                }
            }
        };
        Self::Device(device.unwrap().slice(skip..all))
    }

    pub fn write(&self, bytes: &[u8]) {
        match self {
            Self::Host(host) => host.write(0, bytes),
            Self::Device(device) => device.write(0, bytes).unwrap(),
        }
    }

    pub fn part(&self, start: usize, len: usize) -> Buffer {
        match self {
            Self::Host(host) => host.slice(start..start + len).into(),
            Self::Device(device) => device.slice(start..start + len).into(),
        }
    }

    pub fn register(&self, endpoint: &mut Endpoint, access: Access) -> Key {
        match self {
            Self::Host(host) => endpoint.register(host, access),
            Self::Device(device) => endpoint.register_device(device, access),
        }
    }

    #[track_caller]
    pub fn assert_holds(&self, bytes: &[u8], case: impl std::fmt::Debug) {
        assert_same(&self.part(0, bytes.len()).into_vec(), bytes, case);
    }
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], case: impl std::fmt::Debug) {
    if found != expected {
        let first = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!(
            "wrong bytes from {first:?} of {} in {case:?}",
            expected.len()
        );
    }
}

/// Plain GPU memory with these bytes.
pub fn holding(bytes: &[u8]) -> DeviceBuffer {
    let buffer = Device::open(0).unwrap().alloc(bytes.len()).unwrap();
    buffer.write(0, bytes).unwrap();
    buffer
}

/// A stream that stands for a long kernel: it waits until it is released, and then fills a buffer.
pub struct Kernel {
    stream: Handle,
    flag: *mut c_void,
    turn: u32,
}

impl Kernel {
    pub fn new() -> Self {
        let (mut stream, mut flag) = (null_mut(), null_mut());
        // SAFETY: each call writes one pointer. Neither result is ever freed.
        driver(|api, _| unsafe {
            (api.StreamCreate)(&mut stream, CU_STREAM_NON_BLOCKING)
                | (api.MemHostAlloc)(&mut flag, 4, 2)
        });
        let kernel = Self {
            stream,
            flag,
            turn: 0,
        };
        kernel.release();
        kernel
    }

    /// Gives a handle whose operations wait for that.
    pub fn launch(&mut self, buffer: &DeviceBuffer, value: u8) -> DeviceBuffer {
        self.turn += 1;
        // SAFETY: callers keep the buffer until they have released the stream, which is never freed.
        unsafe {
            driver(|api, extra| {
                (extra.StreamWaitValue32_v2)(self.stream, self.flag.addr() as u64, self.turn, 0)
                    | (api.MemsetD8Async)(buffer.address(), value, buffer.len(), self.stream)
            });
            buffer.after(Stream::from_raw(self.stream.addr())).unwrap()
        }
    }

    pub fn release(&self) {
        // SAFETY: the memory is aligned, and is never freed.
        unsafe { AtomicU32::from_ptr(self.flag.cast()) }.store(self.turn, Ordering::SeqCst);
    }

    /// Releases it, and waits for its end.
    pub fn finish(&self) {
        self.release();
        // SAFETY: the stream exists.
        driver(|api, _| unsafe { (api.StreamSynchronize)(self.stream) });
    }
}
