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
const LOOPBACK: &str = "127.0.0.1:0";

fn config(provider: &str) -> Config {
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
            sockets::serve(unix_halves(listener.accept().await?.0)).await;
        }
        "TcpStream" => {
            let listener = TcpListener::bind(LOOPBACK).await?;
            let _ = tell.send(listener.local_addr()?.to_string());
            sockets::serve(tcp_halves(listener.accept().await?.0)).await;
        }
        provider => {
            let server = Server::listen(&config(provider), LOOPBACK, None)?;
            let _ = tell.send(server.local_addr().to_string());
            server
                .serve(async |request: Request| Ok::<_, Infallible>(request.body))
                .await;
        }
    }
    Ok(())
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

/// Of mixed calls, 90% have 100 bytes, 9% have 64 KiB and 1% have 4 MiB.
fn length(mix: &str, number: usize) -> usize {
    match (mix, number * 37 % 100) {
        ("4 MiB", _) | ("mixed", 0) => LONG,
        ("mixed", 1..10) => 64 << 10,
        _ => 100,
    }
}

/// Each caller counts in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Count(AtomicU64);

#[tokio::main(worker_threads = 2)]
pub async fn client(line: &mut Line) {
    let [kind, at, mix]: [String; 3] = [(); 3].map(|()| line.hear());
    let client = Arc::new(match &*kind {
        "UnixStream" => Client::Socket(sockets::Client::new(unix_halves(
            UnixStream::connect(format!("\0{at}")).await.unwrap(),
        ))),
        "TcpStream" => Client::Socket(sockets::Client::new(tcp_halves(
            TcpStream::connect(at).await.unwrap(),
        ))),
        provider => Client::Ours(
            rpc::Client::dial(&config(provider), at, None)
                .await
                .unwrap(),
        ),
    });
    let data: &[u8] = vec![7; LONG].leak();
    let counts: &[Count] = Vec::from_iter((0..line.hear()).map(|_: usize| Count::default())).leak();
    for (caller, count) in counts.iter().enumerate() {
        let (client, lengths) = (
            Arc::clone(&client),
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

pub fn measure(provider: &str, socket: &str, goal: f64) -> Result<()> {
    for (mix, in_flight) in ["100 B", "mixed", "4 MiB"]
        .into_iter()
        .flat_map(|mix| [(mix, 1), (mix, 256)])
    {
        let what = format!("calls a second, {mix}, {in_flight} in flight, {provider} / {socket}");
        compare(&what, Goal::AtLeast(goal), 3, |is_ours| {
            let kind = if is_ours { provider } else { socket };
            let mut serving = Child::spawn(server, &[&kind]);
            let at: String = serving.line.hear();
            Ok(Child::spawn(client, &[&kind, &at, &mix, &in_flight])
                .line
                .hear())
        })?;
    }
    Ok(())
}
