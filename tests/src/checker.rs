//! Random use of the whole API by several endpoints, and the judge of what they then report.
//!
//! An [`Actor`] never waits, so the same one runs in the simulation and in a process. Whoever drives
//! it adds the stops and the kills.

mod judge;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tautline::{
    Access, Address, Atomic, Completion, Endpoint, Error, Filter, Label, Level, Message, Peer,
    SharedBuffer, Target, Ticket, Transport,
};

pub use self::judge::{Fact, Outcome, judge};
use crate::endpoints::pattern;

/// The most actors that a run may have had, each with its own part of every window.
pub const ACTORS: usize = 8;
const TAGS: u64 = 3;
const MAX_PENDING: usize = 24;
/// Where the parts of a window begin. A counter comes first.
const PARTS: usize = 8;

#[derive(Clone, Copy)]
enum Role {
    Send {
        to: usize,
        number: u64,
        level: Level,
    },
    /// `place` is its place in the order of posting.
    Receive {
        place: u64,
    },
    Add {
        to: usize,
    },
    Put {
        to: usize,
        seed: u64,
        len: usize,
    },
    Get {
        to: usize,
        seed: u64,
    },
}

/// What an actor knows of another.
struct Other {
    address: Address,
    key: u64,
    peer: Peer,
    sent: u64,
    /// The sends on this handle that have succeeded, and that no flush has covered yet.
    accepted: Vec<u64>,
    /// Whether a put, or the get that checks it, is under way or may still land.
    is_putting: bool,
}

/// One endpoint's program.
pub struct Actor<T: Transport> {
    /// It must be [`progress`](Endpoint::progress)ed by its driver only to play the progress thread.
    pub endpoint: Endpoint<T>,
    /// What it has seen, for the [`judge`].
    pub facts: Vec<Fact>,
    /// The key of its window.
    pub key: u64,
    number: usize,
    rng: Rng,
    /// One for each way that a message can take.
    lens: Vec<usize>,
    window: SharedBuffer,
    others: BTreeMap<usize, Other>,
    pending: Vec<(Ticket, Role)>,
    posted: u64,
    /// Whether time passes by itself, so that a call can time out.
    has_clock: bool,
}

impl<T: Transport> Actor<T> {
    /// The actor with this number, whose messages have up to these lengths, the longest last.
    pub fn new(
        mut endpoint: Endpoint<T>,
        number: usize,
        seed: u64,
        lens: &[usize],
        has_clock: bool,
    ) -> Self {
        let window = endpoint
            .alloc(PARTS + ACTORS * lens[lens.len() - 1])
            .unwrap();
        Self {
            key: endpoint.register(&window, Access::ReadWrite).into(),
            endpoint,
            facts: Vec::new(),
            number,
            rng: Rng::with_seed(seed ^ (number as u64) << 40),
            lens: lens.into(),
            window,
            others: BTreeMap::new(),
            pending: Vec::new(),
            posted: 0,
            has_clock,
        }
    }

    /// Tells it of another.
    pub fn meet(&mut self, number: usize, address: Address, key: u64) {
        let peer = self.endpoint.peer(&address).unwrap();
        let other = Other {
            address,
            key,
            peer,
            sent: 0,
            accepted: Vec::new(),
            is_putting: false,
        };
        self.others.insert(number, other);
    }

    fn longest(&self) -> usize {
        self.lens[self.lens.len() - 1]
    }

    fn len(&mut self) -> usize {
        let most = self.lens[self.rng.usize(..self.lens.len())];
        self.rng.usize(most / 2..=most)
    }

