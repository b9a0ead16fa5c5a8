//! 8-byte sends between two links of one process, each followed by a poll once the model has run.

use std::hint::black_box;
use std::time::Duration;

use tautline_hw::shared::SourceBuf;
use tautline_transport::datagram::{Arrivals, Datagram, HEADER, Header};
use tautline_transport::{
    Address, Described, Driver, Frame, Identity, Loss, OpenError, PeerId, Setup, Sink, Started,
    Transport,
};

use crate::{device, step};

const PEER: PeerId = PeerId(1);
const MESSAGE: &[u8] = b"8 bytes!";

/// Counts the messages that arrive intact. Nothing else may happen.
#[derive(Default)]
struct Tally(usize);

impl Tally {
    fn count(&mut self, payload: SourceBuf<'_>) {
        let bytes = payload.read::<[u8; 8]>();
        self.0 +=
            usize::from(bytes.is_some_and(|(bytes, rest)| bytes == MESSAGE && rest.is_empty()));
    }
}

impl Sink for Tally {
    fn admit(&mut self, _address: &Address) -> Option<PeerId> {
        Some(PEER)
    }

    fn frame(&mut self, _from: PeerId, _kind: u8, _word: u64, payload: SourceBuf<'_>) {
        self.count(payload);
    }

    fn finished(&mut self, _token: u64, _outcome: Started) {}

    fn lost(&mut self, _peer: PeerId, loss: Loss) {
        panic!("the peer {loss}");
    }

    fn out_of_resources(&mut self, why: String) {
        panic!("{why}");
    }
}

impl<P> Arrivals<P> for Tally {
    fn packet(
        &mut self,
        _header: &Header,
        body: SourceBuf<'_>,
        _origin: impl FnOnce() -> Option<P>,
    ) {
        self.count(body);
    }

    fn bounced(&mut self, _path: &P, _header: Option<&Header>, loss: Loss) {
        self.lost(PEER, loss);
    }

    fn rejected(&mut self) {}

    fn finished(&mut self, _token: u64, _outcome: Started) {}
}

fn open<L: Described>(
    name: &str,
    open: fn(&Setup) -> Result<L, OpenError>,
    iface_address: fn(&L) -> Vec<u8>,
) -> [(L, Address); 2] {
    [(); 2].map(|()| {
        let (identity, silence) = (Identity::generate().unwrap(), Duration::from_secs(600));
        let link = open(&Setup {
            spec: L::SPEC,
            device: device(name),
            identity,
            sleeps: false,
            ports: None,
            clock: Default::default(),
            silence,
        })
        .unwrap();
        let address = Address::new(identity).with_link(L::SPEC.wire_id, &iface_address(&link));
        (link, address.unwrap())
    })
}

pub fn transport<T: Driver + Transport + Described>(name: &str, sends: usize) {
    let [(mut sender, own), (mut receiver, address)] = open(name, T::open, T::iface_address);
    let mut tally = Tally::default();
    sender.connect(PEER, &address, &own).unwrap();
    for _ in 0..4 {
        step(true);
        receiver.tick(Duration::ZERO, &mut tally);
        sender.tick(Duration::ZERO, &mut tally);
    }
    for _ in 0..sends {
        assert!(measured_try_send(
            &mut sender,
            black_box(PEER),
            black_box(1),
            black_box(7),
            black_box(MESSAGE)
        ));
        step(true);
        black_box(measured_poll(&mut sender, &mut tally));
        receiver.poll(&mut tally);
    }
    assert_eq!(tally.0, sends);
}

pub fn datagram<D: Datagram + Described>(name: &str, sends: usize) {
    let [(mut sender, _), (mut receiver, address)] = open(name, D::open, D::iface_address);
    let (path, mut tally) = (sender.resolve(&address).unwrap(), Tally::default());
    for _ in 0..sends {
        assert!(measured_send(
            &mut sender,
            black_box(&path),
            black_box(&[1; HEADER]),
            black_box(MESSAGE)
        ));
        step(true);
        assert!(measured_datagram_poll(&mut sender, &mut tally));
        receiver.poll(&mut tally);
    }
    assert_eq!(tally.0, sends);
}

#[inline(never)]
fn measured_try_send(
    link: &mut impl Transport,
    to: PeerId,
    kind: u8,
    word: u64,
    body: &[u8],
) -> bool {
    link.try_send(
        to,
        Frame {
            kind,
            word,
            head: &[],
            body: body.into(),
        },
        false,
    )
    .is_ok()
}

#[inline(never)]
fn measured_poll(link: &mut impl Transport, tally: &mut Tally) -> bool {
    link.poll(tally)
}

#[inline(never)]
fn measured_send<D: Datagram>(link: &mut D, to: &D::Path, header: &Header, body: &[u8]) -> bool {
    let sent = link.send(to, header, body.into());
    link.flush();
    sent.is_ok()
}

#[inline(never)]
fn measured_datagram_poll(link: &mut impl Datagram, tally: &mut Tally) -> bool {
    link.poll(tally)
}
