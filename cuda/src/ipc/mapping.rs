//! The driver's part: handles to memory, and mapping them.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use zerocopy::FromZeros;

use super::wire::{Answer, ONLY_PLACE};
use crate::abi::*;
use crate::allocation::{Allocation, Sharing};
use crate::driver::{Context, Error, Result, handle};

const FILE: c_int = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const MAPPING: &str = "mapping the peer's GPU memory";

/// Describes the segment at `offset` in an allocation that is alive.
pub(super) fn export(all: &Allocation, offset: u64) -> Result<(Answer, Option<OwnedFd>)> {
    let (context, start, doing) = (all.context, all.extent.start, "exporting GPU memory");
    let mut answer = Answer::new_zeroed();
    (answer.kind, answer.start, answer.len) = (Answer::PLACE, start, all.extent.end - start);
    match all.sharing {
        _ if offset == ONLY_PLACE => Ok((answer, None)),
        _ if offset >= answer.len => Err(Error::new("a question about other memory")),
        Sharing::None(why) => Err(Error::new(why)),
        Sharing::Handle => {
            answer.kind = Answer::HANDLE;
            // SAFETY: it writes one handle.
            context.call(doing, |api| unsafe {
                (api.IpcGetMemHandle)(&mut answer.handle, start)
            })?;
            Ok((answer, None))
        }
        Sharing::Descriptor => {
            let segment = Allocation::at(start + offset)?.extent;
            (answer.kind, answer.segment) = (Answer::DESCRIPTOR, segment.end - segment.start);
            let (mut memory, mut fd, address): (_, c_int, _) =
                (0, -1, handle(segment.start as usize));
            // SAFETY: each call writes one value. The reference is ours to release, and the file to close.
            unsafe {
                context.call(doing, |api| {
                    (api.MemRetainAllocationHandle)(&mut memory, address)
                })?;
                let code = context.run(|api| {
                    (api.MemExportToShareableHandle)((&raw mut fd).cast(), memory, FILE, 0)
                });
                context.run(|api| (api.MemRelease)(memory));
                context.driver.check(doing, code)?;
                Ok((answer, Some(OwnedFd::from_raw_fd(fd))))
            }
        }
    }
}

/// Another process's allocation, at an address of ours.
#[derive(Debug)]
pub(super) struct Mapped {
    context: Context,
    kind: u64,
    /// Where it starts in the exporter, and here.
    theirs: u64,
    ours: u64,
    len: u64,
    /// How much of a reserved range has segments.
    covered: u64,
}

impl Mapped {
    /// Begins with the first answer about an allocation. `None` if the driver wants an earlier mapping
    /// of the same addresses closed first.
    pub fn open(context: Context, first: &Answer) -> Result<Option<Self>> {
        let (mut ours, len) = (first.start, first.len);
        // SAFETY: each call writes one address, and the driver checks the handle.
        let code = context.run(|api| unsafe {
            match first.kind {
                Answer::HANDLE => (api.IpcOpenMemHandle_v2)(
                    &mut ours,
                    first.handle,
                    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
                ),
                Answer::DESCRIPTOR => (api.MemAddressReserve)(&mut ours, len as usize, 0, 0, 0),
                _ => CUDA_SUCCESS,
            }
        });
        if code == CUDA_ERROR_ALREADY_MAPPED {
            return Ok(None);
        }
        context.driver.check(MAPPING, code)?;
        let mapped = Self {
            context,
            kind: first.kind,
            theirs: first.start,
            ours,
            len,
            covered: if first.kind == Answer::DESCRIPTOR {
                0
            } else {
                len
            },
        };
        // The exporter's word for the length must not lead a copy into other memory.
        if first.kind == Answer::HANDLE
            && Allocation::at(ours)?.extent.end < ours.saturating_add(len)
        {
            return Err(Error::new("the peer's GPU memory is shorter than it says"));
        }
        Ok(Some(mapped))
    }

    /// The offset of the next segment that it needs.
    pub fn missing(&self) -> Option<u64> {
        (self.covered < self.len).then_some(self.covered)
    }

    /// Maps that segment.
    pub fn add(&mut self, len: u64, file: &OwnedFd) -> Result<()> {
        if !(1..=self.len - self.covered).contains(&len) {
            return Err(Error::new("the peer's GPU memory is longer than it says"));
        }
        let (context, at, mut memory) = (self.context, self.ours + self.covered, 0);
        let location = CUmemLocation_st {
            kind: CU_MEM_LOCATION_TYPE_DEVICE,
            id: context.ordinal as c_int,
        };
        let flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, file) = (
            CUmemAccessDesc_st { location, flags },
            handle(file.as_raw_fd() as usize),
        );
        // SAFETY: the addresses are reserved and free. The mapping keeps the memory once it is released.
        unsafe {
            context.call(MAPPING, |api| {
                (api.MemImportFromShareableHandle)(&mut memory, file, FILE)
            })?;
            let code = context.run(|api| (api.MemMap)(at, len as usize, 0, memory, 0));
            context.run(|api| (api.MemRelease)(memory));
            context.driver.check(MAPPING, code)?;
            self.covered += len;
            if self.missing().is_none() {
                context.call(MAPPING, |api| {
                    (api.MemSetAccess)(self.ours, self.len as usize, &access, 1)
                })?;
            }
        }
        Ok(())
    }

    /// Our address for `len` bytes at one of the exporter's, if they are inside.
    pub fn address_of(&self, theirs: u64, len: usize) -> Option<u64> {
        let offset = theirs.checked_sub(self.theirs)?;
        (offset.checked_add(len as u64)? <= self.len).then(|| self.ours + offset)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and each copy held on to it until it was done.
        self.context.run(|api| unsafe {
            match self.kind {
                Answer::HANDLE => (api.IpcCloseMemHandle)(self.ours),
                Answer::DESCRIPTOR => {
                    if self.covered > 0 {
                        (api.MemUnmap)(self.ours, self.covered as usize);
                    }
                    (api.MemAddressFree)(self.ours, self.len as usize)
                }
                _ => CUDA_SUCCESS,
            }
        });
    }
}
