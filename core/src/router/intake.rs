//! What the network links report, on its way to the engine.

#![forbid(unsafe_code)]

use tautline_transport::{
    Address, DestBuf, Frame, Loss, PeerId, Received, Sink, SourceBuf, Started,
};
use zerocopy::FromBytes;

use super::lane::{Lane, Leaving, SAMPLE};
use super::links::{MAX_OFFERS, Nic};
use super::session::Session;
use super::table::{Owner, Service, Table};
use super::wire::{self, Join, Key, Record};

/// A session's only lane acknowledges this much at once, if the timer has not come first.
const ACK_EVERY: u64 = 512 << 10;
const MAX_LANES: usize = 4 * MAX_OFFERS;
/// Sessions that may wait for an earlier one with their endpoint to end.
const MAX_SUCCESSORS: usize = 1024;
/// The long messages whose second keys are remembered.
const MAX_ALIASES: usize = 256;

/// The engine's sink as one link sees it.
pub(super) struct Intake<'a, S> {
    pub sink: &'a mut S,
    pub table: &'a mut Table,
    pub link: u8,
    /// The link's provider, if it is not the first.
    pub fallback: Option<&'static str>,
}

impl<S: Sink> Sink for Intake<'_, S> {
    fn admit(&mut self, address: &Address) -> Option<PeerId> {
        let (table, link, identity) = (&mut *self.table, self.link, address.identity());
        if table.needs_session(address) {
            let known = table.occupant(link, identity);
            return known.or_else(|| Some(table.add_connection(link, identity, Owner::Stranger)));
        }
        let peer = self.sink.admit(address)?;
        match table.service(peer) {
            Service::Plain { link: other, id } => (other == link).then_some(id),
            Service::Session(_) => None,
            Service::None => {
                let id = table.add_connection(link, identity, Owner::Peer(peer));
                table.serve(peer, Service::Plain { link, id });
                self.fallback
                    .into_iter()
                    .for_each(|provider| table.count_fallback(provider));
                Some(id)
            }
        }
    }

    #[inline(always)]
    fn frames<'a>(&mut self, from: PeerId, frames: impl Iterator<Item = Received<'a>>) -> usize {
        match self.table.owner(from) {
            Owner::Peer(peer) => self.sink.frames(peer, frames),
            _ => 0,
        }
    }

    #[inline(always)]
    fn frame(&mut self, from: PeerId, kind: u8, word: u64, payload: SourceBuf<'_>) {
        match self.table.owner(from) {
            Owner::Peer(peer) => self.sink.frame(peer, kind, word, payload),
            Owner::Session(key) => self.take(
                key,
                from,
                Received {
                    kind,
                    word,
                    payload,
                },
            ),
            Owner::Stranger => self.welcome(
                from,
                Received {
                    kind,
                    word,
                    payload,
                },
            ),
            Owner::Nobody => {}
        }
    }

    #[inline(always)]
    fn stops_polling(&self) -> bool {
        self.sink.stops_polling()
    }

    fn dest_buf(&mut self, from: PeerId) -> Option<DestBuf<'_>> {
        let peer = match self.table.owner(from) {
            Owner::Peer(peer) => peer,
            Owner::Session(key) => {
                let session = &self.table.sessions[key];
                let lane = &session.lanes[session.place(from)?];
                session.peer.filter(|_| session.is_next(lane))?
            }
            Owner::Stranger | Owner::Nobody => return None,
        };
        self.sink.dest_buf(peer)
    }

    fn wrote(&mut self, from: PeerId, len: usize) {
        match self.table.owner(from) {
            Owner::Peer(peer) => self.sink.wrote(peer, len),
            Owner::Session(key) if len > 0 => {
                let session = &mut self.table.sessions[key];
                if let Some((peer, at)) = session.peer.zip(session.place(from)) {
                    self.sink.wrote(peer, len);
                    session.inbox.received += len as u64;
                    self.count(key, at, len as u64);
                }
            }
            _ => {}
        }
    }

    fn finished(&mut self, token: u64, outcome: Started) {
        self.table.forget_copy(self.link, token);
        self.sink.finished(token, outcome);
    }

    fn lost(&mut self, id: PeerId, loss: Loss) {
        match self.table.owner(id) {
            Owner::Peer(peer) => self.sink.lost(peer, loss),
            Owner::Session(key) => {
                let session = &mut self.table.sessions[key];
                if let Some(at) = session.place(id) {
                    session.lanes[at].loss.get_or_insert(loss);
                }
                self.table.list(key);
            }
            Owner::Stranger | Owner::Nobody => self.table.abandon(id),
        }
    }

    fn out_of_resources(&mut self, why: String) {
        self.sink.out_of_resources(why);
    }
}

