//! Learning whether a peer is there, without libfabric.
//!
//! Few providers report an exit. And PSM's first send to an address waits for its answer, and aborts
//! the process if none comes. So each endpoint has a door, at which others knock first.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
use tautline_transport::os::{Socket, coarse_now, is_turned_off};
use tautline_transport::{Identity, OpenError, Setup};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

/// Knocks that are under way at once. Each takes a descriptor.
const MAX_KNOCKS: usize = 64;
/// A knock without an answer gives way to a new one after this long.
const PATIENCE: Duration = Duration::from_millis(200);
/// An answer that may be older than this proves nothing.
const FRESH: Duration = Duration::from_secs(2);
/// The most knocks that one call answers, on each socket.
const BUDGET: usize = 256;

/// A door's IPv4 address and port, or zeros if it has none.
pub(super) type Place = [u8; 6];

/// One of a peer's libfabric endpoints: 0 for the one that takes packets, or a side port's serial.
#[derive(Clone, Copy)]
pub(super) struct Callee {
    pub identity: Identity,
    pub place: Place,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    /// It is there, or there is no way to know.
    Enter,
    Gone,
    NotYet,
}

pub(super) struct Door {
    /// An abstract socket, and one for other hosts if the provider needs knocks.
    sockets: Vec<Socket>,
    prober: Socket,
    identity: Identity,
    /// Set if the provider needs knocks.
    pub place: Option<Place>,
    knocks: HashMap<[u64; 2], (Socket, Duration)>,
}

fn name(of: Identity) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("tautline-bridge-{:016x}", of.id).as_bytes())
}

fn socket(family: AddressFamily) -> Result<Socket, Errno> {
    Socket::new(family, SocketType::DGRAM)
}

impl Door {
    pub fn open(setup: &Setup) -> Result<Self, OpenError> {
        let near = || -> io::Result<_> {
            // A forked child that kept it would hide this process's death.
            let near = socket(AddressFamily::UNIX)?.withheld();
            net::bind(&near, &name(setup.identity)?)?;
            Ok((near, socket(AddressFamily::UNIX)?))
        };
        let (near, prober) =
            near().map_err(|error| OpenError::os("binding a Unix socket", error))?;
        let mut door = Self {
            sockets: vec![near],
            prober,
            identity: setup.identity,
            place: (setup.spec.limit("blocking_connect") > Some(0)).then_some([0; _]),
            knocks: HashMap::default(),
        };
        let is_off = is_turned_off("TAUTLINE_PSM_KNOCK");
        let mut setup = setup.clone();
        setup
            .device
            .addresses
            .retain(|address| address.is_ipv4() && !is_off);
        if let Some(place) = door
            .place
            .as_mut()
            .filter(|_| !setup.device.addresses.is_empty())
        {
            let far = tautline_transport::ip::bind_allowed_port(&setup, UdpSocket::bind)?;
            if let Ok(SocketAddr::V4(at)) = far.local_addr() {
                place[..4].copy_from_slice(&at.ip().octets());
                place[4..].copy_from_slice(&at.port().to_be_bytes());
            }
            far.set_nonblocking(true)
                .map_err(|error| OpenError::os("binding a UDP socket", error))?;
            door.sockets
                .push(Socket::from(OwnedFd::from(far)).withheld());
        }
        Ok(door)
    }

    /// Whether a peer still exists. `None` if it is on another host.
    pub fn sees(&self, peer: Identity) -> Option<bool> {
        (peer.host == self.identity.host).then(|| {
            name(peer).and_then(|name| net::connect(&self.prober, &name)) != Err(Errno::CONNREFUSED)
        })
    }

    /// Whether the first send to an endpoint may go now. Ask until the answer is not `NotYet`.
    #[cold]
    pub fn knock(&mut self, callee: Callee) -> Answer {
        let is_near = callee.identity.host == self.identity.host;
        if self.place.is_none()
            || callee.identity == self.identity
            || !is_near && callee.place == [0; 6]
        {
            return Answer::Enter;
        }
        let (question, now) = ([callee.identity.id, callee.serial], coarse_now());
        let mut is_there = [0];
        let heard = match self.knocks.get(&question) {
            Some((socket, since)) if now < *since + FRESH => {
                match net::recv(socket, &mut is_there, RecvFlags::empty()) {
                    Err(Errno::AGAIN) if now < *since + PATIENCE => return Answer::NotYet,
                    heard => heard.map(drop),
                }
            }
            _ => Err(Errno::AGAIN),
        };
        self.knocks.remove(&question);
        let heard = heard.or_else(|error| match error {
            Errno::AGAIN => self.begin(callee, is_near, now).and(Err(Errno::AGAIN)),
            error => Err(error),
        });
        match heard {
            Ok(()) if is_there == [1] => Answer::Enter,
            Ok(()) | Err(Errno::CONNREFUSED) => Answer::Gone,
            Err(Errno::AGAIN | Errno::INTR) => Answer::NotYet,
            // There is no route, or a firewall forbids it. The fabric may work all the same.
            // A host that is down gives no error before the knock has been replaced.
            Err(Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::PERM | Errno::ACCESS) => {
                Answer::Enter
            }
            Err(_) => Answer::NotYet,
        }
    }

    fn begin(&mut self, callee: Callee, is_near: bool, now: Duration) -> Result<(), Errno> {
        if self.knocks.len() == MAX_KNOCKS {
            return Ok(());
        }
        let socket = socket(if is_near {
            AddressFamily::UNIX
        } else {
            AddressFamily::INET
        })?;
        if is_near {
            // The answer needs a name to go to.
            net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
            net::connect(&socket, &name(callee.identity)?)?;
        } else {
            let [a, b, c, d, port @ ..] = callee.place;
            let at = SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), u16::from_be_bytes(port));
            net::connect(&socket, &at)?;
        }
        let question = [callee.identity.id, callee.serial];
        net::send(
            &socket,
            question.map(U64::new).as_bytes(),
            SendFlags::NOSIGNAL,
        )?;
        self.knocks.insert(question, (socket, now));
        Ok(())
    }

    /// Answers those who knock. `side_port` is the serial of the one that is open.
    pub fn tick(&mut self, now: Duration, side_port: Option<u64>) {
        if self.place.is_none() {
            return;
        }
        let is_full = self.knocks.len() == MAX_KNOCKS;
        let keep = if is_full { PATIENCE } else { FRESH };
        self.knocks.retain(|_, (_, since)| now < *since + keep);
        for socket in &self.sockets {
            for _ in 0..BUDGET {
                let mut question = [U64::ZERO; 2];
                let received = net::recvfrom(socket, question.as_mut_bytes(), RecvFlags::empty());
                let Ok((_, len, from)) = received else {
                    break;
                };
                let [id, serial] = question.map(U64::get);
                let is_here = id == self.identity.id && (serial == 0 || Some(serial) == side_port);
                if let Some(from) = from.filter(|_| len == size_of_val(&question)) {
                    let _ = net::sendto(socket, &[is_here.into()], SendFlags::NOSIGNAL, &from);
                }
            }
        }
    }
}
