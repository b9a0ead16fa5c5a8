//! The site's libcxi, which allocates a NIC's resources. It takes no part in moving data.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::LazyLock;

use tautline_hw::Entry;
use tautline_transport::OpenError;

use super::spec::SPEC;

/// A pointer to one of the library's objects.
pub type Handle = *mut c_void;
type Out = *mut Handle;
pub type Destructor = unsafe extern "C" fn(Handle) -> c_int;

tautline_abi::mirror! {
    /// The functions of libcxi.h.
    extern Functions "cxil_" {
        fn open_device(u32, Out) -> c_int;
        fn close_device(Handle);
        fn alloc_lni(Handle, Out, c_uint) -> c_int;
        fn destroy_lni(Handle) -> c_int;
        fn alloc_cp(Handle, c_uint, c_uint, c_uint, Out) -> c_int;
        fn destroy_cp(Handle) -> c_int;
        fn alloc_domain(Handle, c_uint, c_uint, Out) -> c_int;
        fn destroy_domain(Handle) -> c_int;
        fn map(Handle, *const u8, usize, u32, Handle, Out) -> c_int;
        fn unmap(Handle) -> c_int;
        fn alloc_evtq(Handle, Handle, Handle, Handle, Handle, Out) -> c_int;
        fn destroy_evtq(Handle) -> c_int;
        fn alloc_cmdq(Handle, Handle, Handle, Out) -> c_int;
        fn destroy_cmdq(Handle) -> c_int;
        fn alloc_pte(Handle, Handle, Handle, Out) -> c_int;
        fn destroy_pte(Handle) -> c_int;
        fn map_pte(Handle, Handle, c_uint, bool, Out) -> c_int;
        fn unmap_pte(Handle) -> c_int;
        fn invalidate_pte_le(Handle, c_uint, c_uint) -> c_int;
        fn get_svc_list(Handle, Out) -> c_int;
        fn free_svc_list(Handle);
        fn alloc_wait_obj(Handle, Out) -> c_int;
        fn destroy_wait_obj(Handle) -> c_int;
        fn get_wait_obj_fd(Handle) -> c_int;
        fn clear_wait_obj(Handle);
    }
}

impl Functions {
    /// The functions, loaded on first use.
    pub fn get() -> Result<&'static Self, OpenError> {
        const FILE: &str = SPEC.select.library.expect("the spec names the library");
        static LOADED: LazyLock<Result<Functions, String>> = LazyLock::new(|| {
            // SAFETY: the file is the vendor's library.
            unsafe { tautline_abi::Library::open(FILE) }.and_then(Functions::find_in)
        });
        LOADED.as_ref().map_err(|cause| {
            OpenError(format!(
                "loading {FILE}: {cause}; install the host's libcxi, or bind it into the container"
            ))
        })
    }
}

/// An object of the library, destroyed on drop.
pub struct Object {
    handle: Handle,
    destroy: Destructor,
}

// SAFETY: the library's objects belong to no thread.
unsafe impl Send for Object {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Object {}

impl Object {
    /// # Safety
    ///
    /// As [`create`]. `destroy` must be the object's destructor, and the object must be dropped
    /// before those that it was made from.
    pub unsafe fn new(make: impl FnOnce(Out) -> c_int, destroy: Destructor) -> io::Result<Self> {
        create(make).map(|handle| Self { handle, destroy })
    }

    pub fn handle(&self) -> Handle {
        self.handle
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller vouches for the destructor and for the order.
        let code = unsafe { (self.destroy)(self.handle) };
        if code != 0 {
            tracing::warn!(code, "libcxi did not destroy an object");
        }
    }
}

/// Runs a constructor, which stores a handle and returns 0, or returns a negative error number.
pub fn create(make: impl FnOnce(Out) -> c_int) -> io::Result<Handle> {
    let mut handle = null_mut();
    match make(&raw mut handle) {
        0 => Ok(handle),
        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
    }
}

/// Copies the public start of an object.
///
/// # Safety
///
/// The object must be alive, and `E` must mirror its type.
pub unsafe fn read<E: Entry>(object: Handle) -> E {
    // SAFETY: the caller vouches for the length, and an entry has alignment 1.
    unsafe { object.cast::<E>().read() }
}

/// A mirrored structure, aligned as C needs it.
#[repr(C, align(8))]
pub struct Argument<E>(pub E);

impl<E> Argument<E> {
    pub fn as_handle(&mut self) -> Handle {
        std::ptr::from_mut(self).cast()
    }
}

/// Describes a queue from libcxi that does not suit the spec.
pub(super) fn unusable(cause: impl std::fmt::Display) -> OpenError {
    OpenError(format!(
        "a queue from libcxi is unusable: {cause}; use the cxi provider"
    ))
}

/// The unit in which queues are measured.
pub const SLOT: usize = <super::spec::Commands as tautline_hw::ring::RingLayout>::SHAPE
    .variable_slot
    .expect("commands vary in length");
