//! Loading the site's libfabric.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use tautline_abi::libfabric::{Void, fi_fabric_attr, fi_info, fid_fabric, version};
use tautline_transport::OpenError;

/// The first release with the memory-registration bits that the bridge negotiates.
const OLDEST: u32 = version(1, 5);
/// The newest release whose structures are those of our mirror. Below it, `efa` does without RDMA on
/// some devices, and aborts on others.
const MIRRORED: u32 = version(1, 18);

tautline_abi::mirror! {
    struct fi_eq_err_entry whole { _source: [u64; 3], err: c_int, prov_errno: c_int, _data: [usize; 2] }

    /// libfabric's exported functions. Everything else is reached through its objects.
    extern Library "fi_" {
        fn getinfo(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;
        fn freeinfo(*mut fi_info);
        fn dupinfo(*const fi_info) -> *mut fi_info;
        fn fabric(*mut fi_fabric_attr, *mut *mut fid_fabric, Void) -> c_int;
        fn strerror(c_int) -> *const c_char;
        fn version() -> u32;
    }
}

impl Library {
    /// The library, which is loaded on the first call.
    pub fn get(file: &str) -> Result<&'static Self, OpenError> {
        static LOADED: OnceLock<Result<Library, OpenError>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            // SAFETY: the file is the site's libfabric.
            let library = unsafe { tautline_abi::Library::open(file) }
                .and_then(Self::find_in)
                .map_err(|cause| {
                    OpenError(format!(
                        "cannot load {file} ({cause}); install libfabric, or add its folder to \
                         LD_LIBRARY_PATH"
                    ))
                })?;
            if library.version() < OLDEST {
                let why = format!("{} is too old; install 1.5 or later", library.release());
                return Err(OpenError(why));
            }
            Ok(library)
        });
        loaded.as_ref().map_err(Clone::clone)
    }

    pub fn version(&self) -> u32 {
        // SAFETY: it only returns a number.
        unsafe { (self.version)() }
    }

    /// The API version to ask for.
    pub fn api(&self) -> u32 {
        self.version().min(MIRRORED)
    }

    pub fn release(&self) -> String {
        let version = self.version();
        format!("libfabric {}.{}", version >> 16, version & 0xffff)
    }

    /// Describes an error number of either sign.
    #[cold]
    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: it answers any number with a static string.
        let text = unsafe { CStr::from_ptr((self.strerror)(error.saturating_abs())) };
        text.to_string_lossy().into_owned()
    }

    /// Turns a call's status into a result.
    pub fn check(&self, call: &str, status: c_int) -> Result<(), OpenError> {
        match status {
            0 => Ok(()),
            _ => Err(OpenError(format!(
                "{call} failed in {}: {}; FI_LOG_LEVEL=warn shows its reasons",
                self.release(),
                self.describe(status)
            ))),
        }
    }
}
