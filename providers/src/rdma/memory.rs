//! Memory that the device may reach.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Once};
use std::time::Duration;

use tautline_hw::shared::{DestBuf, Mapping, SourceBuf};
use tautline_transport::memory::{Backing, Sources, Table};
use tautline_transport::{Access, Mr, OneSided, Plan, RemoteKey};

use super::Nic;
use super::abi::*;

/// The bits of an MR's address that are drawn at random. The lower ones must match
/// the real address for the device to use huge pages.
const RANDOM_BITS: u64 = (1 << 46) - (1 << 21);
/// Windows and long messages past this many go by frames.
const MAX_MRS: usize = 1 << 17;
/// For memory that is read only after a completion, which is never relaxed. Windows go without,
/// since their owner may watch for one put to learn of another.
const PINNED: c_int = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

/// Part of a region, as a request names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// Where it starts.
    pub address: u64,
    /// Its length in bytes.
    pub len: u32,
    /// The region's local key.
    pub key: u32,
}

impl From<Sge> for ibv_sge {
    #[inline(always)]
    fn from(piece: Sge) -> Self {
        Self {
            addr: piece.address,
            length: piece.len,
            lkey: piece.key,
        }
    }
}

/// A registration. Once it is dropped, the device no longer reaches the memory through it.
#[derive(Debug)]
pub struct IbvMr {
    raw: NonNull<ibv_mr>,
    /// The key for this process's requests.
    pub local_key: u32,
    /// The key for peers' requests.
    pub remote_key: u32,
    nic: Arc<Nic>,
}

// SAFETY: a registration belongs to no thread.
unsafe impl Send for IbvMr {}
// SAFETY: shared, it gives only its keys.
unsafe impl Sync for IbvMr {}

impl IbvMr {
    /// Pins `memory`, which requests then know by the address `known_as`.
    ///
    /// # Safety
    ///
    /// The memory must stay valid for `access` while the device can use the region.
    ///
    /// # Errors
    ///
    /// If the memory-lock limit is too low, or such memory cannot be pinned.
    pub unsafe fn new(
        nic: &Arc<Nic>,
        memory: SourceBuf<'_>,
        known_as: u64,
        access: c_int,
    ) -> io::Result<Self> {
        let (start, len) = (memory.as_ptr().cast_mut(), memory.len());
        nic.memory.count_registration();
        // SAFETY: the caller vouches for the memory, and the domain lives on through `nic`.
        let raw = unsafe {
            // The registration keeps the dma-buf once its descriptor is closed.
            let on_gpu = nic.memory.register_dma_buf(memory, |file, offset| {
                nic.register_dma_buf(file, offset, len, known_as, access)
            });
            on_gpu.unwrap_or_else(|| {
                let raw =
                    (nic.verbs.ibv_reg_mr_iova2)(nic.domain(), start, len, known_as, access as _);
                NonNull::new(raw).ok_or_else(io::Error::last_os_error)
            })
        }?;
        // SAFETY: the library has just filled it in.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Self {
            raw,
            local_key: lkey,
            remote_key: rkey,
            nic: nic.clone(),
        })
    }

    /// What peers need to use it with these rights, if it is known by `address`.
    fn remote(&self, rights: c_int, address: u64) -> RemoteKey {
        RemoteKey {
            index: self.remote_key,
            key: rights as u64,
            address,
            ..RemoteKey::default()
        }
    }

    /// Names bytes of a region that is known by its real address.
    #[inline(always)]
    pub fn piece(&self, bytes: SourceBuf<'_>) -> Sge {
        Sge {
            address: bytes.as_ptr() as u64,
            len: bytes.len() as u32,
            key: self.local_key,
        }
    }
}

impl Drop for IbvMr {
    fn drop(&mut self) {
        // SAFETY: the registration is ours.
        let code = unsafe { (self.nic.verbs.ibv_dereg_mr)(self.raw.as_ptr()) };
        // EIO means that the device was unplugged, which stops it too.
        if code != 0 && code != libc::EIO {
            tracing::error!(
                code,
                "aborting: the NIC keeps access to memory that is about to be freed"
            );
            std::process::abort();
        }
    }
}

