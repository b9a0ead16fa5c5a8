//! Sending topics to the subscribers that have dialled.
//!
//! Each has a feed: a seat and a reader in the publisher's process, as if it were on the host.

#![forbid(unsafe_code)]

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};

use foldhash::HashMap;
use zerocopy::IntoBytes;

use super::reader::Reader;
use super::roster::{Roster, Seat};
use super::settings::MAX_NAME;
use super::terms::{Refusal, Terms, tag};
use crate::{Buffer, Completion, End, Endpoint, Event, Filter, Peer, SharedBuffer};

/// The context of the one receive. A send's is its feed's number.
const RECEIVE: u64 = u64::MAX;
/// A flood must not keep the publisher from returning.
const EVENTS_AT_ONCE: usize = 1024;

/// A topic, as a relay knows it.
#[derive(Debug)]
pub(super) struct Offer {
    /// No other on its relay has it.
    pub number: u64,
    pub roster: Arc<Roster>,
    pub buffers: SharedBuffer,
    /// Without any, a message needs no turn.
    pub has_feeds: AtomicBool,
    /// Whether it is in the relay's list of topics with news.
    pub is_listed: AtomicBool,
}

#[derive(Debug)]
struct Feed {
    peer: Peer,
    reader: Reader,
    _seat: Seat,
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

/// All the topics and feeds of one endpoint.
#[derive(Debug, Default)]
pub(super) struct Feeds {
    pub offers: HashMap<Vec<u8>, Arc<Offer>>,
    feeds: HashMap<u64, Feed>,
    /// The feeds of each offer, and of each peer that has joined. They may have ended.
    of_offer: HashMap<u64, Vec<u64>>,
    joined: HashMap<Peer, u64>,
    next: u64,
}

impl Feeds {
    pub fn new(endpoint: &mut Endpoint) -> Self {
        listen(endpoint, vec![0; MAX_NAME]);
        Self::default()
    }

    pub fn add(&mut self, name: &str, roster: Arc<Roster>, buffers: SharedBuffer) -> Arc<Offer> {
        self.next += 1;
        let offer = Arc::new(Offer {
            number: self.next,
            roster,
            buffers,
            has_feeds: AtomicBool::new(false),
            is_listed: AtomicBool::new(false),
        });
        self.offers.insert(name.into(), Arc::clone(&offer));
        offer
    }

    /// Sends what is new in one topic.
    pub fn forward(&mut self, endpoint: &mut Endpoint, offer: &Offer) {
        let Some(numbers) = self.of_offer.get_mut(&offer.number) else {
            return;
        };
        endpoint.batch(|endpoint| {
            numbers.retain(|number| match self.feeds.entry(*number) {
                Entry::Occupied(mut feed) => {
                    let has_ended = feed.get_mut().forward(endpoint, *number);
                    has_ended.then(|| feed.remove()).is_none()
                }
                Entry::Vacant(_) => false,
            });
        });
        offer.has_feeds.store(!numbers.is_empty(), SeqCst);
    }

    /// How many messages a topic's feeds have sent, unless all have ended.
    pub fn sent(&self, offer: &Offer) -> Option<u64> {
        let numbers = self.of_offer.get(&offer.number)?;
        let feeds = numbers.iter().filter_map(|number| self.feeds.get(number));
        feeds.map(|feed| feed.sent).reduce(u64::wrapping_add)
    }

    /// Cuts off the subscribers that a topic still has.
    pub fn abort(&mut self, endpoint: &mut Endpoint, offer: &Offer) {
        let numbers = self.of_offer.remove(&offer.number).unwrap_or_default();
        for feed in numbers.iter().filter_map(|it| self.feeds.remove(it)) {
            endpoint.abort(feed.peer);
        }
    }

    /// Hears what subscribers have said, and goes on with the feeds that were waiting.
    pub fn serve(&mut self, endpoint: &mut Endpoint) {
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

    fn answer(
        &mut self,
        endpoint: &mut Endpoint,
        peer: Peer,
        offer: Option<Arc<Offer>>,
        joins: bool,
    ) {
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
        if let Ok((offer, Some(seat))) = admitted {
            let reader = Reader::new(
                Arc::clone(&offer.roster.queue),
                Arc::clone(&seat.cursor),
                seat.first,
            );
            let feed = Feed {
                peer,
                reader,
                _seat: seat,
                buffers: offer.buffers.clone(),
                sent: 0,
                taken: 0,
                is_sending: false,
            };
            self.next += 1;
            self.feeds.insert(self.next, feed);
            self.joined.insert(peer, self.next);
            self.of_offer
                .entry(offer.number)
                .or_default()
                .push(self.next);
            // Either the publisher sees this after its next message, or the feed sees that message.
            offer.has_feeds.store(true, SeqCst);
            fence(SeqCst);
            self.forward(endpoint, &offer);
        }
    }
}

fn listen(endpoint: &mut Endpoint, into: Vec<u8>) {
    let receive = endpoint.post_recv(Filter::ANY_TAG, into);
    endpoint.enqueue(receive, RECEIVE);
}
