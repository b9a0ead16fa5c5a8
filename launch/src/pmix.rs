//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` offer it, through the site's `libpmix`.
//!
//! Types and numbers follow `pmix_common.h`, whose ABI the PMIx standard fixes.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::{self, MaybeUninit};
use std::path::PathBuf;
use std::{fs, ptr, slice};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use super::deadline::Deadline;
use super::{Backend, Error, Place, Result};

const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const SCOPE_GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;
const JOB_SIZE: &CStr = c"pmix.job.size";
const COLLECT_DATA: &[u8] = b"pmix.collect";

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    bytes: *const u8,
    len: usize,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    object: ByteObject,
    /// The C union's largest and most aligned members.
    _extent: ([usize; 3], [u64; 0]),
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[derive(Clone, Copy)]
struct Api {
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *mut Proc, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Api {
    fn load(files: &[PathBuf]) -> Result<Self> {
        let mut first_cause = None;
        for file in files {
            match Self::load_from(file) {
                Ok(api) => return Ok(api),
                Err(error) => first_cause.get_or_insert_with(|| {
                    std::error::Error::source(&error).map_or(error.to_string(), |e| e.to_string())
                }),
            };
        }
        Err(Error::NoInterface(format!(
            "the launcher offers PMIx, but its library did not load ({}): \
             set TAUTLINE_PMIX_LIBRARY to the launcher's libpmix.so.2",
            first_cause.unwrap_or_default()
        )))
    }

    fn load_from(file: &PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: the file is the site's libpmix, and each field's type is its prototype in
        // `pmix.h`. The library is never unloaded, so the pointers stay valid.
        unsafe {
            // Its plug-ins take their symbols from the global scope.
            let library = Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL)?;
            let api = Self {
                init: *library.get(c"PMIx_Init")?,
                finalize: *library.get(c"PMIx_Finalize")?,
                abort: *library.get(c"PMIx_Abort")?,
                put: *library.get(c"PMIx_Put")?,
                commit: *library.get(c"PMIx_Commit")?,
                fence: *library.get(c"PMIx_Fence")?,
                get: *library.get(c"PMIx_Get")?,
                error_string: *library.get(c"PMIx_Error_string")?,
            };
            mem::forget(library);
            Ok(api)
        }
    }

    fn check(self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        let name = name.to_string_lossy();
        Err(Error::Failed(format!("{function} failed with {name}")))
    }
}

/// A session with the launcher. PMIx may be called from any thread, and each step runs on a
/// thread of its own so that it can be abandoned at its deadline.
#[derive(Clone, Copy)]
pub(super) struct Pmix {
    api: Api,
    me: Proc,
    size: u32,
    /// Part of every key, since readers cache a key's first value.
    round: u64,
}

impl Pmix {
    pub fn join(libraries: Vec<PathBuf>, deadline: Deadline) -> Result<(Self, Place)> {
        let pmix = deadline.run("the launcher's PMIx", move || {
            block_sigpipe();
            let api = Api::load(&libraries)?;
            closing_on_exec(|| Self::init(api))
        })??;
        Ok((pmix, Place::new(pmix.me.rank as usize, pmix.size as usize)?))
    }

    fn init(api: Api) -> Result<Self> {
        let mut me = Proc {
            namespace: [0; 256],
            rank: 0,
        };
        // SAFETY: `me` is writable, and the list of options is empty.
        let status = unsafe { (api.init)(&mut me, ptr::null_mut(), 0) };
        api.check("PMIx_Init", status).map_err(|error| {
            Error::NoInterface(format!(
                "cannot reach the launcher ({error}): if it uses another PMIx version, \
                 set TAUTLINE_PMIX_LIBRARY to its libpmix.so.2"
            ))
        })?;
        let mut pmix = Self {
            api,
            me,
            size: 0,
            round: 0,
        };
        // SAFETY: `get` returns only a value of the kind asked for.
        pmix.size = unsafe { pmix.get(RANK_WILDCARD, JOB_SIZE, UINT32)?.uint32 };
        Ok(pmix)
    }

