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

pub fn boxed<T>(value: T) -> *mut T {
    const { assert!(size_of::<T>() <= ROOM / 2 && align_of::<T>() <= align_of::<libc::max_align_t>()) };
    let memory = zeroed(ROOM).cast::<T>();
    // SAFETY: it is fresh, and was just shown to be long and aligned enough.
    unsafe { memory.write(value) };
    memory
}

/// A zero follows them.
pub fn bytes(bytes: &[u8]) -> Void {
    let memory = zeroed(bytes.len() + 1);
    // SAFETY: it is fresh, and longer than the bytes.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), memory.cast(), bytes.len()) };
    memory
}

pub fn string(text: &str) -> *mut c_char {
    bytes(text.as_bytes()).cast()
}
