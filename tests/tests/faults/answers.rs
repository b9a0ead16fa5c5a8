//! Short messages both ways, which take every fast path and the ways between them.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use tautline::{Endpoint, Error, Event, Filter, Label, Message, Peer, RawBytes};
use tautline_tests::endpoints::{carry, config, eventually, open, pattern, providers};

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
        Self::join(open(provider), open(provider))
    }

    fn join(mut a: Endpoint, mut b: Endpoint) -> [Side; 2] {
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

    /// Posts a receive whose end is an event. `bytes` must stay in place until then.
    unsafe fn enqueue_raw(&mut self, bytes: &mut [u8], context: u64) {
        let into = RawBytes::new(bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the caller's promise.
        let ticket = unsafe { self.endpoint.post_recv_raw(Filter::ANY_TAG, &[into]) };
        self.endpoint.enqueue(ticket, context);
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
            // No more are under way than the narrowest FIFO holds, as one thread drives both.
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

#[test]
fn a_lone_receive_leaves_the_message_of_another_source() {
    for provider in providers() {
        let [mut a, mut b] = Side::pair(&provider);
        let mut other = open(&provider);
        let (_, from_other) = carry(&mut other, &mut b.endpoint, 0);
        for _ in 0..4 {
            a.send(1);
            let filter = Filter::ANY_TAG.from_peer(from_other);
            let none = (b.endpoint).within(Duration::ZERO, |b| b.recv(filter, &mut [0; ROOM]));
            assert!(matches!(none, Err(Error::TimedOut(_))), "{none:?}");
            b.receive(1, &mut Rng::with_seed(0));
        }
    }
}

#[test]
fn an_event_loop_catches_answers_with_their_contexts() {
    let [mut a, mut b] = Side::pair("shm");
    let mut caught = 0;
    for round in 0..1000 {
        let mut bytes = [0; ROOM];
        // SAFETY: the receive ends in this round.
        unsafe { b.enqueue_raw(&mut bytes, round) };
        assert!(b.endpoint.catch_success().is_none());
        a.send(1);
        let success = b.endpoint.catch_success().inspect(|_| caught += 1);
        let (context, found) = success.unwrap_or_else(|| {
            eventually(|| {
                b.endpoint.progress();
                b.endpoint.take_success()
            })
        });
        assert_eq!(context, round);
        assert!(b.endpoint.take_success().is_none());
        b.check(found, &bytes);
        std::mem::swap(&mut a, &mut b);
    }
    assert!(caught > 900, "{caught}");
    [a, b].iter().for_each(Side::check_counters);
}

#[test]
fn catching_leaves_tickets_alone_and_hands_buffers_back_in_events() {
    let [mut a, mut b] = Side::pair("shm");
    for is_enqueued in [false, true].repeat(4) {
        while b.endpoint.take_event().is_some() {}
        let ticket = b.endpoint.post_recv(Filter::ANY_TAG, vec![0; ROOM]);
        if is_enqueued {
            b.endpoint.enqueue(ticket, 7);
        }
        a.send(1);
        assert!(b.endpoint.catch_success().is_none());
        let completion = match is_enqueued {
            false => b.endpoint.wait(ticket).unwrap(),
            true => match b.endpoint.next_event().unwrap() {
                Event::Done { completion, .. } => completion,
                other => panic!("{other:?}"),
            },
        };
        b.check(completion.result.unwrap(), &completion.buffer.into_vec());
    }
}

/// Whether `b` notices a new peer while it does nothing but `round`.
fn admits_a_newcomer(b: &mut Side, mut round: impl FnMut(&mut Side)) -> bool {
    while b.endpoint.take_event().is_some() {}
    let mut newcomer = open("shm");
    let to_b = newcomer.peer(&b.endpoint.address()).unwrap();
    newcomer.send(to_b, Label::UNTAGGED, &[]).unwrap();
    (0..10).any(|_| {
        // The endpoint's coarse clock must move.
        std::thread::sleep(Duration::from_millis(10));
        (0..300).for_each(|_| round(b));
        matches!(b.endpoint.take_event(), Some(Event::Arrived(_)))
    })
}

#[test]
fn calls_that_never_wait_do_not_keep_newcomers_out() {
    // The clock falls due at a flush in one of these, and at a receive in the other.
    for earlier_flushes in 0..2 {
        // Returning credit would break the rhythm.
        let roomy = config("shm").unexpected_limit(1 << 30).open().unwrap();
        let [mut a, mut b] = Side::join(open("shm"), roomy);
        let mut round = |b: &mut Side| {
            a.send(1);
            b.endpoint.recv(Filter::ANY_TAG, &mut [0; ROOM]).unwrap();
            b.endpoint.flush(b.peer).unwrap();
        };
        // So would the move to a wide FIFO.
        (0..100).for_each(|_| round(&mut b));
        (0..earlier_flushes).for_each(|_| b.endpoint.flush(b.peer).unwrap());
        assert!(admits_a_newcomer(&mut b, round));
    }
}

#[test]
fn operations_that_end_at_once_do_not_keep_an_event_loop_from_making_progress() {
    let [mut a, mut b] = Side::pair("shm");
    for _ in 0..3000 {
        a.send(1);
        b.endpoint.progress();
    }
    assert!(admits_a_newcomer(&mut b, |b| {
        let mut bytes = [0; ROOM];
        // SAFETY: its message is there, so the receive ends at once.
        unsafe { b.enqueue_raw(&mut bytes, 0) };
        let success = b.endpoint.catch_success().or_else(|| {
            b.endpoint.progress();
            b.endpoint.take_success()
        });
        b.check(success.unwrap().1, &bytes);
    }));
}
