//! PMIx, as Open MPI's `mpirun` and `srun --mpi=pmix` offer it, through the site's `libpmix`.

pub mod abi;

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::path::PathBuf;
use std::{fs, ptr, slice};

use tautline_abi::Library;

use self::abi::*;
use super::deadline::Deadline;
use crate::backend::{Backend, Place, Store};
use crate::error::{Error, Result};

const JOB_SIZE: &CStr = c"pmix.job.size";
const COLLECT_DATA: &[u8] = b"pmix.collect";

impl Api {
    fn load(files: &[PathBuf]) -> Result<Self> {
        let mut first_cause = None;
        for file in files {
            // SAFETY: the file is the site's libpmix.
            match unsafe { Library::open_global(file) }.and_then(Self::find_in) {
                Ok(api) => return Ok(api),
                Err(cause) => first_cause.get_or_insert(cause),
            };
        }
        Err(Error::NoInterface(format!(
            "the launcher offers PMIx, but its library did not load ({}): \
             set TAUTLINE_PMIX_LIBRARY to the launcher's libpmix.so.2",
            first_cause.unwrap_or_default()
        )))
    }

    fn check(self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let name = unsafe { CStr::from_ptr((self.Error_string)(status)) };
        let name = name.to_string_lossy();
        Err(Error::Failed(format!("{function} failed with {name}")))
    }
}

/// A session with the launcher. PMIx may be called from any thread, and each step runs on a
/// thread of its own so that it can be abandoned at its deadline.
#[derive(Clone, Copy)]
pub(super) struct Pmix {
    api: Api,
    me: pmix_proc,
    size: u32,
    /// Part of every key, since readers cache a key's first value.
    round: u64,
}

impl Pmix {
    pub fn join(libraries: Vec<PathBuf>, deadline: Deadline) -> Result<(Self, Place)> {
        let pmix = deadline.run("the launcher's PMIx", move || {
            let api = Api::load(&libraries)?;
            closing_on_exec(|| Self::init(api))
        })??;
        Ok((pmix, Place::new(pmix.me.rank as usize, pmix.size as usize)?))
    }

    fn init(api: Api) -> Result<Self> {
        let mut me = pmix_proc::default();
        // SAFETY: `me` is writable, and the list of options is empty.
        let status = unsafe { (api.Init)(&mut me, ptr::null_mut(), 0) };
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
        pmix.size = unsafe { pmix.get(PMIX_RANK_WILDCARD, JOB_SIZE, PMIX_UINT32)?.uint32 };
        Ok(pmix)
    }

    /// The caller must free any memory that the data points to.
    fn get(&self, rank: u32, key: &CStr, kind: u16) -> Result<Data> {
        let mut found = ptr::null_mut();
        let owner = pmix_proc { rank, ..self.me };
        // SAFETY: the pointers are valid for the call, and the list of options is empty.
        let status = unsafe { (self.api.Get)(&owner, key.as_ptr(), ptr::null(), 0, &mut found) };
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

    /// Drops the leading byte that `put_bytes` adds.
    fn get_bytes(&self, rank: u32, key: &CStr) -> Result<Vec<u8>> {
        let data = self.get(rank, key, PMIX_BYTE_OBJECT)?;
        // SAFETY: the data is a byte object: null, or `len` bytes from malloc that belong to us.
        unsafe {
            let pmix_byte_object { bytes, len } = data.object;
            let copy = (!bytes.is_null() && len > 0)
                .then(|| slice::from_raw_parts(bytes, len)[1..].to_vec());
            libc::free(bytes.cast_mut().cast());
            copy.ok_or_else(|| Error::Failed(format!("PMIx's {key:?} is empty")))
        }
    }

    fn put_bytes(&self, key: &CStr, bytes: &[u8]) -> Result<()> {
        // PMIx takes an empty object for a missing one.
        let padded = [&[0], bytes].concat();
        let object = pmix_byte_object {
            bytes: padded.as_ptr(),
            len: padded.len(),
        };
        let mut value = pmix_value {
            kind: PMIX_BYTE_OBJECT,
            data: Data { object },
        };
        // SAFETY: the key and the value are valid for the call, which copies them.
        let status = unsafe { (self.api.Put)(PMIX_GLOBAL, key.as_ptr(), &mut value) };
        self.api.check("PMIx_Put", status)?;
        // SAFETY: the library is initialized.
        let status = unsafe { (self.api.Commit)() };
        self.api.check("PMIx_Commit", status)
    }

    /// Waits for every rank. With `collects`, it brings all that they have put to this host.
    fn fence(&self, collects: bool) -> Result<()> {
        let mut collect = pmix_info {
            key: [0; 512],
            flags: 0,
            value: pmix_value {
                kind: PMIX_BOOL,
                data: Data { flag: collects },
            },
        };
        collect.key[..COLLECT_DATA.len()].copy_from_slice(COLLECT_DATA);
        // SAFETY: no processes means the whole job, and `collect` is a list of one option.
        let status = unsafe { (self.api.Fence)(ptr::null(), 0, &collect, 1) };
        self.api.check("PMIx_Fence", status)
    }
}

fn key(round: u64) -> CString {
    CString::new(format!("tautline-{round}")).expect("digits hold no zero")
}

impl Store for Pmix {
    fn publish(&mut self, mine: &[u8], deadline: Deadline) -> Result<u64> {
        self.round += 1;
        let (pmix, mine) = (*self, mine.to_vec());
        deadline.run("the other ranks", move || {
            pmix.put_bytes(&key(pmix.round), &mine)?;
            // Once a host holds any of a rank's data, libpmix 4.2 may fail to fetch the rest.
            pmix.fence(pmix.round > 1).map(|()| pmix.round)
        })?
    }

    fn fetch(&mut self, round: u64, rank: usize, deadline: Deadline) -> Result<Vec<u8>> {
        let pmix = *self;
        let fetch = move || pmix.get_bytes(rank as u32, &key(round));
        let fetched = deadline.run(&format!("what rank {rank} published"), fetch)?;
        fetched.map_err(|error| error.reading_from(rank))
    }
}

impl Backend for Pmix {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        self.round += 1;
        let (pmix, mine) = (*self, mine.to_vec());
        let key = key(self.round);
        deadline.run("the other ranks", move || {
            pmix.put_bytes(&key, &mine)?;
            pmix.fence(true)?;
            let fetch = |rank| {
                pmix.get_bytes(rank, &key)
                    .map_err(|error| error.reading_from(rank as usize))
            };
            (0..pmix.size).map(fetch).collect()
        })?
    }

    fn store(&mut self) -> Option<&mut dyn Store> {
        Some(self)
    }

    fn barrier(&mut self, deadline: Deadline) -> Result<()> {
        let pmix = *self;
        deadline.run("the other ranks", move || pmix.fence(false))?
    }

    fn finalize(&mut self, deadline: Deadline) -> Result<()> {
        let api = self.api;
        // SAFETY: no earlier step is still running, or the job would have failed; none follows.
        let finalize = move || unsafe { (api.Finalize)(ptr::null(), 0) };
        api.check("PMIx_Finalize", deadline.run("PMIx_Finalize", finalize)?)
    }

    fn abort(&mut self, deadline: Deadline) -> Result<()> {
        let (api, reason) = (self.api, c"a rank gave up");
        // SAFETY: the reason is a static string, and no processes means the whole job.
        let abort = move || unsafe { (api.Abort)(1, reason.as_ptr(), ptr::null_mut(), 0) };
        api.check("PMIx_Abort", deadline.run("PMIx_Abort", abort)?)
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
