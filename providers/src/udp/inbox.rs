//! Reading packets, and the network's reports on those that were sent.

use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use tautline_hw::datagram::{Arrivals, Header};
use tautline_hw::{Loss, LossKind};

use super::Path;
use super::message::{self, Incoming};
use super::spec::limits::RECEIVE_BATCH;

/// The kernel may join a train of packets into one message of this length.
const MAX_MESSAGE: usize = 1 << 16;
/// How many reports one poll reads at most.
const REPORT_BATCH: usize = 64;

#[derive(Debug)]
pub struct Inbox(Box<[u8]>);

impl Default for Inbox {
    fn default() -> Self {
        Self(vec![0; RECEIVE_BATCH * MAX_MESSAGE].into())
    }
}

impl Inbox {
    /// Delivers the packets of up to `N` messages.
    #[inline]
    pub fn read<const N: usize>(
        &mut self,
        socket: BorrowedFd<'_>,
        arrivals: &mut impl Arrivals<Path>,
    ) -> Result<()> {
        let buffer = &mut self.0[..N * MAX_MESSAGE];
        let mut notes = [Incoming::NONE; N];
        let count = message::receive(socket, buffer, &mut notes, 0)?;
        for (note, room) in notes[..count].iter().zip(buffer.chunks(MAX_MESSAGE)) {
            let segment = note.number((libc::SOL_UDP, libc::UDP_GRO));
            let segment = segment.map_or(note.len, |len| len as usize);
            for packet in room[..note.len].chunks(segment.max(1)) {
                match packet.split_first_chunk() {
                    Some((header, body)) => {
                        arrivals.packet(header, body.into(), || note.peer().map(Path::from));
                    }
                    None => arrivals.rejected(),
                }
            }
        }
        Ok(())
    }

    /// Reads ICMP errors, counting those that say "too big". Says whether any may be left.
    ///
    /// Only a closed port proves that a peer is gone. A host that cannot be reached may be back.
    #[cold]
    pub fn read_reports(
        socket: BorrowedFd<'_>,
        too_big: &mut u32,
        arrivals: &mut impl Arrivals<Path>,
    ) -> bool {
        for _ in 0..REPORT_BATCH {
            let (mut quote, mut notes) = (Header::default(), [Incoming::NONE]);
            if message::receive(socket, &mut quote, &mut notes, libc::MSG_ERRQUEUE).is_err() {
                return false;
            }
            let [note] = notes;
            let errno = note.number((libc::SOL_IP, libc::IP_RECVERR));
            let errno = errno.or_else(|| note.number((libc::SOL_IPV6, libc::IPV6_RECVERR)));
            if errno == Some(Errno::MSGSIZE.raw_os_error()) {
                *too_big = too_big.wrapping_add(1);
            } else if errno == Some(Errno::CONNREFUSED.raw_os_error())
                && note.len == quote.len()
                && let Some(to) = note.peer()
            {
                let why = format!(
                    "nothing listens on UDP {to}: its process ended, it closed its endpoint, or a \
                     firewall rejects the port"
                );
                arrivals.bounced(&to.into(), Some(&quote), Loss::new(LossKind::Exited, why));
            }
        }
        true
    }
}
