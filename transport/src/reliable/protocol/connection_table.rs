//! An endpoint's connections: making them, finding them, and serving each when it is due.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

use super::connection::{Common, Connection};
use super::pool::{MAX_BODY, weight};
use super::round::Upkeep;
use super::wire::SLOTS;
use super::{MILLISECOND, NEVER, Nanos, WINDOW, WINDOW_BYTES};
use crate::connection::{Delivery, Hello, Manager};
use crate::datagram::Datagram;
use crate::{Address, Busy, Frame, LinkCounters, Loss, LossKind, PeerId, Route, Setup, Sink};

/// A peer's end is reported this long after it is known, so that its last packets come first.
const GRACE: Nanos = MILLISECOND;
/// The same, while other traffic keeps the link from running dry.
const BUSY_GRACE: Nanos = 100 * MILLISECOND;
const NO_SLOT: u32 = u32::MAX;

/// Timers that are due wait for a poll that delivers nothing, or for this many that do.
const MAX_PUT_OFF: u8 = 8;

/// The connections with a timer running.
pub(super) struct Timers {
    /// Like the connection table's lists, it may name slots that have since been vacated.
    slots: Vec<u32>,
    /// No timer is due before this.
    deadline: Nanos,
    put_off: u8,
}

impl Timers {
    #[inline(always)]
    pub fn set(&mut self, is_timed: &mut bool, slot: usize, deadline: Nanos) {
        self.deadline = self.deadline.min(deadline);
        if !*is_timed {
            *is_timed = true;
            self.slots.push(slot as u32);
        }
    }
}

/// An answer that needs the link, which is lent out while packets arrive.
pub enum DeferredReply<P> {
    /// A request, and who sent it.
    Answer(Hello, Address),
    /// A denial, the id of the endpoint that it is for, and the way back if there is one.
    Deny(Hello, u64, Option<P>),
}

pub struct ConnectionTable<D: Datagram> {
    pub(super) connections: Slab<Connection<D>>,
    pub(super) by_id: HashMap<u64, u32>,
    by_peer: Vec<u32>,
    pub(super) common: Common,
    pub(super) rejected: u64,
    /// Connections that the link serves as another provider would.
    fallbacks: u64,
    pub(super) timers: Timers,
    /// Connections that packets have come for since they were last served.
    pub(super) touched: Vec<u32>,
    /// Connections with something for the engine.
    reportable: VecDeque<u32>,
    /// What arrivals asked for while the link was lent out.
    pub(super) deferred_replies: Vec<DeferredReply<D::Path>>,
    /// The peer and the number of operations under each token, since a disconnect silences those too.
    operations: HashMap<u64, (PeerId, u32)>,
    pub(super) out_of_resources: Option<String>,
    pub(super) upkeep: Upkeep,
    /// The route of a peer to which no path was found.
    dead_end: Route,
}

impl<D: Datagram> ConnectionTable<D> {
    pub fn new(setup: &Setup) -> Self {
        Self {
            connections: Slab::new(),
            by_id: HashMap::default(),
            by_peer: Vec::new(),
            common: Common {
                pool: Default::default(),
                manager: Manager::new(setup, Delivery::Packets),
                retransmits: 0,
            },
            rejected: 0,
            fallbacks: 0,
            timers: Timers {
                slots: Vec::new(),
                deadline: NEVER,
                put_off: 0,
            },
            touched: Vec::new(),
            reportable: VecDeque::new(),
            deferred_replies: Vec::new(),
            operations: HashMap::default(),
            out_of_resources: None,
            upkeep: Upkeep::default(),
            dead_end: Route::new(setup.spec, &setup.device.name),
        }
    }

    #[inline(always)]
    fn slot_of(&self, peer: PeerId) -> usize {
        *self.by_peer.get(peer.index()).unwrap_or(&NO_SLOT) as usize
    }

    #[inline(always)]
    fn of(&self, peer: PeerId) -> Option<&Connection<D>> {
        self.connections.get(self.slot_of(peer))
    }

    /// The slot of the connection with an endpoint, which is made if there is none.
    pub(super) fn find_or_add(&mut self, link: &mut D, address: &Address) -> Result<usize, Loss> {
        let id = address.identity().id;
        if let Some(&slot) = self.by_id.get(&id) {
            return Ok(slot as usize);
        }
        if self.connections.len() == SLOTS {
            let why = format!("an endpoint holds at most {SLOTS} connections; open another");
            return Err(Loss::new(LossKind::Limit, why));
        }
        let path = link.resolve(address)?;
        let slot = self.connections.vacant_key();
        self.by_id.insert(id, slot as u32);
        let route = link.route(&path);
        self.fallbacks += u64::from(route.spec.name != self.dead_end.spec.name);
        let state = self.common.manager.accept(address);
        let mut connection = Connection::new(path, route.max_frame, slot, state);
        connection.caller = Some(Box::new(*address));
        Ok(self.connections.insert(connection))
    }

