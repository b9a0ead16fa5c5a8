//! Keeping the kernel's queue short during a long stream, since other frames must wait behind it.

use std::os::fd::{AsFd, AsRawFd};

use tautline_transport::os::Socket;

/// The limit is what the path carries in this long, and at least the second many bytes.
const MICROS: u64 = 500;
const LEAST: u64 = 32 << 10;
/// A stream is long while it has more than this to go, and the limit is renewed this often.
const SPAN: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct QueueLimit {
    /// The bytes until it is renewed. `None` while there is no limit.
    left: Option<usize>,
}

impl QueueLimit {
    /// Precedes a frame of `len` bytes, of a stream that has `to_go`.
    pub fn follow(&mut self, socket: &Socket, len: usize, to_go: usize) {
        self.left = match self.left.map(|left| left.checked_sub(len)) {
            None if to_go <= SPAN => None,
            Some(_) if to_go == len => {
                set(socket, 0);
                None
            }
            Some(Some(left)) => Some(left),
            None | Some(None) => {
                set(
                    socket,
                    path_rate(socket).map_or(0, |rate| (rate * MICROS).max(LEAST)),
                );
                Some(SPAN)
            }
        };
    }
}

/// Bytes in a microsecond.
fn path_rate(socket: &Socket) -> Option<u64> {
    // SAFETY: zeroes are a valid structure, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (fd, mut len) = (
            socket.as_fd().as_raw_fd(),
            size_of_val(&info) as libc::socklen_t,
        );
        libc::getsockopt(
            fd,
            libc::SOL_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    };
    (u64::from(info.tcpi_snd_cwnd) * u64::from(info.tcpi_snd_mss)).checked_div(info.tcpi_rtt.into())
}

/// Zero is the system's default.
fn set(socket: &Socket, bytes: u64) {
    let (fd, bytes) = (
        socket.as_fd().as_raw_fd(),
        libc::c_int::try_from(bytes).unwrap_or(0),
    );
    let len = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the kernel reads one integer.
    unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_TCP,
            libc::TCP_NOTSENT_LOWAT,
            (&raw const bytes).cast(),
            len,
        )
    };
}
