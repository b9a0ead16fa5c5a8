//! Creating and tuning sockets.

use std::io;
use std::net::{IpAddr, SocketAddr};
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
    sockopt::set_tcp_nodelay(&socket, true)?;
    // A user timeout would also end a live peer whose window stays closed; keepalive does not.
    let seconds = |time: Duration| time.clamp(Duration::from_secs(1), MAX_KEEPALIVE);
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, seconds(silence / 2))?;
    sockopt::set_tcp_keepintvl(&socket, seconds(silence / 2 / KEEPALIVE_PROBES))?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    if ip.is_loopback() {
        // Loopback has no congestion, so an algorithm that paces only slows it down.
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
    }
    Ok(socket)
}

/// Listens on one port of the device's address and of loopback.
pub(super) fn listen(setup: &Setup) -> Result<(Listener, SocketAddr), OpenError> {
    let bind = |at: SocketAddr| -> io::Result<Socket> {
        let socket = create(at.ip(), setup.silence)?;
        // A restarted process must get the ports of a narrow range back at once.
        sockopt::set_socket_reuseaddr(&socket, setup.ports.is_some())?;
        net::bind(&socket, &at)?;
        Ok(socket)
    };
    ip::bind_allowed_port(setup, |at| {
        let mut listeners = vec![bind(at)?];
        let at = SocketAddr::try_from(net::getsockname(&listeners[0])?)?;
        if !at.ip().is_loopback() {
            match bind(SocketAddr::new(ip::loopback_for(at.ip()), at.port())) {
                // A fresh network namespace has its loopback down, and other hosts do not need it.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                loopback => listeners.push(loopback?),
            }
        }
        Ok((Listener::new(listeners)?, at))
    })
}

/// Starts to connect. The socket becomes writable when the outcome is known.
pub(super) fn dial(to: SocketAddr, setup: &Setup) -> Result<Socket, Errno> {
    let socket = create(to.ip(), setup.silence)?;
    let suits = |ip: &&IpAddr| ip.is_ipv4() == to.is_ipv4() && !ip.is_loopback();
    if !to.ip().is_loopback()
        && let Some(&source) = setup.device.addresses.iter().find(suits)
    {
        net::bind(&socket, &ip::on_device(source, 0, &setup.device))?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(errno) => Err(errno),
    }
}