impl<S: Sink> Intake<'_, S> {
    /// Takes a frame that a session's lane has brought.
    #[inline(never)]
    fn take(&mut self, key: usize, from: PeerId, frame: Received<'_>) {
        let session = &mut self.table.sessions[key];
        let Some(at) = session.place(from) else {
            return;
        };
        let lane = &session.lanes[at];
        if wire::LANE_KINDS.contains(&frame.kind) || lane.answered.is_none() {
            return self.take_control(key, at, frame);
        }
        match session.peer {
            Some(peer) if session.is_next(lane) => {
                session.inbox.received += wire::span(frame.kind, frame.payload.len());
                session.deliver(peer, frame, self.sink);
            }
            _ if session.inbox.hold(lane.position, frame) => {}
            _ => session.fail(Loss::misbehaved("more than its window allows")),
        }
        self.count(key, at, wire::span(frame.kind, frame.payload.len()));
    }

    /// Follows each frame that has a position.
    #[inline(always)]
    fn count(&mut self, key: usize, at: usize, span: u64) {
        self.table.is_active = true;
        let session = &mut self.table.sessions[key];
        if session.inbox.has_early() {
            session.release(self.sink);
        }
        let is_shared = session.lanes.len() > 1;
        let lane = &mut session.lanes[at];
        (lane.position, lane.was_heard) = (lane.position.saturating_add(span), true);
        lane.brought += span;
        let is_due = session.inbox.received - session.told >= ACK_EVERY
            || (is_shared && lane.brought - lane.told >= SAMPLE);
        if is_due || session.loss.is_some() {
            lane.owes_ack = true;
            self.table.list(key);
        }
    }

    #[cold]
    fn take_control(&mut self, key: usize, at: usize, frame: Received<'_>) {
        let Table {
            sessions,
            spare,
            clock,
            ..
        } = &mut *self.table;
        let session = &mut sessions[key];
        let lane = &mut session.lanes[at];
        lane.was_heard = true;
        match (frame.kind, lane.answered) {
            _ if lane.loss.is_some() => {}
            (wire::JOIN, None) => match frame.payload.read() {
                Some((join, _)) => session.join(at, &join, clock.coarse()),
                None => lane.loss = Some(Loss::misbehaved("a short greeting")),
            },
            (wire::SEEK, Some(_)) => {
                lane.position = frame.word;
                return lane.fragments.clear();
            }
            (wire::ACK, Some(_)) if frame.word <= session.log.end => {
                let brought = frame
                    .payload
                    .read()
                    .map_or(0, |(bytes, _)| u64::from_le_bytes(bytes));
                let news = brought.min(lane.sent).saturating_sub(lane.arrived);
                lane.arrived += news;
                if news > 0 && lane.pace.since.is_some() {
                    lane.pace
                        .sample(news, lane.sent - lane.arrived, clock.fine());
                }
                session.log.acknowledge(frame.word, spare);
                session.next = session.next.max(session.log.acked);
            }
            (wire::PROBE, Some(_)) => lane.owes_ack = true,
            (wire::LEAVE, Some(_)) if lane.leaving == Leaving::No => {
                lane.leaving = Leaving::Agreeing
            }
            (wire::LEAVE, Some(_)) => lane.leaving = Leaving::Agreed,
            (wire::FRAGMENT, Some(_)) if lane.fragments.len() < wire::MAX_FRAME => {
                frame.payload.append_to(&mut lane.fragments);
                let (id, mut whole) = (lane.id, std::mem::take(&mut lane.fragments));
                if let Ok((record, payload)) = Record::read_from_prefix(&whole)
                    && payload.len() == record.len.get() as usize
                    && !wire::LANE_KINDS.contains(&record.kind)
                {
                    self.take(
                        key,
                        id,
                        Received {
                            kind: record.kind,
                            word: record.word.get(),
                            payload: payload.into(),
                        },
                    );
                    whole.clear();
                }
                self.table.sessions[key].lanes[at].fragments = whole;
                return;
            }
            _ => lane.loss = Some(Loss::misbehaved("a frame out of turn")),
        }
        self.table.list(key);
    }

    /// Finds the session for a connection that the peer made, by its first frame.
    #[cold]
    fn welcome(&mut self, id: PeerId, frame: Received<'_>) {
        let join = frame
            .payload
            .read::<Join>()
            .filter(|_| frame.kind == wire::JOIN);
        let now = self.table.clock.coarse();
        let Some((key, join)) =
            join.and_then(|(join, _)| Some((self.session_for(id, &join)?, join)))
        else {
            return self.table.abandon(id);
        };
        self.table.connections[id.index()].owner = Owner::Session(key);
        let session = &mut self.table.sessions[key];
        session.lanes.push(Lane::new(id, self.link, now));
        session.join(session.lanes.len() - 1, &join, now);
        self.table.promote(key, self.sink);
        self.table.list(key);
    }

    fn session_for(&mut self, id: PeerId, join: &Join) -> Option<usize> {
        let table = &mut *self.table;
        let identity = table.connections[id.index()].identity;
        let address = Address::from_bytes(&join.address)
            .ok()
            .filter(|it| it.identity() == identity)?;
        let (epoch, echo) = (join.epoch.get(), join.echo.get());
        let all = Vec::from_iter(table.sessions_with(identity));
        let find = |fits: &dyn Fn(&Session) -> bool| {
            all.iter().copied().find(|&key| fits(&table.sessions[key]))
        };
        if epoch == 0 || table.closed.contains(&(identity.id, epoch)) {
            return None;
        }
        // If the two ends called at once, ours has yet to be paired.
        let known = find(&|it| it.peer_epoch == epoch).or_else(|| {
            find(&|it| it.peer_epoch == 0 && it.loss.is_none() && [0, it.epoch].contains(&echo))
        });
        if known.is_some() || echo != 0 || all.len() > MAX_SUCCESSORS {
            return known.filter(|&key| table.sessions[key].lanes.len() < MAX_LANES);
        }
        let now = table.clock.coarse();
        for key in all {
            table.sessions[key].superseded.get_or_insert(now);
        }
        Some(table.add_session(address, now))
    }
}

