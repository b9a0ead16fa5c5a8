//! Which task waits for what. Each is woken only for its own operation or message.

use std::task::{Context, Poll, Waker};

use tautline_transport::Transport;

use crate::endpoint::{Completion, Endpoint, Ticket};
use crate::engine::{Lent, Reporting};
use crate::matching::{Envelope, Pattern};
use crate::{Filter, Label, Message, Peer, Result};

#[derive(Debug)]
pub(super) struct Tasks<T: Transport> {
    pub endpoint: Endpoint<T>,
    /// Receives whose futures were dropped after they had taken a message.
    orphans: Vec<Taken>,
    /// Who waits for each operation, by its ticket's index.
    wakers: Vec<Vec<Waker>>,
    /// Who waits for one whose end is reported in another way.
    pub strays: Vec<Waker>,
    /// Whether a task has given the driver something to follow up since its last turn.
    pub was_called: bool,
    pub is_driver_asleep: bool,
}

/// A receive that has its message, whose bytes may still be on their way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Taken {
    arrival: u64,
    filter: Filter,
    message: Message,
    pub ticket: Ticket,
}

impl Taken {
    fn envelope(&self) -> Envelope {
        Envelope::new(
            self.message.peer.number,
            Label::new(self.filter.class, self.message.tag),
        )
    }

    /// Whether it fails to make way for another sender, and so loses nothing.
    pub fn gives_way(&self) -> bool {
        self.filter.source == Peer::ANY
    }
}

/// What a receive has found.
pub(super) enum Found {
    Taken(Taken),
    /// Nothing yet. The ticket ends when there may be.
    Watching(Ticket),
}

impl<T: Transport> Tasks<T> {
    pub fn new(endpoint: Endpoint<T>) -> Self {
        Self {
            endpoint,
            orphans: Vec::new(),
            wakers: Vec::new(),
            strays: Vec::new(),
            was_called: false,
            is_driver_asleep: false,
        }
    }

    /// Wakes the tasks whose operations have ended.
    pub fn wake(&mut self) {
        if let Ok(mut worker) = self.endpoint.enter() {
            for index in worker.engine.state.woken.drain(..) {
                let wakers = self.wakers.get_mut(index as usize).into_iter();
                wakers.flat_map(|all| all.drain(..)).for_each(Waker::wake);
            }
        }
    }

    pub fn poll(&mut self, ticket: Ticket, context: &Context<'_>) -> Poll<Completion> {
        let mut worker = match self.endpoint.enter() {
            Ok(worker) => worker,
            Err(error) => return Poll::Ready(Completion::failed(error)),
        };
        if let Some(completion) = worker.redeem(ticket) {
            return Poll::Ready(completion);
        }
        self.wakers
            .resize_with(self.wakers.len().max(ticket.index() + 1), Vec::new);
        let wakers = match worker.engine.state.redirect(ticket.0, Reporting::Task, 0) {
            true => &mut self.wakers[ticket.index()],
            false => &mut self.strays,
        };
        if !wakers.iter().any(|known| known.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Drops what [`Tasks::poll`] has kept for an operation that no task waits for any more.
    pub fn forget(&mut self, ticket: Ticket) {
        self.wakers.get_mut(ticket.index()).map(Vec::clear);
    }

    /// Takes the oldest message that matches, from an orphan or from the endpoint.
    pub fn take(&mut self, filter: Filter, into: &mut Vec<u8>, limit: usize) -> Result<Found> {
        let (mut worker, orphans) = (self.endpoint.enter()?, &mut self.orphans);
        // One that was for a single sender could not give way, so its message goes back to the endpoint.
        orphans.retain(|orphan| {
            let is_in_the_way = filter.source == Peer::ANY
                && !orphan.gives_way()
                && Pattern::from(filter).matches(orphan.envelope());
            !(is_in_the_way && worker.give_back(orphan.ticket.0))
        });
        let engine = &mut worker.engine;
        let matching =
            (0..orphans.len()).filter(|&at| Pattern::from(filter).matches(orphans[at].envelope()));
        if let Some(at) = matching.min_by_key(|&at| orphans[at].arrival) {
            let unexpected = engine.look(filter, false).ok().flatten();
            if unexpected.is_none_or(|(_, id)| id.arrival >= orphans[at].arrival) {
                return Ok(Found::Taken(orphans.swap_remove(at)));
            }
        }
        let Some((message, id)) = engine.look(filter, true)? else {
            return Ok(Found::Watching(Ticket(engine.watch(filter))));
        };
        into.resize(message.len.min(limit), 0);
        let ticket = Ticket(engine.post_claimed(
            &id,
            Some(filter),
            Lent::Owned(std::mem::take(into).into()),
        ));
        Ok(Found::Taken(Taken {
            arrival: id.arrival,
            filter,
            message,
            ticket,
        }))
    }

    pub fn orphan(&mut self, taken: Taken) {
        self.forget(taken.ticket);
        self.orphans.push(taken);
        self.pass_on(taken.filter, taken.message);
    }

    /// Wakes another receive, unless the message that woke this one has been taken.
    pub fn pass_on(&mut self, filter: Filter, message: Message) {
        let envelope = Envelope::new(message.peer.number, Label::new(filter.class, message.tag));
        let is_orphan = self
            .orphans
            .iter()
            .any(|orphan| orphan.envelope() == envelope);
        if let Ok(mut worker) = self.endpoint.enter() {
            worker.engine.pass_on(filter, message, is_orphan);
        }
    }

    /// Ends the wait of a receive that has been dropped.
    pub fn unwatch(&mut self, filter: Filter, ticket: Ticket) {
        self.forget(ticket);
        match self
            .endpoint
            .enter()
            .ok()
            .and_then(|mut worker| worker.redeem(ticket))
        {
            Some(done) => done
                .result
                .into_iter()
                .for_each(|message| self.pass_on(filter, message)),
            None => self.endpoint.abandon(ticket),
        }
    }
}
