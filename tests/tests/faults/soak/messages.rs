//! Messages that come back, and page lists and atomics on a window that the client keeps a copy of.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use tautline::{
    Access, Atomic, Buffer, Endpoint, Error, Event, Filter, Label, Level, LossKind, Peer, Piece,
    Region, Result, Target,
};
use tautline_tests::endpoints::pattern;

use super::visit::{FAILOVERS, LONGEST, Service, Visit, any_len, config};

/// Asks for a window. Later tags count up from it.
const HELLO: u64 = 0;
/// A window has this many bytes of pages, and then a counter.
const PAGES: usize = LONGEST;

/// Returns every message, and keeps a window for each client.
pub fn server(node: usize) -> impl FnOnce() {
    let mut endpoint = config().open().unwrap();
    let at = Service::Messages.at(Ipv4Addr::UNSPECIFIED, node);
    endpoint.listen(at, None).unwrap();
    endpoint.set_timeout(None);
    // The process keeps one mapping for each size that it has allocated, which is no growth.
    (0..=LONGEST.ilog2()).for_each(|bits| drop(endpoint.alloc(1 << bits).unwrap()));
    move || {
        let (mut windows, mut bytes) = (HashMap::new(), vec![0; LONGEST]);
        loop {
            let receive = endpoint.post_recv(Filter::ANY_TAG, bytes);
            endpoint.enqueue(receive, 0);
            let completion = loop {
                match endpoint.next_event().unwrap() {
                    Event::Done { completion, .. } => break completion,
                    Event::Gone(gone) => {
                        assert_ne!(gone.loss.kind, LossKind::Misbehaved, "{gone}");
                        windows.remove(&gone.peer).map(|key| endpoint.revoke(key));
                    }
                    _ => {}
                }
            };
            bytes = completion.buffer.into_vec();
            let message = completion.result.unwrap();
            let mut reply = bytes[..message.len].to_vec();
            if message.tag == HELLO && endpoint.route(message.peer).is_ok() {
                let key = match reply[..] {
                    [0] => endpoint
                        .register(&Region::new(vec![0u64; PAGES / 8 + 1]), Access::ReadWrite),
                    _ => {
                        let memory = endpoint.alloc(PAGES + 8).unwrap();
                        endpoint.register(&memory, Access::ReadWrite)
                    }
                };
                assert_eq!(windows.insert(message.peer, key), None);
                reply = u64::from(key).to_le_bytes().into();
            }
            let send = endpoint.post_send(message.peer, message.tag, reply);
            endpoint.detach(send);
        }
    }
}

struct Client {
    endpoint: Endpoint,
    server: Peer,
    window: Target,
    /// What the window must hold.
    pages: Vec<u8>,
    count: u64,
    tag: u64,
}

impl Client {
    fn any_buffer(&mut self, rng: &mut Rng, bytes: &[u8]) -> Buffer {
        match rng.u8(..4) {
            0 => Vec::from_iter(bytes.chunks(70_001).map(Vec::from)).into(),
            1 if !bytes.is_empty() => {
                let shared = self.endpoint.alloc(bytes.len()).unwrap();
                shared.write(0, bytes);
                shared.into()
            }
            _ => bytes.to_vec().into(),
        }
    }

    /// Messages come back whole, once and in order. A kill may cut them short, but leaves no gap.
    fn burst(&mut self, rng: &mut Rng) -> Result<()> {
        let mut flying = Vec::new();
        for _ in 0..rng.usize(1..=8) {
            self.tag += 1;
            let bytes = pattern(rng.u64(..), any_len(rng));
            let level = [Level::Local, Level::Delivered, Level::Matched][rng.usize(..3)];
            let (out, back) = (
                self.any_buffer(rng, &bytes),
                self.any_buffer(rng, &vec![0; bytes.len()]),
            );
            let filter = Filter::ANY_TAG.from_peer(self.server);
            let receive = self.endpoint.post_recv(filter, back);
            let label = Label::tag(self.tag).until(level);
            let send = self.endpoint.post_send(self.server, label, out);
            flying.push((self.tag, bytes, send, receive));
        }
        let mut outcome = Ok(());
        for (tag, bytes, send, receive) in flying {
            let [sent, back] = [send, receive].map(|ticket| self.endpoint.wait(ticket).unwrap());
            if let Ok(message) = back.result {
                assert_eq!((message.tag, message.len), (tag, bytes.len()));
                assert!(back.buffer.into_vec() == bytes, "{tag} was changed");
            }
            outcome = outcome.and(back.result).and(sent.result).map(drop);
        }
        outcome
    }

    /// Writes one list of pages and reads another, with additions to the counter in flight.
    fn move_pages(&mut self, rng: &mut Rng) -> Result<()> {
        let counter = self.window.at(PAGES as u64);
        let adds = [(); 3].map(|()| self.endpoint.post_atomic(counter, Atomic::Add(1u64)));
        let (list, len) = any_pages(rng);
        let bytes = pattern(rng.u64(..), len);
        for Piece { local, remote, len } in list.iter().copied() {
            self.pages[remote as usize..][..len].copy_from_slice(&bytes[local..][..len]);
        }
        self.tag += 1;
        let notify = Some(Label::tag(self.tag));
        self.endpoint
            .put_pieces(self.window, &bytes, list, notify)?;
        let filter = Filter::ANY_TAG.from_peer(self.server);
        assert_eq!(self.endpoint.recv(filter, &mut [])?.tag, self.tag);

        let (list, len) = any_pages(rng);
        let mut bytes = vec![0; len];
        self.endpoint
            .get_pieces(self.window, &mut bytes, list.clone(), None)?;
        for Piece { local, remote, len } in list {
            let is_same = bytes[local..][..len] == self.pages[remote as usize..][..len];
            assert!(is_same, "the page at {remote} is wrong");
        }
        for add in adds {
            let done = self.endpoint.wait(add)?;
            done.result?;
            assert_eq!(done.fetched, self.count, "an add was lost or repeated");
            self.count += 1;
        }
        Ok(())
    }
}

/// Pages of one size from all over the window, and their length in all.
fn any_pages(rng: &mut Rng) -> (Vec<Piece>, usize) {
    let len = 1 << rng.u32(10..=16);
    let places = rng.choose_multiple(0..PAGES / len, any_len(&mut rng.clone()) / len + 1);
    let piece = |(at, place)| Piece {
        local: at * len,
        remote: (place * len) as u64,
        len,
    };
    let total = places.len() * len;
    (places.into_iter().enumerate().map(piece).collect(), total)
}

pub fn visit(visit: &mut Visit) -> Result<(), Error> {
    let mut endpoint = config().open()?;
    let server = endpoint.dial(Service::Messages.at(visit.ip, visit.node), None)?;
    let mut key = [0; 8];
    endpoint.send(server, HELLO, &[visit.rng.u8(..2)])?;
    endpoint.recv(Filter::tag(HELLO).from_peer(server), &mut key)?;
    assert_eq!(endpoint.route(server)?.provider == "shm", visit.is_near);
    let mut client = Client {
        endpoint,
        server,
        window: Target::new(server, u64::from_le_bytes(key)),
        pages: vec![0; PAGES],
        count: 0,
        tag: HELLO,
    };
    visit.repeat(|rng| {
        while let Some(event) = client.endpoint.try_next_event() {
            let is_failover = matches!(event, Event::Rerouted(to) if to.failure.is_some());
            FAILOVERS.fetch_add(is_failover.into(), SeqCst);
        }
        client.burst(rng)?;
        client.move_pages(rng)
    })
}