impl Table {
    /// Gives a session that the peer began to the engine, unless an earlier one is in its way.
    pub fn promote(&mut self, key: usize, sink: &mut impl Sink) {
        let Session { peer, address, .. } = self.sessions[key];
        if peer.is_some() || self.sessions_with(address.identity()).next() != Some(key) {
            return;
        }
        match sink
            .admit(&address)
            .filter(|peer| self.service(*peer) == Service::None)
        {
            Some(peer) => self.serve(peer, Service::Session(key)),
            None => self.sessions[key].is_reported = true,
        }
    }

    /// Notes the end of a one-sided operation.
    fn forget_copy(&mut self, link: u8, token: u64) {
        let Some(&(key, _)) = self.copying.get(&token) else {
            return;
        };
        self.end_copy(token);
        for lane in self.sessions[key]
            .lanes
            .iter_mut()
            .filter(|lane| lane.link == link)
        {
            if let Some(at) = lane.copies.iter().position(|&other| other == token) {
                lane.copies.remove(at);
                lane.was_heard = true;
            }
        }
    }
}

impl Session {
    /// Whether a lane's next frame is the one that the engine is to get.
    #[inline(always)]
    fn is_next(&self, lane: &Lane) -> bool {
        lane.position == self.inbox.received && lane.answered.is_some() && self.loss.is_none()
    }

    #[inline(always)]
    fn deliver(&mut self, peer: PeerId, frame: Received<'_>, sink: &mut impl Sink) {
        match frame.kind {
            wire::OFFER | wire::ALIAS => self.take_own(frame),
            Frame::STREAM if frame.payload.is_empty() => {}
            _ => sink.frame(peer, frame.kind, frame.word, frame.payload),
        }
    }

    /// Delivers the frames that came early, as far as their turn has come.
    #[cold]
    pub fn release(&mut self, sink: &mut impl Sink) {
        if let Some(peer) = self.peer.filter(|_| self.loss.is_none()) {
            let mut inbox = std::mem::take(&mut self.inbox);
            inbox.release(|frame| self.deliver(peer, frame, sink));
            self.inbox = inbox;
        }
    }

    #[cold]
    fn take_own(
        &mut self,
        Received {
            kind,
            word,
            payload,
        }: Received<'_>,
    ) {
        if kind == wire::OFFER {
            let address = payload
                .read::<[u8; Address::SIZE]>()
                .and_then(|(bytes, _)| Address::from_bytes(&bytes).ok());
            let address = address.filter(|it| {
                it.identity() == self.address.identity() && self.offers.len() <= MAX_OFFERS
            });
            self.offers.extend(address.map(|it| {
                (
                    it,
                    Nic {
                        number: word as u8,
                        rate: (word >> 8) as u32,
                    },
                )
            }));
        } else if let Some((keys, _)) = payload.read::<[Key; 2]>() {
            self.aliases.retain(|known| known[0] != keys[0]);
            self.aliases.truncate(MAX_ALIASES - 1);
            self.aliases.push_front(keys);
        }
    }

    /// Takes the peer's first frame on a lane.
    fn join(&mut self, at: usize, join: &Join, now: std::time::Duration) {
        let (epoch, lane) = (join.epoch.get(), &mut self.lanes[at]);
        if ![0, epoch].contains(&self.peer_epoch) || ![0, self.epoch].contains(&join.echo.get()) {
            // One side's call was paired with a session that the other had ended.
            lane.loss = Some(Loss::exited());
            self.superseded.get_or_insert(now);
            return;
        }
        (lane.answered, lane.heard_at, lane.suspect) = (Some(now), now, None);
        lane.nics[1] = Nic {
            number: join.nic,
            rate: join.rate.get(),
        };
        if let Some(path) = lane.path.map(|path| &mut self.paths[path]) {
            (path.has_worked, path.tries, path.loss, path.nics) = (true, 0, None, lane.nics);
        }
        (self.peer_epoch, self.closed_at) = (epoch, None);
        self.answered.get_or_insert(now);
        // The peer may have dialled because it has given up on another.
        let id = lane.id;
        self.probe_all_but(id);
    }
}
