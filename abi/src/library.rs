//! Loading a shared library.

use std::error::Error;
use std::ffi::OsStr;
use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LAZY, RTLD_LOCAL, RTLD_NOW};

/// A library that stays loaded for good, since vendors' libraries leave drivers, threads and exit
/// handlers behind. Errors are the loader's own words, which name the file or the function.
#[derive(Debug)]
pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Loads a library whose symbols stay its own.
    ///
    /// # Safety
    ///
    /// The library's initialisers must be harmless.
    pub unsafe fn open(file: impl AsRef<OsStr>) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library.
        Self::keep(unsafe { unix::Library::open(Some(file.as_ref()), RTLD_LAZY | RTLD_LOCAL) })
    }

    /// Loads a library whose plug-ins take its symbols from the global scope.
    ///
    /// # Safety
    ///
    /// As for [`Library::open`].
    pub unsafe fn open_global(file: impl AsRef<OsStr>) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library.
        Self::keep(unsafe { unix::Library::open(Some(file.as_ref()), RTLD_NOW | RTLD_GLOBAL) })
    }

    fn keep(opened: Result<unix::Library, libloading::Error>) -> Result<Self, String> {
        Ok(Self(ManuallyDrop::new(opened.map_err(cause)?)))
    }

    /// Finds a function.
    ///
    /// # Safety
    ///
    /// `F` must be a pointer to an `unsafe` function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: whoever calls the function vouches for its type. The library is never unloaded.
        Ok(*unsafe { self.0.get(name) }.map_err(cause)?)
    }
}

fn cause(error: libloading::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}
