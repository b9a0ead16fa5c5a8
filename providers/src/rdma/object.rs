//! Owning one of the library's objects.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::NonNull;

/// Turns a verb's result, which is zero or an error number, into an `io::Result`.
///
/// # Errors
///
/// That number.
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code)),
    }
}

/// A verbs object, destroyed on drop.
#[derive(Debug)]
pub struct Object<T = c_void> {
    pub(super) raw: NonNull<T>,
    pub(super) destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: verbs objects belong to no thread, and libibverbs locks what threads may share.
unsafe impl<T> Send for Object<T> {}

// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what a verb has just returned.
    ///
    /// # Safety
    ///
    /// `raw` must be null or a new object that `destroy` ends, and whatever it was made from must
    /// outlive the result.
    ///
    /// # Errors
    ///
    /// `errno`, if `raw` is null.
    pub unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy })
    }

    /// The library's pointer.
    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller paired the object with this function.
        if let Err(error) = check(unsafe { (self.destroy)(self.raw()) }) {
            tracing::warn!(%error, "the kernel would not destroy a verbs object");
        }
    }
}
