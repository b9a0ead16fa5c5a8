//! Values on the C heap, which libfabric and its clients can `free`.

use std::ffi::c_char;

use tautline_abi::libfabric::Void;

/// libfabric copies and frees results at the size of its own structures, which may be newer.
const ROOM: usize = 1024;

fn zeroed(len: usize) -> Void {
    // SAFETY: any size may be asked for.
    let memory = unsafe { libc::calloc(1, len) };
    assert!(!memory.is_null(), "out of memory");
    memory
}

pub unsafe fn boxed<T>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= ROOM / 2) };
    let memory = zeroed(ROOM).cast::<T>();
    memory.write(value);
    memory
}

/// A zero follows them.
pub unsafe fn bytes(bytes: &[u8]) -> Void {
    let memory = zeroed(bytes.len() + 1);
    std::ptr::copy_nonoverlapping(bytes.as_ptr(), memory.cast(), bytes.len());
    memory
}

pub unsafe fn string(text: &str) -> *mut c_char {
    bytes(text.as_bytes()).cast()
}
