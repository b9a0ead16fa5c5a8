//! One-sided operations on a peer's memory: through a mapping, or by cross-memory attach.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::fence;
use std::time::Instant;

use foldhash::HashMap;
use rustix::process::Pid;
use tautline_hw::shared::{Anchor, DestBuf, Mapping};
use tautline_transport::{Access, OneSided, Plan, RemoteKey, Started};

use super::chooser::Timing;
use super::grants;
use super::segment::Segment;
use super::spec::Grant;

/// Regions of one peer that stay mapped. One more starts the cache afresh.
const MAX_MAPPINGS: usize = 1024;

/// A grant of library memory, and where that is in this process.
#[derive(Clone, Copy, Debug)]
struct Mapped {
    /// No grant has the key 0.
    key: u64,
    mapping: usize,
    start: usize,
    len: usize,
    access: Access,
}

impl Mapped {
    const NONE: Self = Self {
        key: 0,
        mapping: usize::MAX,
        start: 0,
        len: 0,
        access: Access::Read,
    };
}

#[derive(Debug)]
pub(super) struct Reach {
    file: Anchor,
    mappings: Vec<Mapping>,
    /// Their places, by their offsets in the file.
    places: HashMap<u64, usize>,
    /// The last grant of library memory that was used, which never changes while it stands.
    recent: Mapped,
    /// `None` once cross-memory attach has proved impossible.
    pid: Option<Pid>,
}

impl Reach {
    pub fn new(file: &OwnedFd, pid: Option<Pid>) -> io::Result<Self> {
        if pid.is_none() {
            tracing::info!(
                "an shm peer is in another PID namespace; long messages are copied twice"
            );
        }
        Ok(Self {
            file: Anchor::new(file)?,
            mappings: Vec::new(),
            places: HashMap::default(),
            recent: Mapped::NONE,
            pid,
        })
    }

    pub fn may_read_directly(&self) -> bool {
        self.pid.is_some()
    }

    #[inline(always)]
    pub fn perform(
        &mut self,
        theirs: &Segment,
        timing: &mut Timing,
        remote: RemoteKey,
        offset: u64,
        operation: OneSided<'_>,
    ) -> Started {
        let (index, key) = (remote.index, remote.key);
        if key != self.recent.key
            && let Some(outcome) = self.look_up(
                theirs,
                timing,
                (index, key),
                offset,
                operation.behind_barrier(),
            )
        {
            return outcome;
        }
        let (
            Mapped {
                mapping,
                start,
                len: granted,
                access,
                ..
            },
            (len, needed),
        ) = (self.recent, operation.needs());
        let target = (self.mappings.get(mapping))
            .filter(|_| access.allows(needed) && grants::stands(theirs, index, key))
            .and_then(|mapping| {
                mapping
                    .view()
                    .range(start, granted)?
                    .range(offset as usize, len)
            });
        let Some(target) = target else {
            return Started::Refused;
        };
        let value = match operation {
            OneSided::Get(into) => {
                into.copy_from(target.as_source());
                grants::still_stands(theirs, index, key).then_some(0)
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

    /// Makes a grant the recent one, or else gives the operation's outcome.
    #[cold]
    #[inline(never)]
    fn look_up(
        &mut self,
        theirs: &Segment,
        timing: &mut Timing,
        (index, key): (u32, u64),
        offset: u64,
        operation: OneSided<'_>,
    ) -> Option<Started> {
        let grant = grants::look_up(theirs, index, key);
        let Some((grant, access)) =
            grant.and_then(|it| Some((it, Access::from_code(it.access())?)))
        else {
            return Some(Started::Refused);
        };
        if grant.region_length() > 0 {
            let Some(mapping) = self.map(&grant) else {
                return Some(Started::Unsupported);
            };
            let (start, len) = (grant.start() as usize, grant.length() as usize);
            self.recent = Mapped {
                key,
                mapping,
                start,
                len,
                access,
            };
            return None;
        }
        let (len, needed) = operation.needs();
        let is_inside = offset
            .checked_add(len as u64)
            .is_some_and(|end| end <= grant.length());
        Some(match operation {
            _ if !(is_inside && access.allows(needed)) => Started::Refused,
            OneSided::Get(into) => {
                let began = (len >= Plan::MIN_PUSH / 2).then(Instant::now);
                let outcome = self.read_private(grant.start().wrapping_add(offset), into, &grant);
                if let (Some(began), Started::Done(_)) = (began, outcome) {
                    timing.record_kernel_copy(len, began.elapsed());
                }
                outcome
            }
            _ => Started::Unsupported,
        })
    }

    /// The place of the grant's region among the mappings.
    fn map(&mut self, grant: &Grant) -> Option<usize> {
        let offset = grant.region_offset();
        if let Some(&place) = self.places.get(&offset) {
            return Some(place);
        }
        if self.mappings.len() == MAX_MAPPINGS {
            (self.mappings, self.recent) = (Vec::new(), Mapped::NONE);
            self.places.clear();
        }
        let mapping = self.file.map(offset, grant.region_length() as usize).ok()?;
        self.places.insert(offset, self.mappings.len());
        self.mappings.push(mapping);
        Some(self.mappings.len() - 1)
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
