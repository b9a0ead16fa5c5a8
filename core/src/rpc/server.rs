//! Serving calls.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::{SocketAddr, ToSocketAddrs};
use std::task::Context;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;
use zerocopy::IntoBytes;

use super::bodies::Bodies;
use super::handlers::{Answer, Handlers, Key, Running, failure};
use super::outbox::{Errand, Outbox, await_parcel};
use super::request::Request;
use super::wire::{Garbage, Head, Kind, Limits, Load, MAX_BODY, next_record};
use crate::endpoint::{Pacer, Turn};
use crate::{Completion, Config, Endpoint, Event, Filter, Peer, Result};

/// How long the end of a server may hold up its thread for the last replies.
const LINGER: Duration = Duration::from_millis(250);
/// A flood from some clients must not hold up the replies to others.
const EVENTS_AT_ONCE: usize = 64;

/// Listens for [clients](super::Client), and answers their calls.
#[derive(Debug)]
#[must_use = "it answers nothing until `serve` is awaited"]
pub struct Server {
    endpoint: Endpoint,
    pacer: Pacer,
    at: SocketAddr,
    limits: Limits,
}

impl Server {
    /// Opens an endpoint, which [listens](Endpoint::listen).
    ///
    /// # Errors
    ///
    /// As [`Config::open`] and [`Endpoint::listen`].
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime that has its I/O driver enabled.
    pub fn listen(config: &Config, at: impl ToSocketAddrs, token: Option<&str>) -> Result<Self> {
        let mut endpoint = config.open()?;
        endpoint.set_timeout(Some(LINGER));
        Ok(Self {
            at: endpoint.listen(at, token)?,
            pacer: Pacer::new(&mut endpoint)?,
            endpoint,
            limits: Limits {
                calls: 1024.into(),
                bytes: (64 << 20).into(),
            },
        })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.at
    }

    /// How many calls each client may have under way. The default is 1,024, and the least is one.
    pub fn max_calls(mut self, calls: usize) -> Self {
        self.limits.calls = u32::try_from(calls.max(1)).unwrap_or(u32::MAX).into();
        self
    }

    /// How many bytes of requests each client may have under way, and so the longest request. The
    /// default is 64 MiB, and the most is just under 4 GiB. Those of up to 4 KiB are not added up.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.limits.bytes = (bytes.min(MAX_BODY) as u32).into();
        self
    }

    /// Answers each call with what the handler gives, for as long as this future lives.
    ///
    /// Handlers run concurrently. One is dropped when its call is cancelled, its deadline passes or its
    /// client goes. Its error or its panic fails only that call. Its first poll may be on the server's
    /// own task, so blocking work belongs in `spawn_blocking`.
    pub async fn serve<F, B, E>(self, handler: impl FnMut(Request) -> F) -> Infallible
    where
        F: Future<Output = Result<B, E>> + Send + 'static,
        B: Into<Bytes>,
        E: Display,
    {
        let Self {
            mut endpoint,
            mut pacer,
            limits,
            ..
        } = self;
        await_parcel(&mut endpoint, None, Vec::new());
        let mut serving = Serving {
            lines: Lines {
                limits,
                all: HashMap::default(),
                numbers: HashMap::default(),
                opened: 0,
                calls: 0,
                unflushed: Vec::new(),
            },
            handlers: Handlers::new(handler),
            bodies: Bodies::default(),
            answers: Vec::new(),
            has_spawned: false,
        };
        loop {
            let progressed = endpoint.progress();
            let has_work = endpoint.has_events() || serving.has_answers();
            let sent = if has_work {
                endpoint.batch(|endpoint| serving.work(endpoint))
            } else {
                0
            };
            let turn = Turn {
                progressed,
                sent,
                worked: has_work,
                woke: std::mem::take(&mut serving.has_spawned),
            };
            let arm = || {
                serving.bodies.trim();
                endpoint.arm()
            };
            let (answers, into) = (&mut serving.handlers.answers, &mut serving.answers);
            let kicked =
                |context: &mut Context<'_>| answers.poll_recv_many(context, into, 1).map(drop);
            pacer.rest(turn, arm, kicked).await;
        }
    }
}

#[derive(Debug)]
enum Stage {
    /// Its body is on its way.
    Arriving {
        head: Head,
        at: Instant,
        is_cancelled: bool,
    },
    Running(Running),
}

/// One client.
#[derive(Debug)]
struct Line {
    client: u64,
    outbox: Outbox,
    load: Load,
    /// The calls that were not answered at once, with their lengths.
    calls: HashMap<u32, (Stage, usize)>,
}

