//! Finding an endpoint by host and port.
//!
//! A client connects, shows the token and is told the endpoint's address. The socket then closes,
//! and the traffic takes the best provider that the two have in common. Over `tcp` it comes to the same
//! host and port.

#![forbid(unsafe_code)]

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use tautline_transport::os::{Interest, Listener};
use tautline_transport::{Address, Transport};

use super::Endpoint;
use super::inquiry::{Inquiry, RETRY_PAUSE};
use super::listening::{DialRequest, Server};
use super::worker::Worker;
use crate::{Error, Peer, Result};

/// How long `dial` keeps trying when no timeout or deadline is set.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long one of a host's addresses may stay silent before the next is tried.
pub(super) const TIMEOUT_PER_TRY: Duration = Duration::from_secs(3);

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
        worker.server = Some(Server {
            listener,
            expected,
            strangers: 0,
        });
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
        let unresolved =
            |error| Error::Dial(format!("the server's HOST:PORT does not resolve: {error}").into());
        let places: Vec<SocketAddr> = server.to_socket_addrs().map_err(unresolved)?.collect();
        let mut worker = self.enter()?;
        let timeout = worker.time_left().unwrap_or(DEFAULT_TIMEOUT);
        worker.within(timeout, |worker| {
            let address = worker.ask_around(&places, token)?;
            let peer = worker.engine.add_peer(&address, false)?;
            worker.engine.ping(peer)?;
            let answered =
                worker.block_politely(|engine| !matches!(engine.has_answered(peer), Ok(false)));
            if answered.is_err() {
                return Err(worker.stop_dialling(peer));
            }
            worker.engine.has_answered(peer).map(|_| peer)
        })
    }
}

impl<T: Transport> Worker<T> {
    /// Gives up on a server that has told its address, and then not answered there.
    pub(super) fn stop_dialling(&mut self, peer: Peer) -> Error {
        if let Err(gone) = self.engine.connect(peer) {
            return gone;
        }
        let provider = self.engine.link.route(peer.id()).spec.name;
        let who = self.engine.state.who(peer.id());
        self.engine.disconnect(peer, "dialling it timed out");
        let why = format!(
            "the server, {who}, answered, but not over {provider}; check that it runs, and that the firewall lets its data ports through"
        );
        Error::Dial(why.into())
    }

    /// This endpoint keeps polling meanwhile, as the server may be dialling it too.
    fn ask_around(&mut self, places: &[SocketAddr], token: Option<&str>) -> Result<Address> {
        for &at in places.iter().cycle() {
            let (mut inquiry, mut answer) = (Inquiry::new(at, token)?, Ok(None));
            let _ = self.within(TIMEOUT_PER_TRY, |worker| {
                worker.block_politely(|_| {
                    if matches!(answer, Ok(None)) {
                        answer = inquiry.poll();
                    }
                    !matches!(answer, Ok(None)) || inquiry.has_failed()
                })
            });
            if let Some(address) = answer? {
                return Ok(address);
            }
            let _ = self.within(RETRY_PAUSE, |worker| worker.block_politely(|_| false));
            if self.time_left() == Some(Duration::ZERO) {
                return Err(inquiry.give_up());
            }
        }
        Err(Error::Dial("the server's name has no address".into()))
    }
}