/// Registered buffers of one size.
#[derive(Debug)]
pub struct Buffers {
    region: IbvMr,
    pages: Mapping,
    size: usize,
}

impl Buffers {
    /// `count` buffers of `size` bytes, closed to peers.
    ///
    /// # Errors
    ///
    /// If the memory-lock limit is too low.
    pub fn new(nic: &Arc<Nic>, count: usize, size: usize) -> io::Result<Self> {
        let pages = Mapping::anonymous(count * size)?;
        let all = pages.view().as_source();
        // SAFETY: the pages outlive the region by the order of the fields.
        let region = unsafe { IbvMr::new(nic, all, all.as_ptr() as u64, PINNED) }?;
        Ok(Self {
            region,
            pages,
            size,
        })
    }

    /// One buffer, which is empty if there is no such.
    #[inline(always)]
    pub fn get(&self, index: u16) -> DestBuf<'_> {
        self.pages
            .view()
            .range(usize::from(index) * self.size, self.size)
            .unwrap_or(DestBuf::EMPTY)
    }

    /// Names the first `len` bytes of a buffer, or all of it.
    #[inline(always)]
    pub fn piece(&self, index: u16, len: usize) -> Sge {
        self.region.piece(self.get(index).take(len).as_source())
    }
}

/// The registrations of the application's memory.
#[derive(Debug)]
pub struct MrTable {
    table: Table<IbvMr, IbvMr>,
    sources: Sources<IbvMr>,
    nic: Arc<Nic>,
}

impl MrTable {
    /// No registrations.
    pub fn new(nic: &Arc<Nic>) -> Self {
        Self {
            table: Table::new(MAX_MRS),
            sources: Sources::default(),
            nic: nic.clone(),
        }
    }

    /// As [`Table::tidy`].
    pub fn tidy(&mut self, now: Duration) {
        self.table.tidy(now);
        self.sources.tidy(now);
    }

    /// Whether an operation's local memory is a GPU's, which cannot be copied to or from a buffer.
    #[inline]
    pub fn is_on_gpu(&mut self, operation: OneSided<'_>) -> bool {
        let bytes = match operation {
            _ if !self.nic.memory.has_devices() => return false,
            OneSided::Get(into) => into.as_source(),
            OneSided::Put(from) => from,
            OneSided::Atomic(..) => return false,
        };
        self.table
            .region(bytes)
            .is_some_and(|region| region.backing == Backing::Device)
    }

    /// As [`Table::unpin_idle`].
    pub fn unpin_idle(&mut self) -> bool {
        self.table.unpin_idle() | self.sources.close_idle()
    }

    /// As [`tautline_transport::Bulk::plan`].
    pub fn plan(
        &mut self,
        source: Option<RemoteKey>,
        into: Option<DestBuf<'_>>,
        len: usize,
    ) -> Plan {
        Plan::pull_or_stream(source, into, len, |into| self.lasting_pin(into).is_some())
    }

    fn lasting_pin(&mut self, bytes: SourceBuf<'_>) -> Option<Arc<IbvMr>> {
        self.table.pin_any(bytes, |whole| {
            let make_room = || self.sources.close_idle();
            // SAFETY: only this process's requests use it, on bytes that are lent to them.
            unsafe { register(&self.nic, whole, whole.as_ptr() as u64, PINNED, make_room) }
        })
    }

    /// Names the local memory of an operation, and gives the registration to keep until that is
    /// over. `None` if it cannot be pinned.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until then, and be writable if `is_written`.
    pub unsafe fn pin(
        &mut self,
        bytes: SourceBuf<'_>,
        is_written: bool,
    ) -> Option<(Sge, Arc<IbvMr>)> {
        let kept = self.lasting_pin(bytes);
        let access = if is_written {
            IBV_ACCESS_LOCAL_WRITE
        } else {
            0
        };
        // SAFETY: the caller vouches for the memory.
        let once = || unsafe { self.register(bytes, bytes.as_ptr() as u64, access) }.map(Arc::new);
        let region = kept.or_else(once)?;
        Some((region.piece(bytes), region))
    }

