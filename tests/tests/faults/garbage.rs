//! Bad input from our own stand-ins for broken peers: on sockets, in rings and in addresses.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};
use tautline::providers::tcp::spec::{Header, Marker};
use tautline::{Address, Endpoint, Event, Filter, LossKind};
use tautline_tests::endpoints::{carry, eventually, loss, manual, open, pattern, providers};
use tautline_tests::process::{Child, Line};
use tautline_transport::Identity;
use tautline_transport::connection::{Delivery, Hello, Manager};
use zerocopy::IntoBytes;

use crate::connections::tcp_port;
use crate::echo::SIZES;

fn await_rejections(endpoint: &mut Endpoint, count: u64) {
    eventually(|| {
        assert_eq!(endpoint.try_probe(Filter::ANY_TAG).unwrap(), None);
        (endpoint.counters().rejected >= count).then_some(())
    });
}

#[test]
fn a_wrong_secret_delivers_nothing() {
    for provider in providers() {
        let (mut endpoint, mut caller) = (open(&provider), open(&provider));
        let (right, mut identity) = (endpoint.address(), endpoint.address().identity());
        identity.secret ^= 1;
        let add =
            |address: Address, (id, iface_address)| address.with_link(id, iface_address).unwrap();
        let peer = caller
            .peer(&right.links().fold(Address::new(identity), add))
            .unwrap();
        caller.send(peer, 1, b"let me in").unwrap();
        await_rejections(&mut endpoint, 1);
        loss(caller.recv(Filter::tag(1).from_peer(peer), &mut []));
        assert!(endpoint.try_next_event().is_none());
    }
}

#[test]
fn bad_and_stalled_tcp_handshakes_cost_only_their_connections() {
    let mut endpoint = open("tcp");
    let callers = Vec::from_iter((0..200).map(|len| {
        let mut socket = TcpStream::connect(tcp_port(&endpoint)).unwrap();
        let len = if len < 20 { 150 } else { len % Hello::SIZE };
        socket.write_all(&pattern(len as u64, len)).unwrap();
        socket
    }));
    carry(&mut open("tcp"), &mut endpoint, 1 << 20);
    // At most 128 may wait.
    await_rejections(&mut endpoint, callers.len() as u64 - 128);
}

#[test]
fn bad_and_stalled_shm_handshakes_cost_only_their_connections() {
    let mut endpoint = open("shm");
    let name = format!("tautline-{:016x}", endpoint.address().identity().id);
    let name = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
    let _callers = Vec::from_iter((0..120).map(|len| {
        let flags = net::SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None);
        let socket = socket.unwrap();
        net::connect(&socket, &name).unwrap();
        if len < 100 {
            net::send(&socket, &pattern(1, len), SendFlags::NOSIGNAL).unwrap();
        }
        socket
    }));
    carry(&mut open("shm"), &mut endpoint, 1 << 20);
    await_rejections(&mut endpoint, 100);
}

/// Connects to an endpoint as a new peer that knows its secret.
fn introduce(endpoint: &Endpoint) -> TcpStream {
    let setup = tautline_transport::Setup {
        spec: &tautline::providers::tcp::spec::SPEC,
        device: Default::default(),
        identity: Identity::generate().unwrap(),
        sleeps: false,
        ports: None,
        silence: Default::default(),
        clock: Default::default(),
    };
    let mut manager = Manager::new(&setup, Delivery::Stream);
    let mut call = manager.connect(&endpoint.address(), &Address::new(setup.identity));
    let hello = call.take_hello(&manager).unwrap();
    let mut socket = TcpStream::connect(tcp_port(endpoint)).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.write_all(hello.as_bytes()).unwrap();
    socket
}

fn next_loss(endpoint: &mut Endpoint) -> LossKind {
    loop {
        if let Event::Gone(gone) = endpoint.next_event().unwrap() {
            return gone.loss.kind;
        }
    }
}

#[test]
fn garbage_on_a_socket_ends_that_connection() {
    let (mut endpoint, mut bystander) = (open("tcp"), open("tcp"));
    let frame = Header::new().with_marker(Marker::FRAME);
    for header in [
        Header::new(),
        frame.with_length(u32::MAX),
        frame.with_kind(0xff),
    ] {
        let mut socket = introduce(&endpoint);
        socket.write_all(header.as_bytes()).unwrap();
        assert_eq!(next_loss(&mut endpoint), LossKind::Misbehaved);
        assert!(socket.read_to_end(&mut Vec::new()).is_ok());
        carry(&mut bystander, &mut endpoint, 8);
    }
}

