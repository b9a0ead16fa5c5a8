//! A tokio RPC server that shouts back what it is told.
//!
//! `rpc_server serve HOST:PORT` serves, and `rpc_server call HOST:PORT TEXT...` makes one call for
//! each text, all at once. With no argument it does both, over loopback.

use std::error::Error;

use tautline::{AsyncEndpoint, Endpoint, Event, Filter};
use tokio::task::JoinSet;

/// The longest request or reply.
const LIMIT: usize = 1 << 20;

/// A call's tag is its number, and the reply repeats it.
async fn serve(server: AsyncEndpoint) {
    loop {
        let mut request = Vec::new();
        tokio::select! {
            call = server.recv(Filter::ANY_TAG, &mut request, LIMIT) => match call {
                Ok(call) => {
                    let server = server.clone();
                    // A slow client must not hold up the others.
                    tokio::spawn(async move {
                        request.make_ascii_uppercase();
                        server.send(call.peer, call.tag, &request).await
                    });
                }
                Err(error) => eprintln!("bad request: {error}"),
            },
            event = server.next_event() => match event {
                Event::Arrived(peer) => eprintln!("client {} arrived", peer.index()),
                Event::Gone(gone) => eprintln!("{gone}"),
                _ => {}
            },
        }
    }
}

async fn call(at: String, texts: Vec<String>) -> Result<(), Box<dyn Error>> {
    let dial = move || -> tautline::Result<_> {
        let mut endpoint = Endpoint::open()?;
        Ok((endpoint.dial(at, None)?, endpoint))
    };
    let (server, endpoint) = tokio::task::spawn_blocking(dial).await??;
    let client = AsyncEndpoint::new(endpoint)?;
    let mut calls = JoinSet::<tautline::Result<String>>::new();
    for (number, text) in (0..).zip(texts) {
        let client = client.clone();
        calls.spawn(async move {
            let mut reply = Vec::new();
            client.send(server, number, text.as_bytes()).await?;
            client
                .recv(Filter::tag(number).from_peer(server), &mut reply, LIMIT)
                .await?;
            Ok(format!("{text} -> {}", String::from_utf8_lossy(&reply)))
        });
    }
    for line in calls.join_all().await {
        println!("{}", line?);
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let listen = |at: &str| -> tautline::Result<_> {
        let mut endpoint = Endpoint::open()?;
        Ok((endpoint.listen(at, None)?, AsyncEndpoint::new(endpoint)?))
    };
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode, at] if mode == "serve" => serve(listen(at)?.1).await,
        [mode, at, texts @ ..] if mode == "call" => call(at.clone(), texts.to_vec()).await?,
        [] => {
            let (at, server) = listen("127.0.0.1:0")?;
            tokio::spawn(serve(server));
            call(at.to_string(), vec!["hello".into(), "world".into()]).await?;
        }
        _ => return Err("usage: rpc_server [serve HOST:PORT | call HOST:PORT TEXT...]".into()),
    }
    Ok(())
}
