//! Packets that wait for one system call, in trains that the kernel or the NIC cuts apart.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use rustix::net::{SendFlags, sendto};
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::Header;
use zerocopy::IntoBytes;

use super::framing::{LEAD, Lead};
use super::message::{self, Outgoing};
use super::path::Path;
use super::spec::limits::SEND_BATCH;

/// The limits of a train, in every kernel that has `UDP_SEGMENT`.
const MAX_SEGMENTS: usize = 64;
const MAX_TRAIN: usize = 65_000;

/// How many datagrams of `len` bytes make a full train.
pub fn train_length(len: usize) -> usize {
    (MAX_TRAIN / len).min(MAX_SEGMENTS)
}

#[derive(Debug)]
struct Train {
    to: SocketAddr,
    start: usize,
    end: usize,
    segment: usize,
    /// How many more datagrams may join.
    room: usize,
}

impl Train {
    fn is_single(&self) -> bool {
        self.end - self.start == self.segment
    }
}

#[derive(Debug)]
pub struct Outbox {
    bytes: Vec<u8>,
    trains: Vec<Train>,
    can_segment: bool,
    /// Whether a call has failed, which is how the kernel says that it has reports.
    pub has_failed: bool,
}

impl Outbox {
    pub fn new(can_segment: bool) -> Self {
        Self {
            bytes: Vec::new(),
            trains: Vec::new(),
            can_segment,
            has_failed: false,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    /// Adds a packet, if there is room.
    #[inline]
    pub fn push(&mut self, path: &Path, header: &Header, body: SourceBuf<'_>) -> bool {
        let (to, start, len) = (path.to, self.bytes.len(), LEAD + body.len());
        let is_full = self.trains.len() == SEND_BATCH || start >= SEND_BATCH * MAX_TRAIN;
        match self.trains.last_mut() {
            Some(last)
                if last.is_single() && last.segment + body.len() <= path.fits && last.to == to =>
            {
                last.end += len;
                last.segment += len;
                last.room = last.room.min(train_length(last.segment) - 1);
            }
            Some(last) if last.room > 0 && len <= last.segment && last.to == to => {
                last.end += len;
                last.room = if len < last.segment { 0 } else { last.room - 1 };
            }
            _ if is_full => return false,
            _ => self.trains.push(Train {
                to,
                start,
                end: start + len,
                segment: len,
                room: usize::from(self.can_segment) * (train_length(len) - 1),
            }),
        }
        self.bytes
            .extend_from_slice(Lead::new(header, body).as_bytes());
        body.append_to(&mut self.bytes);
        true
    }

    /// Sends what the kernel has room for. What it refuses counts as lost.
    #[inline]
    pub fn flush(&mut self, socket: BorrowedFd<'_>) {
        while !self.is_empty() {
            let sent = match self.send(socket) {
                Ok(sent) => sent,
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(errno) => self.send_first_in_pieces(socket, errno),
            };
            // A batch that stops short swallows its error.
            self.has_failed |= sent < self.trains.len();
            self.trains.drain(..sent);
        }
        self.bytes.clear();
    }

    #[inline]
    fn send(&self, socket: BorrowedFd<'_>) -> Result<usize> {
        if let [only] = &self.trains[..]
            && only.is_single()
        {
            let packet = &self.bytes[only.start..only.end];
            return sendto(socket, packet, SendFlags::empty(), &only.to).map(|_| 1);
        }
        let trains = self.trains.iter().map(|train| Outgoing {
            to: train.to,
            bytes: &self.bytes[train.start..train.end],
            segment: train.segment,
        });
        message::send::<SEND_BATCH>(socket, trains)
    }

    /// The error may belong to an earlier packet, or mean that the path's MTU has shrunk. Single
    /// packets get through in both cases.
    #[cold]
    fn send_first_in_pieces(&mut self, socket: BorrowedFd<'_>, errno: Errno) -> usize {
        self.has_failed = true;
        // This one says that the device cannot checksum a train.
        self.can_segment &= errno != Errno::IO;
        let train = &self.trains[0];
        for packet in self.bytes[train.start..train.end].chunks(train.segment) {
            let _ = sendto(socket, packet, SendFlags::empty(), &train.to);
        }
        1
    }
}
