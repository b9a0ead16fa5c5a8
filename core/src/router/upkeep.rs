//! The work on sessions that needs the links, and so must wait until those have finished reporting.

#![forbid(unsafe_code)]

use std::time::Duration;

use tautline_transport::{Change, Mark, PeerId, Route, Sink, Started, Transport};

use super::dialling::PROVIDER_LEAD;
use super::health::{CALL_TIME, CHECK_GAP};
use super::lane::{Lane, Leaving};
use super::links::{Link, MAX_OFFERS};
use super::multipath::Multipath;
use super::path;
use super::session::Session;
use super::wire::{self, Join};

/// The longest one-sided copy where two NICs may share a message.
const STRIPE: usize = 512 << 10;

impl<L: Transport> Multipath<L> {
    /// Does the work of the sessions that are listed.
    #[cold]
    pub(super) fn tend_listed(&mut self, sink: &mut impl Sink) {
        while let Some(id) = self.table.strays.pop() {
            self.close(id);
        }
        let (now, mut keys) = (self.table.clock.coarse(), std::mem::take(&mut self.tending));
        std::mem::swap(&mut keys, &mut self.table.listed);
        for key in keys.drain(..) {
            if self
                .table
                .sessions
                .get_mut(key)
                .is_some_and(|it| std::mem::take(&mut it.is_listed))
            {
                self.tend(key, now, sink);
            }
        }
        self.tending = keys;
    }

    /// Runs every session's timers, if any is due.
    pub(super) fn check(&mut self, now: Duration, sink: &mut impl Sink) {
        if self.next_check().is_none_or(|due| now < due) {
            return;
        }
        (self.checked_at, self.due, self.table.is_active) = (now, None, false);
        for key in 0..self.table.sessions.capacity() {
            let Some(session) = self
                .table
                .sessions
                .get_mut(key)
                .filter(|it| it.loss.is_none())
            else {
                continue;
            };
            let time = session.check(&mut self.links, now);
            session.drop_twins(self.table.own.identity().id);
            self.wake_at(time.map(|time| now + time));
            self.tend(key, now, sink);
        }
    }

    pub(super) fn next_check(&self) -> Option<Duration> {
        let soonest = self.checked_at + CHECK_GAP;
        if self.table.is_active {
            Some(soonest)
        } else {
            self.due.map(|due| due.max(soonest))
        }
    }

    fn wake_at(&mut self, time: Option<Duration>) {
        self.due = self.due.into_iter().chain(time).min();
    }

    fn tend(&mut self, key: usize, now: Duration, sink: &mut impl Sink) {
        self.table.promote(key, sink);
        let session = &mut self.table.sessions[key];
        if session.peer.is_none() && session.is_reported {
            return self.end_session(key);
        }
        if session.inbox.has_early() {
            session.release(sink);
        }
        let is_over = |lane: &Lane| {
            lane.loss.is_some()
                || lane.leaving == Leaving::Agreed
                || lane.condemned.is_some_and(|at| at < now)
        };
        while let Some(at) = self.table.sessions[key].lanes.iter().position(is_over) {
            self.remove_lane(key, at, now, sink);
        }
        let session = &mut self.table.sessions[key];
        // One that waits its turn must keep its frames until then.
        if let Some(peer) = session.peer {
            session.judge(now, self.silence);
            if let Some(loss) = &session.loss {
                if !std::mem::replace(&mut session.is_reported, true) {
                    sink.lost(peer, loss.clone());
                }
                return;
            }
        }
        self.advance(key, now);
        self.announce(key, now, sink);
    }

