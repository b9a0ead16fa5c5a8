//! Posting receives, and looking at unexpected messages.

#![forbid(unsafe_code)]

use super::delivery::count_received;
use super::overflow::{Found, Packed};
use tautline_transport::{PeerId, Transport};

use super::memory::{Lent, View};
use super::ops::{OpId, Stage, Task};
use super::state::State;
use super::unexpected::UnexpectedId;
use super::{Engine, OWN};
use crate::matching::{Envelope, Waiting};
use crate::{Error, Filter, Label, Message, Peer, Result};

impl<T: Transport> Engine<T> {
    #[inline(always)]
    pub fn post_receive(&mut self, filter: Filter, lent: Lent<'_>) -> OpId {
        let state = &mut self.state;
        let source = filter.source;
        let is_watched = source == Peer::ANY || state.peers.talking_to(source).is_some();
        let has_room = state.ops.has_room() && state.posted.of(filter.class).has_room();
        if !(is_watched && has_room && state.store.queue.is_empty() && state.overflow.is_empty()) {
            std::hint::cold_path();
            return match lent {
                Lent::One(view) => self.post_one_in_full(filter.behind_barrier(), view),
                _ => self.post_any_in_full(filter.behind_barrier(), lent),
            };
        }
        let (id, op) = state.ops.begin(Task::Receive, Stage::Posted, source, lent);
        op.class = filter.class;
        state.posted.push(id.index, filter.into());
        id
    }

    /// A view is passed in registers, where a [`Lent`] would be stored in parts and loaded whole.
    #[inline(never)]
    fn post_one_in_full(&mut self, filter: Filter, view: View) -> OpId {
        self.post_in_full(filter, Lent::One(view))
    }

    #[inline(never)]
    fn post_any_in_full(&mut self, filter: Filter, lent: Lent<'_>) -> OpId {
        self.post_in_full(filter, lent)
    }

    #[inline(always)]
    fn post_in_full(&mut self, filter: Filter, lent: Lent<'_>) -> OpId {
        let state = &mut self.state;
        let (id, op) = state
            .ops
            .begin(Task::Receive, Stage::Posted, filter.source, lent);
        op.class = filter.class;
        let is_known =
            filter.source == Peer::ANY || state.peers.talking_to(filter.source).is_some();
        if is_known
            && (state.store.queue.is_empty() || state.store.queue.find(filter.into()).is_none())
        {
            match state.overflow.take(filter.into()) {
                Found::Message(packed) => self.take_packed(id.index, packed),
                Found::Nothing => state.posted.push(id.index, filter.into()),
                Found::Unknown => self.post_past_store(id.index, filter),
            }
        } else {
            self.post_past_store(id.index, filter);
        }
        id
    }

    #[inline(always)]
    fn take_packed(&mut self, index: u32, packed: Packed) {
        let state = &mut self.state;
        let (peer, connection) =
            (state.peers.current(packed.from())).expect("a peer's end empties the overflow");
        let bytes = state.overflow.bytes(&packed);
        state.ops[index].fill((peer, packed.label(), packed.arrival), bytes.into());
        state.posted.note_late(packed.label().class());
        // The sender may be waiting for credit, and the program may not poll soon.
        let is_due = count_received(connection, &mut state.counters, 1, bytes.len());
        #[cfg(feature = "cuda")]
        if state.ops[index].report == super::Reporting::Device {
            state.report_apart(index);
        }
        if is_due {
            std::hint::cold_path();
            state.attend(packed.from());
            self.starting(index, |engine| _ = engine.serve());
        }
    }

    #[inline(never)]
    fn post_past_store(&mut self, index: u32, filter: Filter) {
        self.state.unpack();
        let unexpected =
            (self.check_source(filter.source)).map(|()| self.state.pick(filter.into()));
        match unexpected {
            Ok(Some(unexpected)) => {
                let waiting = self.state.posted.rank(index, filter.into());
                self.take_unexpected(unexpected, waiting, true);
            }
            _ => match unexpected.and_then(|_| self.watch_source(filter.source)) {
                Ok(()) => self.state.posted.push(index, filter.into()),
                Err(error) => self.state.fail(index, error),
            },
        }
    }

    #[inline]
    fn check_source(&mut self, source: Peer) -> Result<()> {
        match source {
            Peer::ANY => Ok(()),
            _ => self.state.peers.entry(source).map(drop),
        }
    }

