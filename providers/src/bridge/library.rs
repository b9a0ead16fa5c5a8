//! Loading the site's libfabric.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use tautline_hw::OpenError;
use tautline_ofi_abi::{GetInfo, OpenFabric, fi_info, version};

/// The first release with the memory-registration bits that the bridge negotiates.
const OLDEST: u32 = version(1, 5);
/// The release that our mirror of the ABI describes.
const MIRRORED: u32 = version(1, 17);

/// libfabric's exported functions. Everything else is reached through its objects.
pub(super) struct Library {
    pub getinfo: GetInfo,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fabric: OpenFabric,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    version: u32,
    /// Never closed, since vendors' libraries leave threads and exit handlers behind.
    _handle: libloading::Library,
}

impl Library {
    /// The library, which is loaded on the first call.
    pub fn get(file: &str) -> Result<&'static Self, OpenError> {
        static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| {
            Self::load(file).map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error);
                format!(
                    "cannot load {file} ({cause}); install libfabric, or add its folder to \
                     LD_LIBRARY_PATH"
                )
            })
        });
        let library = loaded.as_ref().map_err(|why| OpenError(why.clone()))?;
        if library.version < OLDEST {
            let why = format!("{} is too old; install 1.5 or later", library.release());
            return Err(OpenError(why));
        }
        Ok(library)
    }

    fn load(file: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the user chose this library, and the types are those of its `fabric.h`.
        unsafe {
            let handle = libloading::Library::new(file)?;
            Ok(Self {
                getinfo: *handle.get("fi_getinfo")?,
                freeinfo: *handle.get("fi_freeinfo")?,
                dupinfo: *handle.get("fi_dupinfo")?,
                fabric: *handle.get("fi_fabric")?,
                strerror: *handle.get("fi_strerror")?,
                version: handle.get::<unsafe extern "C" fn() -> u32>("fi_version")?(),
                _handle: handle,
            })
        }
    }

    /// The API version to ask for.
    pub fn api(&self) -> u32 {
        self.version.min(MIRRORED)
    }

    pub fn release(&self) -> String {
        format!("libfabric {}.{}", self.version >> 16, self.version & 0xffff)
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

/// Runs `work`, and then undoes what it did to the handlers of the signals that end a process.
///
/// PSM's libraries install handlers when they are loaded, and libfabric's `shm` does so with its
/// first endpoint. They turn a crash or an interrupt into a plain exit.
pub(super) fn keeping_signal_handlers<T>(work: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGQUIT, SIGSEGV, SIGTERM};
    // Otherwise one thread could save, and later restore, what another is about to undo.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let signals = [
        SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGINT, SIGQUIT, SIGSEGV, SIGTERM,
    ];
    let saved = signals.map(|signal| {
        let mut action = MaybeUninit::zeroed();
        // SAFETY: this only reads the disposition of a valid signal.
        unsafe { libc::sigaction(signal, null(), action.as_mut_ptr()) };
        (signal, action)
    });
    let result = work();
    for (signal, action) in saved {
        // SAFETY: the action is one that the process had before.
        unsafe { libc::sigaction(signal, action.as_ptr(), null_mut()) };
    }
    result
}
