//! A rank other than 0.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::Duration;

use super::frame::Frame;
use crate::backend::{Backend, Place};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::stream::{Stream, malformed};

/// How long past its deadline a member waits to be told who is missing.
const GRACE: Duration = Duration::from_secs(2);
/// Keeps one silent address of a name from using up the whole deadline.
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Member {
    hub: Stream,
    address: String,
    size: usize,
}

impl Member {
    /// Keeps dialling, since rank 0 and even its host name may appear late.
    pub fn join(address: &str, place: Place, token: &[u8], deadline: Deadline) -> Result<Self> {
        let token = token.to_vec();
        let hello = Frame::Hello { place, token };
        let mut pause = Duration::from_millis(5);
        loop {
            let cause = match dial(address, deadline) {
                Ok(hub) => {
                    let mut member = Self {
                        hub,
                        address: address.to_owned(),
                        size: place.size,
                    };
                    match member.exchange(&hello, deadline) {
                        Ok(Frame::Ready) => return Ok(member),
                        // A hub that is crowded by strangers hangs up on some callers unheard.
                        Err(error) if hung_up(&error) => error.to_string(),
                        other => return Err(member.explain(other, deadline)),
                    }
                }
                Err(error) => error.to_string(),
            };
            tracing::debug!(address, cause, "rank 0 is not there yet");
            thread::sleep(pause.min(deadline.left()));
            if deadline.passed() {
                return Err(deadline.missed(format!("rank 0 at {address} ({cause})")));
            }
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    fn exchange(&mut self, request: &Frame, deadline: Deadline) -> io::Result<Frame> {
        // If the hub has closed, what it said last explains more than this failure would.
        drop(self.hub.send(&request.encode(), deadline));
        match self.hub.receive(Frame::parse, deadline) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                let grace = Deadline::after(GRACE);
                drop(self.hub.send(&Frame::GiveUp.encode(), grace));
                self.hub.receive(Frame::parse, grace).map_err(|_| error)
            }
            answer => answer,
        }
    }

    fn explain(&self, answer: io::Result<Frame>, deadline: Deadline) -> Error {
        let address = &self.address;
        let error = match answer {
            Ok(Frame::TimedOut(missing)) => return Error::TimedOut(missing),
            Ok(Frame::Failed(cause)) => return Error::Failed(cause),
            Ok(_) => malformed("it spoke out of turn"),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::TimedOut => deadline.missed(format!("rank 0 at {address}")),
            ErrorKind::InvalidData => Error::Failed(format!("{address} is not rank 0: {error}")),
            _ => Error::Failed(format!("rank 0 at {address} left the job: {error}")),
        }
    }
}

impl Backend for Member {
    fn all_gather(&mut self, mine: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let mut answer = self.exchange(&Frame::Data(mine.to_vec()), deadline);
        let mut all = Vec::new();
        loop {
            match answer {
                Ok(Frame::Data(bytes)) => all.push(bytes),
                other => return Err(self.explain(other, deadline)),
            }
            if all.len() == self.size {
                return Ok(all);
            }
            answer = self.hub.receive(Frame::parse, deadline);
        }
    }

    fn barrier(&mut self, deadline: Deadline) -> Result<()> {
        match self.exchange(&Frame::Ready, deadline) {
            Ok(Frame::Ready) => Ok(()),
            other => Err(self.explain(other, deadline)),
        }
    }
}

fn hung_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
    )
}

fn dial(address: &str, deadline: Deadline) -> io::Result<Stream> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for candidate in super::resolve(address, deadline).map_err(io::Error::other)? {
        outcome = outcome.or_else(|_| connect(candidate, deadline));
    }
    outcome
}

fn connect(address: SocketAddr, deadline: Deadline) -> io::Result<Stream> {
    let limit = deadline
        .left()
        .clamp(Duration::from_millis(1), CONNECT_LIMIT);
    let socket = TcpStream::connect_timeout(&address, limit)?;
    // Dialling an unused local port can be given that very port, and so reach itself.
    // Closing with a reset frees the port for rank 0 at once.
    if socket.local_addr()? == socket.peer_addr()? {
        rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    socket.set_nodelay(true)?;
    Ok(Stream::new(socket))
}

pub(super) fn resolve(address: &str, deadline: Deadline) -> Result<Vec<SocketAddr>> {
    if let Ok(numeric) = address.parse() {
        return Ok(vec![numeric]);
    }
    let name = address.to_owned();
    deadline
        .run(&format!("a look-up of {address}"), move || {
            name.to_socket_addrs().map(Vec::from_iter)
        })?
        .map_err(|error| Error::Failed(format!("cannot resolve {address}: {error}")))
}