    /// The caller must free any memory that the data points to.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data> {
        let mut found = ptr::null_mut();
        let owner = Proc { rank, ..self.me };
        // SAFETY: the pointers are valid for the call, and the list of options is empty.
        let status = unsafe { (self.api.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut found) };
        self.api.check("PMIx_Get", status)?;
        // SAFETY: `found` is null or a value from malloc that now belongs to us.
        let value = unsafe {
            let value = (!found.is_null()).then(|| found.read());
            libc::free(found.cast());
            value
        };
        value
            .filter(|value| value.kind == kind)
            .map(|value| value.data)
            .ok_or_else(|| Error::Failed(format!("PMIx's {key:?} has the wrong type")))
    }

    /// Drops the leading byte that `publish` adds.
    fn fetch(&self, rank: u32, key: &CStr) -> Result<Vec<u8>> {
        let data = self.get(rank, key, BYTE_OBJECT)?;
        // SAFETY: the data is a byte object: null, or `len` bytes from malloc that belong to us.
        unsafe {
            let ByteObject { bytes, len } = data.object;
            let copy = (!bytes.is_null() && len > 0)
                .then(|| slice::from_raw_parts(bytes, len)[1..].to_vec());
            libc::free(bytes.cast_mut().cast());
            copy.ok_or_else(|| Error::Failed(format!("PMIx's {key:?} is empty")))
        }
    }

    fn publish(&self, key: &CStr, bytes: &[u8]) -> Result<()> {
        // PMIx takes an empty object for a missing one.
        let padded = [&[0], bytes].concat();
        let object = ByteObject {
            bytes: padded.as_ptr(),
            len: padded.len(),
        };
        let mut value = Value {
            kind: BYTE_OBJECT,
            data: Data { object },
        };
        // SAFETY: the key and the value are valid for the call, which copies them.
        let status = unsafe { (self.api.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.api.check("PMIx_Put", status)?;
        // SAFETY: the library is initialized.
        let status = unsafe { (self.api.commit)() };
        self.api.check("PMIx_Commit", status)
    }

    /// Waits for every rank, and brings what they published to this host.
    fn fence(&self) -> Result<()> {
        let mut collect = Info {
            key: [0; 512],
            flags: 0,
            value: Value {
                kind: BOOL,
                data: Data { flag: true },
            },
        };
        collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
        // SAFETY: no processes means the whole job, and `collect` is a list of one option.
        let status = unsafe { (self.api.fence)(ptr::null(), 0, &collect, 1) };
        self.api.check("PMIx_Fence", status)
    }
}

impl Backend for Pmix {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let (pmix, mine) = (*self, mine.to_vec());
        let key = CString::new(format!("tautline-{}", self.round)).expect("digits hold no zero");
        deadline.run("the other ranks", move || {
            pmix.publish(&key, &mine)?;
            pmix.fence()?;
            let fetch = |rank| {
                pmix.fetch(rank, &key)
                    .map_err(|error| error.reading_from(rank as usize))
            };
            (0..pmix.size).map(fetch).collect()
        })?
    }

    fn barrier(&mut self, deadline: Deadline) -> Result<()> {
        let pmix = *self;
        deadline.run("the other ranks", move || pmix.fence())?
    }

    fn finalize(&mut self, deadline: Deadline) -> Result<()> {
        let api = self.api;
        // SAFETY: no earlier step is still running, or the job would have failed; none follows.
        let finalize = move || unsafe { (api.finalize)(ptr::null(), 0) };
        api.check("PMIx_Finalize", deadline.run("PMIx_Finalize", finalize)?)
    }

    fn abort(&mut self, deadline: Deadline) -> Result<()> {
        let (api, reason) = (self.api, c"a rank gave up");
        // SAFETY: the reason is a static string, and no processes means the whole job.
        let abort = move || unsafe { (api.abort)(1, reason.as_ptr(), ptr::null_mut(), 0) };
        api.check("PMIx_Abort", deadline.run("PMIx_Abort", abort)?)
    }
}

/// libpmix writes to its socket from a thread that inherits the mask of the one that starts it.
fn block_sigpipe() {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the set is initialized before it is read, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(signals.as_mut_ptr());
        libc::sigaddset(signals.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), ptr::null_mut());
    }
}

/// Keeps what `open` opens from programs that we run: libpmix leaves its socket inheritable.
fn closing_on_exec<T>(open: impl FnOnce() -> T) -> T {
    let before = inheritable_descriptors();
    let opened = open();
    for descriptor in inheritable_descriptors().difference(&before) {
        // SAFETY: the call takes no pointer, and leaves the descriptor open.
        unsafe { libc::fcntl(*descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    opened
}

fn inheritable_descriptors() -> BTreeSet<c_int> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten();
    entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        // SAFETY: the call takes no pointer, and changes nothing.
        .filter(|descriptor| unsafe { libc::fcntl(*descriptor, libc::F_GETFD) } == 0)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::PATIENT;

    #[test]
    fn a_missing_library_is_named_with_its_remedy() {
        let files = vec!["/nowhere/libpmix.so.2".into()];
        let Err(Error::NoInterface(error)) = Pmix::join(files, Deadline::after(PATIENT)) else {
            panic!("joined without a library");
        };
        assert!(error.contains("/nowhere/libpmix.so.2"), "{error}");
        assert!(error.contains("TAUTLINE_PMIX_LIBRARY"), "{error}");
    }
}
