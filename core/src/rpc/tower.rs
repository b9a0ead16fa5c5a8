//! Both sides as `tower` has them.

use std::convert::Infallible;
use std::fmt::Display;
use std::task::{Context, Poll};

use bytes::Bytes;
use tower_service::Service;

use super::client::{Call, Client};
use super::request::{Error, Request};
use super::server::Server;

/// It is always ready, since a call waits for its own turn.
impl Service<Request> for Client {
    type Response = Bytes;
    type Error = Error;
    type Future = Call;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Call {
        self.request(request)
    }
}

impl Server {
    /// As [`Server::serve`]. Each call goes to a clone of the service, once that is ready.
    pub async fn serve_service<S>(self, service: S) -> Infallible
    where
        S: Service<Request, Response: Into<Bytes>, Error: Display, Future: Send>,
        S: Clone + Send + 'static,
    {
        self.serve(move |request| {
            let mut service = service.clone();
            async move {
                std::future::poll_fn(|context| service.poll_ready(context)).await?;
                service.call(request).await
            }
        })
        .await
    }
}
