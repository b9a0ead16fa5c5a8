//! An endpoint, with the Python memory that it is using and the results that nobody has taken yet.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tautline::{Endpoint, Error, Event, Message, Peer, Result, Stall, Ticket};

use crate::action::{Action, Gives, Wanted};
use crate::memory::Memory;
use crate::operation::{Operation, Outcome};
use crate::region::Region;
use crate::sleepers::Sleepers;

/// Events about peers that are kept for a program that may never ask. The oldest give way.
const MAX_EVENTS: usize = 1 << 16;

/// A message whose receive was called off too late. The next receive that matches gets it.
struct Orphan {
    message: Message,
    bytes: Result<Vec<u8>>,
}

pub enum Begun {
    Ended(Result<Outcome>),
    Running(Ticket),
}

pub struct State {
    /// It goes first, and so lets go of all the memory below.
    pub endpoint: Endpoint,
    pub windows: HashMap<u64, Region>,
    running: HashMap<u64, Arc<Operation>>,
    next_number: u64,
    /// By the number of the receive, which is the order in which they were matched.
    orphans: BTreeMap<u64, Orphan>,
    pub events: VecDeque<Event>,
    /// Operations that have ended, to be dropped outside the lock.
    pub ended: Vec<Arc<Operation>>,
    /// The numbers of those that an event loop waits for.
    pub due: Vec<u64>,
    /// The first failure with each peer among the requests that the program has dropped.
    unreported: HashMap<Peer, Error>,
    pub sleepers: Sleepers,
    /// How long the call that is waiting has done so, if no other thread could end its wait.
    pub waited: Duration,
    /// An event loop keeps polling until then.
    pub busy_until: Instant,
    has_news: bool,
    /// How many messages had come early when the sleepers were last woken.
    arrivals: u64,
}

