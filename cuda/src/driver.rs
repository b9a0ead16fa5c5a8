//! Loading the driver, its errors, and its contexts.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tautline_abi::Library;

use crate::abi::*;

/// The name without a version may be the toolkit's stub, which is only for linking.
const LIBRARY: &str = "libcuda.so.1";

/// What the driver could not do, and why.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub Arc<str>);

// Returning an error from `main`, or unwrapping it, prints `Debug`.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error {
    pub(crate) fn new(words: impl Into<Arc<str>>) -> Self {
        Self(words.into())
    }

    pub(crate) fn os(doing: &str, error: impl Into<std::io::Error>) -> Self {
        Self::new(tautline_transport::os::explain(doing, &error.into()))
    }
}

/// The result of a call that uses the driver.
pub type Result<T> = std::result::Result<T, Error>;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct Driver {
    pub api: Api,
    pub recent: Option<recent::Api>,
    /// The primary context of each device, once it has been retained. None is ever released.
    primaries: Vec<OnceLock<Context>>,
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER
            .get_or_init(Self::load)
            .as_ref()
            .map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        let missing = |cause| {
            Error::new(format!(
                "GPU memory needs NVIDIA's driver for CUDA 11.7 or newer ({cause}); install it, or \
                 give the container a GPU"
            ))
        };
        // SAFETY: the file is the vendor's library.
        let open = || unsafe { Library::open(LIBRARY) };
        let mut driver = Self {
            api: open().and_then(Api::find_in).map_err(missing)?,
            recent: open().and_then(recent::Api::find_in).ok(),
            primaries: Vec::new(),
        };
        let mut count = 0;
        // SAFETY: the second call writes one integer.
        let code = unsafe {
            match (driver.api.Init)(0) {
                CUDA_SUCCESS => (driver.api.DeviceGetCount)(&mut count),
                code => code,
            }
        };
        driver.check("starting CUDA", code).map_err(|why| {
            Error::new(format!("{why}; check nvidia-smi and CUDA_VISIBLE_DEVICES"))
        })?;
        driver.primaries.resize_with(count as usize, OnceLock::new);
        Ok(driver)
    }

    pub fn devices(&self) -> usize {
        self.primaries.len()
    }

    #[inline]
    pub fn check(&self, doing: &str, code: c_int) -> Result<()> {
        match code {
            CUDA_SUCCESS => Ok(()),
            _ => Err(self.explain(doing, code)),
        }
    }

    /// The answer to a query about a stream or an event.
    pub fn is_ready(&self, doing: &str, code: c_int) -> Result<bool> {
        match code {
            CUDA_ERROR_NOT_READY => Ok(false),
            _ => self.check(doing, code).map(|()| true),
        }
    }

    #[cold]
    fn explain(&self, doing: &str, code: c_int) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: it gives a static string, or leaves null.
        let text = unsafe {
            (self.api.GetErrorString)(code, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let text = text.unwrap_or("unknown".into());
        Error::new(format!("{doing}: {text} (CUDA error {code})"))
    }

    pub fn primary(&'static self, ordinal: usize) -> Result<Context> {
        let cell = self.primaries.get(ordinal).ok_or_else(|| {
            let count = self.devices();
            Error::new(format!(
                "there is no GPU {ordinal}, as this process sees {count}; check CUDA_VISIBLE_DEVICES"
            ))
        })?;
        if let Some(context) = cell.get() {
            return Ok(*context);
        }
        let (mut device, mut raw, doing) = (0, null_mut(), "opening a GPU");
        // SAFETY: each call writes one value.
        unsafe {
            self.check(doing, (self.api.DeviceGet)(&mut device, ordinal as c_int))?;
            self.check(doing, (self.api.DevicePrimaryCtxRetain)(&mut raw, device))?;
        }
        Ok(*cell.get_or_init(|| Context::new(self, raw, ordinal)))
    }
}

/// The CUDA context that some memory belongs to.
#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: usize,
    pub(crate) ordinal: usize,
}

impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {}", self.ordinal)
    }
}

impl Context {
    pub(crate) fn new(driver: &'static Driver, raw: Handle, ordinal: usize) -> Self {
        let raw = raw.expose_provenance();
        Self {
            driver,
            raw,
            ordinal,
        }
    }

    /// Makes one or more calls with this context current, and leaves the thread's own as it was.
    #[inline]
    pub(crate) fn run(self, calls: impl FnOnce(&Api) -> c_int) -> c_int {
        let (api, mut current) = (&self.driver.api, null_mut());
        // SAFETY: it writes one handle.
        unsafe { (api.CtxGetCurrent)(&mut current) };
        if current.addr() == self.raw {
            return calls(api);
        }
        // SAFETY: a context outlives its memory, and whoever wrapped that has vouched for it.
        match unsafe { (api.CtxPushCurrent_v2)(handle(self.raw)) } {
            CUDA_SUCCESS => {}
            code => return code,
        }
        let code = calls(api);
        // SAFETY: it undoes the push.
        unsafe { (api.CtxPopCurrent_v2)(&mut current) };
        code
    }

    /// As [`Context::run`], with the outcome in words.
    #[inline]
    pub(crate) fn call(self, doing: &str, calls: impl FnOnce(&Api) -> c_int) -> Result<()> {
        self.driver.check(doing, self.run(calls))
    }
}

/// A handle that was kept as a number, since it belongs to no thread.
pub(crate) fn handle(raw: usize) -> Handle {
    std::ptr::with_exposed_provenance_mut(raw)
}
