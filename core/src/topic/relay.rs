//! Sending topics to the subscribers that have dialled.
//!
//! Each has a seat and a reader in the publisher's process, as if it were on the host. The publisher
//! sends what can go at once, and the progress thread sends the rest when its turn comes.

#![forbid(unsafe_code)]

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::reader::Reader;
use super::roster::{Roster, Seat};
use super::settings::MAX_NAME;
use super::terms::{Refusal, Terms, tag};
use crate::{
    Buffer, Completion, Config, End, Endpoint, Error, Event, Filter, Peer, Progress, Result,
    SharedBuffer,
};

/// How often a publisher that waits looks at its relay.
pub(super) const NAP: Duration = Duration::from_micros(100);
/// The context of the one receive. A send's is its feed's number.
const RECEIVE: u64 = u64::MAX;
/// A flood must not keep the publisher from returning.
const EVENTS_AT_ONCE: usize = 1024;

/// A topic, as a relay knows it.
#[derive(Clone, Debug)]
pub(super) struct Offer {
    pub roster: Arc<Roster>,
    pub buffers: SharedBuffer,
}

#[derive(Debug)]
struct Feed {
    peer: Peer,
    reader: Reader,
    seat: Seat,
    buffers: SharedBuffer,
    sent: u64,
    taken: u64,
    /// Whether a send has the message that the reader holds.
    is_sending: bool,
}

impl Feed {
    /// Sends as much as the subscriber has room for. True once the subscription has ended.
    fn forward(&mut self, endpoint: &mut Endpoint, number: u64) -> bool {
        let end = loop {
            if self.is_sending {
                return false;
            }
            self.reader.release();
            let ring = &self.reader.queue.ring;
            let is_closed = ring.is_closed();
            if !is_closed && self.sent.saturating_sub(self.taken) >= ring.shape.depth as u64 {
                return false;
            }
            let message = match self.reader.take() {
                Ok(Some(message)) => message,
                Ok(None) if !is_closed => return false,
                Err(End::Evicted) => break tag::EVICTED,
                Ok(None) | Err(_) => break tag::CLOSED,
            };
            let bytes = self
                .buffers
                .slice(message.offset..message.offset + message.len);
            let send = endpoint.post_send(self.peer, message.sequence, bytes);
            self.sent += 1;
            if endpoint.test(send).is_none() {
                endpoint.enqueue(send, number);
                self.is_sending = true;
            }
        };
        let send = endpoint.post_send(self.peer, end, Buffer::Empty);
        endpoint.detach(send);
        true
    }
}

#[derive(Debug, Default)]
struct Feeds {
    offers: HashMap<Vec<u8>, Offer>,
    feeds: HashMap<u64, Feed>,
    /// The feed of each peer that has joined. It may have ended.
    joined: HashMap<Peer, u64>,
    next: u64,
}

impl Feeds {
    fn forward(&mut self, endpoint: &mut Endpoint) {
        if !self.feeds.is_empty() {
            endpoint.batch(|it| self.feeds.retain(|number, feed| !feed.forward(it, *number)));
        }
    }

    fn serve(&mut self, endpoint: &mut Endpoint) {
        self.forward(endpoint);
        for _ in 0..EVENTS_AT_ONCE {
            match endpoint.try_next_event() {
                Some(Event::Done {
                    context: RECEIVE,
                    completion,
                }) => self.hear(endpoint, completion),
                Some(Event::Done { context, .. }) => self.resume(endpoint, context, |feed| {
                    feed.is_sending = false;
                }),
                Some(Event::Gone(gone)) => {
                    let number = self.joined.remove(&gone.peer);
                    number.and_then(|number| self.feeds.remove(&number));
                }
                Some(_) => {}
                None => break,
            }
        }
    }

    fn resume(&mut self, endpoint: &mut Endpoint, number: u64, change: impl FnOnce(&mut Feed)) {
        if let Some(feed) = self.feeds.get_mut(&number) {
            change(feed);
            if endpoint.batch(|endpoint| feed.forward(endpoint, number)) {
                self.feeds.remove(&number);
            }
        }
    }

    fn hear(&mut self, endpoint: &mut Endpoint, completion: Completion) {
        let bytes = completion.buffer.into_vec();
        if let Ok(message) = completion.result {
            match (message.tag, self.joined.get(&message.peer)) {
                (tag::TAKEN, Some(&number)) => self.resume(endpoint, number, |feed| {
                    feed.taken = message.data.unwrap_or(0);
                }),
                (tag::JOIN | tag::ASK, None) => {
                    let offer = self.offers.get(&bytes[..message.len]).cloned();
                    self.answer(endpoint, message.peer, offer, message.tag == tag::JOIN);
                }
                _ => endpoint.abort(message.peer),
            }
        }
        listen(endpoint, bytes);
    }

    fn answer(&mut self, endpoint: &mut Endpoint, peer: Peer, offer: Option<Offer>, joins: bool) {
        let admitted = offer.ok_or(Refusal::Unknown).and_then(|offer| {
            let seat = joins.then(|| offer.roster.admit()).transpose()?;
            Ok((offer, seat.map(|(seat, _)| seat)))
        });
        let terms = match &admitted {
            Ok((offer, seat)) => Terms::new(
                offer.roster.queue.ring.shape,
                seat.as_ref().map_or(0, |it| it.first),
            ),
            Err(why) => Terms::refusing(*why),
        };
        // One that keeps asking and never receives would otherwise fill this side's memory.
        if endpoint
            .try_send(peer, tag::TERMS, terms.as_bytes())
            .is_err()
        {
            return endpoint.abort(peer);
        }
        if let Ok((Offer { roster, buffers }, Some(seat))) = admitted {
            let reader = Reader::new(
                Arc::clone(&roster.queue),
                Arc::clone(&seat.cursor),
                seat.first,
            );
            let feed = Feed {
                peer,
                reader,
                seat,
                buffers,
                sent: 0,
                taken: 0,
                is_sending: false,
            };
            self.next += 1;
            self.feeds.insert(self.next, feed);
            self.joined.insert(peer, self.next);
            self.resume(endpoint, self.next, |_| {});
        }
    }
}

