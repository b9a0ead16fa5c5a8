//! Creating and tuning sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, SocketType, sockopt};
use tautline_transport::os::{Listener, Socket};
use tautline_transport::{OpenError, Setup, ip};

const KEEPALIVE_PROBES: u32 = 4;
/// The kernel takes keepalive times of 1 to this many seconds.
const MAX_KEEPALIVE: Duration = Duration::from_secs(32767);

/// Accepted sockets inherit all of this from their listener.
fn create(ip: IpAddr, silence: Duration) -> Result<Socket, Errno> {
    let socket = Socket::new(ip::family(ip), SocketType::STREAM)?.withheld();
    tune(&socket, silence)?;
    if ip.is_loopback() || ip.is_unspecified() {
        // Loopback has no congestion, so an algorithm that paces only slows it down.
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
    Ok(socket)
}

pub(super) fn tune(socket: &Socket, silence: Duration) -> Result<(), Errno> {
    sockopt::set_tcp_nodelay(socket, true)?;
    // A user timeout would also end a live peer whose window stays closed; keepalive does not.
    let seconds = |time: Duration| time.clamp(Duration::from_secs(1), MAX_KEEPALIVE);
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, seconds(silence / 2))?;
    sockopt::set_tcp_keepintvl(socket, seconds(silence / 2 / KEEPALIVE_PROBES))?;
    sockopt::set_tcp_keepcnt(socket, KEEPALIVE_PROBES)
}

/// The host's congestion control, which a caller from another host gets in place of its listener's. The
/// other way round would not do, since pacing cannot be turned off again.
pub(super) fn usual_congestion_control() -> Option<String> {
    sockopt::tcp_congestion(Socket::new(net::AddressFamily::INET, SocketType::STREAM).ok()?).ok()
}

/// Sets an option that a connection can do without.
pub(super) fn set_option(
    socket: &Socket,
    (level, name): (libc::c_int, libc::c_int),
    value: libc::c_int,
) {
    let (fd, len) = (
        socket.as_fd().as_raw_fd(),
        size_of_val(&value) as libc::socklen_t,
    );
    // SAFETY: the kernel reads one integer.
    unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) };
}

/// One of a socket's two addresses, as its interface has it.
pub(super) fn ip_of(end: Option<net::SocketAddrAny>) -> Option<IpAddr> {
    Some(SocketAddr::try_from(end?).ok()?.ip().to_canonical())
}

/// Listens on one port: of every address, or else of the allowed devices' and of loopback.
pub(super) fn listen(setup: &Setup) -> Result<(Listener, u16), OpenError> {
    let bind = |ip: IpAddr, port| -> io::Result<Socket> {
        let socket = create(ip, setup.silence)?;
        // A restarted process must get the ports of a narrow range back at once.
        sockopt::set_socket_reuseaddr(&socket, setup.ports.is_some())?;
        if ip == Ipv6Addr::UNSPECIFIED {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &ip::on_device(ip, port, &setup.device))?;
        Ok(socket)
    };
    let mut offered = setup.device.offered_addresses();
    offered.extend(
        offered
            .first()
            .filter(|ip| !ip.is_loopback())
            .map(|&ip| ip::loopback_for(ip)),
    );
    ip::bind_allowed_port(setup, |at| {
        let (first, rest) = match offered.split_first() {
            Some((&first, rest)) if !setup.device.is_unconfined => (bind(first, at.port())?, rest),
            _ => match bind(Ipv6Addr::UNSPECIFIED.into(), at.port()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
                // The kernel may lack IPv6.
                both => (
                    both.or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into(), at.port()))?,
                    &[][..],
                ),
            },
        };
        let port = SocketAddr::try_from(net::getsockname(&first)?)?.port();
        let mut listeners = vec![first];
        for &ip in rest {
            match bind(ip, port) {
                // A fresh network namespace has its loopback down, and a new IPv6 address is on trial.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                listener => listeners.push(listener?),
            }
        }
        Ok((Listener::new(listeners)?, port))
    })
}

/// Starts to connect. The socket becomes writable when the outcome is known.
pub(super) fn dial(
    to: SocketAddr,
    segment_size: Option<u32>,
    setup: &Setup,
) -> Result<Socket, Errno> {
    let (socket, device) = (create(to.ip(), setup.silence)?, &setup.device);
    if let Some(size) = segment_size {
        set_option(
            &socket,
            (libc::SOL_TCP, libc::TCP_MAXSEG),
            size as libc::c_int,
        );
    }
    let suits = |ip: &IpAddr| ip.is_ipv4() == to.is_ipv4() && !ip.is_loopback();
    // The kernel chooses the source, unless its choice is a device that the user has ruled out.
    if !device.is_unconfined
        && !to.ip().is_loopback()
        && ip::Reach::of(to, device).0 != ip::Reach::Routed
        && let Some(source) = device.offered_addresses().into_iter().find(suits)
    {
        // Connections to different places can then share a port.
        set_option(&socket, (libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT), 1);
        net::bind(&socket, &ip::on_device(source, 0, device))?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(errno) => Err(errno),
    }
}