#[test]
fn the_tcp_parser_survives_random_frames_cut_at_random_places() {
    let (mut endpoint, mut bystander) = (open("tcp"), open("tcp"));
    let mut losses = Vec::new();
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = Vec::new();
        for _ in 0..rng.usize(..6) {
            let len = rng
                .choice([0, 8, 16, 24, 45, 5000, 16_448, 16_449])
                .unwrap();
            let kinds = [0, 0x11, 0x11, 0x21, 0x31, rng.u8(0x80..0x95)];
            let header = Header::new()
                .with_marker(Marker::FRAME)
                .with_kind(rng.choice(kinds).unwrap())
                .with_length(len);
            bytes.extend(header.as_bytes());
            let end = bytes.len() + len as usize;
            bytes.extend(rng.u64(..9000).to_le_bytes());
            bytes.resize(end, 0);
        }
        if let Some(byte) = bytes.get_mut(rng.usize(..200)) {
            *byte = rng.u8(..);
        }
        let mut socket = introduce(&endpoint);
        for piece in bytes.chunks((bytes.len() / rng.usize(1..30)).max(1)) {
            let _ = socket.write_all(piece);
            endpoint.progress();
        }
        let _ = socket.shutdown(Shutdown::Write);
        losses.push(next_loss(&mut endpoint));
    }
    assert!(losses.contains(&LossKind::Misbehaved) && losses.contains(&LossKind::Exited));
    carry(&mut bystander, &mut endpoint, 1 << 20);
}

/// So many messages of 1,000 bytes earn their reader blocks that it can write.
const BURST: usize = 100;

/// Overwrites all the shared memory that this process can write, as a stray pointer might.
pub fn scribbler(line: &mut Line) {
    let (mut endpoint, seed) = (manual("shm"), line.hear());
    let peer = endpoint.peer(&line.hear()).unwrap();
    line.say(endpoint.address());
    for _ in 0..BURST {
        endpoint.recv(1, &mut [0; 1000]).unwrap();
    }
    endpoint.send(peer, 1, &[]).unwrap();
    line.pause();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let garbage = pattern(seed, 1 << 16);
    for mapping in maps.lines().filter(|line| line.contains(" rw-s ")) {
        let mut bounds = mapping
            .split(['-', ' '])
            .map(|hex| usize::from_str_radix(hex, 16));
        let [start, end] = [(); 2].map(|()| bounds.next().unwrap().unwrap());
        for at in (start..end).step_by(garbage.len()) {
            let to = std::ptr::with_exposed_provenance_mut(at);
            // SAFETY: the pages are mapped and writable, and hold only atomics.
            unsafe { garbage.as_ptr().copy_to(to, garbage.len().min(end - at)) };
        }
    }
    line.say("done").pause();
}

#[test]
fn garbage_in_shared_memory_ends_that_connection_and_spares_the_others() {
    let (mut endpoint, mut bystander) = (open("shm"), manual("shm"));
    let (near, _) = carry(&mut endpoint, &mut bystander, 8);
    for seed in 0..10u64 {
        let mut child = Child::spawn(scribbler, &[&seed, &endpoint.address()]);
        let peer = endpoint.peer(&child.line.hear()).unwrap();
        for _ in 0..BURST {
            endpoint.send(peer, 1, &[0; 1000]).unwrap();
        }
        endpoint.recv(1, &mut []).unwrap();
        for _ in 0..BURST {
            endpoint.send(near, 2, &pattern(seed, 1000)).unwrap();
        }
        child.line.say("go").pause();
        let broken = eventually(|| endpoint.send(peer, 1, &[]).err());
        assert_eq!(loss::<()>(Err(broken)), LossKind::Misbehaved);
        for _ in 0..BURST {
            let mut bytes = vec![0; 1000];
            bystander.recv(2, &mut bytes).unwrap();
            assert_eq!(bytes, pattern(seed, 1000));
        }
        carry(
            &mut bystander,
            &mut endpoint,
            SIZES[seed as usize % SIZES.len()],
        );
    }
}

#[test]
fn mangled_address_text_is_refused_or_means_the_same() {
    let address = open("shm,tcp").address();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut text = Vec::from_iter(address.to_string().chars());
        let at = rng.usize(..text.len());
        match rng.u8(..4) {
            0 => text[at] = rng.alphanumeric(),
            1 => text.insert(at, rng.char(..)),
            2 => text.truncate(at),
            _ => drop(text.remove(at)),
        }
        let parsed = String::from_iter(text).parse::<Address>();
        assert!(parsed.is_err() || parsed == Ok(address));
    }
}
