//! Remote procedure calls whose clients and servers give up, stop, die and lie.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tautline::rpc::{Bytes, Client, Error, Request, Server};
use tautline::{AsyncEndpoint, Buffer, Config, Filter, Wait};
use tautline_tests::endpoints::{TIMEOUT, config, open, pattern, providers};
use tautline_tests::process::{Child, Holdings, Line};
use tokio::task::JoinSet;
use tower_service::Service;

const ECHO: u32 = 0;
const ECHO_LATER: u32 = 1;
const HANG: u32 = 2;
/// Gives how many handlers hang now, and the most that ever did.
const COUNT: u32 = 3;
const FAIL: u32 = 4;
const PANIC: u32 = 5;
const PANIC_LATER: u32 = 6;
const HAS_DEADLINE: u32 = 7;
const MAX_CALLS: usize = 8;
const MAX_BYTES: usize = 5 << 20;

#[derive(Default)]
struct Hanging {
    now: AtomicUsize,
    most: AtomicUsize,
}

struct Hang(Arc<Hanging>);

impl Drop for Hang {
    fn drop(&mut self) {
        self.0.now.fetch_sub(1, SeqCst);
    }
}

async fn handle(hanging: Arc<Hanging>, request: Request) -> Result<Bytes, &'static str> {
    if let ECHO_LATER | PANIC_LATER = request.method {
        tokio::task::yield_now().await;
    }
    match request.method {
        ECHO | ECHO_LATER => Ok(request.body),
        HANG => {
            hanging
                .most
                .fetch_max(hanging.now.fetch_add(1, SeqCst) + 1, SeqCst);
            let _hang = Hang(hanging);
            std::future::pending().await
        }
        COUNT => Ok(vec![
            hanging.now.load(SeqCst) as u8,
            hanging.most.load(SeqCst) as u8,
        ]
        .into()),
        PANIC | PANIC_LATER => std::panic::resume_unwind(Box::new(())),
        HAS_DEADLINE => Ok(request.deadline.is_some().to_string().into()),
        _ => Err("no such thing"),
    }
}

fn start(config: &Config) -> (SocketAddr, tokio::task::JoinHandle<impl Send + use<>>) {
    let server = Server::listen(config, "127.0.0.1:0", None).unwrap();
    let (server, hanging) = (
        server.max_calls(MAX_CALLS).max_bytes(MAX_BYTES),
        Arc::default(),
    );
    let at = server.local_addr();
    (
        at,
        tokio::spawn(server.serve(move |request| handle(Arc::clone(&hanging), request))),
    )
}

#[tokio::main(flavor = "current_thread")]
pub async fn server(line: &mut Line) {
    let (at, task) = start(&config(&line.hear::<String>()));
    line.say(at);
    let _ = task.await;
}

fn spawn_server(provider: &str) -> (Child, SocketAddr) {
    let mut child = Child::spawn(server, &[&provider]);
    let at = child.line.hear();
    (child, at)
}

async fn dial(provider: &str, at: SocketAddr) -> Client {
    Client::dial(&config(provider), at, None).await.unwrap()
}

async fn echo(client: Client, seed: u64, len: usize) {
    let body = Bytes::from(pattern(seed, len));
    let method = [ECHO, ECHO_LATER][seed as usize % 2];
    assert!(
        client.call(method, body.clone()).await.unwrap() == body,
        "call {seed}"
    );
}

