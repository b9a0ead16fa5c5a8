//! Finding an endpoint by host and port.
//!
//! A client connects, shows the token and is told the endpoint's address. The socket then closes,
//! and the traffic takes the best provider that the two have in common.

#![forbid(unsafe_code)]

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::SocketType;
use tautline_transport::os::{Interest, Listener, Socket};
use tautline_transport::{Address, Transport, ip};
use zerocopy::{FromBytes, IntoBytes};

use super::Endpoint;
use super::listening::{Answer, DialRequest, MAGIC, Server};
use super::worker::Worker;
use crate::{Error, Peer, Result};

/// How long `dial` keeps trying when no timeout or deadline is set.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one of a host's addresses may stay silent before the next is tried.
const TIMEOUT_PER_TRY: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Why one try at a server failed.
enum Failure {
    /// It may yet come up.
    Absent(io::Error),
    Refused(&'static str),
}

impl<T: Transport> Endpoint<T> {
    /// Lets clients [`dial`](Endpoint::dial) this endpoint at a host and port, and returns the
    /// address that was bound. With a token, only clients that show it learn the endpoint's
    /// address. The token travels in the clear, as all traffic does.
    ///
    /// Clients appear as [`Event::Arrived`](crate::Event::Arrived) and leave as
    /// [`Event::Gone`](crate::Event::Gone).
    ///
    /// ```
    /// let config = tautline::Config::new().providers("shm");
    /// let mut server = config.open()?;
    /// let at = server.listen("127.0.0.1:0", Some("a long secret"))?;
    ///
    /// let client = std::thread::spawn(move || {
    ///     let mut client = config.open()?;
    ///     let server = client.dial(at, Some("a long secret"))?;
    ///     client.send(server, 7, b"hello")
    /// });
    /// assert_eq!(server.recv(7, &mut [0; 64])?.len, 5);
    /// # drop(server);
    /// # client.join().unwrap()?;
    /// # Ok::<(), tautline::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the port cannot be had, or [`Error::Invalid`] for a blank token.
    pub fn listen(&mut self, at: impl ToSocketAddrs, token: Option<&str>) -> Result<SocketAddr> {
        let expected = DialRequest::new(token)?;
        if token.is_some() && expected.token_len == 0 {
            return Err(Error::Invalid(
                "the token is blank, which would admit anyone; pass None for that",
            ));
        }
        let mut worker = self.enter()?;
        if worker.server.is_some() {
            return Err(Error::Invalid("this endpoint is listening already"));
        }
        let open = || -> io::Result<_> {
            let listener = TcpListener::bind(at)?;
            listener.set_nonblocking(true)?;
            let bound = listener.local_addr()?;
            let listener = Listener::new(vec![OwnedFd::from(listener).into()])?;
            worker.waiter.poller.add(&listener, 0, Interest::Read)?;
            Ok((listener, bound))
        };
        let (listener, bound) =
            open().map_err(|error| Error::os("listening for clients", error))?;
        worker.server = Some(Server { listener, expected });
        Ok(bound)
    }

    /// Connects to an endpoint that [listens](Endpoint::listen), and returns when it has answered
    /// over the route that messages will take. A server that is not up yet is tried again until the
    /// deadline, or for 30 seconds if there is none. After either side restarts, dial again.
    ///
    /// # Errors
    ///
    /// [`Error::Dial`] if it does not answer or refuses the token, [`Error::NoRoute`], or
    /// [`Error::PeerGone`] if its data port cannot be reached.
    pub fn dial(&mut self, server: impl ToSocketAddrs, token: Option<&str>) -> Result<Peer> {
        let request = DialRequest::new(token)?;
        let unresolved =
            |error| Error::Dial(format!("the server's HOST:PORT does not resolve: {error}").into());
        let places: Vec<SocketAddr> = server.to_socket_addrs().map_err(unresolved)?.collect();
        let mut worker = self.enter()?;
        let timeout = worker.time_left().unwrap_or(DEFAULT_TIMEOUT);
        worker.within(timeout, |worker| {
            let address = worker.ask_around(&places, &request)?;
            let peer = worker.engine.add_peer(&address, false)?;
            worker.engine.ping(peer)?;
            let answered = worker.block_politely(|engine| !matches!(engine.has_answered(peer), Ok(false)));
            if answered.is_err() {
                worker.engine.connect(peer)?;
                let provider = worker.engine.link.route(peer.id()).spec.name;
                worker.engine.disconnect(peer, "dialling it timed out");
                let why = format!(
                    "the server answered, but not over {provider}; check that it runs, and that the firewall lets its data ports through"
                );
                return Err(Error::Dial(why.into()));
            }
            worker.engine.has_answered(peer).map(|_| peer)
        })
    }
}

impl<T: Transport> Worker<T> {
    fn ask_around(&mut self, places: &[SocketAddr], request: &DialRequest) -> Result<Address> {
        for &at in places.iter().cycle() {
            let why = match self.within(TIMEOUT_PER_TRY, |worker| worker.ask(at, request)) {
                Ok(address) => {
                    return Address::from_bytes(&address)
                        .map_err(|why| Error::Dial(format!("{at}: {why}").into()));
                }
                Err(Failure::Refused(why)) => {
                    return Err(Error::Dial(format!("{at} {why}").into()));
                }
                Err(Failure::Absent(error)) if tautline_transport::os::is_limit(&error) => {
                    return Err(Error::os("dialling", error));
                }
                Err(Failure::Absent(error)) => error,
            };
            let _ = self.within(RETRY_PAUSE, |worker| worker.block_politely(|_| false));
            if self.time_left() == Some(Duration::ZERO) {
                let why = format!(
                    "no answer from {at}: {why}; check that the server is running and listens there"
                );
                return Err(Error::Dial(why.into()));
            }
        }
        Err(Error::Dial("the server's name has no address".into()))
    }

    /// This endpoint keeps polling meanwhile, as the server may be dialling it too.
    fn ask(
        &mut self,
        at: SocketAddr,
        request: &DialRequest,
    ) -> Result<[u8; Address::SIZE], Failure> {
        let absent = |errno: Errno| Failure::Absent(errno.into());
        let socket = Socket::new(ip::family(at.ip()), SocketType::STREAM).map_err(absent)?;
        match rustix::net::connect(&socket, &at) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {}
            Err(errno) => return Err(absent(errno)),
        }
        let (mut unsent, mut heard, mut step) = (request.as_bytes(), Vec::new(), Ok(false));
        let waited = self.block_politely(|_| {
            if step == Ok(false) {
                let sent = if unsent.is_empty() {
                    Ok(0)
                } else {
                    socket.send(unsent)
                };
                unsent = &unsent[sent.unwrap_or(0)..];
                step = sent.and_then(|_| socket.gather(&mut heard, size_of::<Answer>()));
            }
            step != Ok(false)
        });
        if !heard.iter().zip(MAGIC).all(|(got, wanted)| *got == wanted) {
            return Err(Failure::Refused("is not a Tautline server; check the port"));
        }
        waited.map_err(|_| absent(Errno::TIMEDOUT))?;
        step.map_err(absent)?;
        match Answer::read_from_bytes(&heard) {
            Ok(answer) if answer.admitted != 0 => Ok(answer.address),
            _ => Err(Failure::Refused(
                "refused the token; use the one that the server was given",
            )),
        }
    }
}
