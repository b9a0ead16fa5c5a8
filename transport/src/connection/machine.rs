//! The state of one connection, and what all of a link's connections share.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use subtle::ConstantTimeEq;
use zerocopy::FromZeros;

use super::hello::{Hello, Step};
use super::liveness::{Liveness, Pulse, calling_time};
use crate::{Address, Identity, Loss, LossKind, Setup};

/// The pause before a request is repeated is a quarter of the wait so far, within these bounds.
const REPEAT_PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(200)];
/// So many connections that have ended are remembered, since copies of their requests may follow.
const CLOSED_KEPT: usize = 256;

/// How a link carries hellos.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Once and in order, each request on a stream of its own whose end the kernel reports.
    Stream,
    /// In packets that may be lost, repeated or reordered.
    Packets,
}

/// What all of a link's connections share.
#[derive(Debug)]
pub struct Manager {
    /// It has no links until the first call.
    own: Address,
    delivery: Delivery,
    silence: Duration,
    last_epoch: u64,
    /// Each peer's id and epoch.
    closed: VecDeque<(u64, u64)>,
}

impl Manager {
    /// A manager with no connections.
    pub fn new(setup: &Setup, delivery: Delivery) -> Self {
        Self {
            own: Address::new(setup.identity),
            delivery,
            silence: setup.silence,
            // Echoing an epoch proves as much as the secret, so it must be as hard to guess.
            last_epoch: BuildHasherDefault::<DefaultHasher>::new().hash_one(setup.identity.secret)
                >> 1,
            closed: VecDeque::new(),
        }
    }

    /// Begins a call to an endpoint.
    pub fn connect(&mut self, to: &Address, own: &Address) -> StateMachine {
        let mut machine = self.accept(to);
        machine.call(self, own);
        machine
    }

    /// The state for a [`caller`](Self::caller), which [`StateMachine::receive`] pairs with its
    /// request.
    pub fn accept(&mut self, caller: &Address) -> StateMachine {
        self.last_epoch += 1;
        StateMachine {
            peer: caller.identity(),
            epoch: self.last_epoch,
            peer_epoch: 0,
            is_open: false,
            is_caller: false,
            is_committed: false,
            owed: None,
            requested: None,
            liveness: Liveness::default(),
            calling_time: calling_time(caller, self.silence),
            loss: None,
            is_reported: false,
        }
    }

    /// Who sent a hello, if it is a new request that shows this endpoint's secret.
    pub fn caller(&self, hello: &Hello) -> Option<Address> {
        let is_closed = |&(id, epoch): &(u64, u64)| id == hello.sender() && epoch >= hello.epoch();
        let is_request = hello.step() == Some(Step::Request) && self.is_shown_secret(hello);
        if !is_request || hello.epoch() == 0 || self.closed.iter().any(is_closed) {
            return None;
        }
        let address = Address::from_bytes(&hello.address).ok();
        address.filter(|address| address.identity().id == hello.sender())
    }

    /// As [`Hello::denial`], but a caller of this port's last owner learns that it has exited.
    pub fn denial(&self, hello: &Hello) -> Option<Hello> {
        let mut denial = hello.denial()?;
        if hello.to != self.own.identity().id {
            denial.step = Step::Reset as u8;
        }
        Some(denial)
    }

    /// Ends a connection, and gives the hello that tells the peer.
    pub fn close(&mut self, machine: &StateMachine) -> Hello {
        if machine.is_open && self.delivery == Delivery::Packets {
            if self.closed.len() == CLOSED_KEPT {
                self.closed.pop_front();
            }
            self.closed.push_back((machine.peer.id, machine.peer_epoch));
        }
        machine.hello(self, Step::Close)
    }

    fn is_shown_secret(&self, hello: &Hello) -> bool {
        hello.secret.get().ct_eq(&self.own.identity().secret).into()
    }
}

/// What a hello meant to a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was dealt with.
    Taken,
    /// It names the peer's end, whose private data it has. Until the connection is open, a later
    /// hello may name another.
    Paired,
    /// It asks for a later connection with the same peer, which must wait for this one to end.
    Later,
    /// It is forged, or belongs to a connection that is over. See [`Hello::denial`].
    Foreign,
}

/// One end of a connection.
#[derive(Debug)]
pub struct StateMachine {
    peer: Identity,
    epoch: u64,
    /// 0 until paired.
    peer_epoch: u64,
    is_open: bool,
    is_caller: bool,
    is_committed: bool,
    owed: Option<Step>,
    /// When the first request left, and when the next is due.
    requested: Option<(Duration, Duration)>,
    liveness: Liveness,
    /// The limit on silence until the peer has been heard.
    calling_time: Duration,
    loss: Option<Box<Loss>>,
    is_reported: bool,
}

