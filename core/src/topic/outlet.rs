//! One topic's place on a relay, from `listen` to its publisher's end.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::feeds::Offer;
use super::relay::Relay;
use super::roster::Roster;
use super::settings::Topic;
use super::terms::Slow;
use crate::{Result, SharedBuffer};

/// How often a publisher that waits looks at its relay.
pub(super) const NAP: Duration = Duration::from_micros(100);
/// How long a topic's end waits for subscribers that may lose messages.
const LINGER: Duration = Duration::from_secs(1);
/// How long it waits for the others to take one more, if there is no timeout.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Debug)]
pub(super) struct Outlet {
    relay: Arc<Relay>,
    offer: Arc<Offer>,
}

impl Outlet {
    pub fn open(
        topic: &Topic,
        roster: Arc<Roster>,
        buffers: SharedBuffer,
        at: impl ToSocketAddrs,
        token: Option<&str>,
    ) -> Result<Self> {
        let (name, relay) = (topic.name()?, Relay::get(at, token, &topic.config)?);
        let offer = relay.with(|_, feeds| feeds.add(name, roster, buffers));
        Ok(Self { relay, offer })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.relay.at
    }

    /// Follows each message, and its fence.
    #[inline]
    pub fn forward(&self) {
        if self.offer.has_feeds.load(SeqCst) {
            self.serve();
        }
    }

    /// Sends what is new, and hears what subscribers have said.
    pub fn serve(&self) {
        self.relay.serve(&self.offer);
    }

    /// Sends the rest of a topic that has closed, to those who take it in time.
    pub fn close(self, topic: &Topic) {
        let (Self { relay, offer }, loses_nothing) = (self, topic.shape.slow == Slow::Wait);
        let patience = match loses_nothing {
            true => topic.config.timeout.unwrap_or(PATIENCE),
            false => LINGER,
        };
        relay.with(|endpoint, feeds| {
            feeds.offers.retain(|_, other| other.number != offer.number);
            feeds.forward(endpoint, &offer);
            endpoint.set_timeout(Some(patience));
        });
        let (mut since, mut before) = (Instant::now(), 0);
        while let Some(sent) = relay.with(|_, feeds| feeds.sent(&offer)) {
            if loses_nothing && std::mem::replace(&mut before, sent) != sent {
                since = Instant::now();
            } else if since.elapsed() >= patience {
                break;
            }
            std::thread::sleep(NAP);
        }
        relay.with(|endpoint, feeds| feeds.abort(endpoint, &offer));
    }
}
