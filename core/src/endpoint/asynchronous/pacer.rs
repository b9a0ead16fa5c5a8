//! When a task that drives an endpoint polls, gives way and sleeps.

use std::os::fd::OwnedFd;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tautline_transport::Transport;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::endpoint::Endpoint;
use crate::endpoint::waiter::{MAX_SPIN, SLEEPS_PER_FULL_SPIN};
use crate::{Error, Result, Wait};

/// How long it keeps the thread when it knows of no task that wants it. Giving way costs a system call.
const SLICE: Duration = Duration::from_micros(4);

/// A peer answers a long message about when it has copied it, at some 4 bytes a nanosecond. That is
/// worth waiting for awake, up to a point.
const BYTES_PER_NS: usize = 4;
const MAX_PATIENCE: Duration = Duration::from_millis(2);

/// What one turn of the driver did.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Turn {
    /// The endpoint moved something.
    pub progressed: bool,
    /// Tasks had given it something to do.
    pub worked: bool,
    /// It has woken or started tasks.
    pub woke: bool,
    /// The bytes of the long messages that it has begun to send.
    pub sent: usize,
}

#[derive(Debug)]
pub(crate) struct Pacer {
    /// A spinning endpoint has none.
    fd: Option<AsyncFd<OwnedFd>>,
    policy: Wait,
    gave_way: Instant,
    /// Whether other tasks had much to do when it last did.
    is_crowded: bool,
    idle_since: Option<Instant>,
    has_slept: bool,
    /// It does not sleep before then.
    awake_until: Instant,
    /// Sleeps since a spin last paid. Each halves the next spin.
    sleeps: u64,
}

impl Pacer {
    pub fn new<T: Transport>(endpoint: &mut Endpoint<T>) -> Result<Self> {
        let policy = endpoint.enter()?.waiter.policy;
        let register = |fd: std::io::Result<OwnedFd>| {
            // SAFETY: an owned descriptor stays open and the same for as long as its owner.
            Ok(unsafe { AsyncFd::register_with_interest(fd?, Interest::READABLE) }?)
        };
        let fd = match policy {
            Wait::Spin => None,
            _ => Some(register(endpoint.wait_fd()?.try_clone_to_owned())),
        };
        let failed = |error: std::io::Error| Error::os("registering with the runtime", error);
        Ok(Self {
            fd: fd.transpose().map_err(failed)?,
            policy,
            gave_way: Instant::now(),
            is_crowded: false,
            idle_since: None,
            has_slept: false,
            awake_until: Instant::now(),
            sleeps: 0,
        })
    }

    /// Follows each turn. It sleeps only if `arm` agrees, and until the endpoint or `kicked` is ready.
    pub async fn rest(
        &mut self,
        turn: Turn,
        arm: impl FnOnce() -> bool,
        mut kicked: impl FnMut(&mut Context<'_>) -> Poll<()>,
    ) {
        let now = Instant::now();
        if turn.progressed && self.idle_since.is_some() && !self.has_slept {
            self.sleeps = 0;
        }
        if turn.sent > 0 && self.policy == Wait::Adaptive {
            let copying = Duration::from_nanos((turn.sent / BYTES_PER_NS) as u64);
            self.awake_until = self
                .awake_until
                .max(now + MAX_PATIENCE.min(MAX_SPIN + copying));
        }
        let is_busy = turn.progressed || turn.worked || turn.woke;
        if is_busy {
            (self.idle_since, self.has_slept) = (None, false);
        }
        let spin = match self.policy {
            Wait::Spin => MAX_SPIN,
            Wait::Adaptive => MAX_SPIN / (1 << (self.sleeps % SLEEPS_PER_FULL_SPIN)),
            Wait::Block => Duration::ZERO,
        };
        if is_busy || now - *self.idle_since.get_or_insert(now) < spin {
            if !turn.woke && now - self.gave_way < SLICE && (is_busy || !self.is_crowded) {
                return;
            }
        } else if let Some(fd) = self.fd.as_ref().filter(|_| now >= self.awake_until) {
            // Readiness is reported on edges, and a descriptor that is still readable has no new one.
            if arm() && !tautline_transport::os::is_readable(fd.get_ref()) {
                self.sleeps += u64::from(!std::mem::replace(&mut self.has_slept, true));
                let woken = std::future::poll_fn(|context| match fd.poll_read_ready(context) {
                    Poll::Ready(ready) => Poll::Ready(ready.map(|mut ready| ready.clear_ready())),
                    Poll::Pending => kicked(context).map(Ok),
                });
                // It fails only when the runtime is shutting down, which then drops this task.
                if woken.await.is_ok() {
                    self.gave_way = Instant::now();
                    return;
                }
            }
        } else {
            // If the peer shares this core, nothing else would let it run for milliseconds.
            std::thread::yield_now();
            self.idle_since = None;
            if now - self.gave_way < SLICE {
                return;
            }
        }
        tokio::task::yield_now().await;
        self.gave_way = Instant::now();
        self.is_crowded = self.gave_way - now > 4 * SLICE;
    }
}
