//! A tokio RPC server that shouts back what it is told.
//!
//! `rpc_server serve HOST:PORT` serves, and `rpc_server call HOST:PORT TEXT...` makes one call for
//! each text, all at once. With no argument it does both, over loopback.

use std::error::Error;
use std::time::Duration;

use tautline::Config;
use tautline::rpc::{self, Client, Request, Server};
use tokio::task::JoinSet;

const SHOUT: u32 = 1;
const PONDER: u32 = 2;

async fn handle(request: Request) -> Result<Vec<u8>, String> {
    match request.method {
        SHOUT => Ok(request.body.to_ascii_uppercase()),
        // It is dropped when its caller gives up.
        PONDER => std::future::pending().await,
        other => Err(format!("there is no method {other}")),
    }
}

async fn call(at: &str, texts: &[String]) -> Result<(), Box<dyn Error>> {
    let client = Client::dial(&Config::new(), at, None).await?;
    let ponder = |_| client.call(PONDER, "").within(Duration::from_millis(20));
    for outcome in JoinSet::from_iter((0..2000).map(ponder)).join_all().await {
        assert!(matches!(outcome, Err(rpc::Error::TimedOut)), "{outcome:?}");
    }

    let calls = Vec::from_iter(
        texts
            .iter()
            .map(|text| tokio::spawn(client.call(SHOUT, text.clone()))),
    );
    for (text, call) in texts.iter().zip(calls) {
        let reply = call.await??;
        assert_eq!(reply, text.to_ascii_uppercase());
        println!("{text} -> {}", String::from_utf8_lossy(&reply));
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let listen = |at: &str| Server::listen(&Config::new(), at, None);
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode, at] if mode == "serve" => match listen(at)?.serve(handle).await {},
        [mode, at, texts @ ..] if mode == "call" => call(at, texts).await,
        [] => {
            let server = listen("127.0.0.1:0")?;
            let at = server.local_addr().to_string();
            tokio::spawn(server.serve(handle));
            call(&at, &["hello".into(), "world".into()]).await
        }
        _ => Err("usage: rpc_server [serve HOST:PORT | call HOST:PORT TEXT...]".into()),
    }
}