impl State {
    pub fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            windows: HashMap::default(),
            running: HashMap::default(),
            next_number: 0,
            orphans: BTreeMap::new(),
            events: VecDeque::new(),
            ended: Vec::new(),
            due: Vec::new(),
            unreported: HashMap::default(),
            sleepers: Sleepers::default(),
            waited: Duration::ZERO,
            busy_until: Instant::now(),
            has_news: false,
            arrivals: 0,
        }
    }

    /// # Safety
    ///
    /// As [`Action::start`].
    #[inline(always)]
    pub unsafe fn begin(&mut self, action: Action, memory: &Memory) -> Begun {
        if let (Action::Receive(wanted), false) = (&action, self.orphans.is_empty())
            && let Some(number) = self.find_orphan(*wanted)
            && let Some(orphan) = self.orphans.remove(&number)
        {
            // SAFETY: a receive's memory is writable.
            return Begun::Ended(unsafe { orphan.deliver(memory) });
        }
        // SAFETY: passed on to the caller.
        let ticket = unsafe { action.start(&mut self.endpoint, memory) };
        ticket.map_or(Begun::Ended(Ok(Outcome::Nothing)), Begun::Running)
    }

    /// Keeps an operation's memory until it has ended.
    pub fn adopt(&mut self, begun: Begun, gives: Gives, memory: Memory) -> Arc<Operation> {
        let number = self.next_number;
        self.next_number += 1;
        match begun {
            Begun::Running(ticket) => {
                let operation = Arc::new(Operation::new(number, Some(ticket), gives, memory));
                self.endpoint.enqueue(ticket, number);
                self.running.insert(number, Arc::clone(&operation));
                operation
            }
            Begun::Ended(result) => {
                let operation = Operation::new(number, None, gives, memory);
                operation.result.get_or_init(|| result);
                Arc::new(operation)
            }
        }
    }

    fn end(&mut self, number: u64, result: Result<Outcome>) {
        let Some(operation) = self.running.remove(&number) else {
            return;
        };
        if let (Err(error), Gives::Nothing(peer), 1) =
            (&result, operation.gives, Arc::strong_count(&operation))
            && !matches!(error, Error::Cancelled)
        {
            self.unreported.entry(peer).or_insert_with(|| error.clone());
        }
        operation.result.get_or_init(|| result);
        if operation.is_watched.load(Ordering::Relaxed) {
            self.due.push(number);
        }
        self.ended.push(operation);
        self.has_news = true;
    }

    fn resume<R>(&mut self, limit: Duration, call: impl FnOnce(&mut Endpoint) -> R) -> R {
        self.endpoint
            .resuming(self.waited, |it| it.within(limit, call))
    }

    /// Waits for an operation, which goes on if this fails.
    pub fn wait(&mut self, operation: &Operation, limit: Duration) -> Result<()> {
        if let (Some(ticket), None) = (operation.ticket, operation.result.get()) {
            let completion = self.resume(limit, |it| it.wait(ticket))?;
            self.end(operation.number, Outcome::of(completion, operation.gives));
        }
        Ok(())
    }

    /// Ends an operation, as a deadline does. A transfer that is still moving runs on.
    pub fn give_up(&mut self, operation: &Operation) {
        let (Some(ticket), None) = (operation.ticket, operation.result.get()) else {
            return;
        };
        let finish =
            |endpoint: &mut Endpoint| endpoint.within(Duration::ZERO, |it| it.finish(ticket));
        let result = match operation.gives {
            Gives::Nothing(_) => finish(&mut self.endpoint).map(|_| Outcome::Nothing),
            Gives::Message(_) => finish(&mut self.endpoint).map(Outcome::Message),
            Gives::Value => match self.endpoint.test(ticket) {
                Some(completion) => Outcome::of(completion, Gives::Value),
                None => {
                    self.endpoint.abandon(ticket);
                    Err(Error::TimedOut(Stall::Unanswered))
                }
            },
        };
        self.end(operation.number, result);
    }

    /// As [`State::give_up`], when nobody will see the result. A message goes to the next receive.
    pub fn disown(&mut self, operation: &Operation) {
        self.give_up(operation);
        let (Some(&Ok(Outcome::Message(message))) | Some(&Err(Error::Truncated { message, .. }))) =
            operation.result.get()
        else {
            return;
        };
        let bytes = operation.memory().read(message.len).map(Cow::into_owned);
        let orphan = Orphan { message, bytes };
        let matches = |it: &&Arc<Operation>| matches!(it.gives, Gives::Message(wanted) if wanted.matches(&message));
        let mut heirs = Vec::from_iter(self.running.values().filter(matches).cloned());
        heirs.sort_unstable_by_key(|heir| heir.number);
        for heir in heirs {
            if let Some(ticket) = heir.ticket.filter(|ticket| self.endpoint.cancel(*ticket)) {
                self.endpoint.abandon(ticket);
                // SAFETY: a receive's memory is writable.
                let result = unsafe { orphan.deliver(&heir.memory()) };
                return self.end(heir.number, result);
            }
        }
        self.orphans.insert(operation.number, orphan);
        self.has_news = true;
    }

    fn find_orphan(&self, wanted: Wanted) -> Option<u64> {
        let found = self
            .orphans
            .iter()
            .find(|(_, it)| wanted.matches(&it.message));
        found.map(|(number, _)| *number)
    }

    pub fn probe(&mut self, wanted: Wanted, limit: Duration) -> Result<Message> {
        match self.find_orphan(wanted) {
            Some(number) => Ok(self.orphans[&number].message),
            None => self.endpoint.within(limit, |it| it.probe(wanted.filter())),
        }
    }

    pub fn flush(&mut self, peer: Option<Peer>, limit: Duration) -> Result<()> {
        let flush = |it: &mut Endpoint| match peer {
            Some(peer) => it.flush(peer),
            None => it.flush_all(),
        };
        let flushed = self.resume(limit, flush);
        self.collect();
        self.take_unreported(peer).and(flushed)
    }

    fn take_unreported(&mut self, peer: Option<Peer>) -> Result<()> {
        let peer = peer.or_else(|| self.unreported.keys().next().copied());
        peer.and_then(|peer| self.unreported.remove(&peer))
            .map_or(Ok(()), Err)
    }

    pub fn next_event(&mut self, limit: Duration) -> Result<Event> {
        self.collect();
        if self.events.is_empty() {
            let event = self.endpoint.within(limit, Endpoint::next_event)?;
            self.note(event);
        }
        self.events
            .pop_front()
            .ok_or(Error::TimedOut(Stall::Waiting))
    }

    fn note(&mut self, event: Event) {
        if let Event::Done {
            context,
            completion,
        } = event
        {
            if let Some(gives) = self.running.get(&context).map(|it| it.gives) {
                self.end(context, Outcome::of(completion, gives));
            }
            return;
        }
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
        self.has_news = true;
    }

    pub fn collect(&mut self) {
        while let Some(event) = self.endpoint.take_event() {
            self.note(event);
        }
    }

    #[inline]
    pub fn needs_settling(&self) -> bool {
        !(self.running.is_empty() && self.ended.is_empty() && self.sleepers.is_empty())
    }

    /// Ends a visit. It may have taken in what others wait for, and has undone their preparation.
    pub fn settle(&mut self) {
        let is_armed = self.sleepers.is_empty() || self.endpoint.arm();
        self.collect();
        if !self.sleepers.is_empty() {
            self.tell_sleepers();
            self.sleepers.keep_watch(is_armed);
        }
    }

    /// Wakes them all if anything has come that one of them may be waiting for.
    pub fn tell_sleepers(&mut self) {
        let arrivals = self.endpoint.counters().unexpected;
        let has_more = std::mem::replace(&mut self.arrivals, arrivals) != arrivals;
        if std::mem::take(&mut self.has_news) || has_more {
            self.sleepers.wake_all();
        }
    }

    /// Closes the endpoint. Requests that are still running end as cancelled.
    pub fn close(mut self) -> Result<()> {
        self.collect();
        self.sleepers.wake_all();
        let unreported = self.take_unreported(None);
        let closed = self.endpoint.close();
        for operation in self.running.values() {
            // Closing has seen the others through, unless it says otherwise.
            operation.result.get_or_init(|| match operation.gives {
                Gives::Nothing(_) => closed.clone().map(|()| Outcome::Nothing),
                _ => Err(Error::Cancelled),
            });
        }
        unreported.and(closed)
    }
}

impl Orphan {
    /// # Safety
    ///
    /// As [`Memory::write`].
    unsafe fn deliver(self, into: &Memory) -> Result<Outcome> {
        let (message, bytes) = (self.message, self.bytes?);
        // SAFETY: passed on to the caller.
        let capacity = unsafe { into.write(&bytes) }?;
        match capacity < message.len {
            true => Err(Error::Truncated { message, capacity }),
            false => Ok(Outcome::Message(message)),
        }
    }
}
