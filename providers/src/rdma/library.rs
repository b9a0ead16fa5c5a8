//! Loading rdma-core's libraries.

use std::error::Error;
use std::mem::ManuallyDrop;

use tautline_hw::OpenError;

/// A library that stays loaded for good, since rdma-core keeps pointers into its drivers.
#[derive(Debug)]
pub struct Library<'a> {
    library: ManuallyDrop<libloading::Library>,
    file: &'a str,
    release: u32,
}

impl<'a> Library<'a> {
    /// Loads `file`, which must come from rdma-core `release` or newer.
    ///
    /// # Errors
    ///
    /// If it is not installed.
    pub fn open(file: &'a str, release: u32) -> Result<Self, OpenError> {
        // SAFETY: the initialisers of rdma-core's libraries only register drivers.
        let library = unsafe { libloading::Library::new(file) }.map_err(|error| {
            let cause = error.source().unwrap_or(&error);
            OpenError(format!("{cause}; install rdma-core {release} or newer"))
        })?;
        Ok(Self {
            library: ManuallyDrop::new(library),
            file,
            release,
        })
    }

    /// Finds a function.
    ///
    /// # Safety
    ///
    /// `F` must be a pointer to a function of its type.
    ///
    /// # Errors
    ///
    /// If the library is too old to have it.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, OpenError> {
        let Self { file, release, .. } = self;
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get(name) }
            .map(|symbol| *symbol)
            .map_err(|_| {
                OpenError(format!(
                    "needs rdma-core {release} or newer, as this {file} has no {name}; \
                 upgrade it, or put a newer one on LD_LIBRARY_PATH"
                ))
            })
    }
}
