//! Keeping the kernel's queue short during a long stream, since other frames must wait behind it.

use tautline_transport::os::Socket;

use super::health::Info;
use super::sockets::set_option;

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
    let info = Info::of(socket);
    (u64::from(info.snd_cwnd) * u64::from(info.snd_mss)).checked_div(info.rtt.into())
}

/// Zero is the system's default.
fn set(socket: &Socket, bytes: u64) {
    set_option(
        socket,
        (libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT),
        bytes.try_into().unwrap_or(0),
    );
}
