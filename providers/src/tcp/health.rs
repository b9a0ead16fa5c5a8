//! What the kernel knows of a connection, and what that says of its path.

use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use foldhash::HashMap;
use tautline_transport::os::Socket;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

/// A path that has brought no acknowledgement for this many milliseconds may be dead.
const SILENT_MS: u32 = 250;
/// A host ignores a probe of its closed window within 500 ms of the last, and the next takes twice as long.
const PROBED_MS: u32 = 1600;
/// Segment sizes to retreat to: what an Ethernet carries, then what a tunnel and any path do.
const SEGMENT_SIZES: [u32; 3] = [1440, 1200, 536];
/// Hosts that are remembered to be behind a black hole.
const MAX_HOLES: usize = 4096;
/// A cut just after connecting looks the same, so one is forgotten, as Linux forgets a path's MTU.
const HOLE_LIFE: Duration = Duration::from_secs(600);

/// The start of `tcp_info`. An older kernel leaves its end alone.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Info {
    states: [u8; 3],
    /// Those that have had no answer.
    probes: u8,
    options: [u8; 4],
    timeouts: [u32; 2],
    pub snd_mss: u32,
    rcv_mss: u32,
    unacked: u32,
    recovery: [u32; 7],
    last_ack_recv: u32,
    path: [u32; 2],
    pub rtt: u32,
    variation: [u32; 2],
    pub snd_cwnd: u32,
    receiving: [u32; 5],
    pacing: [u64; 2],
    bytes_acked: u64,
    received: [u32; 4],
    notsent_bytes: u32,
    statistics: [u32; 20],
    snd_wnd: u32,
}

const _: () = assert!(size_of::<Info>() == 232);

impl Info {
    pub fn of(socket: &Socket) -> Self {
        let mut info = Self::new_zeroed();
        let (fd, mut len) = (
            socket.as_fd().as_raw_fd(),
            size_of::<Self>() as libc::socklen_t,
        );
        // SAFETY: the kernel writes at most `len` bytes, and any bytes make an `Info`.
        unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            )
        };
        info
    }

    /// A closed window is the reader's doing, and says nothing of the path while its probes are answered.
    /// The kernel counts no probes while a segment is out, such as the one that fills the window's last bytes.
    pub fn is_stuck(&self) -> bool {
        match self.snd_wnd >= self.snd_mss {
            true => (self.unacked > 0 || self.notsent_bytes > 0) && self.last_ack_recv >= SILENT_MS,
            false => (self.probes > 0 || self.unacked > 0) && self.last_ack_recv >= PROBED_MS,
        }
    }
}

/// The hosts whose paths drop long packets and say nothing, with the segment size to try and until when.
#[derive(Debug, Default)]
pub(super) struct BlackHoles(HashMap<IpAddr, (u32, Duration)>);

impl BlackHoles {
    pub fn segment_size(&self, to: IpAddr, now: Duration) -> Option<u32> {
        let &(size, until) = self.0.get(&to)?;
        (now < until).then_some(size)
    }

    /// Looks at a connection that is stuck with `queued` bytes. It is the mark of a black hole that the
    /// short ones at its start got through, and no full segment ever has.
    pub fn examine(&mut self, to: IpAddr, info: &Info, queued: usize, now: Duration) {
        if self.0.len() == MAX_HOLES {
            self.0.retain(|_, (_, until)| now < *until);
        }
        let mss = info.snd_mss;
        // Options take up to 40 bytes of a segment.
        let smaller = SEGMENT_SIZES.into_iter().find(|size| size + 40 < mss);
        let is_hole = |size: &u32| {
            (2..u64::from(mss) + 1024).contains(&info.bytes_acked) && queued > *size as usize
        };
        if let Some(size) = smaller.filter(is_hole)
            && self.segment_size(to, now).is_none_or(|tried| size < tried)
            && self.0.len() < MAX_HOLES
        {
            self.0.insert(to, (size, now + HOLE_LIFE));
            tracing::warn!(
                "short packets reach {to} and segments of {mss} bytes do not, as in an MTU black hole; trying \
                 {size}. Give the path one MTU, or let ICMP's \"too big\" through"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_window_is_stuck_only_if_something_goes_unanswered() {
        for (probes, unacked, is_stuck) in [(0, 0, false), (1, 0, true), (0, 1, true)] {
            let info = Info {
                snd_mss: 1448,
                snd_wnd: 512,
                notsent_bytes: 9000,
                last_ack_recv: PROBED_MS,
                probes,
                unacked,
                ..Info::new_zeroed()
            };
            assert_eq!(info.is_stuck(), is_stuck, "{probes} {unacked}");
        }
    }

    #[test]
    fn a_black_hole_is_forgotten_and_can_be_found_again() {
        let (mut holes, to) = (BlackHoles::default(), IpAddr::from([192, 0, 2, 1]));
        let info = Info {
            snd_mss: 8948,
            bytes_acked: 100,
            ..Info::new_zeroed()
        };
        for now in [Duration::ZERO, HOLE_LIFE] {
            assert_eq!(holes.segment_size(to, now), None);
            holes.examine(to, &info, 20_000, now);
            assert_eq!(holes.segment_size(to, now + HOLE_LIFE / 2), Some(1440));
        }
    }
}
