//! What only real sockets and the real retransmit thread can show, over loopback.

use std::net::UdpSocket;
use std::time::Duration;

use tautline::providers::udp::spec::SPEC;
use tautline::{Address, Config, Endpoint, Error, Filter, LossKind};
use tautline_tests::simulation::heap;
use tautline_transport::{Identity, ip};

fn open() -> Endpoint {
    let config = Config::new().providers("udp").device("127.0.0.1");
    config.timeout(Duration::from_secs(60)).open().unwrap()
}

/// `address`, with another identity or another socket.
fn altered(identity: Identity, iface_address: &[u8]) -> Address {
    let address = Address::new(identity).with_link(SPEC.wire_id, iface_address);
    address.unwrap()
}

fn loss_on_sending_to(address: &Address) -> LossKind {
    let mut sender = open();
    let peer = sender.peer(address).unwrap();
    match sender.send(peer, 1, b"x").and_then(|()| sender.flush(peer)) {
        Err(Error::PeerGone(gone)) => gone.loss.kind,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_sender_can_close_before_its_receiver_first_polls() {
    let (mut sender, mut receiver) = (open(), open());
    let peer = sender.peer(&receiver.address()).unwrap();
    for tag in 0..100 {
        sender.send(peer, tag, &[tag as u8; 3000]).unwrap();
    }
    sender.close().unwrap();
    for tag in 0..100 {
        let mut buffer = [0; 3000];
        assert_eq!(
            receiver.recv(Filter::ANY_TAG, &mut buffer).unwrap().tag,
            tag
        );
        assert_eq!(buffer, [tag as u8; 3000]);
    }
}

#[test]
fn a_message_arrives_though_its_sender_never_polls_again() {
    let (mut sender, mut receiver) = (open(), open());
    let peer = sender.peer(&receiver.address()).unwrap();
    sender.try_send(peer, 1, b"x").unwrap();
    receiver.recv(1, &mut [0]).unwrap();
}

#[test]
fn a_closed_port_is_an_exit() {
    let address = open().address();
    assert_eq!(loss_on_sending_to(&address), LossKind::Exited);
}

#[test]
fn a_wrong_secret_is_refused_and_counted() {
    let mut receiver = open();
    let address = receiver.address();
    let wrong = Identity {
        secret: !address.identity().secret,
        ..address.identity()
    };
    let forged = altered(wrong, address.iface_address(SPEC.wire_id).unwrap());
    assert_eq!(loss_on_sending_to(&forged), LossKind::Refused);
    assert!(receiver.try_next_event().is_none());
    assert!(receiver.counters().rejected > 0);
}

#[test]
fn garbage_is_counted_and_harms_no_connection() {
    let (mut sender, mut receiver) = (open(), open());
    let address = receiver.address();
    let peer = sender.peer(&address).unwrap();
    let port = ip::from_iface_address(address.iface_address(SPEC.wire_id).unwrap()).unwrap();
    let (stranger, mut rng) = (
        UdpSocket::bind("127.0.0.1:0").unwrap(),
        fastrand::Rng::with_seed(1),
    );
    for tag in 0..1000 {
        let body = rng.u8(..);
        let mut garbage = vec![0; 22 + usize::from(body)];
        rng.fill(&mut garbage);
        // A true length, the live connection's slot, and any purpose but the uncounted close.
        let purpose = [0, 1, 2, 3, 5, 6, 7, 8][rng.usize(..8)];
        garbage[..5].copy_from_slice(&[body, 0, 0, 0, purpose << 4]);
        if rng.bool() {
            garbage.truncate(rng.usize(..garbage.len()));
        }
        stranger.send_to(&garbage, port).unwrap();
        sender.send(peer, tag, b"x").unwrap();
        assert_eq!(receiver.recv(Filter::ANY_TAG, &mut [0]).unwrap().tag, tag);
    }
    assert!(receiver.counters().rejected >= 990);
}

#[test]
fn steady_traffic_does_not_allocate() {
    let (mut near, mut far) = (open(), open());
    let (to_far, to_near) = (
        near.peer(&far.address()).unwrap(),
        far.peer(&near.address()).unwrap(),
    );
    let mut round_trips = |count| {
        let before = heap::allocations();
        for _ in 0..count {
            near.send(to_far, 1, &[0; 1000]).unwrap();
            far.recv(1, &mut [0; 1000]).unwrap();
            far.send(to_near, 1, &[0; 8]).unwrap();
            near.recv(1, &mut [0; 8]).unwrap();
        }
        heap::allocations() - before
    };
    round_trips(100);
    // A pause of the whole test lets the queues be freed, and then they grow again.
    assert!(round_trips(2000) < 100);
}
