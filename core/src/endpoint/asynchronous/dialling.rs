//! [`Endpoint::dial`], without holding up the thread.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tautline_transport::{Address, Transport};
use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::time::sleep;

use crate::endpoint::Endpoint;
use crate::endpoint::inquiry::{Inquiry, RETRY_PAUSE};
use crate::endpoint::server::{DEFAULT_TIMEOUT, TIMEOUT_PER_TRY};
use crate::endpoint::waiting::POLITE_PAUSE;
use crate::{Error, Peer, Result};

/// One attempt to reach a server, and its deadline.
pub(crate) struct Dialling {
    began: Instant,
    timeout: Duration,
}

impl Dialling {
    pub fn new<T: Transport>(endpoint: &Endpoint<T>) -> Self {
        let timeout = endpoint.read(|worker| worker.time_left()).flatten();
        Self {
            began: Instant::now(),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        }
    }

    pub fn time_left(&self) -> Duration {
        self.timeout.saturating_sub(self.began.elapsed())
    }

    /// The address of the endpoint that listens there.
    pub async fn ask(&self, server: impl ToSocketAddrs, token: Option<&str>) -> Result<Address> {
        let unresolved =
            |error| Error::Dial(format!("the server's HOST:PORT does not resolve: {error}").into());
        let places: Vec<SocketAddr> = lookup_host(server).await.map_err(unresolved)?.collect();
        for &at in places.iter().cycle() {
            let (mut inquiry, began) = (Inquiry::new(at, token)?, Instant::now());
            loop {
                if let Some(address) = inquiry.poll()? {
                    return Ok(address);
                } else if self.time_left().is_zero() {
                    return Err(inquiry.give_up());
                } else if inquiry.has_failed() || began.elapsed() > TIMEOUT_PER_TRY {
                    break sleep(RETRY_PAUSE).await;
                }
                sleep(POLITE_PAUSE).await;
            }
        }
        Err(Error::Dial("the server's name has no address".into()))
    }

    /// Begins to connect.
    pub fn greet<T: Transport>(endpoint: &mut Endpoint<T>, address: &Address) -> Result<Peer> {
        let engine = &mut endpoint.enter()?.engine;
        let peer = engine.add_peer(address, false)?;
        engine.ping(peer).map(|()| peer)
    }

    /// Whether the server has answered over the route that messages will take.
    pub fn has_answered<T: Transport>(
        &self,
        endpoint: &mut Endpoint<T>,
        peer: Peer,
    ) -> Result<bool> {
        let mut worker = endpoint.enter()?;
        match worker.engine.has_answered(peer)? {
            false if self.time_left().is_zero() => Err(worker.stop_dialling(peer)),
            has_answered => Ok(has_answered),
        }
    }
}