/// Waits until so many handlers hang, and gives the most that ever did.
async fn until_hanging(client: &Client, count: usize) -> usize {
    let began = Instant::now();
    loop {
        match client.call(COUNT, "").await.unwrap()[..] {
            [now, most] if usize::from(now) == count => return most.into(),
            _ => assert!(
                began.elapsed() < TIMEOUT,
                "never were {count} handlers left"
            ),
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn calls_of_every_length_get_their_own_replies_however_the_sides_wait() {
    for provider in providers() {
        for wait in [Wait::Adaptive, Wait::Block, Wait::Spin] {
            let config = config(&provider).wait(wait);
            let (at, server) = start(&config);
            let client = Client::dial(&config, at, None).await.unwrap();
            let lengths = [0, 1, 100, 4096, 4097, 70_000, 300_000];
            let lengths = lengths.into_iter().cycle().take(140).chain([MAX_BYTES; 3]);
            let calls = (0..)
                .zip(lengths)
                .map(|(seed, len)| echo(client.clone(), seed, len));
            JoinSet::from_iter(calls).join_all().await;
            server.abort();
        }
    }
}

#[tokio::test]
async fn a_failure_or_a_panic_ends_only_its_own_call() {
    let client = dial("shm", start(&config("shm")).0).await;
    for (method, words) in [
        (FAIL, "no such thing"),
        (PANIC, "it panicked"),
        (PANIC_LATER, "it panicked"),
    ] {
        let outcome = client.call(method, "").await;
        assert!(
            matches!(&outcome, Err(Error::Failed(text)) if text == words),
            "{outcome:?}"
        );
    }
    let outcome = client.call(ECHO, vec![0; MAX_BYTES + 1]).await;
    assert!(matches!(
        outcome,
        Err(Error::TooLong {
            limit: MAX_BYTES,
            ..
        })
    ));
    assert_eq!(client.call(HAS_DEADLINE, "").await.unwrap(), "true");
    assert_eq!(
        client
            .call(HAS_DEADLINE, "")
            .within(Duration::MAX)
            .await
            .unwrap(),
        "false"
    );
}

#[tokio::test]
async fn a_client_keeps_to_its_share_and_its_cancellations_reach_the_server() {
    for provider in providers() {
        let (_server, at) = spawn_server(&provider);
        let (greedy, other) = (dial(&provider, at).await, dial(&provider, at).await);
        let hang = |number: usize| greedy.call(HANG, vec![0; [0, 100_000][number % 2]]);
        let calls = JoinSet::from_iter((0..50).map(hang));
        until_hanging(&other, MAX_CALLS).await;
        drop(calls);
        assert_eq!(until_hanging(&other, 0).await, MAX_CALLS);
        echo(greedy, 1, 100).await;
    }
}

#[tokio::test]
async fn thousands_of_timeouts_on_a_stopped_server_wedge_nothing_and_late_replies_are_discarded() {
    for provider in providers() {
        let (server, at) = spawn_server(&provider);
        let client = dial(&provider, at).await;
        server.stop();
        let bodies = [100, 1 << 20].map(|len| Bytes::from(vec![0; len]));
        let hasty = |number: usize| {
            client
                .call(ECHO, bodies[number % 2].clone())
                .within(Duration::from_millis(20))
        };
        for outcome in JoinSet::from_iter((0..5000).map(hasty)).join_all().await {
            assert!(matches!(outcome, Err(Error::TimedOut)));
        }
        let patient =
            JoinSet::from_iter((0..40).map(|seed| echo(client.clone(), seed, 100 << (seed % 12))));
        tokio::task::yield_now().await;
        server.signal(Signal::CONT);
        patient.join_all().await;
    }
}

#[tokio::test]
async fn a_killed_server_fails_every_call() {
    for provider in providers() {
        let (server, at) = spawn_server(&provider);
        let (client, other) = (dial(&provider, at).await, dial(&provider, at).await);
        let calls = JoinSet::from_iter((0..20).map(|_| client.call(HANG, "")));
        until_hanging(&other, MAX_CALLS).await;
        drop(server);
        for outcome in calls
            .join_all()
            .await
            .into_iter()
            .chain([client.call(ECHO, "").await])
        {
            assert!(
                matches!(
                    outcome,
                    Err(Error::Connection(tautline::Error::PeerGone(_)))
                ),
                "{outcome:?}"
            );
        }
    }
}

/// Leaves two calls hanging, and a long one under way at all times.
#[tokio::main(flavor = "current_thread")]
pub async fn busy_client(line: &mut Line) {
    let client = dial(&line.hear::<String>(), line.hear()).await;
    let _hanging = JoinSet::from_iter((0..2).map(|_| client.call(HANG, "")));
    loop {
        echo(client.clone(), 0, 1 << 20).await;
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn survivor(line: &mut Line) {
    let provider: String = line.hear();
    let (at, _server) = start(&config(&provider));
    let (client, mut before) = (dial(&provider, at).await, None);
    for _ in 0..5 {
        let victim = Child::spawn(busy_client, &[&provider, &at]);
        until_hanging(&client, 2).await;
        victim.stop();
        echo(client.clone(), 0, 1 << 20).await;
        drop(victim);
        until_hanging(&client, 0).await;
        before.get_or_insert_with(Holdings::now);
    }
    let (before, began) = (before.unwrap(), Instant::now());
    while Holdings::now().descriptors > before.descriptors {
        assert!(began.elapsed() < TIMEOUT, "descriptors have leaked");
        tokio::task::yield_now().await;
    }
}

#[test]
fn a_stopped_client_delays_no_other_and_a_killed_one_s_handlers_are_dropped() {
    for provider in providers() {
        Child::spawn(survivor, &[&provider]).finish();
    }
}

const PARCEL: u64 = u64::from_be_bytes(*b"rpc    1");

fn record(kind: u8, id: u32, len: u32, method: u32, micros: u64) -> Vec<u8> {
    let words = [id, len, method].map(u32::to_le_bytes).concat();
    [&[kind][..], &words, &micros.to_le_bytes()].concat()
}

#[tokio::test]
async fn a_server_drops_a_client_that_lies_and_keeps_deadlines_by_itself() {
    for provider in providers() {
        let (_server, at) = spawn_server(&provider);
        let too_many = (0..=MAX_CALLS as u32).flat_map(|id| record(2, id, 0, HANG, 0));
        let lies = [
            too_many.collect(),
            record(2, 0, 0, HANG, u64::MAX).repeat(2),
            record(2, 0, u32::MAX, ECHO, 0),
            record(2, 0, 50, ECHO, 0),
            record(4, 0, 0, 0, 0),
            pattern(1, 500),
            pattern(2, 9000),
        ];
        for lie in lies {
            let mut liar = open(&provider);
            let server = liar.dial(at, None).unwrap();
            let answers = Filter::tag(PARCEL).from_peer(server);
            let mut answer = [0; 21];
            liar.send(server, PARCEL, &record(2, 7, 0, HANG, 1))
                .unwrap();
            liar.recv(answers, &mut answer).unwrap();
            assert_eq!(answer[..], record(6, 7, 0, 0, 0));
            let outcome = liar
                .send(server, PARCEL, &lie)
                .and_then(|()| liar.recv(answers, &mut answer));
            assert!(
                matches!(outcome, Err(tautline::Error::PeerGone(_))),
                "{outcome:?}"
            );
        }
        until_hanging(&dial(&provider, at).await, 0).await;
    }
}

#[tokio::test]
async fn a_call_that_is_read_after_its_client_has_gone_leaves_no_handler() {
    let (server, at) = spawn_server("tcp");
    let mut hasty = open("tcp");
    let peer = hasty.dial(at, None).unwrap();
    hasty.send(peer, PARCEL, &record(1, 0, 0, 0, 0)).unwrap();
    hasty.recv(PARCEL, &mut [0; 64]).unwrap();
    server.stop();
    for _ in 0..200 {
        hasty.send(peer, PARCEL, &record(3, 0, 0, 0, 0)).unwrap();
    }
    hasty.send(peer, PARCEL, &record(2, 0, 0, HANG, 0)).unwrap();
    hasty.close().unwrap();
    server.signal(Signal::CONT);
    until_hanging(&dial("tcp", at).await, 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn what_strangers_leave_behind_does_not_fill_a_server() {
    let (at, _server) = start(&config("tcp").total_unexpected_limit(16 << 20));
    for _ in 0..80 {
        let mut stranger = open("tcp");
        let server = stranger.dial(at, None).unwrap();
        (0..40).for_each(|_| stranger.send(server, 1, &[0; 8000]).unwrap());
        stranger
            .send(server, PARCEL, &record(1, 0, 0, 0, 0))
            .unwrap();
        let answers = Filter::tag(PARCEL).from_peer(server);
        stranger.recv(answers, &mut [0; 64]).unwrap();
    }
}

#[tokio::test]
async fn a_client_fails_cleanly_on_a_server_that_lies() {
    for lie in [
        record(4, 99, 0, 0, 0),
        record(2, 0, 0, 0, 0),
        record(4, 0, 0, 0, 0),
        pattern(3, 50),
    ] {
        let mut liar = open("shm");
        let at = liar.listen("127.0.0.1:0", None).unwrap();
        let liar = std::thread::spawn(move || {
            let client = liar.recv(PARCEL, &mut [0; 64]).unwrap().peer;
            let _ = liar.send(client, PARCEL, &lie);
            liar
        });
        let error = Client::dial(&config("shm"), at, None).await.unwrap_err();
        assert!(error.to_string().contains("garbage"), "{error}");
        liar.join().unwrap();
    }
}

#[tokio::test]
async fn a_client_is_a_tower_service_that_a_server_can_serve() {
    let config = config("shm");
    let backend = dial("shm", start(&config).0).await;
    let proxy = Server::listen(&config, "127.0.0.1:0", None).unwrap();
    let at = proxy.local_addr();
    tokio::spawn(proxy.serve_service(backend));
    let reply = Service::call(&mut dial("shm", at).await, Request::new(ECHO, "through")).await;
    assert_eq!(reply.unwrap(), "through");
}

#[tokio::test]
async fn an_async_endpoint_dials_on_its_server_s_thread_and_sends_shared_bytes() {
    for (provider, wait) in providers().into_iter().zip([Wait::Spin, Wait::Adaptive]) {
        let config = config(&provider)
            .wait(wait)
            .progress(tautline::Progress::Manual);
        let [here, there] = [(); 2].map(|()| AsyncEndpoint::new(config.open().unwrap()).unwrap());
        let at = there
            .with(|it| it.listen("127.0.0.1:0", Some("word")))
            .unwrap();
        assert!(matches!(
            here.dial(at, None).await,
            Err(tautline::Error::Dial(_))
        ));
        let peer = here.dial(at, Some("word")).await.unwrap();
        let (bytes, mut got) = (Arc::<[u8]>::from(pattern(1, 1 << 20)), Vec::new());
        for buffer in [
            Buffer::from(Arc::clone(&bytes)),
            Bytes::from(bytes.to_vec()).into(),
        ] {
            let (sent, received) = tokio::join!(
                here.send_owned(peer, 1, buffer),
                there.recv(1, &mut got, usize::MAX)
            );
            sent.and(received).unwrap();
            assert!(got == *bytes);
        }

        // Others may be reading such bytes, so a receive must not write to them.
        let receive = there.with(|it| it.post_recv(2, Arc::clone(&bytes)));
        here.send(peer, 2, b"other").await.unwrap();
        assert_eq!(there.wait(receive).await.buffer.into_vec()[..5], *b"other");
        assert!(*bytes == pattern(1, 1 << 20));
    }
}