    /// Dials what is due, and sends what is owed.
    pub(super) fn advance(&mut self, key: usize, now: Duration) {
        let (session, links) = (&mut self.table.sessions[key], &mut self.links);
        if session.log.end == 0 {
            let nics = links.iter().flat_map(|link| &link.nics);
            let offers = nics.flat_map(|(nic, _, addresses)| {
                addresses.iter().map(move |address| (nic, address))
            });
            for (nic, address) in offers.take(MAX_OFFERS) {
                let word = u64::from(nic.rate) << 8 | u64::from(nic.number);
                session.log.push(
                    &wire::frame(wire::OFFER, word, &address.to_bytes()),
                    &mut self.table.spare,
                );
            }
        }
        let is_new = session.paths.is_empty() && !session.offers.is_empty();
        for (address, nic) in session.offers.drain(..) {
            path::learn(&mut session.paths, links, &address, nic);
        }
        for lane in session.lanes.iter_mut().filter(|lane| lane.route.is_none()) {
            lane.describe(&links[usize::from(lane.link)]);
        }
        session.choose_main(now);
        let first = session.paths.iter().min_by_key(|path| path.class);
        if let Some(link) = first
            .filter(|path| is_new && path.class > 0)
            .map(|path| usize::from(path.link))
        {
            self.table.count_fallback(links[link].spec.name);
        }
        let session = &self.table.sessions[key];
        if session.peer.is_some() && session.superseded.is_none() {
            let due = self.table.dial(key, links, now);
            self.wake_at(due);
        }
        if !self.settle(key, now) {
            self.table.list(key);
        }
    }

    /// Sends what a session owes. False if something that should not wait for the next check found no room.
    pub(super) fn settle(&mut self, key: usize, now: Duration) -> bool {
        let (session, own) = (&mut self.table.sessions[key], &self.table.own);
        if session
            .lanes
            .iter()
            .any(|lane| lane.owes_ack || lane.owes_probe)
        {
            // Afterwards the link could not tell an acknowledgement from a message.
            session.is_flushed(&mut self.links);
        }
        let (epoch, echo, received) = (
            session.epoch.into(),
            session.peer_epoch.into(),
            session.inbox.received,
        );
        let join = || Join {
            epoch,
            echo,
            rate: 0.into(),
            nic: 0,
            address: own.to_bytes(),
        };
        let (mut is_done, is_troubled) = (true, !session.has_sound_lane());
        for lane in session
            .lanes
            .iter_mut()
            .filter(|lane| lane.route.is_some() && lane.loss.is_none())
        {
            let owed = lane.owes_ack && !lane.has_left;
            let outcome = lane.settle(&mut self.links[usize::from(lane.link)], join, received);
            if owed && !lane.owes_ack {
                session.told = received;
            }
            is_done &=
                outcome.is_ok() || !(is_troubled || lane.is_sound() || now < lane.born + CHECK_GAP);
        }
        session.choose_main(now);
        is_done & (session.next == session.log.end || session.catch_up(&mut self.links).is_ok())
    }

    /// Tells the engine of a new main lane, and the user of a better provider that does not answer.
    fn announce(&mut self, key: usize, now: Duration, sink: &mut impl Sink) {
        let session = &self.table.sessions[key];
        let (Some(peer), Some(main), Some(notice)) =
            (session.peer, session.main_lane(), &session.notice)
        else {
            return self.warn_of_silent_provider(key, now);
        };
        // The lanes of a peer that has ended close one by one, which is no failover.
        let is_proven = match notice.change {
            Change::Failover(_) => main.heard_at >= notice.since && session.closed_at.is_none(),
            Change::Settled | Change::Recovery => true,
        };
        if main.is_sound() && is_proven {
            let route = self.route_of(key);
            let session = &mut self.table.sessions[key];
            session
                .notice
                .take()
                .into_iter()
                .for_each(|notice| sink.rerouted(peer, &route, notice.change));
            session.route = Some(route);
        }
        self.warn_of_silent_provider(key, now);
    }