impl Line {
    fn answer(&mut self, endpoint: &mut Endpoint, id: u32, len: usize, (kind, body): Answer) {
        self.load.remove(len);
        self.outbox
            .push(endpoint, Head::new(kind, id, body.len()), body);
    }
}

struct Lines {
    limits: Limits,
    all: HashMap<u32, Line>,
    numbers: HashMap<Peer, u32>,
    opened: u64,
    calls: u64,
    /// Those that may have records to send.
    unflushed: Vec<u32>,
}

impl Lines {
    fn open(&mut self, peer: Peer) -> u32 {
        *self.numbers.entry(peer).or_insert_with(|| {
            let number = loop {
                self.opened += 1;
                let number = self.opened as u32 % Errand::LINES;
                if !self.all.contains_key(&number) {
                    break number;
                }
            };
            let (outbox, (load, calls)) = (Outbox::new(peer, number), Default::default());
            self.all.insert(
                number,
                Line {
                    client: self.opened,
                    outbox,
                    load,
                    calls,
                },
            );
            number
        })
    }

    /// Cancels a client's handlers, and forgets it.
    fn close(&mut self, endpoint: &mut Endpoint, number: u32) {
        if let Some(line) = self.all.remove(&number) {
            self.numbers.remove(&line.outbox.peer);
            endpoint.abort(line.outbox.peer);
        }
    }

    /// Gives the bytes of the long replies.
    fn flush(&mut self, endpoint: &mut Endpoint) -> usize {
        let mut sent = 0;
        // A call has a parcel and a body at most, and as many again may have ended unseen.
        let most = 4 * self.limits.calls.get() as usize + EVENTS_AT_ONCE;
        while let Some(number) = self.unflushed.pop() {
            if let Some(line) = self.all.get_mut(&number) {
                line.outbox.flush(endpoint);
                sent += std::mem::take(&mut line.outbox.pushed);
                if line.outbox.unsent > most {
                    tracing::warn!("dropped a client that calls without taking its replies");
                    self.close(endpoint, number);
                }
            }
        }
        sent
    }
}

struct Serving<H> {
    lines: Lines,
    handlers: Handlers<H>,
    bodies: Bodies,
    answers: Vec<(Key, Answer)>,
    has_spawned: bool,
}

