//! A provider over plain UDP sockets. The reliability layer does the rest.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use spec::SPEC;
use spec::limits::{MAX_FRAME, POLL_BATCH};
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::{
    Address, Arm, Busy, Driver, Link, Loss, OpenError, Reliable, Route, Setup, SourceBuf, Wait, ip,
};

tautline_transport::driver!(Acme, path = "acme.toml");

tautline::registry! {
    /// Tautline's providers, and ours.
    pub enum Providers {
        Acme(Reliable<Acme>),
    }
}

/// The `acme` provider.
pub struct Acme {
    socket: UdpSocket,
    bound: SocketAddr,
    packet: Vec<u8>,
    setup: Setup,
}

impl Driver for Acme {
    fn open(setup: &Setup) -> Result<Self, OpenError> {
        ip::bind_allowed_port(setup, |at| {
            let socket = UdpSocket::bind(at)?;
            socket.set_nonblocking(true)?;
            Ok(Self {
                bound: socket.local_addr()?,
                socket,
                packet: Vec::new(),
                setup: setup.clone(),
            })
        })
    }

    fn iface_address(&self) -> Vec<u8> {
        ip::to_iface_address(self.bound)
    }
}

impl Datagram for Acme {
    const LINK: Link = SPEC.link;

    type Path = SocketAddr;

    fn reaches(&self, address: &Address) -> bool {
        address.iface_address(SPEC.wire_id).is_some()
    }

    fn resolve(&mut self, address: &Address) -> Result<SocketAddr, Loss> {
        let at = address
            .iface_address(SPEC.wire_id)
            .and_then(ip::from_iface_address);
        at.ok_or_else(|| Loss::misbehaved("a malformed address"))
    }

    fn route(&self, _: &SocketAddr) -> Route {
        Route::new(&SPEC, &self.setup.device.name)
    }

    fn send(&mut self, to: &SocketAddr, header: &Header, body: SourceBuf<'_>) -> Result<(), Busy> {
        self.packet.clear();
        self.packet.extend(header);
        body.append_to(&mut self.packet);
        match self.socket.send_to(&self.packet, to) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Busy),
            // Any other failure is a lost packet.
            _ => Ok(()),
        }
    }

    fn poll(&mut self, arrivals: &mut impl Arrivals<SocketAddr>) -> bool {
        self.packet.resize(HEADER + MAX_FRAME, 0);
        for count in 0..POLL_BATCH {
            let Ok((len, from)) = self.socket.recv_from(&mut self.packet) else {
                return count > 0;
            };
            match self.packet[..len].split_first_chunk() {
                Some((header, body)) => arrivals.packet(header, body.into(), || Some(from)),
                None => arrivals.rejected(),
            }
        }
        true
    }
}

impl Wait for Acme {
    fn wait_fds(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }

    fn arm(&mut self) -> Arm {
        Arm::Sleep(None)
    }
}
