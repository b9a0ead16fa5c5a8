//! Vendors' C libraries, which are loaded at run time.

use std::error::Error;
use std::mem::ManuallyDrop;

/// A library that stays loaded for good, since vendors' libraries leave drivers, threads and exit
/// handlers behind. Errors are the loader's own words, which name the file or the function.
pub struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    /// # Safety
    ///
    /// The library's initialisers must be harmless.
    pub unsafe fn open(file: &str) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library.
        let library = unsafe { libloading::Library::new(file) }.map_err(cause)?;
        Ok(Self(ManuallyDrop::new(library)))
    }

    /// # Safety
    ///
    /// `F` must be a pointer to a function of this one's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        Ok(*unsafe { self.0.get(name) }.map_err(cause)?)
    }
}

fn cause(error: libloading::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}

/// Defines a table of C functions whose names start with `$prefix`, and `load`, which finds them.
macro_rules! functions {
    (
        $(#[$doc:meta])* $table:ident $prefix:literal
        { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn load(file: &str) -> Result<Self, String> {
                // SAFETY: the file is the vendor's library, and the types are those of its header.
                unsafe {
                    let library = $crate::foreign::Library::open(file)?;
                    Ok(Self {
                        $($name: library.function(concat!($prefix, stringify!($name)))?,)*
                    })
                }
            }
        }
    };
}