    /// Does one random thing. With `hangs_up`, that may be to end a connection.
    pub fn step(&mut self, hangs_up: bool) {
        self.collect();
        let Some(to) = self.rng.choice(self.others.keys().copied()) else {
            return;
        };
        let has_room = self.pending.len() < MAX_PENDING;
        match self.rng.u8(..40) {
            0..12 if has_room => self.send(to),
            12..24 if self.receives() < MAX_PENDING / 4 => {
                let filter =
                    [Filter::ANY_TAG, Filter::tag(self.rng.u64(..TAGS))][self.rng.usize(..2)];
                let from = filter.from_peer(self.others[&to].peer);
                let filter = [filter, filter, from][self.rng.usize(..3)];
                self.receive(filter);
            }
            24..27 if has_room => {
                let ticket = self
                    .endpoint
                    .post_atomic(self.target(to), Atomic::Add(1u64));
                self.pending.push((ticket, Role::Add { to }));
            }
            27..29 if has_room && !self.others[&to].is_putting => {
                let (seed, len) = (self.rng.u64(..), self.len());
                let ticket = self.endpoint.post_put(self.part(to), pattern(seed, len));
                self.pending.push((ticket, Role::Put { to, seed, len }));
                self.other(to).is_putting = true;
            }
            29..33 if !self.pending.is_empty() => {
                let at = self.rng.usize(..self.pending.len());
                match self.rng.bool() {
                    true => drop(self.endpoint.cancel(self.pending[at].0)),
                    false => self.time_out(at),
                }
            }
            33..35 => self.flush(to),
            35 if hangs_up && self.rng.u8(..4) == 0 => {
                self.facts.push(Fact::Parted {
                    a: self.number,
                    b: to,
                });
                self.endpoint.abort(self.others[&to].peer);
                self.reconnect(to);
            }
            _ => {}
        }
    }

    fn other(&mut self, number: usize) -> &mut Other {
        self.others.get_mut(&number).unwrap()
    }

    fn target(&self, to: usize) -> Target {
        Target::new(self.others[&to].peer, self.others[&to].key)
    }

    fn part(&self, to: usize) -> Target {
        self.target(to)
            .at((PARTS + self.number * self.longest()) as u64)
    }

    fn receives(&self) -> usize {
        self.pending
            .iter()
            .filter(|(_, role)| matches!(role, Role::Receive { .. }))
            .count()
    }

    fn reconnect(&mut self, to: usize) {
        let peer = self.endpoint.peer(&self.others[&to].address).unwrap();
        let other = self.other(to);
        other.peer = peer;
        other.accepted.clear();
    }

    fn send(&mut self, to: usize) {
        let level =
            [Level::Local, Level::Local, Level::Delivered, Level::Matched][self.rng.usize(..4)];
        let (len, own, other) = (self.len(), self.number as u64, self.other(to));
        other.sent += 1;
        let (number, peer) = (other.sent, other.peer);
        let label = Label::tag(number % TAGS)
            .with_data(own << 32 | number)
            .until(level);
        let ticket = self
            .endpoint
            .post_send(peer, label, pattern(own << 32 | number, len));
        self.pending
            .push((ticket, Role::Send { to, number, level }));
    }

    fn receive(&mut self, filter: Filter) {
        self.posted += 1;
        let ticket = self.endpoint.post_recv(filter, vec![0; self.longest()]);
        self.pending
            .push((ticket, Role::Receive { place: self.posted }));
    }

    fn flush(&mut self, to: usize) {
        let (peer, from) = (self.others[&to].peer, self.number);
        if self
            .endpoint
            .within(Duration::ZERO, |it| it.flush(peer))
            .is_ok()
        {
            for number in std::mem::take(&mut self.other(to).accepted) {
                self.facts.push(Fact::Sent {
                    from,
                    to,
                    number,
                    outcome: Outcome::Confirmed,
                });
            }
        }
    }

    fn time_out(&mut self, at: usize) {
        let (ticket, role) = self.pending.remove(at);
        if let Some(completion) = self.endpoint.test(ticket) {
            return self.end(role, completion);
        }
        let result = match self.has_clock {
            true => self.endpoint.within(Duration::ZERO, |it| it.finish(ticket)),
            false => {
                self.endpoint.abandon(ticket);
                Err(Error::Withdrawn)
            }
        };
        match (role, result) {
            (Role::Receive { place }, Ok(message)) => self.received(place, message),
            (Role::Receive { place }, Err(_)) => self.facts.push(Fact::GaveUp {
                by: self.number,
                place,
                next: self.posted + 1,
            }),
            (Role::Add { to }, _) => self.facts.push(Fact::Added { to, before: None }),
            _ => {}
        }
    }

