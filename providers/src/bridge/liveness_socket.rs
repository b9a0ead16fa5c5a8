//! Noticing that a peer on this host has exited, which few libfabric providers report.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use tautline_transport::Identity;

/// An abstract socket that exists as long as its endpoint, and carries nothing.
pub(super) struct LivenessSocket {
    _socket: UnixDatagram,
    prober: UnixDatagram,
    host: [u8; 6],
}

fn name(of: Identity) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("tautline-bridge-{:016x}", of.id))
}

impl LivenessSocket {
    pub fn light(identity: Identity) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&name(identity)?)?;
        socket.shutdown(std::net::Shutdown::Read)?;
        Ok(Self {
            _socket: socket,
            prober: UnixDatagram::unbound()?,
            host: identity.host,
        })
    }

    /// Whether a peer is still there. `None` if it is on another host.
    pub fn sees(&self, peer: Identity) -> Option<bool> {
        (peer.host == self.host).then(|| {
            let answer = name(peer).and_then(|name| self.prober.connect_addr(&name));
            !answer.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        })
    }
}
