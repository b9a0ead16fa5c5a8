//! Files in memory that other processes can map.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// A file that cannot shrink. It has no name, so it needs no room in `/dev/shm` and ends with its
/// last user.
///
/// # Errors
///
/// If descriptors have run out, or as [`grow_memory_file`].
pub fn memory_file(len: u64) -> io::Result<OwnedFd> {
    let file = memfd_create(c"tautline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    grow_memory_file(&file, len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// Lengthens a file.
///
/// # Errors
///
/// Past the limit on file size.
pub fn grow_memory_file(file: impl AsFd, len: u64) -> io::Result<()> {
    // Going past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| len > limit)
    {
        return Err(Errno::FBIG.into());
    }
    Ok(ftruncate(file, len)?)
}
