//! One-sided operations on a peer's memory: through a mapping, or by cross-memory attach.

use std::collections::hash_map::Entry;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;
use std::time::Instant;

use foldhash::HashMap;
use rustix::process::Pid;
use tautline_hw::shared::{DestBuf, Mapping};
use tautline_transport::{Access, OneSided, Plan, RemoteKey, Started};

use super::chooser::{Chooser, Method};
use super::grants;
use super::segment::Segment;
use super::spec::Grant;

/// Regions of one peer that stay mapped. One more starts the cache afresh.
const MAX_MAPPINGS: usize = 1024;

#[derive(Debug)]
pub(super) struct Reach {
    file: OwnedFd,
    mappings: HashMap<u64, Mapping>,
    /// `None` once cross-memory attach has proved impossible.
    pid: Option<Pid>,
}

impl Reach {
    pub fn new(file: OwnedFd, pid: Option<Pid>) -> Self {
        if pid.is_none() {
            tracing::info!(
                "an shm peer is in another PID namespace; long messages are copied twice"
            );
        }
        Self {
            file,
            mappings: HashMap::default(),
            pid,
        }
    }

    pub fn may_read_directly(&self) -> bool {
        self.pid.is_some()
    }

    #[inline]
    pub fn perform(
        &mut self,
        theirs: &Segment,
        chooser: &mut Chooser,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
    ) -> Started {
        let (len, needed) = operation.needs();
        let permits = |grant: &Grant| {
            Access::from_code(grant.access()).is_some_and(|access| access.allows(needed))
                && offset <= grant.length()
                && len as u64 <= grant.length() - offset
        };
        let Some(grant) = grants::look_up(theirs, remote).filter(permits) else {
            return Started::Refused;
        };
        let start = grant.start().wrapping_add(offset);
        if grant.region_length() == 0 {
            let OneSided::Get(into) = operation else {
                return Started::Unsupported;
            };
            let began = (len >= Plan::MIN_PUSH / 2).then(Instant::now);
            let outcome = self.read_private(start, into, &grant);
            if let (Some(began), Started::Done(_)) = (began, outcome) {
                chooser.record(Method::Kernel, len, began.elapsed());
            }
            return outcome;
        }
        let Some(block) = self.map(&grant) else {
            return Started::Unsupported;
        };
        let Some(target) = block.range(start as usize, len) else {
            return Started::Refused;
        };
        let value = match operation {
            OneSided::Get(into) => {
                into.copy_from(target.as_source());
                grants::still_stands(theirs, remote).then_some(0)
            }
            OneSided::Put(from) => {
                target.copy_from(from);
                fence(Release);
                Some(0)
            }
            OneSided::Atomic(atomic, width) => target.atomic(atomic, width),
        };
        value.map_or(Started::Refused, Started::Done)
    }

    #[inline]
    fn map(&mut self, grant: &Grant) -> Option<DestBuf<'_>> {
        let offset = grant.region_offset();
        if self.mappings.len() == MAX_MAPPINGS && !self.mappings.contains_key(&offset) {
            self.mappings.clear();
        }
        let mapping = match self.mappings.entry(offset) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new
                .insert(Mapping::sealed(&self.file, offset, grant.region_length() as usize).ok()?),
        };
        Some(mapping.view())
    }

    /// Reads the grant's key after the data, in the same call. If it is still there, the process
    /// was the peer and the memory was open throughout.
    fn read_private(&mut self, address: u64, into: DestBuf<'_>, grant: &Grant) -> Started {
        let Some(pid) = self.pid else {
            return Started::Unsupported;
        };
        let mut key = 0u64;
        let piece = |start: *mut u8, iov_len| libc::iovec {
            iov_base: start.cast(),
            iov_len,
        };
        let far = |address: u64| std::ptr::without_provenance_mut(address as usize);
        let key_len = size_of_val(&key);
        let ours = [
            piece(into.as_ptr(), into.len()),
            piece((&raw mut key).cast(), key_len),
        ];
        let theirs = [
            piece(far(address), into.len()),
            piece(far(grant.key_address()), key_len),
        ];
        let pid = pid.as_raw_nonzero().get();
        // SAFETY: the kernel writes only to `into` and `key`, and checks the peer's addresses.
        let read = unsafe { libc::process_vm_readv(pid, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        if read == (into.len() + key_len) as isize && key == grant.key() {
            return Started::Done(0);
        }
        let error = io::Error::last_os_error();
        if read < 0 && !matches!(error.raw_os_error(), Some(libc::EFAULT | libc::ESRCH)) {
            tracing::info!(%error, "cross-memory attach is forbidden; long messages are copied twice");
            self.pid = None;
            return Started::Unsupported;
        }
        Started::Refused
    }
}
