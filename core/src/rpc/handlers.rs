//! Running handlers, and collecting what they give.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout_at};

use super::request::Request;
use super::wire::{Kind, MAX_BODY};

/// A handler that keeps the server's task for longer than this is worth a task of its own.
const BRIEF: Duration = Duration::from_micros(20);
/// All of them then get one, for this many times as long.
const PENALTY: u32 = 16;

pub(super) type Answer = (Kind, Bytes);

pub(super) fn failure(text: &'static str) -> Answer {
    (Kind::Failed, text.into())
}

fn answer(result: Result<impl Into<Bytes>, impl Display>) -> Answer {
    let (kind, body) = match result {
        Ok(reply) => (Kind::Reply, reply.into()),
        Err(error) => (Kind::Failed, error.to_string().into()),
    };
    if body.len() > MAX_BODY {
        failure("a reply must be shorter than 4 GiB")
    } else {
        (kind, body)
    }
}

/// A call, by its line and its id there.
pub(super) type Key = (u32, u32);

/// Answers for a task however that ends.
struct Promise {
    key: Key,
    answer: Option<Answer>,
    answers: UnboundedSender<(Key, Answer)>,
}

impl Drop for Promise {
    fn drop(&mut self) {
        // The caller of one that was aborted reads no answer.
        let answer = self.answer.take().unwrap_or(failure("it panicked"));
        let _ = self.answers.send((self.key, answer));
    }
}

/// A handler's task, which ends if this is dropped.
#[derive(Debug)]
pub(super) struct Running(AbortHandle);

impl Running {
    pub fn cancel(&self) {
        self.0.abort();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.cancel();
    }
}

pub(super) struct Handlers<H> {
    handler: H,
    sender: UnboundedSender<(Key, Answer)>,
    /// It has one place at most for each call under way.
    pub answers: UnboundedReceiver<(Key, Answer)>,
    /// When the latest handler began.
    clock: Instant,
    spawns_until: Instant,
}

impl<H> Handlers<H> {
    pub fn new(handler: H) -> Self {
        let ((sender, answers), clock) = (unbounded_channel(), Instant::now());
        Self {
            handler,
            sender,
            answers,
            clock,
            spawns_until: clock,
        }
    }

    /// Precedes a run of calls to [`Handlers::start`].
    pub fn read_clock(&mut self) -> Instant {
        self.clock = Instant::now();
        self.clock
    }

    /// Most handlers end in their first poll, which takes less time than spawning a task would.
    pub fn start<F, B, E>(&mut self, key: Key, request: Request) -> Result<Answer, Running>
    where
        H: FnMut(Request) -> F,
        F: Future<Output = Result<B, E>> + Send + 'static,
        B: Into<Bytes>,
        E: Display,
    {
        let (began, deadline) = (self.clock, request.deadline);
        let is_inline = began >= self.spawns_until;
        let first_poll = catch_unwind(AssertUnwindSafe(|| {
            let mut future = Box::pin((self.handler)(request));
            match is_inline.then(|| {
                future
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()))
            }) {
                Some(Poll::Ready(result)) => Ok(answer(result)),
                _ => Err(future),
            }
        }));
        let took = self.read_clock() - began;
        if is_inline && took > BRIEF {
            self.spawns_until = self.clock + took * PENALTY;
        }
        let outcome = first_poll.unwrap_or_else(|_| Ok(failure("it panicked")));
        outcome.map_err(|future| self.spawn(key, deadline, future))
    }

    fn spawn<B: Into<Bytes>, E: Display>(
        &mut self,
        key: Key,
        deadline: Option<Instant>,
        future: Pin<Box<impl Future<Output = Result<B, E>> + Send + 'static>>,
    ) -> Running {
        let promise = Promise {
            key,
            answer: None,
            answers: self.sender.clone(),
        };
        let task = tokio::spawn(async move {
            let mut promise = promise;
            promise.answer = Some(match deadline {
                Some(deadline) => timeout_at(deadline, future)
                    .await
                    .map_or((Kind::Dropped, Bytes::new()), answer),
                None => answer(future.await),
            });
            drop(promise);
        });
        self.read_clock();
        Running(task.abort_handle())
    }
}