impl StateMachine {
    /// The id in the peer's address.
    pub fn peer_id(&self) -> u64 {
        self.peer.id
    }

    /// This end's epoch.
    #[inline(always)]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The peer's epoch, once that is known.
    #[inline(always)]
    pub fn peer_epoch(&self) -> Option<u64> {
        (self.peer_epoch != 0).then_some(self.peer_epoch)
    }

    /// Whether the peer has been known to have this end's epoch. It stays so after a loss.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Makes this end a caller too, if the connection is not open yet.
    pub fn call(&mut self, manager: &mut Manager, own: &Address) {
        manager.own = *own;
        if !self.is_open {
            (self.is_caller, self.owed) = (true, Some(Step::Request));
        }
    }

    /// Keeps the present pairing, for a link that cannot undo one. A later call then ends the
    /// connection.
    pub fn commit(&mut self) {
        self.is_committed = true;
    }

    /// Notes traffic that only a peer which has this end's epoch could have sent.
    #[inline(always)]
    pub fn heard(&mut self) {
        self.is_open = true;
        self.liveness.heard();
    }

    /// Takes a hello that names this connection's peer as its sender.
    pub fn receive(&mut self, manager: &Manager, hello: &Hello) -> Outcome {
        let is_echo = bool::from(hello.echo.get().ct_eq(&self.epoch));
        let step = hello
            .step()
            .filter(|_| is_echo || manager.is_shown_secret(hello));
        let is_stream = manager.delivery == Delivery::Stream;
        let is_current = self.peer_epoch() == Some(hello.epoch());
        let is_newer = hello.epoch() > self.peer_epoch;
        // A request that came as a packet may have been an old copy, until the connection opens.
        let is_unsure = self.peer_epoch == 0 || !(self.is_open || is_stream);
        // A refusal has closed our stream, so the peer's own call must begin a connection afresh.
        let is_refused = is_stream && self.has_failed_as(LossKind::Refused);
        let can_pair =
            is_newer && is_unsure && !(self.is_reported || self.is_committed || is_refused);
        match step {
            Some(Step::Request) if is_current && !is_stream => self.owed = Some(Step::Accept),
            Some(Step::Request) if can_pair => {
                // Whatever became of our own call, the peer's shows that it is there.
                (self.peer_epoch, self.loss) = (hello.epoch(), None);
                self.is_open = is_stream && !self.is_caller;
                self.owed = Some(Step::Accept);
                self.liveness.heard();
                return Outcome::Paired;
            }
            Some(Step::Request) if is_stream => {
                // An earlier call may have brought frames, which must not wait for as long as we talk.
                if !is_newer && !is_current {
                    self.fail(Loss::exited());
                }
                return Outcome::Later;
            }
            Some(Step::Request) if is_newer => {
                self.fail(Loss::exited());
                return Outcome::Later;
            }
            Some(Step::Accept) if is_echo && (is_current || can_pair) => {
                self.peer_epoch = hello.epoch();
                self.heard();
                if !is_stream && self.owed != Some(Step::Accept) {
                    self.owed = Some(Step::Confirm);
                }
                return if is_current {
                    Outcome::Taken
                } else {
                    Outcome::Paired
                };
            }
            // Its call was paired with an earlier one of ours, or it has begun anew.
            Some(Step::Accept) if is_stream || (is_echo && is_newer) => self.fail(Loss::exited()),
            Some(Step::Confirm) if is_echo && is_current => self.heard(),
            Some(Step::Close) if is_current || (is_echo && is_newer) => self.fail(Loss::exited()),
            Some(Step::Reject) if is_echo && (!self.is_open || is_current) => {
                let why = match hello.private::<u8>() {
                    0 => "the address is stale or has a wrong secret; get it again",
                    _ => "it has reached its limit on peers, memory or descriptors; see its log",
                };
                // It explains a write that has failed meanwhile.
                self.loss.take_if(|_| !self.is_reported);
                self.fail(Loss::new(LossKind::Refused, why));
            }
            Some(Step::Reset) if is_echo && hello.epoch() == 0 && !self.is_open => {
                self.fail(Loss::exited())
            }
            Some(Step::Reset) if is_echo && is_current => {
                // A caller that was paired with an old copy still has its own request out.
                if self.is_open || !self.is_caller {
                    self.fail(Loss::exited());
                }
            }
            _ => return Outcome::Foreign,
        }
        Outcome::Taken
    }

