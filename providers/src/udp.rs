//! UDP through kernel sockets, with batched system calls and segmentation offload.

pub(crate) mod framing;
mod inbox;
mod message;
mod outbox;
mod path;
mod port;

tautline_transport::driver!(Udp, builtin = "udp");

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, Header, MIN_BODY};
use tautline_transport::{
    Address, Arm, Busy, Described, Driver, Link, Loss, LossKind, OpenError, Route, Setup, Wait, ip,
};

use self::framing::LEAD;
use self::inbox::Inbox;
pub use self::path::Path;
use self::port::Port;
use self::spec::limits;

/// A socket that has been quiet is read on one poll in this many.
const QUIET_POLLS: u32 = 64;
/// How soon to try again when the kernel has no room for a packet.
const RETRY: Duration = Duration::from_micros(100);

/// The `udp` provider.
#[derive(Debug)]
pub struct Udp {
    /// The socket on the device's address, then the one on loopback if that is another.
    ports: Vec<Port>,
    /// The socket that was last used, which every poll reads.
    recent: usize,
    polls: u32,
    inbox: Inbox,
    pub(crate) bound: SocketAddr,
    setup: Setup,
}

impl Udp {
    /// Reads the sockets that were used lately, and on one call in `quiet_polls` all of them.
    #[inline]
    pub(crate) fn poll_lazily(
        &mut self,
        quiet_polls: u32,
        arrivals: &mut impl Arrivals<Path>,
    ) -> bool {
        self.polls = self.polls.wrapping_add(1);
        let reads_all = self.polls.is_multiple_of(quiet_polls);
        let mut moved = false;
        for (at, port) in self.ports.iter_mut().enumerate() {
            if (port.cool() || reads_all) && port.poll(&mut self.inbox, arrivals) {
                (moved, self.recent) = (true, at);
            }
        }
        moved
    }

    fn too_big_reports(&self) -> u32 {
        self.ports[0].too_big_reports
    }

    fn measure(&self, to: SocketAddr) -> rustix::io::Result<usize> {
        let datagram = port::longest_datagram(self.bound, to)?.min(limits::MAX_DATAGRAM);
        Ok(datagram.saturating_sub(LEAD).max(MIN_BODY))
    }
}

impl Datagram for Udp {
    const LINK: Link = spec::SPEC.link;
    type Path = Path;

    fn reaches(&self, address: &Address) -> bool {
        let at = address
            .iface_address(spec::SPEC.wire_id)
            .and_then(ip::from_iface_address);
        at.is_some_and(|at| at.is_ipv4() == self.bound.is_ipv4())
    }

    fn resolve(&mut self, address: &Address) -> Result<Path, Loss> {
        let to = ip::destination(address, &self.setup)?;
        if self.bound.ip().is_loopback() && !to.ip().is_loopback() {
            let why = "it is on another host or in another network namespace, and this endpoint \
                       uses only loopback; give this one a device with TAUTLINE_DEVICE";
            return Err(Loss::new(LossKind::Unreachable, why));
        }
        let fits = self.measure(to);
        let fits = fits.map_err(|errno| Loss::os(&format!("finding a route to {to}"), errno))?;
        Ok(Path {
            to,
            max_body: fits,
            fits,
            measured_at: self.too_big_reports(),
        })
    }

    fn route(&self, path: &Path) -> Route {
        let device = ip::carrier(&self.setup.device, path.to.ip().is_loopback());
        // One train of packets, for the kernel to cut.
        let train = outbox::train_length(LEAD + path.max_body) * path.max_body;
        Route {
            max_frame: path.max_body,
            max_stream_frame: limits::MAX_STREAM_FRAME.min(train),
            ..Route::new(Self::SPEC, device)
        }
    }

    #[inline]
    fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        self.recent = usize::from(to.to.ip().is_loopback()) * (self.ports.len() - 1);
        self.ports[self.recent].send(to, header, body)
    }

    #[inline]
    fn flush(&mut self) {
        self.ports.iter_mut().for_each(Port::flush);
    }

    #[inline]
    fn poll(&mut self, arrivals: &mut impl Arrivals<Path>) -> bool {
        self.ports[self.recent].nudge();
        self.poll_lazily(QUIET_POLLS, arrivals)
    }

    fn tick(&mut self, _now: Duration, _arrivals: &mut impl Arrivals<Path>) {
        self.ports.iter_mut().for_each(Port::nudge);
    }

    fn refresh(&mut self, path: &mut Path) -> Option<usize> {
        if path.measured_at != self.too_big_reports() {
            path.fits = self.measure(path.to).ok()?.min(path.max_body);
            path.measured_at = self.too_big_reports();
        }
        Some(path.fits)
    }
}

impl Driver for Udp {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        let (ports, bound) = port::open(setup)?;
        Ok(Self {
            ports,
            recent: 0,
            polls: 0,
            inbox: Inbox::default(),
            bound,
            setup: setup.clone(),
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        ip::to_iface_address(self.bound)
    }
}

impl Wait for Udp {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.ports.iter().map(AsFd::as_fd).collect()
    }

    fn arm(&mut self) -> Arm {
        Arm::Sleep(self.ports.iter().any(Port::is_stalled).then_some(RETRY))
    }

    fn disarm(&mut self) {
        self.ports.iter_mut().for_each(Port::nudge);
    }
}
