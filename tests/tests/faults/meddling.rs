//! Real clients and servers, with a go-between that mangles what they tell each other.

use std::convert::Infallible;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tautline::rpc::{Client, Request, Server};
use tautline::topic::{Publisher, Slow, Subscriber, Topic};
use tautline::{Address, Config, Filter, Inquiry, Label, Wait};
use tautline_tests::endpoints::{config, eventually, pattern};
use tautline_tests::fuzzing::{mangle, mangle_number, seeds};
use tautline_tests::process::{Child, Line, abort_on_panic};
use tautline_transport::{Identity, ip, os};
use tokio::task::JoinSet;

const LENS: [usize; 5] = [0, 8, 4096, 4097, 70_000];
const LONGEST: usize = 70_000;

fn patient() -> Config {
    config("tcp").wait(Wait::Block)
}

/// For a side whose answer may have been dropped.
fn hasty() -> Config {
    patient().timeout(Duration::from_millis(100))
}

/// Runs `client` on the address of a go-between for `server`, which mangles some messages each way.
fn meddle<R>(server: SocketAddr, mut rng: Rng, client: impl FnOnce(SocketAddr) -> R) -> R {
    let (mut endpoint, is_over) = (patient().open().unwrap(), &AtomicBool::new(false));
    let at = endpoint.listen("127.0.0.1:0", None).unwrap();
    let (server, odds) = (endpoint.dial(server, None).unwrap(), rng.u32(2..16));
    let pass_on = move || {
        let (mut buffer, mut client) = (vec![0; LONGEST], server);
        endpoint.set_timeout(Some(Duration::from_millis(10)));
        while !is_over.load(SeqCst) {
            let Ok(message) = endpoint.recv(Filter::ANY_TAG, &mut buffer) else {
                continue;
            };
            let to = match message.peer {
                from if from == server => client,
                from => (client = from, server).1,
            };
            let (mut tag, mut data) = (message.tag, message.data.unwrap_or(0));
            let (mut bytes, mut copies) = (buffer[..message.len].to_vec(), 1);
            match (rng.u32(..odds), rng.u8(..8)) {
                (1.., _) => {}
                (_, 0) => copies = rng.u8(..4),
                (_, 1) => tag = mangle_number(&mut rng, tag),
                (_, 2) => data = mangle_number(&mut rng, data),
                _ => mangle(&mut rng, &mut bytes),
            }
            for _ in 0..copies {
                let send = endpoint.post_send(to, Label::tag(tag).with_data(data), bytes.clone());
                endpoint.detach(send);
            }
        }
        [server, client]
            .into_iter()
            .for_each(|peer| endpoint.abort(peer));
    };
    std::thread::scope(|threads| {
        threads.spawn(pass_on);
        let result = client(at);
        is_over.store(true, SeqCst);
        result
    })
}

/// Plays each seed, and fails unless some get through and some do not. It belongs in a child, since a
/// panic in a task or in the progress thread must end the test too.
fn play_all(line: &mut Line, count: u64, mut play: impl FnMut(Rng) -> bool) {
    abort_on_panic();
    let mut outcomes = [0; 2];
    for seed in seeds(0..count) {
        line.say(seed);
        outcomes[usize::from(play(Rng::with_seed(seed)))] += 1;
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
    line.say("done");
}

fn watch<R: Fn(&mut Line)>(role: R) {
    let mut child = Child::spawn(role, &[]);
    while let Ok(seed) = child.line.hear::<String>().parse::<u64>() {
        println!("seed {seed}");
    }
    child.finish();
}

pub fn calls(line: &mut Line) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let _entered = runtime.enter();
    let server = Server::listen(&patient(), "127.0.0.1:0", None).unwrap();
    let at = server.local_addr();
    runtime.spawn(server.max_calls(4).serve(async |request: Request| {
        if request.method > 0 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok::<_, Infallible>(request.body)
    }));
    let bystander = runtime
        .block_on(Client::dial(&patient(), at, None))
        .unwrap();
    play_all(line, 40, |mut rng| {
        let through = rng.fork();
        let mut call = async |at| {
            let client = Client::dial(&hasty(), at, None).await.ok()?;
            let calls = (0..12).map(|_| {
                let call = client.call(rng.u32(..2), pattern(0, rng.choice(LENS).unwrap()));
                call.within(Duration::from_millis(rng.choice([1, 50, 50]).unwrap()))
            });
            let replies = JoinSet::from_iter(calls).join_all().await;
            replies.into_iter().find_map(Result::ok)
        };
        let reply = meddle(at, through, |at| runtime.block_on(call(at)));
        let body = pattern(1, LONGEST);
        assert!(runtime.block_on(bystander.call(0, body.clone())).unwrap() == body);
        reply.is_some()
    });
}

#[test]
fn mangled_calls_and_replies_harm_no_other_client() {
    watch(calls);
}

/// A topic, and a subscriber that must get everything whatever befalls the others.
struct Feed {
    name: String,
    publisher: Publisher,
    bystander: Subscriber,
}

impl Feed {
    fn new(rng: &mut Rng) -> Self {
        let name = format!("test {}", tautline_transport::random());
        let slow = rng.choice([Slow::DropOldest, Slow::Evict]).unwrap();
        let topic = Topic::new(&name).config(patient()).slow(slow);
        Self {
            publisher: topic.clone().depth(4).max_len(LONGEST).publisher().unwrap(),
            bystander: topic.subscriber().unwrap(),
            name,
        }
    }