    /// Opens exactly `memory` to peers, with those of the remote rights in `possible` that `access`
    /// allows. The rights are the `key` of the result.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until [`deregister_mr`](Self::deregister_mr) or the table's drop.
    pub unsafe fn register_mr(
        &mut self,
        memory: DestBuf<'_>,
        access: Access,
        possible: c_int,
    ) -> Option<Mr> {
        let rights = possible
            & match access {
                Access::Read => IBV_ACCESS_REMOTE_READ,
                Access::Write => IBV_ACCESS_REMOTE_WRITE,
                Access::ReadWrite => !0,
            };
        if rights == 0 || memory.is_empty() || self.table.vacancy().is_none() {
            return None;
        }
        let local = if rights == IBV_ACCESS_REMOTE_READ {
            0
        } else {
            IBV_ACCESS_LOCAL_WRITE
        };
        let address = random_address(memory.as_source());
        // SAFETY: the caller vouches for the memory.
        let region = unsafe { self.register(memory.as_source(), address, rights | local) }?;
        let remote = region.remote(rights, address);
        Some(self.table.register_mr(region, remote))
    }

    /// Opens the source of a long message to peers' reads, if that can last.
    pub fn register_source(&mut self, memory: SourceBuf<'_>) -> Option<Mr> {
        self.sources.open(memory, || {
            let (rights, address) = (IBV_ACCESS_REMOTE_READ, random_address(memory));
            let make_room = || self.table.unpin_idle();
            // SAFETY: no request of this process uses it, and peers only read the pinned pages.
            let region =
                unsafe { register(&self.nic, memory, address, rights | PINNED, make_room) }?;
            let remote = region.remote(rights, address);
            Some((region, remote))
        })
    }

    /// As [`tautline_transport::Memory::deregister_mr`].
    pub fn deregister_mr(&mut self, mr: &Mr, is_idle: bool) {
        self.table.deregister_mr(mr);
        self.sources.close(mr, is_idle);
    }

    /// # Safety
    ///
    /// As [`IbvMr::new`].
    unsafe fn register(
        &mut self,
        memory: SourceBuf<'_>,
        known_as: u64,
        access: c_int,
    ) -> Option<IbvMr> {
        let make_room = || self.table.unpin_idle() | self.sources.close_idle();
        // SAFETY: the caller vouches for the memory.
        unsafe { register(&self.nic, memory, known_as, access, make_room) }
    }
}

/// Registers memory, and tries once more if `make_room` has ended other registrations.
///
/// # Safety
///
/// As [`IbvMr::new`].
unsafe fn register(
    nic: &Arc<Nic>,
    memory: SourceBuf<'_>,
    known_as: u64,
    access: c_int,
    make_room: impl FnOnce() -> bool,
) -> Option<IbvMr> {
    // SAFETY: the caller vouches for the memory.
    let attempt = || unsafe { IbvMr::new(nic, memory, known_as, access) };
    attempt()
        .or_else(|error| if make_room() { attempt() } else { Err(error) })
        .inspect_err(|error| {
            warn_of_frames(&nic.explain("registering memory", error, memory.len()))
        })
        .ok()
}

/// Devices soon use a key again. A random address keeps an old one from fitting, and a peer from
/// guessing.
fn random_address(memory: SourceBuf<'_>) -> u64 {
    memory.as_ptr() as u64 ^ (tautline_transport::random() & RANDOM_BITS)
}

/// Says, the first time, that a failure keeps transfers from using RDMA.
#[cold]
pub(crate) fn warn_of_frames(why: &str) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing::warn!("copying through frames instead of RDMA: {why}"));
}
