//! Short messages both ways, which take every fast path and the ways between them.

use std::collections::VecDeque;

use fastrand::Rng;
use tautline::{Endpoint, Error, Event, Filter, Label, Message, Peer};
use tautline_tests::endpoints::{carry, eventually, open, pattern, providers};

const ROOM: usize = 60;

/// A message as its sender describes it. The tag is its number.
type Sent = (u64, Option<u64>, Vec<u8>);

fn message(number: u64) -> Sent {
    let mut rng = Rng::with_seed(number);
    let len = [8, 8, rng.usize(..=ROOM)][rng.usize(..3)];
    // Neighbours often agree, so that there are runs of each kind.
    let has_data = Rng::with_seed(number / 5).bool();
    (number, has_data.then(|| rng.u64(..)), pattern(number, len))
}

struct Side {
    endpoint: Endpoint,
    peer: Peer,
    sent: u64,
    received: u64,
    bytes: u64,
}

impl Side {
    fn pair(provider: &str) -> [Side; 2] {
        let (mut a, mut b) = (open(provider), open(provider));
        let (to_b, to_a) = carry(&mut a, &mut b, 0);
        carry(&mut b, &mut a, 0);
        [(a, to_b), (b, to_a)].map(|(endpoint, peer)| Side {
            endpoint,
            peer,
            sent: 0,
            received: 0,
            bytes: 0,
        })
    }

    fn send(&mut self, count: u64) {
        for (tag, data, bytes) in (self.sent..self.sent + count).map(message) {
            let label = data.map_or(Label::tag(tag), |data| Label::tag(tag).with_data(data));
            self.endpoint.send(self.peer, label, &bytes).unwrap();
        }
        self.sent += count;
    }

    fn check(&mut self, found: Message, bytes: &[u8]) {
        let whole = (found.tag, found.data, bytes[..found.len].to_vec());
        assert_eq!((found.peer, whole), (self.peer, message(self.received)));
        self.received += 1;
        self.bytes += found.len as u64;
    }

    /// Receives with any tag, so that a message out of order is seen, in one of three ways.
    fn receive(&mut self, count: u64, rng: &mut Rng) {
        let filter = [Filter::ANY_TAG, Filter::ANY_TAG.from_peer(self.peer)][rng.usize(..2)];
        if rng.bool() {
            for _ in 0..count {
                let mut bytes = [0; ROOM];
                let found = self.endpoint.recv(filter, &mut bytes).unwrap();
                self.check(found, &bytes);
            }
            return;
        }
        let post = |_| self.endpoint.post_recv(filter, vec![0; ROOM]);
        let tickets = VecDeque::from_iter((0..count).map(post));
        let as_events = rng.bool();
        for ticket in tickets.iter().filter(|_| as_events) {
            self.endpoint.enqueue(*ticket, 0);
        }
        for ticket in tickets {
            let completion = match as_events {
                false => self.endpoint.wait(ticket).unwrap(),
                true => eventually(|| match self.endpoint.try_next_event()? {
                    Event::Done { completion, .. } => Some(completion),
                    _ => None,
                }),
            };
            self.check(completion.result.unwrap(), &completion.buffer.into_vec());
        }
    }

    fn check_counters(&self) {
        let counters = self.endpoint.counters();
        let counted = (counters.messages_received, counters.bytes_received);
        assert_eq!(counted, (self.received + 1, self.bytes));
    }
}

#[test]
fn every_interleaving_of_two_directions_keeps_their_order() {
    for (provider, seed) in providers()
        .iter()
        .flat_map(|name| (0..4).map(move |seed| (name, seed)))
    {
        let (mut rng, mut sides) = (Rng::with_seed(seed), Side::pair(provider));
        for _ in 0..4000 {
            if rng.bool() {
                sides.swap(0, 1);
            }
            let [near, far] = &mut sides;
            // No more are under way than the narrowest lane holds, as one thread drives both.
            match rng.bool() {
                true => near.send(rng.u64(1..5).min(12 - (near.sent - far.received))),
                false => near.receive(rng.u64(1..9).min(far.sent - near.received), &mut rng),
            }
        }
        assert!(sides.iter().all(|side| side.received > 1000));
        sides.iter().for_each(Side::check_counters);
    }
}

#[test]
fn bursts_and_answers_between_two_threads_keep_their_order() {
    for provider in providers() {
        std::thread::scope(|scope| {
            for (mut side, leads) in Side::pair(&provider).into_iter().zip([true, false]) {
                scope.spawn(move || {
                    let (mut shared, mut own) = (Rng::with_seed(1), Rng::with_seed(leads.into()));
                    for turn in 0..3000 {
                        let count = [1, 1, 2, shared.u64(..400)]
                            [shared.usize(..3 + usize::from(turn % 25 == 0))];
                        match leads == (turn % 2 == 0) {
                            true => side.send(count),
                            false => side.receive(count, &mut own),
                        }
                    }
                    side.check_counters();
                });
            }
        });
    }
}

#[test]
fn an_answer_that_a_lone_receive_cannot_take_is_not_lost() {
    for provider in providers() {
        let [mut a, mut b] = Side::pair(&provider);
        for round in 0..100 {
            a.endpoint.send(a.peer, 1, &[1; 8]).unwrap();
            a.endpoint.send(a.peer, 2, &[2; 8]).unwrap();
            a.endpoint.send(a.peer, 3, &[3; 9]).unwrap();
            let mut bytes = [0; 8];
            for tag in [[2, 1], [1, 2]][round % 2] {
                assert_eq!(b.endpoint.recv(tag, &mut bytes).unwrap().tag, tag);
                assert_eq!(bytes, [tag as u8; 8]);
            }
            let cut = b.endpoint.recv(3, &mut bytes);
            assert!(matches!(cut, Err(Error::Truncated { .. })), "{cut:?}");
            std::mem::swap(&mut a, &mut b);
        }
    }
}
