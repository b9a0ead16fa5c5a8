//! Letting the kernel merge a burst of writes, without stranding its end.
//!
//! During a burst Nagle's algorithm is on, and headers ask the receiver for an acknowledgement. What
//! the kernel holds back leaves with that, whatever the sender does next.
#![forbid(unsafe_code)]

use std::time::Duration;

use rustix::net::sockopt;
use tautline_transport::os::{Socket, fine_now};

use super::sockets::set_option;
use super::spec::limits::{ANSWER_GAP_NS, BURST_GAP_NS, GATHERING_NS, MAX_MERGED};

/// After a burst of so many writes, the next is merged from its start.
const LONG_BURST: u32 = 4;

fn nanos(count: usize) -> Duration {
    Duration::from_nanos(count as u64)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    /// The last write asked for an acknowledgement, so the next may wait for that.
    Announced,
    Holding,
}

/// The sender's part.
#[derive(Debug, Default)]
pub(super) struct Merging {
    stage: Stage,
    /// When the last write returned.
    wrote_at: Duration,
    /// The writes of this burst so far.
    writes: u32,
    /// Whether anything has been read since the last.
    pub has_read: bool,
}

impl Merging {
    /// Precedes a write of `len` bytes. True if that is to ask for an acknowledgement.
    #[inline]
    pub fn before_write(&mut self, socket: &Socket, len: usize) -> bool {
        let gap = if std::mem::take(&mut self.has_read) {
            ANSWER_GAP_NS
        } else {
            BURST_GAP_NS
        };
        let (is_first, is_long) = (fine_now() > self.wrote_at + nanos(gap), len > MAX_MERGED);
        if is_first || is_long {
            self.release(socket);
        }
        let is_alone = is_first && std::mem::take(&mut self.writes) < LONG_BURST;
        self.writes = self.writes.saturating_add(1);
        self.stage = match self.stage {
            _ if is_alone || is_long => return false,
            Stage::Idle => Stage::Announced,
            Stage::Announced if sockopt::set_tcp_nodelay(socket, false).is_err() => {
                Stage::Announced
            }
            Stage::Announced | Stage::Holding => Stage::Holding,
        };
        true
    }

    #[inline]
    pub fn after_write(&mut self) {
        self.wrote_at = fine_now();
    }

    /// Whether a program that polls is waiting, and not merely between two sends.
    #[inline]
    pub fn has_paused(&self) -> bool {
        fine_now() > self.wrote_at + nanos(ANSWER_GAP_NS / 2)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.stage == Stage::Holding
    }

    /// Ends the burst, and sends what the kernel holds.
    #[inline]
    pub fn release(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.stage) == Stage::Holding {
            // A socket that refuses is broken, which the next read reports.
            let _ = sockopt::set_tcp_nodelay(socket, true);
        }
    }
}

/// The receiver's part.
#[derive(Debug, Default)]
pub(super) struct Acknowledging {
    /// Whether the latest header asked for it. Its frame may end in a later read.
    is_asked: bool,
    is_owed: bool,
    /// When it is to be given, once a poll has found it owed.
    due: Option<Duration>,
}

impl Acknowledging {
    #[inline]
    pub fn note_header(&mut self, asks: bool) {
        (self.is_asked, self.is_owed) = (asks, self.is_owed | asks);
    }

    #[inline]
    pub fn note_bytes(&mut self) {
        self.is_owed |= self.is_asked;
    }

    #[inline]
    pub fn is_owed(&self) -> bool {
        self.is_owed
    }

    /// Follows a write that has carried the acknowledgement.
    #[inline]
    pub fn forget(&mut self) {
        (self.is_owed, self.due) = (false, None);
    }

    /// Acknowledges if that `is_urgent`, or once the sender has had time to write more.
    pub fn settle(&mut self, socket: &Socket, is_urgent: bool) {
        let mut is_due = |now| now >= *self.due.get_or_insert(now + nanos(GATHERING_NS));
        if self.is_owed && (is_urgent || is_due(fine_now())) {
            self.forget();
            // Left on, it would acknowledge each write as it comes, and none would be held. An even
            // value turns it off before the next can come, but only if an acknowledgement was due.
            for value in [2, 0] {
                set_option(socket, (libc::SOL_TCP, libc::TCP_QUICKACK), value);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_write_is_held_only_after_one_that_asked_for_an_acknowledgement() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nodelay(true).unwrap();
        let socket = Socket::from(OwnedFd::from(stream));
        let mut merging = Merging::default();
        let (mut has_asked, mut held) = (false, 0);
        for turn in 0..2000 {
            let is_first = turn % 11 == 0 || turn % 29 == 0;
            merging.wrote_at = if is_first {
                Duration::ZERO
            } else {
                Duration::MAX / 2
            };
            let len = if turn % 17 == 0 { MAX_MERGED + 1 } else { 8 };
            let asks = merging.before_write(&socket, len);
            let is_held = !sockopt::tcp_nodelay(&socket).unwrap();
            assert!(!is_held || (has_asked && asks && !is_first));
            (has_asked, held) = (asks, held + u32::from(is_held));
        }
        assert!(held > 500, "{held}");
    }
}