    fn assign(&mut self, slot: usize, peer: PeerId) {
        if self.by_peer.len() <= peer.index() {
            self.by_peer.resize(peer.index() + 1, NO_SLOT);
        }
        self.by_peer[peer.index()] = slot as u32;
        let connection = &mut self.connections[slot];
        (connection.peer, connection.caller) = (Some(peer), None);
    }

    pub(super) fn remove(&mut self, link: &mut D, slot: usize) {
        if let Some(connection) = self.connections.try_remove(slot) {
            self.by_id.remove(&connection.state.peer_id());
            if let Some(peer) = connection.peer {
                self.by_peer[peer.index()] = NO_SLOT;
            }
            connection.close(link, &mut self.common);
        }
    }

    pub fn connect(
        &mut self,
        link: &mut D,
        peer: PeerId,
        (address, own): (&Address, &Address),
        now: Nanos,
    ) -> Result<(), Loss> {
        let slot = self.find_or_add(link, address)?;
        self.assign(slot, peer);
        self.connections[slot]
            .state
            .call(&mut self.common.manager, own);
        self.serve(link, slot, now);
        link.flush();
        Ok(())
    }

    pub fn disconnect(&mut self, link: &mut D, peer: PeerId) {
        self.remove(link, self.slot_of(peer));
        self.operations.retain(|_, (other, _)| *other != peer);
    }

    pub fn disconnect_all(&mut self, link: &mut D) {
        for slot in 0..self.connections.capacity() {
            self.remove(link, slot);
        }
    }

    pub fn route(&self, link: &D, peer: PeerId) -> Route {
        let Some(connection) = self.of(peer) else {
            return self.dead_end.clone();
        };
        let mut route = link.route(&connection.path);
        route.max_frame = route.max_frame.min(MAX_BODY);
        // A frame is taken whole, so it must fit the window, also after the path's packets shrink.
        let packets = (WINDOW_BYTES / weight(route.max_frame)).min(WINDOW) / 8;
        let most = (packets * route.max_frame).min(WINDOW / 2 * Frame::MIN_CAPACITY);
        let whole_packets = route.max_stream_frame.min(most) / route.max_frame;
        route.max_stream_frame = whole_packets.max(1) * route.max_frame;
        route
    }

    /// Notes a one-sided operation, and gives its path if the connection stands.
    pub fn start_operation(&mut self, peer: PeerId, token: u64) -> Option<&D::Path> {
        let connection = self.connections.get(self.slot_of(peer))?;
        connection.is_up().then(|| {
            self.operations.entry(token).or_insert((peer, 0)).1 += 1;
            &connection.path
        })
    }

