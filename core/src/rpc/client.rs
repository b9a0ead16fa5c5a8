//! Making calls, and the task that carries them.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::ToSocketAddrs;
use tokio::time::{Instant, Sleep, sleep_until};
use zerocopy::FromBytes;

use super::bodies::Bodies;
use super::calls::Calls;
use super::outbox::{Errand, Outbox, await_parcel};
use super::request::{Error, Request};
use super::wire::{Garbage, Head, Kind, Limits, next_record};
use crate::endpoint::{Dialling, Pacer, Turn};
use crate::locking::lock;
use crate::{Completion, Config, Endpoint, Event};

const GARBAGE: crate::Error = crate::Error::Invalid("the server has sent garbage; dial again");
const NO_RUNTIME: crate::Error =
    crate::Error::Invalid("the runtime that this client was dialled on has shut down");

/// Ends the connection when the last client and call have gone.
#[derive(Debug)]
struct Handle {
    calls: Arc<Mutex<Calls>>,
    timeout: Option<Duration>,
}

impl Handle {
    /// Changes the calls in a way that the driver must follow up.
    fn change<R>(&self, change: impl FnOnce(&mut Calls) -> R) -> R {
        let mut calls = lock(&self.calls);
        let (result, driver) = (change(&mut calls), calls.driver.take());
        drop(calls);
        driver.into_iter().for_each(Waker::wake);
        result
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.change(|calls| calls.is_closed = true);
    }
}

/// A connection to a [`Server`](super::Server). Clones share it, and any number of tasks may call at
/// once. Calls past the server's limits wait here for their turn.
#[derive(Clone, Debug)]
pub struct Client(Arc<Handle>);

impl Client {
    /// Connects, as [`Endpoint::dial`] does, but without holding up the thread. The
    /// [timeout](Config::timeout) is also each call's, unless that has one of its own.
    ///
    /// # Errors
    ///
    /// As [`Config::open`] and [`Endpoint::dial`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has its I/O driver and its timers enabled.
    pub async fn dial(
        config: &Config,
        server: impl ToSocketAddrs,
        token: Option<&str>,
    ) -> crate::Result<Self> {
        let mut endpoint = config.open()?;
        let dialling = Dialling::new(&endpoint);
        let address = dialling.ask(server, token).await?;
        let (pacer, peer) = (
            Pacer::new(&mut endpoint)?,
            Dialling::greet(&mut endpoint, &address)?,
        );
        let provider = endpoint.route(peer)?.provider;
        let client = Self(Arc::new(Handle {
            calls: Arc::default(),
            timeout: config.timeout,
        }));
        let driver = Driver {
            endpoint,
            calls: Arc::clone(&client.0.calls),
            outbox: Outbox::new(peer, 0),
            bodies: Bodies::default(),
            records: Vec::new(),
            woken: Vec::new(),
        };
        tokio::spawn(driver.run(pacer));
        let mut hello = client.call(0, Bytes::new()).within(dialling.time_left());
        hello.kind = Kind::Hello;
        let limits = hello.await.map_err(|error| match error {
            Error::Connection(error) => error,
            _ => crate::Error::Dial(
                format!("the server answered, but not to a call over {provider}; check that it serves calls, and that the firewall lets its data ports through").into(),
            ),
        })?;
        lock(&client.0.calls).limits = Limits::read_from_bytes(&limits).map_err(|_| GARBAGE)?;
        Ok(client)
    }

    /// Calls a method, once the result is awaited. Dropping that cancels the call, on the server too.
    pub fn call(&self, method: u32, body: impl Into<Bytes>) -> Call {
        self.request(Request::new(method, body))
    }

    /// As [`Client::call`], with the request's deadline. A handler can pass its own on with that.
    pub fn request(&self, mut request: Request) -> Call {
        let by_default = || Instant::now().checked_add(self.0.timeout?);
        if self.0.timeout.is_some() {
            request.deadline = request.deadline.or_else(by_default);
        }
        let handle = Arc::clone(&self.0);
        Call {
            handle,
            kind: Kind::Call,
            request: Some(request),
            id: None,
            timer: None,
        }
    }
}

