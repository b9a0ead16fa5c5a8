//! One bound socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SocketFlags, SocketType, sockopt};
use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Header};
use tautline_transport::os::Socket;
use tautline_transport::{Busy, OpenError, Setup, ip};

use super::inbox::Inbox;
use super::message::set_option;
use super::outbox::Outbox;
use super::path::Path;
use super::spec::limits::SOCKET_BUFFER;

/// How many polls read a socket after it was used.
const WARM_POLLS: u32 = 1024;
/// After this many reads in a row that found something, the dearer call for a batch pays.
const FLOWING: u8 = 2;
/// The bytes of an IP and a UDP header.
const IPV4_OVERHEAD: usize = 28;
const IPV6_OVERHEAD: usize = 48;

#[derive(Debug)]
pub struct Port {
    socket: Socket,
    outbox: Outbox,
    warmth: u32,
    /// How many reads in a row have found something.
    streak: u8,
    pub too_big_reports: u32,
}

fn create(at: SocketAddr) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(ip::family(at.ip()), SocketType::DGRAM, flags, None)
}

/// Binds one port on the device's address and on loopback.
pub fn open(setup: &Setup) -> Result<(Vec<Port>, SocketAddr), OpenError> {
    ip::bind_allowed_port(setup, |at| {
        let mut ports = vec![Port::bind(at)?];
        let at = SocketAddr::try_from(net::getsockname(&ports[0])?)?;
        if !at.ip().is_loopback() {
            match Port::bind(SocketAddr::new(ip::loopback_for(at.ip()), at.port())) {
                Ok(loopback) => ports.push(loopback),
                // Loopback is down, which matters only to peers on this host.
                Err(Errno::ADDRNOTAVAIL) => {}
                Err(errno) => return Err(io::Error::from(errno)),
            }
        }
        Ok((ports, at))
    })
}

/// The longest UDP payload that the kernel believes to cross a path whole.
pub fn longest_datagram(mut from: SocketAddr, to: SocketAddr) -> Result<usize, Errno> {
    let socket = create(to)?;
    if !to.ip().is_loopback() {
        from.set_port(0);
        net::bind(&socket, &from)?;
    }
    net::connect(&socket, &to)?;
    Ok(match to {
        SocketAddr::V4(_) => (sockopt::ip_mtu(&socket)? as usize).saturating_sub(IPV4_OVERHEAD),
        SocketAddr::V6(_) => (sockopt::ipv6_mtu(&socket)? as usize).saturating_sub(IPV6_OVERHEAD),
    })
}

impl Port {
    fn bind(at: SocketAddr) -> Result<Self, Errno> {
        let socket = create(at)?;
        let (level, reports) = match at {
            SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_RECVERR),
            SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_RECVERR),
        };
        set_option(socket.as_fd(), level, reports, 1)?;
        sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER)?;
        sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER)?;
        // Kernels before 5.0 lack one or both of these, and then move one packet at a time.
        let _ = set_option(socket.as_fd(), libc::SOL_UDP, libc::UDP_GRO, 1);
        let can_segment = set_option(socket.as_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        net::bind(&socket, &at)?;
        Ok(Self {
            socket: Socket::from(socket).withheld(),
            outbox: Outbox::new(can_segment),
            warmth: 0,
            streak: 0,
            too_big_reports: 0,
        })
    }

    #[inline]
    pub fn send(&mut self, to: &Path, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        self.warmth = WARM_POLLS;
        if self.outbox.push(to, header, body) {
            return Ok(());
        }
        self.flush();
        self.outbox.push(to, header, body).then_some(()).ok_or(Busy)
    }

    #[inline]
    pub fn flush(&mut self) {
        self.outbox.flush(self.socket.as_fd());
    }

    /// Whether there is work that no arrival will announce.
    pub fn is_stalled(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Has the next poll read this socket.
    #[inline]
    pub fn nudge(&mut self) {
        self.warmth = self.warmth.max(1);
    }

    /// Counts a poll, and says whether it should read this socket.
    #[inline]
    pub fn cool(&mut self) -> bool {
        let was_warm = self.warmth > 0;
        self.warmth -= u32::from(was_warm);
        was_warm
    }

    #[inline]
    pub fn poll(&mut self, inbox: &mut Inbox, arrivals: &mut impl Arrivals<Path>) -> bool {
        self.flush();
        let socket = self.socket.as_fd();
        let read = if self.streak >= FLOWING {
            inbox.read_many(socket, arrivals)
        } else {
            inbox.read_one(socket, arrivals)
        };
        self.streak = read.map_or(0, |()| self.streak.saturating_add(1));
        let has_reports = self.outbox.has_failed || !matches!(read, Ok(()) | Err(Errno::AGAIN));
        if has_reports {
            self.outbox.has_failed =
                Inbox::read_reports(socket, &mut self.too_big_reports, arrivals);
        }
        // A read that met an error has not shown the socket to be empty.
        let moved = read != Err(Errno::AGAIN);
        if moved {
            self.warmth = WARM_POLLS;
        }
        moved
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
