//! An endpoint's hold on an interface: the program, and a socket on each queue.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self as unix, UnixDatagram};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Header};
use tautline_transport::{Arm, Busy, OpenError};

use super::headers::{Station, datagram_offset, put};
use super::program::{Attachment, Program};
use super::queue::{self, Queue, Sizes};
use super::spec::limits::{HEADROOM, LARGE_FRAME, MAX_PLAIN_MTU, SMALL_FRAME};
use super::spec::{Ethernet, limits};
use super::tables::{Interface, Mac, NextHop, Tables};
use crate::udp;
use crate::udp::framing::{self, LEAD, Lead};

/// The kernel frees a queue some time after the socket on it has closed.
const RELEASE_TIME: Duration = Duration::from_secs(2);
/// How soon to try again when the device has no room for a packet.
const RETRY: Duration = Duration::from_micros(100);

/// A datagram that further packets may join.
#[derive(Debug)]
struct Draft {
    to: (Mac, SocketAddr),
    frame: u64,
    len: usize,
}

#[derive(Debug)]
pub struct Bypass {
    _attachment: Attachment,
    /// The first also transmits.
    queues: Vec<Queue>,
    ticks: usize,
    draft: Option<Draft>,
    station: Station,
    interface: u32,
    tables: Tables,
    /// The longest body that a frame holds.
    pub max_body: usize,
    /// Tells other endpoints that the program on the interface is Tautline's.
    _claim: UnixDatagram,
}

/// Describes a step that failed, with the remedy for the errors that have one.
fn explain(doing: &str, name: &str, error: impl Into<io::Error>) -> OpenError {
    let error = error.into();
    let remedy = match Errno::from_io_error(&error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "xdp needs privileges: run as root, or grant them with \
             `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_perfmon,cap_ipc_lock+ep PROGRAM`"
                .into()
        }
        Some(Errno::BUSY | Errno::EXIST) => format!(
            "another XDP program or AF_XDP socket has the interface: see `ip link show {name}`, \
             and stop its owner or remove it with `ip link set {name} xdp off`"
        ),
        Some(Errno::NOBUFS) => format!(
            "the limit on locked memory is {} bytes: raise it with `ulimit -l`, or grant \
             cap_ipc_lock",
            getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX)
        ),
        Some(
            Errno::AFNOSUPPORT | Errno::NOSYS | Errno::INVAL | Errno::OPNOTSUPP | Errno::RANGE,
        ) => {
            "xdp needs Linux 5.9 or later with CONFIG_XDP_SOCKETS, and a driver that takes XDP at \
             the interface's MTU and channel count: see `dmesg`, and try an MTU of 1500"
                .into()
        }
        _ => return OpenError::os(&format!("{doing} on {name}"), error),
    };
    OpenError(format!(
        "{doing} on {name}: {error}; {remedy}; or use the udp provider"
    ))
}

