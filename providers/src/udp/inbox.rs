//! Reading packets, and the network's reports on those that were sent.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, recvfrom};
use tautline_transport::datagram::Arrivals;
use tautline_transport::{Loss, LossKind};
use zerocopy::{FromZeros, IntoBytes};

use super::framing::{self, LEAD, Lead};
use super::message::{self, Incoming};
use super::path::Path;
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
    #[inline]
    pub fn read_one(
        &mut self,
        socket: BorrowedFd<'_>,
        arrivals: &mut impl Arrivals<Path>,
    ) -> Result<()> {
        let (len, _, from) = recvfrom(socket, &mut self.0[..MAX_MESSAGE], RecvFlags::empty())?;
        let origin = || SocketAddr::try_from(from.clone()?).ok().map(Path::from);
        framing::deliver(self.0[..len].into(), origin, arrivals);
        Ok(())
    }

    pub fn read_many(
        &mut self,
        socket: BorrowedFd<'_>,
        arrivals: &mut impl Arrivals<Path>,
    ) -> Result<()> {
        let mut notes = [Incoming::NONE; RECEIVE_BATCH];
        let count = message::receive(socket, &mut self.0, &mut notes, 0)?;
        for (note, room) in notes[..count].iter().zip(self.0.chunks(MAX_MESSAGE)) {
            framing::deliver(
                room[..note.len].into(),
                || note.peer().map(Path::from),
                arrivals,
            );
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
            let (mut quote, mut notes) = (Lead::new_zeroed(), [Incoming::NONE]);
            if message::receive(socket, quote.as_mut_bytes(), &mut notes, libc::MSG_ERRQUEUE)
                .is_err()
            {
                return false;
            }
            let [note] = notes;
            let errno = note.number((libc::SOL_IP, libc::IP_RECVERR));
            let errno = errno.or_else(|| note.number((libc::SOL_IPV6, libc::IPV6_RECVERR)));
            if errno == Some(Errno::MSGSIZE.raw_os_error()) {
                *too_big = too_big.wrapping_add(1);
            } else if errno == Some(Errno::CONNREFUSED.raw_os_error())
                && note.len == LEAD
                && let Some(to) = note.peer()
            {
                let why = format!(
                    "nothing listens on UDP {to}: its process ended, it closed its endpoint, or a \
                     firewall rejects the port"
                );
                arrivals.bounced(
                    &to.into(),
                    Some(&quote.header),
                    Loss::new(LossKind::Exited, why),
                );
            }
        }
        true
    }
}
