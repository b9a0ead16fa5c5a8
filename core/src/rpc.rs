//! Remote procedure calls on tokio.
//!
//! A call is a method's number and some bytes, and so is any encoding's to fill. Calls that are
//! made together travel together, and a long body goes from its [`Bytes`] with no copy of ours.
//!
//! ```
//! use std::time::Duration;
//! use tautline::Config;
//! use tautline::rpc::{Client, Request, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let config = Config::new().providers("shm");
//! let server = Server::listen(&config, "127.0.0.1:0", None)?;
//! let at = server.local_addr();
//! tokio::spawn(server.serve(async |request: Request| match request.method {
//!     1 => Ok(request.body.to_ascii_uppercase()),
//!     _ => Err("no such method"),
//! }));
//!
//! let client = Client::dial(&config, at, None).await?;
//! assert_eq!(client.call(1, "hello").within(Duration::from_secs(60)).await?, "HELLO");
//! assert!(client.call(2, "hello").await.is_err());
//! # Ok(())
//! # }
//! ```
//!
//! The runtime needs its I/O driver and its timers. With [`Wait::Spin`](crate::Wait::Spin), a side
//! polls without pause and never sleeps.

#![forbid(unsafe_code)]

mod bodies;
mod calls;
mod client;
mod handlers;
mod outbox;
mod request;
mod server;
#[cfg(feature = "tower")]
mod tower;
mod wire;

pub use bytes::Bytes;

pub use self::client::{Call, Client};
pub use self::request::{Error, Request};
pub use self::server::Server;