    fn warn_of_silent_provider(&mut self, key: usize, now: Duration) {
        let session = &mut self.table.sessions[key];
        let Some(main) = session
            .main_lane()
            .filter(|main| main.class > 0 && !session.has_fallen_back)
        else {
            return;
        };
        let wait = if !session.address.has_mark(Mark::Attentive) {
            CALL_TIME
        } else {
            Duration::ZERO
        };
        let better = || session.paths.iter().filter(|path| path.class < main.class);
        let has_had_time =
            now >= session.born + PROVIDER_LEAD || better().all(|path| path.loss.is_some());
        if let Some(path) = better().find(|path| path.tries > 0)
            && has_had_time
            && main.answered.is_some_and(|at| now >= at + wait)
            && session.home.is_none()
        {
            if !std::mem::replace(&mut self.has_warned, true) {
                let (used, id) = (
                    self.links[usize::from(main.link)].spec.name,
                    session.address.identity().id,
                );
                tracing::warn!(
                    "peer {id:016x}{} answers over {used} but not over {}; {used} serves it until that works. \
                     Check the fabric between the two hosts",
                    path::places(&session.address),
                    path.account()
                );
            }
            session.has_fallen_back = true;
            self.table.fallbacks += 1;
        }
    }

    /// The main lane's route, or the last one's.
    pub(super) fn route_of(&self, key: usize) -> Route {
        let session = &self.table.sessions[key];
        let known = session
            .main_lane()
            .and_then(|lane| lane.route.as_ref())
            .or(session.route.as_ref());
        let link = session
            .lanes
            .first()
            .map(|lane| lane.link)
            .or(session.paths.first().map(|path| path.link));
        let id = session
            .lanes
            .first()
            .map_or(PeerId(u32::MAX), |lane| lane.id);
        let mut route = known
            .cloned()
            .unwrap_or_else(|| self.links[link.map_or(0, usize::from)].link.route(id));
        if self
            .links
            .iter()
            .filter(|link| link.spec.name == route.spec.name)
            .count()
            > 1
        {
            route.max_copy = route.max_copy.min(STRIPE);
        }
        route
    }

    fn remove_lane(&mut self, key: usize, at: usize, now: Duration, sink: &mut impl Sink) {
        let session = &mut self.table.sessions[key];
        if session.lanes[at].answered.is_some() {
            session.is_flushed(&mut self.links);
        }
        let mut lane = session.lanes.remove(at);
        if lane.has_joined && lane.loss.is_none() && !lane.has_left {
            // Its end would otherwise look like this endpoint's.
            let link = &mut self.links[usize::from(lane.link)];
            let _ = lane.say(link, wire::frame(wire::LEAVE, 0, &[]), false);
        }
        session.bury(&lane, now);
        session.main.take_if(|main| *main == lane.id);
        self.close(lane.id);
        // The engine then does them by frames. Only copies come here, which can be repeated.
        for token in lane.copies {
            self.table.end_copy(token);
            sink.finished(token, Started::Refused);
        }
    }

    pub(super) fn end_session(&mut self, key: usize) {
        let mut session = self.table.remove_session(key);
        session.acknowledge_last(&mut self.links);
        for lane in session.lanes {
            self.close(lane.id);
            lane.copies
                .into_iter()
                .for_each(|token| self.table.end_copy(token));
        }
    }

    pub(super) fn close(&mut self, id: PeerId) {
        self.links[self.table.remove_connection(id)]
            .link
            .disconnect(id);
    }
}

impl<L: Transport> Drop for Multipath<L> {
    fn drop(&mut self) {
        for (_, session) in &mut self.table.sessions {
            session.acknowledge_last(&mut self.links);
        }
    }
}

impl Session {
    /// Says what has arrived, before the lanes end. The peer may have repeated a frame on a lane that
    /// will never acknowledge it, and its flush would then fail for a message that was delivered.
    fn acknowledge_last<L: Transport>(&mut self, links: &mut [Link<L>]) {
        let received = self.inbox.received;
        for lane in &mut self.lanes {
            if lane.is_sound() && lane.has_joined && self.told != received {
                let link = &mut links[usize::from(lane.link)];
                let _ = lane.say(link, wire::frame(wire::ACK, received, &[]), false);
            }
        }
    }
}