fn listen(endpoint: &mut Endpoint, into: Vec<u8>) {
    let receive = endpoint.post_recv(Filter::ANY_TAG, into);
    endpoint.enqueue(receive, RECEIVE);
}

/// What publishers and the progress thread take turns with. It is empty once the relay has gone.
#[derive(Debug)]
struct Shared {
    state: Mutex<Option<(Endpoint, Feeds)>>,
    /// Asks whoever has the lock for one more turn, so that a publisher never waits for it.
    is_due: AtomicBool,
    /// Without any, a message needs no turn.
    has_feeds: AtomicBool,
}

impl Shared {
    fn serve(&self) {
        self.is_due.store(true, SeqCst);
        loop {
            // Either the asker gets the lock, or the one that lets go of it sees the request.
            fence(SeqCst);
            if !self.is_due.load(SeqCst) {
                return;
            }
            let mut state = match self.state.try_lock() {
                Ok(state) => state,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => return,
            };
            self.is_due.swap(false, SeqCst);
            if let Some((endpoint, feeds)) = &mut *state {
                feeds.serve(endpoint);
                let has_feeds = !feeds.feeds.is_empty();
                // The publisher may have committed a message since, and not seen this.
                if !self.has_feeds.swap(has_feeds, SeqCst) && has_feeds {
                    self.is_due.store(true, SeqCst);
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<(Endpoint, Feeds)>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One port, for any number of topics.
#[derive(Debug)]
pub(super) struct Relay {
    pub at: SocketAddr,
    token: Option<String>,
    process: u32,
    shared: Arc<Shared>,
}

impl Relay {
    /// The relay of this process that listens there, or else a new one.
    pub fn get(at: impl ToSocketAddrs, token: Option<&str>, config: &Config) -> Result<Arc<Self>> {
        static ALL: Mutex<Vec<Weak<Relay>>> = Mutex::new(Vec::new());
        let places = at
            .to_socket_addrs()
            .map_err(|error| Error::os("listening for subscribers", error))?;
        let (places, process) = (Vec::from_iter(places), std::process::id());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|relay| relay.strong_count() > 0);
        let mut known = all.iter().filter_map(Weak::upgrade);
        if let Some(relay) = known.find(|it| it.process == process && places.contains(&it.at)) {
            let differs = Error::Invalid("topics that share a port must share its token");
            return (relay.token.as_deref() == token)
                .then_some(relay)
                .ok_or(differs);
        }
        let mut endpoint = config.clone().progress(Progress::Auto).open()?;
        let at = endpoint.listen(&places[..], token)?;
        let shared = Arc::new(Shared {
            state: Mutex::new(None),
            is_due: AtomicBool::new(false),
            has_feeds: AtomicBool::new(false),
        });
        let (weak, mut state) = (Arc::downgrade(&shared), shared.lock());
        endpoint.on_background_progress(move || {
            weak.upgrade().inspect(|shared| shared.serve());
            true
        });
        listen(&mut endpoint, vec![0; MAX_NAME]);
        *state = Some((endpoint, Feeds::default()));
        drop(state);
        let relay = Arc::new(Self {
            at,
            token: token.map(Into::into),
            process,
            shared,
        });
        all.push(Arc::downgrade(&relay));
        Ok(relay)
    }

    fn with<R: Default>(&self, work: impl FnOnce(&mut Endpoint, &mut Feeds) -> R) -> R {
        let result = (self.shared.lock().as_mut()).map(|(endpoint, feeds)| work(endpoint, feeds));
        self.shared.serve();
        result.unwrap_or_default()
    }

    pub fn offer(&self, name: &str, offer: Offer) {
        self.with(|_, feeds| feeds.offers.insert(name.into(), offer));
    }

    /// Follows each message, and its fence.
    #[inline]
    pub fn forward(&self) {
        if self.shared.has_feeds.load(SeqCst) {
            self.serve();
        }
    }

    /// Sends what is new, and hears what subscribers have said.
    pub fn serve(&self) {
        self.shared.serve();
    }

    /// Sends the rest of a topic that has closed, to those who take it in time.
    pub fn withdraw(&self, roster: &Arc<Roster>, patience: Duration) {
        let began = Instant::now();
        let is_its = |feed: &Feed| Arc::ptr_eq(&feed.seat.roster, roster);
        self.with(|endpoint, feeds| {
            feeds
                .offers
                .retain(|_, offer| !Arc::ptr_eq(&offer.roster, roster));
            endpoint.set_timeout(Some(patience));
        });
        while began.elapsed() < patience && self.with(|_, feeds| feeds.feeds.values().any(is_its)) {
            std::thread::sleep(NAP);
        }
        self.with(|endpoint, feeds| {
            for (_, late) in feeds.feeds.extract_if(|_, feed| is_its(feed)) {
                endpoint.abort(late.peer);
            }
        });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // The progress thread may be the last to let go of `shared`, and must not close an endpoint.
        let state = self.shared.lock().take();
        drop(state);
    }
}