fn once_released<T>(mut attempt: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    let deadline = Instant::now() + RELEASE_TIME;
    loop {
        match attempt() {
            Err(Errno::BUSY) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}

/// How many receive frames each of `count` queues gets, and whether that is enough for zero-copy.
fn frames_for_each(count: usize, ring_len: Option<usize>) -> (usize, bool) {
    let share = (limits::RECEIVE_FRAMES / count.next_power_of_two())
        .clamp(limits::MIN_QUEUE_FRAMES, limits::MAX_QUEUE_FRAMES);
    match ring_len.map(|len| (2 * len).next_power_of_two().max(share)) {
        Some(needed) if needed * count <= limits::ZERO_COPY_FRAMES => (needed, true),
        _ => (share, false),
    }
}

/// `None` if another endpoint has it. Abstract names are per network namespace, as indices are.
fn claim(interface: u32) -> io::Result<Option<UnixDatagram>> {
    let name = unix::SocketAddr::from_abstract_name(format!("tautline-xdp-{interface}"))?;
    match UnixDatagram::bind_addr(&name) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        claim => claim.map(Some),
    }
}

impl Bypass {
    /// Takes the packets for `at` off an interface. `None` if another endpoint has that.
    pub fn open(name: &str, at: SocketAddr) -> Result<Option<Self>, OpenError> {
        if cfg!(target_endian = "big") {
            return Err(OpenError("xdp needs a little-endian host; use udp".into()));
        }
        let reading = |errno| explain("reading the kernel's tables", name, errno);
        let mut tables = Tables::open().map_err(reading)?;
        let interface = tables
            .interface(name)
            .map_err(reading)?
            .ok_or_else(|| OpenError(format!("{name} is not Ethernet; use the udp provider")))?;
        queue::socket().map_err(|errno| explain("opening an AF_XDP socket", name, errno))?;
        let claim = claim(interface.index);
        let Some(claim) = claim.map_err(|error| explain("claiming xdp", name, error))? else {
            return Ok(None);
        };
        let needed = HEADROOM + Ethernet::SIZE + interface.mtu;
        let frame = needed.next_power_of_two().clamp(SMALL_FRAME, LARGE_FRAME);
        let longest = Ethernet::SIZE + interface.mtu.min(MAX_PLAIN_MTU);
        let max_datagram = longest.saturating_sub(datagram_offset(at));
        let is_jumbo = interface.mtu > MAX_PLAIN_MTU;
        let program = Program::load(at, max_datagram, limits::MAX_QUEUES, is_jumbo)
            .map_err(|errno| explain("loading the XDP program", name, errno))?;
        // First, since a driver may grant zero-copy only while it runs a program.
        // A bond would run it on its members, whose packets the bond's sockets refuse.
        let attachment = once_released(|| program.attach(interface.index, interface.is_bond))
            .map_err(|errno| explain("attaching the XDP program", name, errno))?;
        let queues = Self::open_queues(interface, frame, &program)
            .map_err(|error| explain("opening an AF_XDP socket", name, error))?;
        Ok(Some(Self {
            _attachment: attachment,
            queues,
            ticks: 0,
            draft: None,
            station: Station {
                mac: interface.mac,
                at,
                scratch: Vec::new(),
            },
            interface: interface.index,
            tables,
            max_body: max_datagram.saturating_sub(LEAD),
            _claim: claim,
        }))
    }

    fn open_queues(
        interface: Interface,
        frame: usize,
        program: &Program,
    ) -> io::Result<Vec<Queue>> {
        let count = interface.queues.clamp(1, limits::MAX_QUEUES);
        let (share, may_skip_copy) = frames_for_each(count, interface.ring_len);
        let mut queues = Vec::new();
        for number in 0..count as u32 {
            let mut queue = Queue::new(Sizes {
                frame,
                receive: share as u32,
                transmit: u32::from(number == 0) * limits::TRANSMIT_FRAMES as u32,
            })?;
            match once_released(|| queue.bind(interface.index, number, may_skip_copy)) {
                // The interface counts queues that are not switched on, too.
                Err(Errno::INVAL) if number > 0 => break,
                bound => bound?,
            }
            program.direct(number, queue.as_fd())?;
            queues.push(queue);
        }
        Ok(queues)
    }

    #[inline]
    pub fn is_zero_copy(&self) -> bool {
        self.queues[0].is_zero_copy
    }

    pub fn mode(&self) -> &'static str {
        if self.is_zero_copy() {
            "zero-copy, need-wakeup"
        } else {
            "copy"
        }
    }

    pub fn next_hop(&mut self, to: SocketAddr) -> NextHop {
        let from = self.station.at.ip();
        self.tables.next_hop(self.interface, from, to)
    }

    /// `fits` is the longest body that the path and a frame can take, and this one is no longer.
    #[inline]
    pub fn send(
        &mut self,
        to: (Mac, SocketAddr),
        fits: usize,
        header: &Header,
        body: SourceBuf<'_>,
    ) -> Result<(), Busy> {
        if (self.draft.as_ref())
            .is_some_and(|draft| draft.len + body.len() > fits || draft.to != to)
        {
            self.finish_draft();
        }
        let queue = &mut self.queues[0];
        let draft = match &mut self.draft {
            Some(draft) => draft,
            none => none.insert(Draft {
                to,
                frame: queue.reserve()?,
                len: 0,
            }),
        };
        let room = queue
            .frame(draft.frame)
            .skip(datagram_offset(to.1) + draft.len);
        put(room, &Lead::new(header, body)).copy_from(body);
        draft.len += LEAD + body.len();
        Ok(())
    }

    #[inline]
    fn finish_draft(&mut self) {
        if let Some(Draft { to, frame, len }) = self.draft.take() {
            let queue = &mut self.queues[0];
            self.station.wrap(queue.frame(frame), to, len);
            queue.submit(frame, datagram_offset(to.1) + len);
        }
    }

    #[inline]
    pub fn flush(&mut self) {
        self.finish_draft();
        self.queues[0].flush();
    }

    #[inline]
    pub fn poll(&mut self, arrivals: &mut impl Arrivals<udp::Path>) -> bool {
        self.flush();
        let (station, mut moved) = (&self.station, false);
        for queue in &mut self.queues {
            moved |= queue.receive(|frame| {
                let datagram = station.unwrap(frame).unwrap_or(SourceBuf::EMPTY);
                framing::deliver(
                    datagram,
                    || station.origin(frame).map(udp::Path::from),
                    arrivals,
                );
            });
        }
        moved
    }

    /// Wakes one queue, in case its driver missed the frames that it was given.
    pub fn tick(&mut self) {
        self.ticks = (self.ticks + 1) % self.queues.len();
        self.queues[self.ticks].wake();
    }

    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.queues.iter().map(AsFd::as_fd)
    }

    pub fn arm(&mut self) -> Arm {
        self.flush();
        Arm::Sleep(self.queues[0].is_pending().then_some(RETRY))
    }
}

#[cfg(test)]
mod tests {
    use super::frames_for_each;

    #[test]
    fn zero_copy_needs_frames_to_spare_in_every_ring() {
        assert_eq!(frames_for_each(16, Some(2048)), (4096, true));
        assert_eq!(frames_for_each(64, Some(2048)), (256, false));
        assert_eq!(frames_for_each(1, Some(256)), (2048, true));
        assert_eq!(frames_for_each(1, None), (2048, false));
    }
}