impl<H, F, B, E> Serving<H>
where
    H: FnMut(Request) -> F,
    F: Future<Output = Result<B, E>> + Send + 'static,
    B: Into<Bytes>,
    E: Display,
{
    fn has_answers(&mut self) -> bool {
        self.answers
            .extend(std::iter::from_fn(|| self.handlers.answers.try_recv().ok()));
        !self.answers.is_empty()
    }

    /// Gives the bytes of the long replies.
    fn work(&mut self, endpoint: &mut Endpoint) -> usize {
        for ((number, id), answer) in self.answers.drain(..) {
            if let Some(line) = self.lines.all.get_mut(&number)
                && let Some((_, len)) = line.calls.remove(&id)
            {
                self.lines
                    .unflushed
                    .extend(line.outbox.is_empty().then_some(number));
                line.answer(endpoint, id, len, answer);
            }
        }
        for _ in 0..EVENTS_AT_ONCE {
            match endpoint.take_event() {
                Some(Event::Done {
                    context,
                    completion,
                }) => self.finish(endpoint, Errand::of(context), completion),
                Some(Event::Gone(gone)) => {
                    if let Some(&number) = self.lines.numbers.get(&gone.peer) {
                        self.lines.close(endpoint, number);
                    }
                    // What no call has announced would otherwise be kept for ever.
                    let strays = Filter::ANY_TAG.from_peer(gone.peer);
                    while let Ok(Some(stray)) = endpoint.try_claim(strays) {
                        endpoint.discard_claimed(stray);
                    }
                }
                Some(_) => {}
                None => break,
            }
        }
        self.lines.flush(endpoint)
    }

    fn finish(&mut self, endpoint: &mut Endpoint, errand: Errand, completion: Completion) {
        let (number, outcome) = match errand {
            Errand::Send { line } => {
                let Some(known) = self.lines.all.get_mut(&line) else {
                    return;
                };
                let has_failed = completion.result.is_err();
                known.outbox.sent(completion);
                if has_failed {
                    self.lines.close(endpoint, line);
                }
                return;
            }
            Errand::Body { line, id } => (line, self.take_body(endpoint, (line, id), completion)),
            Errand::Parcel => {
                let parcel = completion.buffer.into_vec();
                let heard = match completion.result {
                    Ok(message) => {
                        let records = Bytes::copy_from_slice(&parcel[..message.len]);
                        Some((message.peer, Ok(records)))
                    }
                    Err(crate::Error::Truncated { message, .. }) => {
                        Some((message.peer, Err(Garbage)))
                    }
                    Err(_) => None,
                };
                await_parcel(endpoint, None, parcel);
                let Some((peer, records)) = heard else { return };
                let number = self.lines.open(peer);
                let outcome = records.and_then(|records| self.unpack(endpoint, number, records));
                (number, outcome)
            }
        };
        self.lines.unflushed.push(number);
        if outcome.is_err() {
            tracing::warn!("dropped a client that sent garbage, or went past its limits");
            self.lines.close(endpoint, number);
        }
    }

    fn unpack(
        &mut self,
        endpoint: &mut Endpoint,
        number: u32,
        mut parcel: Bytes,
    ) -> Result<(), Garbage> {
        let at = self.handlers.read_clock();
        let (limits, line) = (
            self.lines.limits,
            self.lines.all.get_mut(&number).ok_or(Garbage)?,
        );
        while !parcel.is_empty() {
            let (head, body) = next_record(&mut parcel)?;
            let (id, len) = (head.id.get(), head.body_len());
            match (head.kind, line.calls.get_mut(&id)) {
                (Kind::Cancel, Some((Stage::Running(task), _))) => task.cancel(),
                (Kind::Cancel, Some((Stage::Arriving { is_cancelled, .. }, _))) => {
                    *is_cancelled = true
                }
                (Kind::Cancel, None) => {}
                (Kind::Hello, None) => {
                    let limits = Bytes::copy_from_slice(limits.as_bytes());
                    line.outbox
                        .push(endpoint, Head::new(Kind::Reply, id, limits.len()), limits);
                }
                (Kind::Call, None) if line.load.has_room(len, limits) => {
                    line.load.add(len);
                    if let Some(body) = body {
                        self.lines.calls += 1;
                        let request = request(head, at, body, self.lines.calls, line.client);
                        self.has_spawned |=
                            Self::start(&mut self.handlers, endpoint, line, (number, id), request);
                    } else {
                        line.calls.insert(
                            id,
                            (
                                Stage::Arriving {
                                    head,
                                    at,
                                    is_cancelled: false,
                                },
                                len,
                            ),
                        );
                        self.bodies
                            .receive(endpoint, line.outbox.peer, (number, id), Some(len));
                        self.handlers.read_clock();
                    }
                }
                _ => return Err(Garbage),
            }
        }
        Ok(())
    }

    fn take_body(
        &mut self,
        endpoint: &mut Endpoint,
        (number, id): Key,
        completion: Completion,
    ) -> Result<(), Garbage> {
        let Some(line) = self.lines.all.get_mut(&number) else {
            return Ok(());
        };
        let Some((
            Stage::Arriving {
                head,
                at,
                is_cancelled,
            },
            len,
        )) = line.calls.remove(&id)
        else {
            return Err(Garbage);
        };
        match self.bodies.finish(completion, len)? {
            Some(_) if is_cancelled => {
                line.answer(endpoint, id, len, (Kind::Dropped, Bytes::new()))
            }
            Some(body) => {
                self.lines.calls += 1;
                self.handlers.read_clock();
                let request = request(head, at, body, self.lines.calls, line.client);
                self.has_spawned |=
                    Self::start(&mut self.handlers, endpoint, line, (number, id), request);
            }
            None => line.answer(
                endpoint,
                id,
                len,
                failure("the server has no memory for the request"),
            ),
        }
        Ok(())
    }

    /// True if the handler has been given a task.
    fn start(
        handlers: &mut Handlers<H>,
        endpoint: &mut Endpoint,
        line: &mut Line,
        key: Key,
        request: Request,
    ) -> bool {
        let len = request.body.len();
        match handlers.start(key, request) {
            Ok(answer) => {
                line.answer(endpoint, key.1, len, answer);
                false
            }
            Err(task) => line
                .calls
                .insert(key.1, (Stage::Running(task), len))
                .is_none(),
        }
    }
}

fn request(head: Head, at: Instant, body: Bytes, id: u64, client: u64) -> Request {
    let left = Some(Duration::from_micros(head.micros.get())).filter(|left| !left.is_zero());
    let deadline = left.and_then(|left| at.checked_add(left));
    Request {
        method: head.method.get(),
        body,
        deadline,
        id,
        client,
    }
}
