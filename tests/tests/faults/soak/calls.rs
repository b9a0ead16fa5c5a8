//! Calls that are answered at once or later, among others that give up.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use tautline::Result;
use tautline::rpc::{Bytes, Client, Error, Request, Server};
use tautline_tests::endpoints::pattern;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use super::visit::{Service, Visit, any_len, config};

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Returns each body, after as many milliseconds as the method's number.
pub fn server(node: usize) -> impl FnOnce() {
    let (runtime, at) = (runtime(), Service::Calls.at(Ipv4Addr::UNSPECIFIED, node));
    let server = runtime.block_on(async { Server::listen(&config(), at, None).unwrap() });
    move || {
        runtime.block_on(server.max_calls(6).serve(async |request: Request| {
            if request.method > 0 {
                tokio::time::sleep(Duration::from_millis(request.method.into())).await;
            }
            Ok::<_, Infallible>(request.body)
        }));
    }
}

pub fn visit(visit: &mut Visit) -> Result<()> {
    let (runtime, at) = (runtime(), Service::Calls.at(visit.ip, visit.node));
    let client = runtime.block_on(Client::dial(&config(), at, None))?;
    visit.repeat(|rng| {
        let calls = (0..rng.usize(1..=10)).map(|_| {
            let body = Bytes::from(pattern(rng.u64(..), any_len(rng)));
            let mut call = client.call(rng.u32(..4) * rng.u32(..8), body.clone());
            let is_hasty = rng.u8(..4) == 0;
            if is_hasty {
                call = call.within(Duration::from_millis(rng.u64(..20)));
            }
            async move {
                match call.await {
                    Ok(reply) => assert!(reply == body, "a call got the wrong reply"),
                    Err(Error::TimedOut) if is_hasty => {}
                    Err(Error::Connection(error)) => return Err(error),
                    Err(error) => panic!("{error}"),
                }
                Ok(())
            }
        });
        let outcomes = runtime.block_on(async { JoinSet::from_iter(calls).join_all().await });
        outcomes.into_iter().collect()
    })
}
