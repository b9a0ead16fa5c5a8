//! Room in the TCP sockets of libfabric's `sockets` provider, which can deadlock without it.
//!
//! That provider reads no part of a header until all of it has come. The kernel counts a whole
//! packet buffer against the window while one byte of it is unread, so a header that is cut off
//! at the end of a large buffer can keep the window shut for good.

use std::ffi::c_int;
use std::os::fd::RawFd;

type NameCall = unsafe extern "C" fn(RawFd, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;

/// Lets the connections between two endpoints, given by libfabric's names, hold `bytes`.
///
/// libfabric does not hand out its sockets, so they are found by address.
#[cold]
pub(super) fn make(own: &[u8], theirs: &[u8], bytes: usize) -> std::io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let name = entry?.file_name();
        let Some(fd) = name.to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let (local, remote) = (
            address(fd, libc::getsockname),
            address(fd, libc::getpeername),
        );
        if remote.is_some_and(|remote| remote == theirs || local.is_some_and(|at| at == own)) {
            // The kernel grows the buffer to fit the mark, and leaves it so. SO_RCVBUF would stop
            // at `rmem_max`, which is usually too small, and turn automatic growth off.
            set_low_mark(fd, c_int::try_from(bytes).unwrap_or(c_int::MAX));
            set_low_mark(fd, 1);
        }
    }
    Ok(())
}

/// One end of a socket, as libfabric names it but without trailing zeros.
fn address(fd: RawFd, call: NameCall) -> Option<Vec<u8>> {
    let mut name = vec![0u8; size_of::<libc::sockaddr_storage>()];
    let mut len = name.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, and changes nothing about the descriptor.
    let status = unsafe { call(fd, name.as_mut_ptr().cast(), &mut len) };
    while name.pop_if(|byte| *byte == 0).is_some() {}
    (status == 0).then_some(name)
}

fn set_low_mark(fd: RawFd, bytes: c_int) {
    let (value, len) = ((&raw const bytes).cast(), size_of::<c_int>() as _);
    // SAFETY: the value is an `int` that outlives the call.
    unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
}