    /// Only a connection can tell us that the peer we wait for has gone.
    fn watch_source(&mut self, source: Peer) -> Result<()> {
        match source {
            Peer::ANY => Ok(()),
            _ => self
                .ensure_connected(source)
                .map(|with| with.awaited = true),
        }
    }

    /// The sender may be waiting for our answer or our credit, and the program may not poll soon.
    #[inline]
    fn take_unexpected(&mut self, unexpected: u32, waiting: Waiting, is_reposted: bool) {
        let from = self.state.store.messages[unexpected as usize].from;
        self.state.hand_over(unexpected, waiting, is_reposted);
        if self
            .state
            .peers
            .connection(from)
            .is_some_and(|with| with.attended)
        {
            self.starting(waiting.id, |engine| _ = engine.serve());
        }
    }

    /// With a filter for any source, it times out to give way to another sender.
    pub fn post_claimed(
        &mut self,
        claim: &UnexpectedId,
        filter: Option<Filter>,
        lent: Lent<'_>,
    ) -> OpId {
        let (id, op) = self
            .state
            .ops
            .begin(Task::Receive, Stage::Filling, Peer::ANY, lent);
        let filter = filter.unwrap_or(Filter::UNTAGGED.from_peer(self.state.peers.handle(OWN)));
        op.class = filter.class;
        let waiting = self.state.posted.rank(id.index, filter.into());
        match self.state.claimed(claim) {
            Some(unexpected) => self.take_unexpected(unexpected, waiting, false),
            None => self.state.fail(
                id.index,
                Error::Invalid("this claim belongs to another endpoint"),
            ),
        }
        id
    }

    /// Forgets a receive on borrowed memory, unless it has found a message. True if it did.
    #[inline]
    pub fn withdraw(&mut self, id: OpId) -> bool {
        let op = &mut self.state.ops[id.index];
        let is_idle = op.stage == Stage::Posted;
        if is_idle {
            op.stage = Stage::Done;
            let (class, source) = (op.class, op.peer);
            self.state.posted.remove(id.index, class);
            self.state.ops.release(id, |_| true);
            if let Some(connection) = self.state.peers.talking_to(source) {
                connection.awaited = true;
            }
        }
        is_idle
    }

    /// Fails if nothing matches and the one peer that could send it is gone.
    pub fn look(&mut self, filter: Filter, claim: bool) -> Result<Option<(Message, UnexpectedId)>> {
        self.check_source(filter.source)?;
        match self.state.look(filter.into(), claim) {
            None => self.watch_source(filter.source).map(|()| None),
            found => Ok(found),
        }
    }
}

#[cfg(feature = "tokio")]
impl<T: Transport> Engine<T> {
    /// Starts a wait for a message that [`Engine::look`] has not found. Each new message ends one
    /// wait, whose owner must then [pass it on](Engine::pass_on).
    pub fn watch(&mut self, filter: Filter) -> OpId {
        let lent = Lent::One(View::EMPTY);
        let (id, op) = self
            .state
            .ops
            .begin(Task::Receive, Stage::Watching, filter.source, lent);
        op.class = filter.class;
        self.state.watchers.push(id.index, filter.into());
        id
    }

    /// Ends another wait, if a message like this one is still there, or `is_elsewhere`.
    pub fn pass_on(&mut self, filter: Filter, message: Message, is_elsewhere: bool) {
        let label = Label::new(filter.class, message.tag);
        let envelope = Envelope::new(message.peer.number, label);
        self.state.unpack();
        if is_elsewhere || self.state.store.queue.find(envelope.exactly()).is_some() {
            self.state.tell_watcher(envelope, label, message.len);
        }
    }
}

impl State {
    #[inline]
    pub(super) fn tell_watcher(&mut self, envelope: Envelope, label: Label, len: usize) {
        if !self.watchers.of(label.class()).is_empty()
            && let Some(Waiting { id: index, .. }) = self.watchers.take(envelope)
        {
            let op = &mut self.ops[index];
            (op.peer, op.label, op.len) = (self.peers.handle(PeerId(envelope.source)), label, len);
            op.stage = Stage::Done;
            self.report(index);
        }
    }

    /// Ends a receive or a wait that has no message.
    pub(super) fn unpost(&mut self, index: u32, why: Error) {
        let op = &self.ops[index];
        match op.stage {
            Stage::Watching => self.watchers.remove(index, op.class),
            _ => self.posted.remove(index, op.class),
        }
        self.fail(index, why);
    }
}