    /// Whether `subscriber` got any message.
    fn publish(&mut self, mut subscriber: Subscriber) -> bool {
        let mut sequences = Vec::new();
        for len in LENS.repeat(2) {
            self.publisher.publish(&pattern(1, len)[..]).unwrap();
            assert!(self.bystander.recv().unwrap().to_vec() == pattern(1, len));
            subscriber.set_timeout(Some(Duration::from_millis(5)));
            if let Ok(sample) = subscriber.recv() {
                assert_eq!(sample.to_vec().len(), sample.len());
                sequences.push(sample.sequence());
            }
        }
        assert!(sequences.is_sorted_by(|a, b| a < b));
        !sequences.is_empty()
    }
}

pub fn relayed_topics(line: &mut Line) {
    play_all(line, 30, |mut rng| {
        let mut feed = Feed::new(&mut rng);
        let at = feed.publisher.listen("127.0.0.1:0", None).unwrap();
        let topic = Topic::new(&feed.name).config(hasty());
        let has_heard = meddle(at, rng, |at| {
            topic.dial(at, None).is_ok_and(|it| feed.publish(it))
        });
        eventually(|| (feed.publisher.subscribers() == 1).then_some(()));
        has_heard
    });
}

#[test]
fn mangled_traffic_of_a_topic_harms_no_other_subscriber_and_keeps_no_seat() {
    watch(relayed_topics);
}

fn name_socket(topic: &str) -> (OwnedFd, SocketAddrUnix) {
    let name = format!(
        "tautline-topic-{:x}-{topic}",
        rustix::process::geteuid().as_raw()
    );
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap();
    (
        socket,
        SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap(),
    )
}

/// Fetches a topic's terms and files, and gives them, mangled, to the first caller of `listener`.
fn pass_terms_on(topic: &str, listener: &OwnedFd, mut rng: Rng) -> [OwnedFd; 2] {
    let (upstream, name) = name_socket(topic);
    net::connect(&upstream, &name).unwrap();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let (mut terms, mut control) = (vec![0; 100], RecvAncillaryBuffer::new(&mut space));
    let into = &mut [IoSliceMut::new(&mut terms)];
    let heard = net::recvmsg(&upstream, into, &mut control, RecvFlags::CMSG_CLOEXEC);
    terms.truncate(heard.unwrap().bytes);
    let mut files = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => Vec::from_iter(files),
        _ => panic!("no files came"),
    };
    drop(control);
    match (rng.u8(..8), rng.usize(..3)) {
        (0, at) => drop(files.remove(at)),
        (1, at) => files[at] = os::memory_file(rng.u64(..100)).unwrap(),
        (2, at) => files[at] = tempfile::tempfile().unwrap().into(),
        (3, at) => files.swap(0, at),
        _ => mangle(&mut rng, &mut terms),
    }
    let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let (caller, terms) = (net::accept(listener).unwrap(), [IoSlice::new(&terms)]);
    let _ = net::sendmsg(&caller, &terms, &mut control, SendFlags::NOSIGNAL);
    [upstream, caller]
}

pub fn local_topics(line: &mut Line) {
    play_all(line, 60, |mut rng| {
        let mut feed = Feed::new(&mut rng);
        let (real, alias) = (feed.name.clone(), format!("{} too", feed.name));
        let (listener, name) = name_socket(&alias);
        net::bind(&listener, &name).unwrap();
        net::listen(&listener, 16).unwrap();
        let go_between = std::thread::spawn(move || pass_terms_on(&real, &listener, rng));
        let subscriber = Topic::new(&alias).config(hasty()).subscriber();
        let _sockets = go_between.join().unwrap();
        subscriber.is_ok_and(|it| feed.publish(it))
    });
}

#[test]
fn mangled_terms_and_wrong_files_give_a_subscriber_garbage_or_an_error() {
    watch(local_topics);
}

/// The addresses are only parsed, since they could lead anywhere.
#[test]
fn any_answer_to_a_dial_gives_an_error_or_an_address_with_the_server_s_identity() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tcp = tautline::providers::tcp::spec::SPEC.wire_id;
    for seed in seeds(0..500) {
        let mut rng = Rng::with_seed(seed);
        let identity = Identity {
            id: seed,
            secret: 1,
            host: [2; 6],
        };
        let mut address = Address::new(identity);
        for _ in 0..rng.u8(..4) {
            let any_ip = |_| match rng.bool() {
                true => rng.u32(..).to_le_bytes().into(),
                false => rng.u128(..).to_le_bytes().into(),
            };
            let ips = Vec::from_iter((0..seed % 10).map(any_ip));
            let mut entry = ip::pack(&ips, 7, address.room());
            assert!(entry.len() <= address.room());
            assert!((ip::unpack(&entry).iter()).all(|at| ips.contains(&at.ip()) && at.port() == 7));
            mangle(&mut rng, &mut entry);
            let id = rng.choice([tcp, tcp, rng.clone().u8(1..)]).unwrap();
            address = address.with_link(id, &entry).unwrap_or(address);
        }
        let mut answer = [&b"tautline\x01"[..], &address.to_bytes()].concat();
        let (is_whole, len) = (rng.bool(), answer.len());
        if !is_whole {
            mangle(&mut rng, &mut answer);
            answer.resize(len, 0);
        }
        let mut inquiry = Inquiry::new(listener.local_addr().unwrap(), None).unwrap();
        assert_eq!(inquiry.poll().unwrap(), None);
        let mut socket = listener.accept().unwrap().0;
        socket.write_all(&answer).unwrap();
        match eventually(|| inquiry.poll().transpose()) {
            Ok(heard) => assert_eq!(heard.identity(), identity, "seed {seed}"),
            Err(error) => assert!(!is_whole, "seed {seed}: {error}"),
        }
        drop(inquiry);
        let _ = socket.read_to_end(&mut answer);
    }
}