    fn received(&mut self, place: u64, message: Message) {
        let data = message.data.unwrap();
        let (from, number) = ((data >> 32) as usize, data & u64::from(u32::MAX));
        assert_eq!(message.tag, number % TAGS);
        self.facts.push(Fact::Received {
            from,
            to: self.number,
            number,
            tag: message.tag,
            place,
        });
    }

    /// Takes in whatever has ended.
    pub fn collect(&mut self) {
        while self.endpoint.try_next_event().is_some() {}
        for (ticket, role) in std::mem::take(&mut self.pending) {
            match self.endpoint.test(ticket) {
                Some(completion) => self.end(role, completion),
                None => self.pending.push((ticket, role)),
            }
        }
    }

    fn end(&mut self, role: Role, completion: Completion) {
        let (from, bytes) = (self.number, completion.buffer.into_vec());
        match (role, completion.result) {
            (role, Err(Error::PeerGone(gone))) => {
                if let Role::Add { to } = role {
                    self.facts.push(Fact::Added { to, before: None });
                }
                let lost = self
                    .others
                    .iter()
                    .find(|(_, other)| other.address.identity().id == gone.id);
                let (&b, other) = lost.expect("a stranger has gone");
                self.facts.push(Fact::Lost { a: from, b });
                if other.peer == gone.peer {
                    self.reconnect(b);
                }
            }
            (Role::Send { to, number, level }, result) => {
                let outcome = match result {
                    Ok(_) if level == Level::Local => Outcome::Accepted,
                    Ok(_) => Outcome::Confirmed,
                    Err(Error::Cancelled) => Outcome::Cancelled,
                    Err(error) => panic!("a send failed: {error}"),
                };
                if result.is_ok_and(|sent| sent.peer == self.others[&to].peer) {
                    self.other(to).accepted.push(number);
                }
                self.facts.push(Fact::Sent {
                    from,
                    to,
                    number,
                    outcome,
                });
            }
            (Role::Receive { place }, Ok(message)) => {
                assert!(bytes[..message.len] == pattern(message.data.unwrap(), message.len));
                self.received(place, message);
            }
            (Role::Add { to }, Ok(_)) => self.facts.push(Fact::Added {
                to,
                before: Some(completion.fetched),
            }),
            (Role::Put { to, seed, len }, Ok(_)) => {
                let ticket = self.endpoint.post_get(self.part(to), vec![0; len]);
                self.pending.push((ticket, Role::Get { to, seed }));
            }
            (Role::Get { to, seed }, Ok(_)) => {
                assert!(
                    bytes == pattern(seed, bytes.len()),
                    "a get differs from the put before it"
                );
                self.other(to).is_putting = false;
            }
            (Role::Put { to, .. } | Role::Get { to, .. }, Err(Error::Cancelled)) => {
                self.other(to).is_putting = false
            }
            (_, Err(Error::Cancelled)) | (Role::Receive { .. }, Err(Error::Withdrawn)) => {}
            (_, Err(error)) => panic!("{error}"),
        }
    }

    /// Starts nothing but receives. True if all else has ended and is flushed, and nothing is unreceived.
    pub fn wind_down(&mut self) -> bool {
        self.collect();
        let is_waiting = self.endpoint.try_probe(Filter::ANY_TAG).unwrap().is_some();
        if is_waiting {
            self.receive(Filter::ANY_TAG);
        }
        let flushed = self.endpoint.within(Duration::ZERO, Endpoint::flush_all);
        !is_waiting
            && self.receives() == self.pending.len()
            && !matches!(flushed, Err(Error::TimedOut(_)))
    }

    /// Ends the receives that are left, once everyone has wound down. True when none is.
    pub fn finish(&mut self) -> bool {
        self.pending
            .iter()
            .for_each(|(ticket, _)| _ = self.endpoint.cancel(*ticket));
        let is_over = self.wind_down() && self.pending.is_empty();
        if is_over {
            let count = self.window.atomic(0, Atomic::<u64>::Load).unwrap();
            self.facts.push(Fact::Survived {
                actor: self.number,
                count,
            });
        }
        is_over
    }
}