    pub fn end_operation(&mut self, token: u64) {
        match self.operations.get_mut(&token) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(self.operations.remove(&token)),
        }
    }

    pub fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    /// Takes a frame, and says whether it is certain that nothing waits to be sent to the peer.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: &mut D,
        to: PeerId,
        frame: Frame<'_>,
        mut clock: impl FnMut() -> Nanos,
    ) -> Result<bool, Busy> {
        // Nothing is timed on a link that loses nothing.
        let (slot, now) = (self.slot_of(to), if D::LINK.reliable { 0 } else { clock() });
        let connection = self.connections.get_mut(slot).ok_or(Busy)?;
        if !connection.send_at_once(link, frame, now, &mut self.common.pool) {
            return self.send_in_turn(link, slot, frame, clock());
        }
        if !D::LINK.reliable {
            let deadline = connection.sender.deadline();
            self.timers.set(&mut connection.is_timed, slot, deadline);
        }
        Ok(true)
    }

    #[inline(never)]
    fn send_in_turn(
        &mut self,
        link: &mut D,
        slot: usize,
        frame: Frame<'_>,
        now: Nanos,
    ) -> Result<bool, Busy> {
        self.connections[slot].accept(link, frame, now, &mut self.common.pool)?;
        self.serve(link, slot, now);
        Ok(!self.connections[slot].sender.has_unsent())
    }

    /// Lets a connection send what is due, and lists it for what it needs next.
    #[inline(always)]
    pub(super) fn serve(&mut self, link: &mut D, slot: usize, now: Nanos) {
        let connection = &mut self.connections[slot];
        let deadline = connection.service(link, now, &mut self.common);
        if deadline != NEVER {
            self.timers.set(&mut connection.is_timed, slot, deadline);
        }
        if connection.has_report() && !std::mem::replace(&mut connection.is_reportable, true) {
            self.reportable.push_back(slot as u32);
        }
    }

    /// Whether to call [`ConnectionTable::advance`] and [`ConnectionTable::report`] after a poll.
    #[inline(always)]
    pub fn is_active(&mut self, now: Nanos, has_delivered: bool) -> bool {
        if self.timers.deadline <= now {
            // What was just delivered comes first, and its answer may carry the acknowledgement.
            if !has_delivered || self.timers.put_off == MAX_PUT_OFF {
                return true;
            }
            self.timers.put_off += 1;
        }
        !self.touched.is_empty() || !self.deferred_replies.is_empty() || self.has_reports()
    }

    #[inline(always)]
    pub fn has_reports(&self) -> bool {
        !self.reportable.is_empty() || self.out_of_resources.is_some()
    }

    /// Answers what has arrived, and serves the timers.
    #[inline(never)]
    pub fn advance(&mut self, link: &mut D, now: Nanos) {
        if !self.deferred_replies.is_empty() {
            self.run_deferred_replies(link, now);
        } else if self.touched.is_empty() && now < self.timers.deadline {
            return;
        }
        while let Some(slot) = self.touched.pop() {
            if let Some(connection) = self.connections.get_mut(slot as usize) {
                connection.is_touched = false;
                self.serve(link, slot as usize, now);
            }
        }
        if self.timers.deadline <= now {
            self.serve_timers(link, now, false);
        }
        link.flush();
    }

    fn serve_timers(&mut self, link: &mut D, now: Nanos, hurry_acks: bool) {
        (self.timers.deadline, self.timers.put_off) = (NEVER, 0);
        self.timers.slots.retain(|&slot| {
            let connection = self.connections.get_mut(slot as usize);
            let Some(connection) = connection.filter(|connection| connection.is_timed) else {
                return false;
            };
            if hurry_acks && connection.receiver.ack_at != NEVER {
                connection.receiver.ack_at = now;
            }
            let deadline = connection.service(link, now, &mut self.common);
            self.timers.deadline = self.timers.deadline.min(deadline);
            connection.is_timed = deadline != NEVER;
            connection.is_timed
        });
    }

    /// Sends the acknowledgements that wait for a ride, and returns when there is next work to do.
    pub fn prepare_to_rest(&mut self, link: &mut D, now: Nanos) -> Nanos {
        self.serve_timers(link, now, true);
        link.flush();
        if self.connections.is_empty() {
            return self.timers.deadline;
        }
        self.timers.deadline.min(self.upkeep.next_at)
    }

    /// Admits new peers, delivers held frames and reports ends. Says whether it did any of that.
    #[cold]
    pub fn report(&mut self, link: &mut D, sink: &mut impl Sink, now: Nanos, dry: bool) -> bool {
        let mut moved = false;
        if let Some(why) = self.out_of_resources.take() {
            sink.out_of_resources(why);
        }
        let grace = if dry { GRACE } else { BUSY_GRACE };
        for _ in 0..self.reportable.len() {
            let slot = self.reportable.pop_front().unwrap_or(NO_SLOT) as usize;
            let Some(connection) = self.connections.get_mut(slot) else {
                continue;
            };
            if !std::mem::take(&mut connection.is_reportable) {
                continue;
            }
            moved |= connection.peer.is_none();
            let Some(peer) = self.admit(link, slot, sink) else {
                continue;
            };
            let connection = &mut self.connections[slot];
            while let Some(held) = connection.receiver.release(&mut self.common.pool) {
                connection.receiver.ack_at = now;
                sink.frame(peer, held.kind, held.word, held.body[..].into());
                self.common.pool.give(held.body);
                moved = true;
            }
            if connection.state.has_report() {
                connection.failed_at = connection.failed_at.min(now);
            }
            if connection.failed_at.saturating_add(grace) <= now
                && let Some(loss) = connection.state.report()
            {
                sink.lost(peer, loss);
                moved = true;
            }
            self.serve(link, slot, now);
        }
        link.flush();
        moved
    }

    fn admit(&mut self, link: &mut D, slot: usize, sink: &mut impl Sink) -> Option<PeerId> {
        let connection = &self.connections[slot];
        if connection.peer.is_some() {
            return connection.peer;
        }
        let caller = connection
            .caller
            .as_deref()
            .filter(|_| connection.state.is_open());
        let peer = caller.and_then(|caller| sink.admit(caller));
        match peer {
            Some(peer) => self.assign(slot, peer),
            None => {
                if caller.is_some() {
                    let rejection = connection.state.rejection(&self.common.manager);
                    let _ = super::connection::send_hello(link, &connection.path, &rejection);
                }
                self.remove(link, slot);
            }
        }
        peer
    }

    #[inline(always)]
    pub fn has_backlog(&self, peer: PeerId) -> bool {
        self.of(peer)
            .is_some_and(|connection| connection.state.is_open() && connection.sender.has_unsent())
    }

    pub fn is_flushed(&self, peer: PeerId) -> bool {
        self.of(peer)
            .is_none_or(|connection| connection.sender.is_flushed())
    }

    pub fn counters(&self) -> LinkCounters {
        LinkCounters {
            retransmits: self.common.retransmits,
            rejected: self.rejected,
            fallbacks: self.fallbacks,
        }
    }
}
