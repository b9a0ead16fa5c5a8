//! Calls a second to an echo service, between two processes with two tokio workers each.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use tautline::rpc::{self, Bytes, Request, Server};
use tautline::{Config, select};
use tautline_tests::process::{Child, Line};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::sockets::{self, Halves};
use crate::table::{Goal, compare};

const LONG: usize = 4 << 20;
pub const LOOPBACK: &str = "127.0.0.1:0";

pub fn config(provider: &str) -> Config {
    Config::new().request(
        select::Request::new()
            .providers(provider)
            .loopback_only(true),
    )
}

fn unix_halves(stream: UnixStream) -> Halves {
    let (from, to) = stream.into_split();
    (Box::new(from), Box::new(to))
}

fn tcp_halves(stream: TcpStream) -> Halves {
    stream.set_nodelay(true).unwrap();
    let (from, to) = stream.into_split();
    (Box::new(from), Box::new(to))
}

async fn serve(kind: String, tell: tokio::sync::oneshot::Sender<String>) -> Result<()> {
    match &*kind {
        "UnixStream" => {
            let name = format!("calls-{}", std::process::id());
            let listener = UnixListener::bind(format!("\0{name}"))?;
            let _ = tell.send(name);
            loop {
                tokio::spawn(sockets::serve(unix_halves(listener.accept().await?.0)));
            }
        }
        "TcpStream" => {
            let listener = TcpListener::bind(LOOPBACK).await?;
            let _ = tell.send(listener.local_addr()?.to_string());
            loop {
                tokio::spawn(sockets::serve(tcp_halves(listener.accept().await?.0)));
            }
        }
        provider => {
            let server = Server::listen(&config(provider), LOOPBACK, None)?;
            let _ = tell.send(server.local_addr().to_string());
            let echo = async |request: Request| Ok::<_, Infallible>(request.body);
            match server.serve(echo).await {}
        }
    }
}

#[tokio::main(worker_threads = 2)]
pub async fn server(line: &mut Line) {
    let (tell, at) = tokio::sync::oneshot::channel();
    let serving = tokio::spawn(serve(line.hear(), tell));
    line.say(at.await.unwrap());
    serving.await.unwrap().unwrap();
}

enum Client {
    Ours(rpc::Client),
    Socket(sockets::Client),
}

impl Client {
    async fn dial(kind: &str, at: &str) -> Result<Self> {
        let socket = |halves| Self::Socket(sockets::Client::new(halves));
        Ok(match kind {
            "UnixStream" => socket(unix_halves(UnixStream::connect(format!("\0{at}")).await?)),
            "TcpStream" => socket(tcp_halves(TcpStream::connect(at).await?)),
            provider => Self::Ours(rpc::Client::dial(&config(provider), at, None).await?),
        })
    }
}

/// A mix is a number of bytes or `mixed`, where 90% have 100 bytes, 9% have 64 KiB and 1% have 4 MiB.
fn length(mix: &str, number: usize) -> usize {
    mix.parse().unwrap_or(match number * 37 % 100 {
        0 => LONG,
        1..10 => 64 << 10,
        _ => 100,
    })
}

/// Each caller counts in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

#[tokio::main(worker_threads = 2)]
pub async fn client(line: &mut Line) {
    let [kind, at, mix]: [String; 3] = [(); 3].map(|()| line.hear());
    let mut clients = Vec::new();
    for _ in 0..line.hear::<usize>() {
        clients.push(Arc::new(Client::dial(&kind, &at).await.unwrap()));
    }
    let data: &[u8] = vec![7; length(&mix, 0)].leak();
    let counts: &[Count] = Vec::from_iter((0..line.hear()).map(|_: usize| Count::default())).leak();
    for (caller, count) in counts.iter().enumerate() {
        let (client, lengths) = (
            Arc::clone(&clients[caller % clients.len()]),
            Vec::from_iter((0..100).map(|at| length(&mix, caller + at))),
        );
        tokio::spawn(async move {
            for len in lengths.into_iter().cycle() {
                let body = Bytes::from_static(&data[..len]);
                let reply = match &*client {
                    Client::Ours(client) => client.call(0, body).await.unwrap(),
                    Client::Socket(client) => client.call(body).await,
                };
                assert!(reply.len() == len && reply[len - 1] == 7);
                count.0.store(count.0.load(Relaxed) + 1, Relaxed);
            }
        });
    }
    let total = || {
        counts
            .iter()
            .map(|count| count.0.load(Relaxed))
            .sum::<u64>()
    };
    // Filling the queues takes a while with long calls.
    while total() < counts.len().max(30) as u64 / 4 {
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(Duration::from_millis(150));
    let (before, began) = (total(), Instant::now());
    std::thread::sleep(Duration::from_millis(400));
    line.say((total() - before) as f64 / began.elapsed().as_secs_f64())
        .pause();
}

/// A mix, how many clients there are, and how many calls they have in flight between them.
pub type Load = (&'static str, usize, usize);

pub const USUAL: &[Load] = &[
    ("100", 1, 1),
    ("100", 1, 256),
    ("mixed", 1, 1),
    ("mixed", 1, 256),
    ("4194304", 1, 1),
    ("4194304", 1, 256),
];

pub const UNUSUAL: &[Load] = &[
    ("3000", 1, 16),
    ("5000", 1, 1),
    ("5000", 1, 16),
    ("20000", 1, 1),
    ("20000", 1, 16),
    ("300000", 1, 1),
    ("300000", 1, 16),
    ("100", 10, 10),
    ("100", 100, 100),
    ("20000", 100, 100),
];

pub fn measure(provider: &str, socket: &str, loads: &[Load], goal: f64) -> Result<()> {
    for (mix, clients, in_flight) in loads {
        let what =
            format!("calls a second, {mix}, {in_flight} on {clients}, {provider} / {socket}");
        compare(&what, Goal::AtLeast(goal), 3, |is_ours| {
            let kind = if is_ours { provider } else { socket };
            let mut serving = Child::spawn(server, &[&kind]);
            let at: String = serving.line.hear();
            Ok(Child::spawn(client, &[&kind, &at, mix, clients, in_flight])
                .line
                .hear())
        })?;
    }
    Ok(())
}
