//! The site's libcxi, which allocates a NIC's resources. It takes no part in moving data.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;
use tautline_hw::{Entry, OpenError};

use super::spec::SPEC;

/// A pointer to one of the library's objects.
pub type Handle = *mut c_void;
type Out = *mut Handle;
pub type Destructor = unsafe extern "C" fn(Handle) -> c_int;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libcxi.h, without their prefix.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Functions {
            fn find(name: &str) -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers are harmless, and the types are its header's.
                unsafe {
                    let library = Library::new(name)?;
                    Ok(Self {
                        $($name: *library.get(concat!("cxil_", stringify!($name)))?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    open_device(u32, Out) -> c_int;
    close_device(Handle);
    alloc_lni(Handle, Out, c_uint) -> c_int;
    destroy_lni(Handle) -> c_int;
    alloc_cp(Handle, c_uint, c_uint, c_uint, Out) -> c_int;
    destroy_cp(Handle) -> c_int;
    alloc_domain(Handle, c_uint, c_uint, Out) -> c_int;
    destroy_domain(Handle) -> c_int;
    map(Handle, *const u8, usize, u32, Handle, Out) -> c_int;
    unmap(Handle) -> c_int;
    alloc_evtq(Handle, Handle, Handle, Handle, Handle, Out) -> c_int;
    destroy_evtq(Handle) -> c_int;
    alloc_cmdq(Handle, Handle, Handle, Out) -> c_int;
    destroy_cmdq(Handle) -> c_int;
    alloc_pte(Handle, Handle, Handle, Out) -> c_int;
    destroy_pte(Handle) -> c_int;
    map_pte(Handle, Handle, c_uint, bool, Out) -> c_int;
    unmap_pte(Handle) -> c_int;
    invalidate_pte_le(Handle, c_uint, c_uint) -> c_int;
}

impl Functions {
    /// Loads the library, once and for good.
    pub fn load() -> Result<&'static Self, OpenError> {
        static LOADED: OnceLock<Result<Functions, OpenError>> = OnceLock::new();
        let name = const { SPEC.select.library.expect("the spec names the library") };
        let load = || {
            Self::find(name).map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                OpenError(format!(
                    "loading {name}: {cause}; install the host's libcxi, or bind it into the container"
                ))
            })
        };
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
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
