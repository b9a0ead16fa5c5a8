//! The asking side of the exchange of addresses, which never waits.

#![forbid(unsafe_code)]

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketType;
use tautline_transport::os::{Socket, is_limit};
use tautline_transport::{Address, Identity, Mark, PROVIDERS, ip};
use zerocopy::{FromBytes, IntoBytes};

use super::listening::{Answer, DialRequest, MAGIC};
use crate::{Error, Result};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Asks an endpoint that [listens](crate::Endpoint::listen) for its address. It is the first step of
/// [`Endpoint::dial`](crate::Endpoint::dial), for a program that cannot wait.
#[derive(Debug)]
pub struct Inquiry {
    at: SocketAddr,
    request: DialRequest,
    attempt: Option<Attempt>,
    /// Why the last attempt found no server, and when.
    absence: Option<(Errno, Instant)>,
}

#[derive(Debug)]
struct Attempt {
    socket: Socket,
    sent: usize,
    heard: Vec<u8>,
}

impl Inquiry {
    /// Nothing is sent before the first [`poll`](Inquiry::poll).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the token is too long.
    pub fn new(at: SocketAddr, token: Option<&str>) -> Result<Self> {
        Ok(Self {
            at,
            request: DialRequest::new(token)?,
            attempt: None,
            absence: None,
        })
    }

    /// The address, once it has come. That of a server on another host leads to where it was asked. A server that is not there is tried again and again.
    ///
    /// # Errors
    ///
    /// [`Error::Dial`] if it refuses the token or is some other program, or [`Error::System`].
    pub fn poll(&mut self) -> Result<Option<Address>> {
        if self
            .absence
            .is_some_and(|(_, when)| when.elapsed() < RETRY_PAUSE)
        {
            return Ok(None);
        }
        let (at, is_whole) = (self.at, self.step());
        let refused = |why: &str| Error::Dial(format!("{at}{why}").into());
        let heard = self.attempt.as_ref().map_or(&[][..], |it| &it.heard);
        if !heard.iter().zip(MAGIC).all(|(got, wanted)| *got == wanted) {
            return Err(refused(" is not a Tautline server; check the port"));
        }
        match (is_whole, Answer::read_from_bytes(heard)) {
            (Ok(false), _) => Ok(None),
            (Ok(true), Ok(answer)) if answer.admitted != 0 => Address::from_bytes(&answer.address)
                .map(|address| Some(as_dialled(address, at)))
                .map_err(|why| refused(&format!(": {why}"))),
            (Ok(true), _) => Err(refused(
                " refused the token; use the one that the server was given",
            )),
            (Err(errno), _) if is_limit(&errno.into()) => Err(Error::os("dialling", errno)),
            (Err(errno), _) => {
                (self.attempt, self.absence) = (None, Some((errno, Instant::now())));
                Ok(None)
            }
        }
    }

    /// True once the answer is whole.
    fn step(&mut self) -> Result<bool, Errno> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            none => {
                let socket = Socket::new(ip::family(self.at.ip()), SocketType::STREAM)?;
                match rustix::net::connect(&socket, &self.at) {
                    Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
                    Err(errno) => return Err(errno),
                }
                none.insert(Attempt {
                    socket,
                    sent: 0,
                    heard: Vec::new(),
                })
            }
        };
        if let unsent @ [_, ..] = &self.request.as_bytes()[attempt.sent..] {
            attempt.sent += attempt.socket.send(unsent)?;
        }
        (attempt.socket).gather(&mut attempt.heard, size_of::<Answer>())
    }

    /// Whether the server has turned out not to be there so far.
    pub(super) fn has_failed(&self) -> bool {
        self.absence.is_some()
    }

    /// The error for a caller that will wait no longer.
    pub fn give_up(&self) -> Error {
        let why = io::Error::from(self.absence.map_or(Errno::TIMEDOUT, |(errno, _)| errno));
        let at = self.at;
        let words = format!(
            "no answer from {at}: {why}; check that the server is running and listens there"
        );
        Error::Dial(words.into())
    }
}

/// Puts the place where a server answered before its own socket addresses, which may mean nothing here.
/// Whatever that crowds out is offered again on contact.
fn as_dialled(address: Address, at: SocketAddr) -> Address {
    let sockets = PROVIDERS
        .iter()
        .find(|spec| spec.select.fallback)
        .map(|spec| spec.wire_id);
    let is_elsewhere = Identity::generate().is_ok_and(|own| own.host != address.identity().host);
    let Some(id) = sockets.filter(|&id| is_elsewhere && address.iface_address(id).is_some()) else {
        return address;
    };
    let dialled = ip::to_iface_address(SocketAddr::new(at.ip().to_canonical(), at.port()));
    let Some(mut new) = address.without_links().with_link(id, &dialled) else {
        return address;
    };
    // The network provider is last but for the fallback, and matters most.
    for (other, entry) in Vec::from_iter(address.links())
        .into_iter()
        .rev()
        .filter(|(other, _)| *other != id)
    {
        new = new.with_link(other, entry).unwrap_or(new);
    }
    let own = ip::offered(&address, id);
    let ips = Vec::from_iter(
        own.iter()
            .map(SocketAddr::ip)
            .filter(|ip| !ip.is_loopback()),
    );
    match ip::pack(&ips, own.first().map_or(0, SocketAddr::port), new.room()) {
        entry if entry.is_empty() => new,
        entry => new.with_link(id, &entry).unwrap_or(new),
    }
    .with_mark(Mark::Dialled)
}