    /// Whether [`transmit`](Self::transmit) has a hello to send without waiting.
    #[inline(always)]
    pub fn owes_hello(&self) -> bool {
        self.owed.is_some()
    }

    /// Gives `send` the hello that is due, if any, and returns when the next will be.
    ///
    /// # Errors
    ///
    /// Those of `send`. The hello is then still due.
    pub fn transmit<E>(
        &mut self,
        manager: &Manager,
        now: Duration,
        send: impl FnOnce(Hello) -> Result<(), E>,
    ) -> Result<Option<Duration>, E> {
        if self.is_over() {
            return Ok(None);
        }
        let repeats = self.is_caller && !self.is_open && manager.delivery == Delivery::Packets;
        let (began, due) = self.requested.unwrap_or((now, now));
        let repeat = (repeats && due <= now).then_some(Step::Request);
        if let Some(step) = self.owed.or(repeat) {
            send(self.hello(manager, step))?;
            self.owed = None;
            if step == Step::Request {
                let pause =
                    (now.saturating_sub(began) / 4).clamp(REPEAT_PAUSES[0], REPEAT_PAUSES[1]);
                // Callers that lost their requests together must not repeat them together.
                let jitter = pause / 256 * (self.epoch % 64) as u32;
                self.requested = Some((began, now + pause - jitter));
            }
        }
        Ok(repeats.then(|| self.requested.map_or(now, |(_, due)| due)))
    }

    /// As [`transmit`](Self::transmit), for a stream that always has room.
    pub fn take_hello(&mut self, manager: &Manager) -> Option<Hello> {
        self.owed.take().map(|step| self.hello(manager, step))
    }

    /// Checks the peer's liveness, about every `interval`, and fails it after the endpoint's limit
    /// on silence. True if an open connection should be probed, by [`probe`](Self::probe) or by
    /// the link's own means.
    pub fn watch(&mut self, manager: &Manager, now: Duration, interval: Duration) -> bool {
        let limit = if self.peer_epoch == 0 {
            self.calling_time
        } else {
            manager.silence
        };
        match self.liveness.check(now, interval, limit) {
            Pulse::Probe if self.is_open => return true,
            Pulse::Probe if self.peer_epoch != 0 => self.probe(),
            Pulse::Fine | Pulse::Probe => {}
            Pulse::Silent => {
                let why = format!(
                    "no packet has come from it for {:?}; check that it runs and polls, and that the \
                     network and its firewalls let packets through both ways",
                    limit
                );
                self.fail(Loss::new(LossKind::Unreachable, why));
            }
        }
        false
    }

    /// Asks a paired peer whether the connection still stands.
    pub fn probe(&mut self) {
        self.owed = Some(Step::Accept);
    }

    /// The hello for a caller that was accepted, and then found to be one too many.
    pub fn rejection(&self, manager: &Manager) -> Hello {
        self.hello(manager, Step::Reject).at_limit()
    }

    /// Ends the connection. The first loss is the one reported.
    #[cold]
    pub fn fail(&mut self, loss: Loss) {
        self.loss.get_or_insert_with(|| Box::new(loss));
    }

    /// Whether it has failed.
    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.loss.is_some()
    }

    /// Whether it has failed in this way.
    pub fn has_failed_as(&self, kind: LossKind) -> bool {
        self.loss.as_ref().is_some_and(|loss| loss.kind == kind)
    }

    /// Whether it has failed, and [`report`](Self::report) has yet to say so.
    #[inline(always)]
    pub fn has_report(&self) -> bool {
        self.loss.is_some() && !self.is_reported
    }

    /// Why it failed, once. Call this after delivering the peer's last frame.
    pub fn report(&mut self) -> Option<Loss> {
        let loss = self.loss.as_deref().filter(|_| !self.is_reported).cloned();
        self.is_reported |= loss.is_some();
        loss
    }

    fn hello(&self, manager: &Manager, step: Step) -> Hello {
        let mut hello = Hello {
            step: step as u8,
            from: manager.own.identity().id.into(),
            to: self.peer.id.into(),
            secret: self.peer.secret.into(),
            epoch: self.epoch.into(),
            echo: self.peer_epoch.into(),
            ..Hello::new_zeroed()
        };
        if step == Step::Request {
            hello.address = manager.own.to_bytes();
        }
        hello
    }
}