/// A call, whose output is the reply.
#[derive(Debug)]
#[must_use = "nothing is sent until it is awaited"]
pub struct Call {
    handle: Arc<Handle>,
    kind: Kind,
    /// Until the first poll.
    request: Option<Request>,
    /// From then until the end.
    id: Option<usize>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Call {
    /// Gives it a deadline, which its handler learns too.
    pub fn within(mut self, time: Duration) -> Self {
        if let Some(request) = &mut self.request {
            request.deadline = Instant::now().checked_add(time);
        }
        self
    }

    fn abandon(&mut self) {
        if let Some(id) = self.id.take() {
            self.handle.change(|calls| calls.abandon(id));
        }
    }
}

impl Future for Call {
    type Output = Result<Bytes, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let call = &mut *self;
        if let Some(request) = call.request.take() {
            call.timer = request
                .deadline
                .map(|deadline| Box::pin(sleep_until(deadline)));
            call.id = Some(
                call.handle
                    .change(|calls| calls.start(call.kind, request, context.waker()))?,
            );
        } else if let Some(id) = call.id
            && let Poll::Ready(result) = lock(&call.handle.calls).poll(id, context.waker())
        {
            call.id = None;
            return Poll::Ready(result);
        }
        match call
            .timer
            .as_mut()
            .map(|timer| timer.as_mut().poll(context))
        {
            Some(Poll::Ready(())) => {
                call.abandon();
                Poll::Ready(Err(Error::TimedOut))
            }
            _ => Poll::Pending,
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// It alone has the endpoint, so a caller never waits for a copy or a system call.
struct Driver {
    endpoint: Endpoint,
    calls: Arc<Mutex<Calls>>,
    outbox: Outbox,
    bodies: Bodies,
    records: Vec<(Head, Bytes)>,
    woken: Vec<Waker>,
}

impl Driver {
    async fn run(mut self, mut pacer: Pacer) {
        await_parcel(&mut self.endpoint, Some(self.outbox.peer), Vec::new());
        loop {
            let turn = match self.turn() {
                Ok(turn) => turn,
                Err(why) => return lock(&self.calls).fail(why, &mut self.woken),
            };
            let arm = || {
                self.bodies.trim();
                self.endpoint.arm()
            };
            let kicked = |context: &mut Context<'_>| {
                let mut calls = lock(&self.calls);
                calls.driver = (!calls.has_work()).then(|| context.waker().clone());
                if calls.driver.is_some() {
                    Poll::Pending
                } else {
                    Poll::Ready(())
                }
            };
            pacer.rest(turn, arm, kicked).await;
        }
    }

    fn turn(&mut self) -> crate::Result<Turn> {
        let mut turn = Turn {
            worked: self.send()?,
            ..Turn::default()
        };
        turn.sent = std::mem::take(&mut self.outbox.pushed);
        turn.progressed = self.endpoint.progress();
        while let Some(event) = self.endpoint.take_event() {
            turn.worked = true;
            if let Event::Done {
                context,
                completion,
            } = event
            {
                self.finish(Errand::of(context), completion)?;
            }
        }
        turn.woke = !self.woken.is_empty();
        self.woken.drain(..).for_each(Waker::wake);
        Ok(turn)
    }

    /// True if there was anything to send.
    fn send(&mut self) -> crate::Result<bool> {
        let mut calls = lock(&self.calls);
        if calls.is_closed {
            return Err(crate::Error::Cancelled);
        }
        calls.driver = None;
        calls.take_records(&mut self.records);
        drop(calls);
        if self.records.is_empty() {
            return Ok(false);
        }
        self.endpoint.batch(|endpoint| {
            for (head, body) in self.records.drain(..) {
                self.outbox.push(endpoint, head, body);
            }
            self.outbox.flush(endpoint);
        });
        Ok(true)
    }

    fn finish(&mut self, errand: Errand, completion: Completion) -> crate::Result<()> {
        match errand {
            // The receive says so if the server has gone, after its last replies.
            Errand::Send { .. } => self.outbox.sent(completion),
            Errand::Parcel => {
                let (len, parcel) = (completion.result?.len, completion.buffer.into_vec());
                self.unpack(Bytes::copy_from_slice(&parcel[..len]))
                    .map_err(|Garbage| GARBAGE)?;
                await_parcel(&mut self.endpoint, Some(self.outbox.peer), parcel);
            }
            Errand::Body { id, .. } => {
                if let Err(gone @ crate::Error::PeerGone(_)) = &completion.result {
                    return Err(gone.clone());
                }
                let mut calls = lock(&self.calls);
                let head = calls.arriving(id).map_err(|Garbage| GARBAGE)?;
                let body = self
                    .bodies
                    .finish(completion, head.body_len())
                    .map_err(|Garbage| GARBAGE)?;
                self.woken.extend(calls.answer(head, body));
            }
        }
        Ok(())
    }

    fn unpack(&mut self, mut parcel: Bytes) -> Result<(), Garbage> {
        let mut calls = lock(&self.calls);
        while !parcel.is_empty() {
            let (head, body) = next_record(&mut parcel)?;
            let wanted = calls.hear(head)?.then_some(head.body_len());
            if body.is_some() {
                self.woken.extend(calls.answer(head, body));
            } else {
                // Posting the receive may copy the whole body.
                drop(calls);
                self.bodies.receive(
                    &mut self.endpoint,
                    self.outbox.peer,
                    (0, head.id.get()),
                    wanted,
                );
                calls = lock(&self.calls);
            }
        }
        Ok(())
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        lock(&self.calls).fail(NO_RUNTIME, &mut self.woken);
        self.woken.drain(..).for_each(Waker::wake);
        // Nobody waits for what is unsent, so closing need not hold up the thread.
        self.endpoint.abort(self.outbox.peer);
    }
}
